"""Whether the gradients and the weights are still as the gate left them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, is_, ne
from typing import Any, ClassVar

import torch

from gradgate._core.errors import listing, warn
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._gradients.questions import Answer, Questions
from gradgate.torch._gradients.sampling import SAMPLE_EVERY, sample
from gradgate.torch._private import has_step_hooks

_grad, _version = attrgetter("grad"), attrgetter("_version")

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 4096

_REMEDY = (
    "Remove zero_grad() and any clipping from the loop, and keep other losses away from these "
    "parameters with backward(..., inputs=...). If the change is meant, as a mask is, ignore this: "
    "it is said once."
)


class GradientMonitor:
    """Warns once if anything but the gate changes a gradient, and undoes a ``zero_grad``.

    An ``optimizer.step()`` that is left in the loop finds no gradients, and so moves no weight.

    Every gradient's identity and count of writes is checked at every call. A write through
    ``.data`` is not counted, so in a few windows some values are compared as well.
    """

    _backward_passes: ClassVar[int] = 0
    """Those of all gates together, by which a gate can tell that another one has run."""

    def __init__(self, parameters: ParameterSet) -> None:
        self._parameters = parameters
        self.moved_in_forward = False
        """Whether a wrapper changes ``.grad`` in the forward pass, which must go unwatched."""
        self._warned = self._told_of_zero_grad = self._told_of_step = False
        self._is_between_batches = self._is_hidden = self._was_stepped = False
        self._may_be_zeroed = True
        self._unhook: list[Any] = []
        self._windows = 0
        self._samples = False
        self._sampled: tuple[list[torch.Tensor], torch.Tensor, list[int]] | None = None
        self._changes: list[torch.Tensor] = []
        self.remember()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unhook": []}

    def watch_steps(self, optimizers: Sequence[Any]) -> None:
        """The hooks go with ``stop_watching``, or when this is collected."""
        monitor = weakref.proxy(self)
        for optimizer in filter(has_step_hooks, optimizers):
            self._keep(
                optimizer.register_step_pre_hook(lambda *_: monitor._hide_from_step()),
                optimizer.register_step_post_hook(lambda *_: monitor._show_again()),
            )

    def watch_forward(self, wrapper: torch.nn.Module) -> None:
        """For FSDP1, which takes the sums out of ``.grad`` in each forward pass."""
        monitor = weakref.proxy(self)
        self._keep(
            wrapper.register_forward_pre_hook(lambda *_: monitor._check_for_zero_grad()),
            wrapper.register_forward_hook(lambda *_: monitor._after_forward()),
        )

    def _keep(self, *hooks: Any) -> None:
        self._unhook += [weakref.finalize(self, hook.remove) for hook in hooks]

    def _after_forward(self) -> None:
        if self._is_between_batches:
            self.remember()

    def _check_for_zero_grad(self) -> None:
        if self._are_cleared():
            self._undo_zero_grad("between two micro-batches of a window")
        else:
            self._refuse_zeroed(list(map(_version, self._present)))

    def stop_watching(self) -> None:
        for unhook in self._unhook:
            unhook()

    def _hide_from_step(self) -> None:
        if self._is_between_batches and all(map(is_, map(_grad, self._watched), self._grads)):
            self._is_hidden = self._was_stepped = True
            for parameter in self._watched:
                parameter.grad = None

    def _show_again(self) -> None:
        if self._is_hidden:
            self._put_back()

    def _put_back(self) -> None:
        self._is_hidden = False
        for parameter, grad in zip(self._watched, self._grads, strict=True):
            parameter.grad = grad

    def remember(self) -> None:
        """Accept the gradients as they are now: the gate itself has made them so."""
        self._watched = self._parameters.tensors
        self._grads = list(map(_grad, self._watched))
        self._present = [grad for grad in self._grads if grad is not None]
        self._versions = list(map(_version, self._present))
        self._passes_seen, self._sampled = GradientMonitor._backward_passes, None

    def remember_cleared(self) -> None:
        """As ``remember``, when all gradients are known to be None."""
        self._forget()
        self._watched = self._parameters.tensors
        self._grads = [None] * len(self._watched)
        self._passes_seen = GradientMonitor._backward_passes

    def _forget(self) -> None:
        """Drop all references to the gradients, which the gate is about to change or free."""
        self._watched, self._grads, self._present, self._versions = [], [], [], []
        self._sampled, self._is_between_batches = None, False

    def before_batch(self, opens: bool) -> None:
        if opens:
            self._check_for_lost_gradients()
            self._samples, self._changes = self._windows % SAMPLE_EVERY == 0, []
        elif not self.moved_in_forward:
            self.check("between two micro-batches of a window")
        else:
            self._check_for_zero_grad()
        self._forget()

    def after_batch(self) -> None:
        GradientMonitor._backward_passes += 1
        self._is_between_batches = True
        self.remember()
        if self._samples and self._present and not self._warned:
            spacing = -(-len(self._present) // _SAMPLED_TENSORS)
            chosen = self._present[self._windows // SAMPLE_EVERY % spacing :: spacing]
            if (values := sample(chosen, _SAMPLED_ELEMENTS)) is not None:
                self._sampled = chosen, values, list(map(_version, self._watched))

    def before_close(self, flushed: bool) -> None:
        if not (flushed and self.moved_in_forward):
            between = "two micro-batches of a window" if flushed else "backward() and step()"
            self.check(f"between {between}")
        self._forget()
        if self._was_stepped and not self._told_of_step:
            self._told_of_step = True
            warn(
                "The optimizer was stepped in the middle of a window, and was given no gradients. "
                "Remove optimizer.step() from the loop: gate.step() calls it."
            )

    def ask(self, questions: Questions) -> Answer:
        """Whether a sample has changed in this window. Give the answer to ``settle``."""
        return questions.ask(torch.stack(self._changes).any() if self._changes else False)

    def settle(self, changed: Answer) -> None:
        if changed.value:
            self._warn(
                "Some gradients were changed through .data while the gate was summing them, so the "
                f"update was not their mean. {_REMEDY}"
            )

    def end_window(self) -> None:
        self._windows += 1

    def check(self, when: str) -> None:
        grads, counts = list(map(_grad, self._watched)), list(map(_version, self._present))
        if counts != self._versions:
            self._refuse_zeroed(counts)
        if self._are_cleared():
            self._undo_zero_grad(when)
        elif self._warned:
            return
        elif counts != self._versions or not all(map(is_, grads, self._grads)):
            versions = dict(zip(map(id, self._present), self._versions, strict=True))
            rows = zip(self._watched, grads, self._grads, strict=True)
            changed = [
                p
                for p, now, then in rows
                if now is not then or (now is not None and now._version != versions[id(now)])
            ]
            cause = " Another gate has run backward since." * self._another_gate_has_run()
            self._warn(
                f"The gradients changed {when}, so the update will not be their mean: those of "
                f"{self._names(changed)}.{cause} {_REMEDY}"
            )
        elif self._sampled is not None:
            self._compare_sample()

    def _refuse_zeroed(self, counts: Sequence[int]) -> None:
        """This waits for the device only once: the first time that all gradients were written."""
        if not (self._may_be_zeroed and counts and all(map(ne, counts, self._versions))):
            return
        values = (grad._values() if grad.is_sparse else local(grad) for grad in self._present)
        self._may_be_zeroed = not any(each.any() for each in values)
        if self._may_be_zeroed:
            raise RuntimeError(
                "The gradients were set to 0 in the middle of a window, so its micro-batches are "
                "lost. Remove zero_grad() from the loop, and go on with a new gate."
            )

    def _are_cleared(self) -> bool:
        return bool(self._present) and all(map(is_, map(_grad, self._watched), repeat(None)))

    def _undo_zero_grad(self, when: str) -> None:
        self._put_back()
        if not self._told_of_zero_grad:
            self._told_of_zero_grad = True
            warn(
                f"The gradients changed {when}: they were cleared, and the gate has put them "
                "back. Remove zero_grad() from the loop. To leave a batch out, give it weight=0."
            )

    def _compare_sample(self) -> None:
        assert self._sampled is not None
        (chosen, then, versions), self._sampled = self._sampled, None
        if (now := sample(chosen, _SAMPLED_ELEMENTS)) is not None and now.shape == then.shape:
            self._changes.append(((now != then) & (then == then)).any())
        # A forward pass may rightly write to a few, and does so to an embedding with max_norm.
        written = {id(p) for p, v in zip(self._watched, versions, strict=True) if p._version != v}
        for module in self._parameters.model.modules() if written else ():
            if getattr(module, "max_norm", None) is not None:
                written.discard(id(getattr(module, "weight", None)))
        if len(written) > max(1, len(self._present) // 2) or len(written) == len(self._watched):
            self._warn(
                "The weights changed in the middle of a window, so its gradients are not all of "
                "one model. Change them only after an update, and let the gate step the optimizer."
            )

    def _check_for_lost_gradients(self) -> None:
        """Another gate's loss may well pass through these parameters, as in a GAN."""
        if self._warned or self.moved_in_forward or self._another_gate_has_run():
            return
        pairs = zip(self._watched, self._grads, strict=True)
        if lost := [p for p, then in pairs if then is None and p.grad is not None]:
            self._warn(
                f"A backward pass outside the gate left gradients on {self._names(lost)}, which "
                "are discarded as this window opens. Add that loss to the one that gate.backward "
                "gets; or if it is for other tensors, say which with backward(inputs=...)."
            )

    def _another_gate_has_run(self) -> bool:
        return self._passes_seen != GradientMonitor._backward_passes

    def _names(self, parameters: Sequence[torch.Tensor]) -> str:
        return listing(self._parameters.names_of(parameters))

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            self.remember()
            warn(message)
