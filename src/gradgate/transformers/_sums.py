"""The gradients that the Trainer has accumulated and unscaled."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from gradgate._core.arrays import NUMPY, ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.pending import Unscale
from gradgate._core.report import Report, report_of
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gradients.collect import collect, grads_of
from gradgate.torch._kernels.arrays import to_backend
from gradgate.transformers._own_clip import add_own_clip


class TrainerTotals(NamedTuple):
    """A window's figures over all ranks."""

    loss: Any
    share: Any
    """How many times the true mean the loss and the gradients are. It is 0 if nothing counts."""
    drops: Any
    corrections: Any
    """How many losses were given another share than the Trainer would have given them."""


class ClosedWindow(NamedTuple):
    """``losses`` and ``dropped`` are this rank's."""

    losses: torch.Tensor
    dropped: tuple[int, ...]
    totals: torch.Tensor
    spread: torch.Tensor
    ranks: int
    may_scale: bool
    """False if the share is known to be 1, or else 0."""

    def missing_loss(self) -> torch.Tensor:
        """What this rank's losses lack to add up to their part of the true mean."""
        share = TrainerTotals._make(self.totals).share
        factor: torch.Tensor = 1 / share.where(share > 0, 1.0)
        return self.losses.nan_to_num(0.0, 0.0, 0.0).sum() * (factor - 1)


class TrainerSums(Sums):
    def __init__(self, parts: Parts, window: ClosedWindow, own_limit: float) -> None:
        parameters = parts.parameters
        super().__init__(parameters.names, parameters.tensors, grads_of(parameters.tensors))
        self.gradients = collect(self.parameters, self.grads, parameters.model)
        self._window = window
        self._own_limit, self._outside = own_limit, set(parameters.outside.values())
        self._losses = self.questions.ask(window.losses)
        self._totals = self.questions.ask(window.totals)
        self.spread = self.questions.ask(window.spread)
        self._loss_scale = self.questions.ask(parts.scale.current())
        self.is_corrected = False
        """Whether the Trainer alone would have weighed them otherwise. ``report`` sets it."""

    def unscale(self, backend: ArrayBackend) -> Unscale | None:
        values = self._totals.value
        totals = TrainerTotals._make(values if backend is NUMPY else to_backend(backend, values))
        if backend is NUMPY and totals.share == 1:
            return None
        limits = backend.constant(
            tuple(1.0 if g is None else torch.finfo(g.dtype).max for g in self.grads)
        )
        is_empty = totals.share == 0
        factor = 1 / backend.ones_where(is_empty, backend.array(totals.share))
        return Unscale(factor, limits, limits, is_empty)

    def loss(self) -> float:
        totals = TrainerTotals._make(map(float, self._totals.value))
        return totals.loss / totals.share if totals.share else math.nan

    def report(self, outcome: Outcome) -> Report:
        totals, scale = TrainerTotals._make(map(float, self._totals.value)), self._loss_scale.value
        self.drops, self.is_corrected = round(totals.drops), totals.corrections > 0
        self.lost = self.drops / (len(self._window.losses) * self._window.ranks)
        nothing = not totals.share
        record = outcome.record(empty=nothing and not self.drops, overflowed=nothing)
        if self._own_limit:
            add_own_clip(record, self._own_limit, self._outside)
        record.dropped, losses = self._window.dropped, self._losses.value.tolist()
        if totals.share:
            record.add_losses(totals.loss / totals.share, losses)
        else:
            record.add_losses(math.nan, [math.nan] * len(losses))
        record.loss_scale = None if scale is None else float(scale)
        return report_of(record)
