"""What the watcher sees a loop do, and the interface of those who listen."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gradgate._core.report import Report
from gradgate._core.rule import Rule
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._watch.places import CodePlace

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
    where: str | None = None
    """The line that computed it, if its forward pass was traced."""

    @property
    def divisor(self) -> int | None:
        """The whole number above 1 by which its mean was divided, if any."""
        divisor = round(1 / self.share) if 1e-6 < self.share < 1 else 1
        return divisor if divisor > 1 and abs(divisor * self.share - 1) < SAME_SHARE / 2 else None


@dataclass(eq=False)
class LoaderRun:
    """One run through a ``DataLoader``."""

    dataset: int
    """Its ``id``."""
    rows: int
    """The dataset's length, or 0 if that is unknown."""
    shuffler: str | None
    """The class of its sampler, if that is meant to shuffle."""
    batch_size: int = 0
    first_rows: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Backward:
    """One backward pass."""

    place: CodePlace
    terms: list[Term] = field(default_factory=list)
    factor: float = 1.0
    """What the whole loss was multiplied by last, less the loss scale."""
    is_divided: bool = False
    """Whether it is one reduction, and that factor comes from a division."""
    loss: float | None = None
    epoch: LoaderRun | None = None
    """The epoch of the last batch that any loader gave before this pass."""
    batches_before: int = 0
    scale: float = 1.0
    """The loss scale, if a ``GradScaler`` scaled the loss."""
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
    is_by_value: bool = False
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
        """The passes that are summed in the gradient."""
        self.cleared: list[Backward] = []
        """The passes that were cleared since the last step, before any step used them."""
        self.clips: list[tuple[Clip, float]] = []
        """The clips since the last step, each with the gradient's loss scale at that time."""
        self.scale = 1.0
        self.edited = False
        """Whether the program has changed it by hand since its last step."""
        self.edited_after_clip = False
        self.reweighted = False
        """Whether it did so between two passes, as for a running mean."""
        self.received = 0
        """The passes that have ever reached it."""
        self.stepped_at: str | None = None
        self.stepped_after = 0
        """The number of passes made by its optimizer's last step."""
        self.was_clipped: bool | None = None
        """Whether the last step's gradient was clipped, or None if there was none."""

    @property
    def fresh(self) -> list[Backward]:
        """The passes that have come since its last step."""
        return [each for each in self.passes if each.number > self.stepped_after]


class SeenDecision(NamedTuple):
    """What a gate, a callback or one of gradgate's optimizers made of the gradients."""

    report: Report
    rules: Sequence[Rule]
    batches: int = 0
    """The window's micro-batches on this rank, under a gate or a callback."""
    weights: Sequence[float] | None = None
    """Under a gate, each one's share of the window's mean, times the number of ranks."""
    rounds: bool = False
    """Whether a gate or a callback sees to it that 16-bit weights take their updates."""
    norms: Mapping[int, float] = {}
    """What it measured of each parameter's true gradient, by ``id``."""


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
    """Of this rank's gradients, as they were stored. Under a gate, as it has measured them."""
    others: Sequence[Slot]
    """Every known slot, including this optimizer's."""
    skipped: bool = False
    decision: SeenDecision | None = None
    last: Backward | None = None
    """The latest pass, whether or not it has reached this optimizer."""
    optimizer_number: int = 0
    """From 0, in the order of their first steps. Unlike an ``id``, it is never used again."""
    made_after: int = 0
    """The number of backward passes before the optimizer was made."""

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


class Listener:
    """What a ``Watch`` tells of. A subclass overrides the calls that it needs.

    They come under ``no_grad``, except for the first four, which may also be on another thread.
    """

    def after_batch(self, epoch: LoaderRun, batch: Any) -> None:
        """A ``DataLoader`` has given a batch."""

    def before_mode(self, module: torch.nn.Module, training: bool) -> None:
        """The program is calling this module's ``train`` or ``eval``."""

    def before_wrapper(self, inputs: Any) -> None:
        """``DistributedDataParallel`` is called with these."""

    def after_optimizer(self, optimizer: Any) -> None:
        """The program has made an optimizer."""

    def before_backward(self, backward: Backward, nodes: Sequence[Any]) -> None:
        """With all nodes of its graph, nearest to the loss first. Its terms are not yet known."""

    def after_backward(self, backward: Backward, slots: Sequence[Slot]) -> None:
        """With the slots of its leaves."""

    def before_clip(self, slots: dict[Slot, torch.Tensor]) -> None:
        """A clipping function is about to run on these."""

    def after_clip(self, clip: Clip, slots: Sequence[Slot]) -> None:
        """A clip has run on these, and is not yet noted in them."""

    def before_decision(self, sums: Sums) -> None:
        """A gate or a callback is about to unscale and clip these."""

    def before_step(self, optimizer: Any) -> None:
        """No weight has changed yet. A closure has yet to run, and a wrapper comes here too."""

    def at_gradients(self, optimizer: Any, slots: dict[Slot, torch.Tensor]) -> None:
        """The gradients are as the optimizer will get them. A line search comes here many times."""

    def after_step(self, step: Step) -> None:
        """An optimizer has stepped."""

    def after_skip(self, step: Step) -> None:
        """A scaler, a gate or the optimizer itself has left a step out."""

    def after_update_by_hand(self, updates: int) -> None:
        """The loop has made an update, and no ``torch.optim.Optimizer`` has stepped."""

    def between_updates(self, updates: int) -> None:
        """``updates`` are done, and no step is under way. Raise here to end the program."""

    def hear(self, event: str, *arguments: Any) -> None:
        """Each call above but the last comes through here, by its name."""
        getattr(self, event)(*arguments)


@torch.no_grad()
def gradient_norms(slots: dict[Slot, torch.Tensor]) -> dict[Slot, float]:
    """The 2-norm of this rank's part of each gradient that there is."""
    grads = {slot: local(p.grad) for slot, p in slots.items() if p.grad is not None}
    if not grads:
        return {}
    kernels = kernels_for(list(grads.values()))
    with kernels.backend.quiet():
        return dict(zip(grads, kernels.measure(2).value.tolist(), strict=True))
