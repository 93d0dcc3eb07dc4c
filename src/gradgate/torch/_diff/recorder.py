"""Sketching each update of one process: its gradients, its rates and its new weights."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from gradgate._core.arrays import NUMPY
from gradgate._diff.runs import Facts
from gradgate._diff.sketches import Floats, packed
from gradgate.torch._diff.tensors import Tensors, is_readable, sketch
from gradgate.torch._gate.sums import Sums
from gradgate.torch._guards.coverage import parameters_of
from gradgate.torch._private_ranks import is_flat_shard
from gradgate.torch._watch.events import Clip, Slot, Step

_OPTIONS = ("betas", "eps", "weight_decay", "momentum", "dampening", "alpha", "nesterov", "amsgrad")

Sketches = dict[int, Floats]
"""By the ``id`` of a parameter, or by the number of a piece."""


@dataclass
class Draft:
    """This rank's part of an update."""

    gradients: Sketches = field(default_factory=dict)
    clipped: Sketches = field(default_factory=dict)
    weights: Sketches = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)
    rows: list[Any] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)

    def stored(self) -> dict[str, Any]:
        sketches = {key: _packed(vars(self)[key]) for key in ("gradients", "clipped", "weights")}
        rates = {str(number): rate for number, rate in self.rates.items()}
        return {**sketches, "rates": rates, "rows": self.rows, "facts": asdict(self.facts)}


class Recorder:
    """Weights are read at the first backward pass after a step.

    So what a loop does to them by hand, such as a decay or a clamp, counts as part of its step.
    """

    def __init__(self) -> None:
        self.updates: list[Draft] = []
        self._tensors, self._start = Tensors(), Sketches()
        self._new: list[weakref.ref[Any]] = []
        """The optimizers that have been made since the last pass."""
        self._early: dict[int, tuple[torch.Tensor, Floats]] = {}
        """The first weights of parameters that have no name yet."""
        self._stepped: list[tuple[torch.Tensor, Draft]] = []
        self._before_clip: dict[Slot, Floats] = {}
        self._unclipped: dict[int, tuple[Slot, int, Floats]] = {}
        """For each parameter that was clipped: its slot, its passes by then, and its gradient."""
        self._sums: Sums | None = None
        self._summed, self._given = Sketches(), Sketches()
        self._rates: dict[int, float] = {}
        self._has_state = False

    def stored(self) -> dict[str, Any]:
        updates = [update.stored() for update in self.updates]
        return {"pieces": self._tensors.pieces, "start": _packed(self._start), "updates": updates}

    def note_optimizer(self, optimizer: Any) -> None:
        self._new.append(weakref.ref(optimizer))

    def before_backward(self) -> None:
        """FSDP1's parameters are not this rank's shards now, so they are read only at steps."""
        for parameter in (p for each in self._new for p in parameters_of(each())):
            is_wanted = is_readable(parameter) and not is_flat_shard(parameter)
            if is_wanted and id(parameter) not in self._early:
                self._early[id(parameter)] = parameter, _finite(sketch, parameter)[None]
        for parameter, update in self._stepped:
            if not is_flat_shard(parameter):
                update.weights |= self._weights(parameter)
        self._new, self._stepped = [], []

    # The gradients, at the earliest of a clip, a gate's decision and the step.

    def before_clip(self, slots: dict[Slot, torch.Tensor]) -> None:
        self._learn(p for p in slots.values() if p.grad is not None)
        self._before_clip = {
            slot: self._tensors.sketches(p, p.grad) / slot.scale
            for slot, p in slots.items()
            if p.grad is not None and self._from_before_clip(p) is None
        }

    def after_clip(self) -> None:
        """A call that only measures the norm does not come here."""
        for slot, sketches in self._before_clip.items():
            self._unclipped[id(slot.parameter())] = slot, slot.received, sketches

    def _from_before_clip(self, parameter: torch.Tensor) -> Floats | None:
        slot, received, sketches = self._unclipped.get(id(parameter), (None, 0, None))
        return sketches if slot is not None and slot.received == received else None

    def before_decision(self, sums: Sums) -> None:
        self._learn(sums.parameters)
        pairs = zip(sums.parameters, sums.grads, strict=True)
        self._summed = {id(p): self._tensors.sketches(p, g) for p, g in pairs if g is not None}
        self._sums = sums

    def at_gradients(self, optimizer: Any, slots: dict[Slot, torch.Tensor]) -> None:
        """Of a line search's evaluations, the first counts."""
        self._learn(slots.values())
        if any(id(p) in self._rates for p in slots.values()):
            return
        self._has_state = any(optimizer.state.values())
        for group in optimizer.param_groups:
            rate = group.get("lr")
            self._rates |= dict.fromkeys(map(id, group["params"]), float(rate or 0.0))
        factor, scale = 1.0, getattr(optimizer, "grad_scale", None)  # a fused step unscales
        if self._sums is not None and (unscale := self._sums.unscale(NUMPY)) is not None:
            factor = float(unscale.factor)
        for slot, p in slots.items():
            if id(p) in self._summed:
                given = self._summed[id(p)]
            elif p.grad is not None:
                given = self._tensors.sketches(p, p.grad)
                given = given / (slot.scale if scale is None else float(scale))
            else:
                continue
            unclipped = self._from_before_clip(p)
            self._given[id(p)] = (
                np.stack([given if unclipped is None else unclipped, given]) * factor
            )

    # The step.

    def after_step(self, step: Step, index: int) -> Draft:
        if index == len(self.updates):
            self.updates.append(Draft())
        update, kept = self.updates[index], 1.0
        if step.decision is not None and 0 < (report := step.decision.report).norm < math.inf:
            kept = report.norm_after / report.norm
        for parameter in step.slots.values():
            numbers = self._tensors.numbers(parameter)
            if (both := self._given.get(id(parameter))) is not None:
                for number, before, after in zip(numbers, *both, strict=True):
                    # Two optimizers may step one tensor.
                    update.gradients[number] = update.gradients.get(number, 0) + before
                    update.clipped[number] = update.clipped.get(number, 0) + after * kept
            update.rates |= dict.fromkeys(numbers, self._rates[id(parameter)])
            update.weights |= self._weights(parameter)
            self._stepped.append((parameter, update))
        _describe(step, update.facts)
        update.facts.has_state |= self._has_state
        self.forget(step)
        return update

    def forget(self, step: Step) -> None:
        for key in map(id, step.slots.values()):
            for table in (self._unclipped, self._summed, self._given, self._rates):
                table.pop(key, None)
        if not self._summed:
            self._sums = None

    def _learn(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in self._tensors.add(parameters):
            _, early = self._early.get(id(parameter), (None, None))
            self._start |= self._weights(parameter, early)

    def _weights(self, parameter: torch.Tensor, sketches: Floats | None = None) -> Sketches:
        if sketches is None:
            sketches = _finite(lambda values: self._tensors.sketches(parameter, values), parameter)
        return dict(zip(self._tensors.numbers(parameter), sketches, strict=True))


def _finite(sketcher: Any, weights: torch.Tensor) -> Floats:
    """A weight that is NaN or inf, as a mask's may be, must not hide the others."""
    found: Floats = sketcher(weights)
    return found if np.isfinite(found).all() else sketcher(weights.nan_to_num(0.0, 0.0, 0.0))


def _describe(step: Step, facts: Facts) -> None:
    optimizer, window = step.optimizer, step.window
    clips: Sequence[Clip] = [clip for slot in step.slots for clip, _ in slot.clips]
    named = [f"a clip to {clip.limit:g}" for clip in clips]
    named += map(repr, step.decision.rules) if step.decision else []
    facts.clips = sorted({*facts.clips, *named})
    facts.is_stale |= any(len(slot.passes) > len(slot.fresh) for slot in step.slots)
    facts.lost = max([facts.lost, *(len(slot.cleared) for slot in step.slots)])
    facts.passes = max(facts.passes, len(window))
    if not facts.targets:
        terms = [each.terms[0] for each in window if each.terms]
        terms = [term for term in terms if math.isfinite(term.share)]
        facts.targets, facts.shares = [t.targets for t in terms], [t.share for t in terms]
    options = {"optimizer": {type(optimizer).__name__}}
    for key in _OPTIONS:
        options[key] = {_shown(group[key]) for group in optimizer.param_groups if key in group}
    for key, values in options.items():
        if values:
            known = facts.settings[key].split(" or ") if key in facts.settings else []
            facts.settings[key] = " or ".join(sorted({*known, *values}))


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_shown, value))})"
    if isinstance(value, float | torch.Tensor) or type(value) is int:
        return f"{float(value):g}"
    return str(value) if value is None or isinstance(value, bool | str) else type(value).__name__


def _packed(sketches: Sketches) -> dict[str, str]:
    return {str(number): packed(each, "<f8") for number, each in sketches.items()}
