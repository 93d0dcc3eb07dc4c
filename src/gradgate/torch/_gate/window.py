"""What is known of the micro-batches of one update: their weights and their losses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from gradgate._core.windows import WindowPolicy
from gradgate.torch._gate.counting import ALIKE, ZERO, Basis, Count
from gradgate.torch._gate.losses import loss_value
from gradgate.torch._gate.metrics import Metrics, MetricTerm
from gradgate.torch._gate.weighting import Weighting, Weights, sorted_keys


class LossTerm(NamedTuple):
    """One loss of one micro-batch, if it has any weight."""

    position: int
    column: int
    """Which of several losses it is, in the sorted order of their names."""
    weight: float
    loss: float | torch.Tensor


class Verdict(Enum):
    """What one rank has found of its passes. All ranks learn it when the window closes."""

    SOUND = auto()
    FAILED = auto()
    """A pass has raised."""
    RAISED = auto()
    """A NaN has set off an error in ``loss_of``, and that batch has been left out."""
    UNPROVEN = auto()
    """They were a rerun, and must be run once more to show that reruns can be trusted."""
    INCOMPLETE = auto()
    """They were a rerun, for which a tensor could not be restored."""
    UNREPEATABLE = auto()
    """They were a rerun, and a good batch gave another loss than before."""


@dataclass
class Window:
    policy: WindowPolicy
    weighting: Weighting
    basis: Basis
    scale: torch.Tensor | None
    """The loss scale when the window opened, which holds for all of it."""
    weights: list[float] = field(default_factory=list)
    """For each backward pass, that of its first loss."""
    terms: list[LossTerm] = field(default_factory=list)
    metrics: list[MetricTerm] = field(default_factory=list)
    dropped: dict[int, bool] = field(default_factory=dict)
    """The positions that are left out, and for each whether its loss was not finite."""
    keys: list[Any] | None = None
    """The names of the losses, if this rank has seen any."""
    columns: int = 1
    """The number of losses, which a rank with no batch learns from the others."""
    some_idle: bool = False
    """Whether any rank has made no pass, and must be told the names of the losses."""
    verdict: Verdict = Verdict.SOUND

    # Where the weights are read off the losses.
    form: int = 0
    """That of all its losses so far, or ``ALIKE`` once they are known to differ."""
    batches: float = 0.0
    """Those that have any weight. A piece of a batch counts as its share of the rows."""
    unit: float = 1.0
    """The weight of each further batch, once they count alike."""
    excess: torch.Tensor | None = None
    """On a device: by how much the true weights exceed ``weights``, which are then estimates."""

    everywhere: float = 0.0
    """Under a budget, its weight on all ranks."""
    idle: int = 0
    """The passes in a row that have not added to that."""
    awaits_step: bool = False
    """Whether ``step`` has yet to be called for the last micro-batch."""
    is_due: bool = False
    """Whether that call makes an update."""
    is_full: bool = False
    is_agreed: bool = False
    """Whether all ranks have said that they close their windows."""
    all_flush: bool = False
    """Whether all have done so by ``flush``. If not, some have more micro-batches to come."""

    @property
    def is_weighted(self) -> bool:
        return self.basis is Basis.GIVEN

    def weigh(self, count: Count, batches: float) -> tuple[float, torch.Tensor | None]:
        """The weight of a pass over so many batches, and the factor to its true weight."""
        if count.form == ZERO and self.form not in (ALIKE, ZERO):
            return 0.0, None
        if self.form in (ALIKE, ZERO) and count.size:
            return batches * self.unit, None if count.ratio is None else count.ratio.sign()
        return count.size, count.ratio

    def note_losses(
        self,
        losses: Mapping[Any, torch.Tensor],
        weights: Weights,
        position: int | None,
        ratio: torch.Tensor | None,
    ) -> list[Any]:
        """Returns the values of those that have any weight."""
        values = []
        for column, key in enumerate(sorted_keys(losses) if len(losses) > 1 else losses):
            value = loss_value(losses[key], is_needed=bool(weights[key]))
            if weights[key]:
                if ratio is not None:  # a mean of nothing is NaN
                    value = torch.where(ratio > 0, value * ratio, 0.0)
                self.terms.append(LossTerm(position or 0, column, weights[key], value))
                values.append(value)
        if ratio is not None:
            excess = (ratio - 1) * next(iter(weights.values()))
            self.excess = excess if self.excess is None else self.excess + excess
        self.keys, self.columns = self.keys or list(losses), max(self.columns, len(losses))
        return values

    def note_metrics(self, metrics: Metrics, ratio: torch.Tensor | None) -> None:
        """Those of the last pass."""
        if self.weights[-1]:
            index, factor = len(self.weights) - 1, 1.0 if ratio is None else ratio
            self.metrics += [MetricTerm(name, index, x, factor) for name, x in metrics.items()]

    def note_pass(self, weight: float, is_last: bool, everywhere: float) -> None:
        """``everywhere`` is the window's weight on all ranks, with this micro-batch."""
        self.weights.append(weight)
        self.idle = self.idle + 1 if everywhere <= self.everywhere else 0
        self.everywhere = everywhere
        self.is_full = self.policy._is_full(len(self.weights), everywhere, self.idle)
        self.is_due, self.awaits_step = is_last or self.is_full, True

    def count_by(self, form: int, basis: Basis) -> None:
        """For the first loss that has a count. Any before it were 0, and so are the sums."""
        self.form, self.basis, self.batches, self.terms = form, basis, 0.0, []
        self.weights = [0.0] * len(self.weights)

    def count_alike(self, may_rescale: bool) -> None:
        """From now on each batch has the mean weight of those so far. This may wait.

        If the window ``may_rescale``, that weight is made 1. The sums stay as they are, since only
        a weight over the divisor is in them.
        """
        estimate = math.fsum(self.weights)
        total = estimate + (0.0 if self.excess is None else self.excess.item())
        self.form, self.basis = ALIKE, Basis.BATCHES
        self.unit = total / self.batches if total else 1.0
        if may_rescale and total:
            factor, self.unit = 1 / self.unit, 1.0
            self.weighting.divisor *= factor
            self.weights = [weight * factor for weight in self.weights]
            self.terms = [term._replace(weight=term.weight * factor) for term in self.terms]
            self.excess = None if self.excess is None else self.excess * factor
