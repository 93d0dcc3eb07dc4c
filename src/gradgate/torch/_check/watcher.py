"""From PyTorch's calls to events: backward passes, clips, loss scaling and optimizer steps."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradgate.torch._check import graph, private
from gradgate.torch._check.events import Backward, Clip, Slot, Step, gradient_norms
from gradgate.torch._check.ledger import LONGEST_WINDOW, Ledger
from gradgate.torch._check.places import here
from gradgate.torch._check.probe import Probe
from gradgate.torch._check.ranks import Wrappers
from gradgate.torch._check.updates import UpdateCounter
from gradgate.torch._gate.stepper import FactorTaker
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._guards.coverage import parameters_of

_NO_LIMIT = 1e6
"""A clip to this or more is a way to measure the norm."""


class Watcher:
    """Keeps the ledger, and tells ``notify`` of each event by the name of a method of ``Check``."""

    def __init__(
        self, notify: Callable[..., None], guard: Callable[..., Any], measures_clips: bool
    ) -> None:
        self.ledger, self.counter, self.wrappers = Ledger(), UpdateCounter(), Wrappers()
        self._notify, self._guard, self._measures_clips = notify, guard, measures_clips
        self._probe = Probe()
        self._waiting: set[Backward] = set()
        self._passes = self.steps = 0
        self._last: Backward | None = None
        self.running: Backward | None = None
        self._leaves: dict[Slot, None] = {}
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        # For each optimizer that is inside its step: the steps finished before, and the norms.
        self._open: weakref.WeakKeyDictionary[Any, tuple[int, dict[Slot, float] | None]]
        self._open = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self._probe.disarm()
        self.ledger.close()

    # The backward pass.

    def begin_backward(self, roots: Sequence[torch.Tensor]) -> graph.LossReader:
        self._pause()
        self._passes += 1
        backward = Backward(here(), number=self._passes, steps_before=self.steps)
        self.running, self._leaves = backward, {}
        self.add_leaves(roots)
        self.ledger.catch_up()
        backward.unsynced = self.wrappers.any_unsynced()
        hookable = not (backward.place.in_gate or private.compiles_backward())
        reader = graph.LossReader(roots if hookable else [], self._guard)
        backward.scale = reader.scale
        if all(root.numel() == 1 for root in roots) and not backward.place.in_gate:
            backward.loss = sum(float(local(root.detach()).real) for root in roots) / reader.scale
        backward.read = backward.loss is None or not math.isfinite(backward.loss)
        return reader

    def add_leaves(self, roots: Sequence[torch.Tensor]) -> None:
        """Also for a pass within a pass, as under reentrant checkpointing."""
        backward = self.running
        assert backward is not None
        leaves, hooked = graph.walk(roots)
        if not self._leaves:
            plain = all(type(p) is torch.nn.Parameter and not private.has_hooks(p) for p in leaves)
            backward.opaque = hooked or not plain
            backward.nearest = id(leaves[0]) if leaves else 0
        slots = self.ledger.slots_of(leaves)
        self._leaves.update(dict.fromkeys(slots))
        if any(type(p) is torch.nn.Parameter and not slot.received for slot, p in slots.items()):
            self.wrappers.search()

    def end_backward(self, reader: graph.LossReader, failed: bool) -> None:
        backward = self.running
        assert backward is not None
        self.running, self._last = None, backward
        backward.terms = reader.close()
        self.ledger.add(backward, list(self._leaves))
        if failed:  # giving up the window is then right
            for each in self.ledger.waiting():
                each.read = True
        self._resume()

    # Clips and the loss scale.

    def mark_scaled(self, scaler: Any, outputs: Any) -> None:
        for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
            if torch.is_tensor(output) and output.grad_fn is not None and scaler.is_enabled():
                output.grad_fn.metadata[graph.SCALE_KEY] = scaler.get_scale()  # type: ignore[index]

    def begin_change(self) -> None:
        """Before a known call that reads the gradients and may change them."""
        self._pause()
        self.ledger.catch_up()
        for backward in self.ledger.waiting():
            backward.read = True

    def end_unscale(self, optimizer: Any) -> None:
        self.ledger.accept()
        for slot in self.ledger.slots_of(parameters_of(optimizer)):
            slot.scale = 1.0

    def begin_clip(self, parameters: Sequence[torch.Tensor], limit: Any) -> Clip:
        slots = self.ledger.slots_of(parameters)
        self.begin_change()
        clip = Clip(here().where, float(limit), None, self._last)
        if self._measures_clips:
            norms = gradient_norms(slots)
            clip.tensor_norms = {slot: norm / slot.scale for slot, norm in norms.items()}
        return clip

    def end_clip(self, clip: Clip, parameters: Sequence[torch.Tensor], norm: Any) -> None:
        slots = list(self.ledger.slots_of(parameters))
        clip.changed = bool(self.ledger.accept())
        clip.norm = float(local(norm.detach())) if torch.is_tensor(norm) else None
        if clip.limit >= _NO_LIMIT * max((slot.scale for slot in slots), default=1.0):
            return
        self._notify("after_clip", clip, slots)
        for slot in slots:
            if slot.stamp is not None:
                slot.clips = [*slot.clips[1 - LONGEST_WINDOW :], (clip, slot.scale)]

    # The step.

    def begin_step(self, optimizer: Any, has_closure: bool) -> None:
        self._pause()
        self._open[optimizer] = self.steps, None
        self._notify("before_step", optimizer)
        if has_closure or _wraps_another(optimizer):
            self.begin_change()  # it may use what is there, as SAM does, before the closure runs
        if not has_closure:
            self.take_gradients(optimizer)

    def take_gradients(self, optimizer: Any) -> None:
        """The gradients are as the optimizer will use them. A closure may get here many times."""
        self._pause()
        if optimizer not in self._open or _wraps_another(optimizer):
            return
        steps, earlier = self._open[optimizer]
        slots = self.ledger.slots_of(parameters_of(optimizer))
        if self.running is None:
            self.ledger.catch_up()
        else:  # it steps inside the backward pass
            self.running.read = True
        if earlier is not None:  # a line search has used each evaluation before this one
            for backward in (each for slot in slots for each in slot.cleared):
                backward.read = True
        self._open[optimizer] = steps, gradient_norms(slots)

    def end_step(self, optimizer: Any) -> None:
        """Of steps within steps, as in a wrapper or under ``super()``, the innermost counts."""
        steps, norms = self._open.pop(optimizer, (None, None))
        if steps == self.steps and norms is not None:
            self._finish(optimizer, norms, _has_skipped(optimizer))

    def skip_step(self, optimizer: Any) -> None:
        """A ``GradScaler`` has not called the optimizer."""
        slots = self.ledger.slots_of(parameters_of(optimizer))
        self.begin_change()
        self._finish(optimizer, gradient_norms(slots), skipped=True)

    def _finish(self, optimizer: Any, norms: dict[Slot, float], skipped: bool) -> None:
        self.steps += 1
        slots = self.ledger.slots_of(parameters_of(optimizer))
        has_own_pass = self._last is not None and self._last.steps_before == self.steps - 1
        is_new = has_own_pass and optimizer not in self._stepped
        self._stepped.add(optimizer)
        update = self.counter.count(list(slots.values()), skipped, is_new)
        step = Step(optimizer, here().where, update, slots, norms, list(self.ledger), skipped)
        self._notify("after_step", step)
        self.ledger.spend(step, self._passes)
        if self.running is None:
            self.ledger.accept()
            self._resume()

    # The probe is on while the program runs its own code.

    def _pause(self) -> None:
        self._probe.disarm()
        for backward in self._waiting:
            backward.read |= self._probe.read
            backward.cleared_at = self._probe.cleared_at or backward.cleared_at
        self._waiting = set()

    def _resume(self) -> None:
        self._pause()
        self._waiting = self.ledger.waiting()
        if self._waiting:
            self._probe.arm()


def _wraps_another(optimizer: Any) -> bool:
    return any(isinstance(item, torch.optim.Optimizer) for item in vars(optimizer).values())


def _has_skipped(optimizer: Any) -> bool:
    if isinstance(optimizer, FactorTaker) and optimizer.report is not None:
        return optimizer.report.skipped
    return bool(getattr(optimizer, "found_inf", False))  # a scaler's word to a fused optimizer
