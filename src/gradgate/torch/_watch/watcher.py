"""From PyTorch's calls to events: backward passes, clips, loss scaling and optimizer steps."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradgate.torch._gate.stepper import FactorTaker
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._guards.coverage import parameters_of
from gradgate.torch._watch import graph, private
from gradgate.torch._watch.by_hand import UpdatesByHand
from gradgate.torch._watch.events import (
    Backward,
    Clip,
    Listener,
    SeenDecision,
    Slot,
    Step,
    gradient_norms,
)
from gradgate.torch._watch.ledger import LONGEST_WINDOW, Ledger
from gradgate.torch._watch.loaders import Loaders
from gradgate.torch._watch.places import here
from gradgate.torch._watch.probe import Probe
from gradgate.torch._watch.ranks import Job, Wrappers
from gradgate.torch._watch.updates import UpdateCounter

_MOST_TRACES = 6
_NO_LIMIT = 1e6
"""A clip to this or more is a way to measure the norm."""


class Watcher:
    """Keeps the ledger, and tells the listener of each event."""

    def __init__(self, listener: Listener, measures_clips: bool, launcher: str) -> None:
        self.ledger, self.counter, self.wrappers = Ledger(), UpdateCounter(), Wrappers()
        self.job, self.by_hand, self._loaders = Job(launcher), UpdatesByHand(), Loaders()
        self.notify, self._measures_clips = listener.hear, measures_clips
        self._is_tracing, self._traces = False, 0
        self._made_after: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._probe = Probe()
        self._waiting: set[Backward] = set()
        self._passes = self.steps = 0
        self._last: Backward | None = None
        self.running: Backward | None = None
        self._leaves: dict[Slot, None] = {}
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._optimizers = 0
        # For each optimizer that is inside its step: the steps finished before, and the norms.
        self._open: weakref.WeakKeyDictionary[Any, tuple[int, dict[Slot, float] | None]]
        self._open = weakref.WeakKeyDictionary()

    @property
    def has_trained(self) -> bool:
        return bool(self._passes or self.steps)

    def close(self) -> None:
        self._probe.disarm()
        self.ledger.close()
        self._stop_tracing()
        # Python 3.11 can crash if an object dies while many weak references to it are garbage.
        for known in (self._numbers, self._made_after, self._open):
            known.clear()

    def has_stepped(self, optimizer: Any) -> bool:
        return optimizer in self._numbers

    # The forward pass and its data.

    def note_indices(self, iterator: Any, indices: Any) -> None:
        self._loaders.note_indices(iterator, indices)

    def note_batch(self, iterator: Any, batch: Any) -> None:
        self.notify("after_batch", self._loaders.note_batch(iterator), batch)

    def trace_forward(self) -> None:
        """Until the next backward pass, each node keeps the stack that made it. That is slow."""
        if self._traces < _MOST_TRACES and not torch.is_anomaly_enabled():
            self._traces += 1
            torch.set_anomaly_enabled(True, False)
            self._is_tracing = True

    def _stop_tracing(self) -> None:
        if self._is_tracing and not torch.is_anomaly_check_nan_enabled():
            torch.set_anomaly_enabled(False)
        self._is_tracing = False

    # The backward pass.

    def begin_backward(
        self, roots: Sequence[torch.Tensor], seeds: Any, guard: Callable[..., Any]
    ) -> graph.LossReader:
        self._pause()
        self._stop_tracing()
        self.job.join()
        self._passes += 1
        backward = Backward(here(), number=self._passes, steps_before=self.steps)
        self.running, self._leaves = backward, {}
        backward.epoch, backward.batches_before = self._loaders.latest, self._loaders.batches
        nodes, leaves = self.add_leaves(roots)
        self.ledger.catch_up()
        if not self.steps and self.by_hand.before_pass(leaves):
            self.notify("after_update_by_hand", self.by_hand.updates)
        backward.unsynced = self.wrappers.any_unsynced()
        seed = _seed_of(seeds) if backward.place.in_gate else 1.0
        hookable = 0 < seed < math.inf and not private.compiles_backward()
        reader = graph.LossReader(roots if hookable else [], guard, seed)
        backward.scale = reader.scale
        if all(root.numel() == 1 for root in roots):
            backward.loss = sum(float(local(root.detach()).real) for root in roots) / reader.scale
        is_finite = backward.loss is not None and math.isfinite(backward.loss)
        backward.read = backward.place.in_gate or not is_finite
        self.notify("before_backward", backward, nodes)
        return reader

    def add_leaves(self, roots: Sequence[torch.Tensor]) -> tuple[list[Any], list[torch.Tensor]]:
        """Also for a pass within a pass, as under reentrant checkpointing."""
        backward = self.running
        assert backward is not None
        nodes, leaves, hooked = graph.walk(roots)
        if not self._leaves:
            plain = all(type(p) is torch.nn.Parameter and not private.has_hooks(p) for p in leaves)
            backward.opaque = hooked or not plain
            backward.nearest = id(leaves[0]) if leaves else 0
        slots = self.ledger.slots_of(leaves)
        self._leaves.update(dict.fromkeys(slots))
        if any(type(p) is torch.nn.Parameter and not slot.received for slot, p in slots.items()):
            self.wrappers.search()
        return nodes, leaves

    def end_backward(self, reader: graph.LossReader, failed: bool) -> None:
        backward = self.running
        assert backward is not None
        self.running, self._last = None, backward
        backward.terms, backward.factor = reader.close(), reader.factor
        backward.is_divided = reader.is_divided
        self.ledger.add(backward, list(self._leaves))
        if failed:  # giving up the window is then right
            for each in self.ledger.waiting():
                each.read = True
        else:
            self.notify("after_backward", backward, list(self._leaves))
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
        self.notify("before_clip", slots)
        clip = Clip(here().where, float(limit), None, self._last)
        if self._measures_clips:
            norms = gradient_norms(slots)
            clip.tensor_norms = {slot: norm / slot.scale for slot, norm in norms.items()}
        return clip

    def end_clip(self, clip: Clip, parameters: Sequence[torch.Tensor], norm: Any) -> None:
        slots = list(self.ledger.slots_of(parameters))
        clip.changed = bool(self.ledger.accept())
        clip.norm = float(local(norm.detach())) if torch.is_tensor(norm) else None
        clip.is_by_value = norm is None
        if clip.limit >= _NO_LIMIT * max((slot.scale for slot in slots), default=1.0):
            return
        self.notify("after_clip", clip, slots)
        for slot in slots:
            if slot.stamp is not None:
                slot.clips = [*slot.clips[1 - LONGEST_WINDOW :], (clip, slot.scale)]
                slot.edited_after_clip = False

    # A gate's update, which may call an optimizer once, in pieces, or not at all.

    def begin_decision(self, sums: Any) -> None:
        self.begin_change()
        self.notify("before_decision", sums)

    def begin_gate_step(self, optimizers: Sequence[Any], decision: SeenDecision) -> None:
        self._pause()
        self.job.join()
        self.ledger.accept()
        for optimizer in () if decision.report.skipped else optimizers:
            self.notify("before_step", optimizer)
            self.notify("at_gradients", optimizer, self.ledger.slots_of(parameters_of(optimizer)))

    def end_gate_step(self, optimizers: Sequence[Any], decision: SeenDecision) -> None:
        for optimizer in optimizers:
            slots = self.ledger.slots_of(parameters_of(optimizer)).items()
            norms = {slot: decision.norms[id(p)] for slot, p in slots if id(p) in decision.norms}
            self._finish(optimizer, norms, decision.report.skipped, decision)

    # The step.

    def note_optimizer(self, optimizer: Any) -> None:
        self._made_after[optimizer] = self._passes
        self.notify("after_optimizer", optimizer)

    def begin_step(self, optimizer: Any, has_closure: bool) -> None:
        self._pause()
        self._open[optimizer] = self.steps, None
        self.job.join()
        self.notify("before_step", optimizer)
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
        self.notify("at_gradients", optimizer, slots)
        self._open[optimizer] = steps, gradient_norms(slots)

    def end_step(self, optimizer: Any) -> None:
        """Of steps within steps, as in a wrapper or under ``super()``, the innermost counts."""
        steps, norms = self._open.pop(optimizer, (None, None))
        if steps == self.steps and norms is not None:
            decision = _own_decision(optimizer)
            # A GradScaler sets found_inf to tell a fused optimizer to skip.
            skipped = decision.report.skipped if decision else getattr(optimizer, "found_inf", 0)
            self._finish(optimizer, norms, bool(skipped), decision)

    def skip_step(self, optimizer: Any) -> None:
        """A ``GradScaler`` has not called the optimizer."""
        slots = self.ledger.slots_of(parameters_of(optimizer))
        self.begin_change()
        self._finish(optimizer, gradient_norms(slots), skipped=True)

    def _finish(
        self,
        optimizer: Any,
        norms: dict[Slot, float],
        skipped: bool,
        decision: SeenDecision | None = None,
    ) -> None:
        self.steps += 1
        slots = self.ledger.slots_of(parameters_of(optimizer))
        has_own_pass = self._last is not None and self._last.steps_before == self.steps - 1
        is_new = has_own_pass and optimizer not in self._numbers
        number = self._numbers.setdefault(optimizer, self._optimizers)
        self._optimizers = max(self._optimizers, number + 1)
        update = self.counter.count(list(slots.values()), skipped, is_new)
        step = Step(optimizer, here().where, update, slots, norms, list(self.ledger), skipped)
        step.decision, step.made_after = decision, self._made_after.get(optimizer, 0)
        step.optimizer_number, step.last = number, self._last
        if decision is not None and decision.weights is not None:
            _weigh(step.window, decision.weights)
        self.notify("after_skip" if skipped else "after_step", step)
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


def _own_decision(optimizer: Any) -> SeenDecision | None:
    if isinstance(optimizer, FactorTaker) and optimizer.report is not None:
        return SeenDecision(optimizer.report, optimizer._engine.rules)
    return None


def _seed_of(seeds: Any) -> float:
    """The seed of a gate's pass, or 0 if several losses each have one."""
    return float(local(seeds.detach())) if torch.is_tensor(seeds) else 0.0


def _weigh(window: Sequence[Backward], weights: Sequence[float]) -> None:
    """Give a gate's passes the shares that they have in the end. Its seeds were only guesses."""
    for place, backward in enumerate(window):
        if backward.place.in_gate and not backward.used_by:
            if len(window) == len(weights):
                weight = weights[place]
                backward.factor *= weight
                backward.terms = [t._replace(share=t.share * weight) for t in backward.terms]
            else:
                backward.terms = []
