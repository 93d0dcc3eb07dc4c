"""What the watcher sees a loop do, and the interface of the checks that judge it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from gradgate.torch._check.findings import Finding, counted, short
from gradgate.torch._check.places import Place
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.dispatch import kernels_for

SAME_SHARE = 0.01
"""The relative difference of two shares that rounding to 16 bits can explain."""


class Term(NamedTuple):
    """One reduction in a loss."""

    kind: str
    """The name of its operator."""
    named: bool
    """Whether it is one of PyTorch's losses, and not a bare ``mean`` or ``sum``."""
    targets: int
    share: float
    """The sum of their weights in the gradient, less the loss scale: 1/4 for ``mean / 4``."""

    @property
    def divisor(self) -> int | None:
        """The whole number above 1 by which its mean was divided, if any."""
        divisor = round(1 / self.share) if 1e-6 < self.share < 1 else 1
        return divisor if divisor > 1 and abs(divisor * self.share - 1) < SAME_SHARE / 2 else None


@dataclass(eq=False)
class Backward:
    """One backward pass."""

    place: Place
    terms: list[Term] = field(default_factory=list)
    loss: float | None = None
    scale: float = 1.0
    """That of the ``GradScaler`` which scaled the loss."""
    unsynced: bool = False
    """Whether it ran under ``no_sync``, and so is surely one of several micro-batches."""
    nearest: int = 0
    """The ``id`` of the parameter that is nearest to the loss."""
    number: int = 0
    steps_before: int = 0
    used_by: dict[int, int] = field(default_factory=dict)
    """The ``id`` of each optimizer that stepped on it, with the number of passes made by then."""
    read: bool = False
    """Whether the program may have put it to another use than a step."""
    opaque: bool = False
    """Whether it may have been for a hook or an input's gradient, whose use cannot be seen."""
    cleared_at: str | None = None


@dataclass(eq=False)
class Clip:
    """One call of a clipping function."""

    where: str
    limit: float
    norm: float | None
    """What it measured, if it is a clip by norm."""
    after: Backward | None
    """The last pass before it."""
    changed: bool = False
    tensor_norms: dict[Slot, float] = field(default_factory=dict)
    """Unscaled and from before the clip. Only a log has them measured."""


class Slot:
    """One parameter's ``.grad``, and how it came to hold what it does."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter: Callable[[], torch.Tensor | None] = weakref.ref(parameter)
        self.stamp: tuple[int, int] | None = None
        """The gradient's ``id`` and version at the last look, if there was a gradient."""
        self.sample = b""
        """Some of its elements in float64, or else its extremes, or nothing if it is all zero."""
        self.passes: list[Backward] = []
        """Those that are summed in it."""
        self.cleared: list[Backward] = []
        """Those that were wiped from it since its last step, and that it had not stepped on."""
        self.clips: list[tuple[Clip, float]] = []
        """Since its last step, each with the loss scale that it had then."""
        self.scale = 1.0
        self.edited = False
        """Whether the program has changed it by hand since its last step."""
        self.reweighted = False
        """Whether it did so between two passes, as for a running mean."""
        self.received = 0
        """The passes that have ever reached it."""
        self.stepped_at: str | None = None
        self.stepped_after = 0
        """The number of passes made by its optimizer's last step."""
        self.was_clipped: bool | None = None
        """At that step; None if there was nothing to clip."""

    @property
    def fresh(self) -> list[Backward]:
        """The passes that have come since its last step."""
        return [each for each in self.passes if each.number > self.stepped_after]


@dataclass(eq=False)
class Step:
    """One step of one optimizer. The slots are as the step found them."""

    optimizer: Any
    where: str
    update: int
    """Counted from 1. Optimizers that step in turn share a number."""
    slots: dict[Slot, torch.Tensor]
    """The optimizer's parameters."""
    norms: dict[Slot, float]
    """Of this rank's gradients, as they were stored."""
    others: Sequence[Slot]
    """All that are known, these included."""
    skipped: bool = False

    @cached_property
    def window(self) -> list[Backward]:
        """The passes that the optimizer is stepping on for the first time, in order."""
        key = id(self.optimizer)
        found = {each for slot in self.slots for each in slot.passes if key not in each.used_by}
        return sorted(found, key=lambda each: each.number)

    @property
    def edited(self) -> bool:
        return any(slot.edited for slot in self.slots)

    @property
    def reweighted(self) -> bool:
        return any(slot.reweighted for slot in self.slots)


class Check:
    """Judges the events for one code. A subclass overrides the calls that it needs."""

    code: ClassVar[str]

    def after_clip(self, clip: Clip, slots: Sequence[Slot]) -> None:
        """A clip has run on these, and is not yet noted in them."""

    def before_step(self, optimizer: Any) -> None:
        """No weight has changed yet."""

    def after_step(self, step: Step) -> None:
        """An optimizer has stepped. A skipped step does not come here."""

    def finding(self, updates: int) -> Finding | None:
        """The verdict at the end of a run of so many updates."""
        raise NotImplementedError

    def unchecked(self) -> str | None:
        """Why the run gave this check nothing, or not everything, to judge."""
        return None

    def _found(self, where: str, evidence: str, fix: str, with_gate: str) -> Finding:
        return Finding(self.code, f"{evidence}\nFix: {fix}\nWith a Gate: {with_gate}", where)


class Tally:
    """In how many updates a fault occurred, and at which lines."""

    def __init__(self) -> None:
        self.updates, self.first, self._last = 0, 0, -1
        self._places: dict[str, None] = {}

    def add(self, update: int, where: str) -> None:
        self.updates += update != self._last
        self.first, self._last = self.first or update, update
        self._places[where] = None

    def __bool__(self) -> bool:
        return bool(self.updates)

    @property
    def where(self) -> str:
        return next(iter(self._places))

    def of(self, updates: int) -> str:
        """Such as "in 3 of 20 updates"."""
        others = ", ".join(map(short, list(self._places)[1:4]))
        also = f" (also at {others})" if others else ""
        return f"in {self.updates:,} of {counted(max(updates, self.updates), 'update')}{also}"


@torch.no_grad()
def gradient_norms(slots: dict[Slot, torch.Tensor]) -> dict[Slot, float]:
    """The 2-norm of this rank's part of each gradient that there is."""
    grads = {slot: local(p.grad) for slot, p in slots.items() if p.grad is not None}
    if not grads:
        return {}
    kernels = kernels_for(list(grads.values()))
    with kernels.backend.quiet():
        return dict(zip(grads, kernels.measure(2).value.tolist(), strict=True))
