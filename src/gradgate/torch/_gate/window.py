"""The micro-batches of one update: their weights, their losses and their shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradgate._core import checks
from gradgate._core.record import Record
from gradgate._core.windows import WindowPolicy
from gradgate.torch._gradients.dtensors import whole
from gradgate.torch._kernels.arrays import backend_on

_MAX_EXPECTED, _MAX_EXPECTED_IN_FLOAT16 = 64, 8
"""A micro-batch is never divided by more than this many of its like, however long the window. One
that is flushed early would have underflowed for nothing. Unscaled float16 has the least room."""
_SHORTFALL, _EXCESS = 4, 2
"""The divisor is guessed anew if the weights are this many times smaller, or larger, than guessed.
A new guess in mid-window costs a pass over the sums."""


class Term(NamedTuple):
    """One loss of one micro-batch."""

    position: int
    column: int
    """Which of several losses it is, in the sorted order of their names."""
    weight: float
    loss: float | torch.Tensor


@dataclass
class Shares:
    """What a window has besides, if the gate holds its batches and knows their weights."""

    totals: list[float]
    """The weight of each loss over all ranks, or one for all losses."""
    keys: list[Any] | None
    review: Callable[[Record], None]
    """Sees the decision before it takes effect, and may raise to take it back."""
    commit: Callable[[], None]
    terms: list[Term] = field(default_factory=list)
    columns_elsewhere: int = 1
    some_idle: bool = False
    """Whether any rank has made no pass, and must be told the keys."""

    @property
    def columns(self) -> int:
        return max(len(self.keys or ()), len(self.totals), self.columns_elsewhere)


def loss_value(loss: torch.Tensor) -> float | torch.Tensor:
    """A number if reading it costs nothing, and else a copy on its device."""
    loss = whole(loss)
    if loss.is_cpu:
        return loss.item()
    return loss.detach().reshape(()).to(backend_on(loss.device).dtype, copy=True)


def checked_weight(weight: Any) -> float:
    if weight is None:
        return 1.0
    if isinstance(weight, torch.Tensor):
        if weight.numel() != 1:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}. Pass one number, such as mask.sum()."
            )
        weight = whole(weight).item()
    size = float(weight) if type(weight) is int else checks.number("weight", weight)
    if not 0 <= size < math.inf:
        raise ValueError(
            f"weight must be finite and 0 or more, not {size}. It is the number of things that the "
            "loss is a mean of."
        )
    return size


def check_options(options: Mapping[str, Any]) -> None:
    """Beforehand, since an error from the backward pass itself costs the window."""
    for name, value in options.items():
        if name not in ("inputs", "retain_graph", "create_graph"):
            raise TypeError(
                f"backward() has no option {name!r}. It takes weight, inputs, retain_graph and "
                "create_graph."
            )
        if isinstance(value, list | tuple) and not value:
            raise ValueError(f"{name}= is empty. Pass the parameters to get gradients, or None.")


@dataclass
class Window:
    """Each micro-batch is backpropagated as ``loss × weight / divisor × scale``.

    The divisor is a guess at the window's total weight, put right at the end. A good guess keeps
    the gradients at the size that a loss scale is tuned for, and an exact one saves a write pass.
    """

    policy: WindowPolicy
    expected: int
    """The micro-batches that the divisor allows for."""
    weighted: bool
    scale: torch.Tensor | None
    """The loss scale when the window opened, which holds for all of it."""
    divisor: float = 0.0
    weights: list[float] = field(default_factory=list)
    losses: list[float | torch.Tensor] = field(default_factory=list)
    awaits_step: bool = False
    """Whether ``step`` has yet to be called for the last micro-batch."""
    due: bool = False
    """Whether that call makes an update."""
    failed: bool = False
    """Whether a backward pass has failed on this rank, which the others learn at the end."""
    pinned: bool = False
    """Whether the divisor must stay, as FSDP has kept sums where they cannot be rescaled."""
    agreed: bool = False
    """Whether all ranks have said that they close their windows."""
    all_flush: bool = False
    """Whether all have done so by ``flush``. If not, some have more micro-batches to come."""
    decided: bool = False
    """Whether its decision stands."""
    dropped: list[int] = field(default_factory=list)
    dropped_losses: list[int] = field(default_factory=list)
    """Those of the dropped positions whose loss was not finite."""
    shares: Shares | None = None

    def __post_init__(self) -> None:
        self.total = sum(self.weights)
        self.full = self.due and self.policy._is_full(len(self.weights), math.inf)

    def admit(self, weighted: bool) -> None:
        if self.full:
            raise RuntimeError(
                f"The window of {len(self.weights)} is full. Call step() after each backward(), "
                "also after loading a state that was saved between the two, and add up the "
                "losses of one batch before passing them."
            )
        if weighted != self.weighted:
            raise ValueError(
                "This window has micro-batches both with and without weight=. Give it to all of "
                "them, or to none."
            )

    def divisor_for(self, weight: float, usual: float | None, sums_in_float16: bool) -> float:
        """The divisor that this rank would have, with a micro-batch of this weight added."""
        if not weight:
            return self.divisor
        if not self.divisor:
            usual = usual if usual and self.weighted and self.expected > 1 else weight
            fits = usual / _SHORTFALL <= weight <= usual * _EXCESS
            return self.expected * (usual if fits else weight)
        count, total = len(self.weights) + 1, self.total + weight
        # Only a sum in float16 overflows by growing beyond what was expected.
        batches = max(self.expected, count) if sums_in_float16 else self.expected
        needed = max(total / count * batches, weight)
        return needed if needed > _EXCESS * self.divisor else self.divisor

    def expect(self, weight: float, left: int | None, float16: bool) -> None:
        """Before the first micro-batch, which is to have this weight over all ranks."""
        limit = _MAX_EXPECTED_IN_FLOAT16 if float16 else _MAX_EXPECTED
        self.expected = math.ceil(min(self.policy._expected_batches(weight), left or limit, limit))

    def add(self, loss: torch.Tensor | None, weight: float, last: bool, everywhere: float) -> None:
        """``everywhere`` is the window's weight on all ranks, with this micro-batch."""
        loss = None if loss is None else whole(loss)  # on all ranks, as it may communicate
        self.weights.append(weight)
        self.losses.append(0.0 if loss is None or not weight else loss_value(loss))
        self.total += weight
        self.awaits_step = True
        self.full = self.policy._is_full(len(self.weights), everywhere)
        self.due = last or self.full

    def terms(self) -> list[Term]:
        if self.shares is not None:
            return self.shares.terms
        rows = zip(self.weights, self.losses, strict=True)
        return [Term(position, 0, weight, loss) for position, (weight, loss) in enumerate(rows)]
