"""The gradients that the Trainer has accumulated and unscaled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradgate._core.arrays import ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.pending import Unscale
from gradgate._core.report import Report, report_of
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gradients.collect import collect, grads_of
from gradgate.transformers._own_clip import add_own_clip


class Dropped(NamedTuple):
    """What was left out of a window."""

    positions: Sequence[int] = ()
    everywhere: int = 0
    """How many micro-batches that makes on all ranks."""
    share_kept: float = 1.0


class TrainerSums(Sums):
    """Each of ``losses`` is a micro-batch's share of this rank's loss."""

    def __init__(
        self,
        parts: Parts,
        accelerator: Any,
        losses: Sequence[torch.Tensor],
        dropped: Dropped,
        own_limit: float,
    ) -> None:
        parameters = parts.parameters
        super().__init__(parameters.names, parameters.tensors, grads_of(parameters.tensors))
        self.gradients = collect(self.parameters, self.grads, parameters.model)
        self._dropped, self.drops = dropped, dropped.everywhere
        self._own_limit, self._outside = own_limit, set(parameters.outside.values())
        shares = torch.stack(list(losses))
        kept = shares.nan_to_num(0.0, 0.0, 0.0) if dropped.positions else shares
        self._shares = self.questions.ask(shares)
        self._loss = self.questions.ask(accelerator.reduce(kept.sum(), "mean"))
        self._loss_scale = self.questions.ask(parts.scale.current())

    def unscale(self, backend: ArrayBackend) -> Unscale | None:
        if (kept := self._dropped.share_kept) == 1:
            return None
        limits = backend.constant(
            tuple(1.0 if g is None else torch.finfo(g.dtype).max for g in self.grads)
        )
        nothing_left = backend.full((), not kept, backend.xp.bool)
        return Unscale(backend.full((), 1 / (kept or 1)), limits, limits, nothing_left)

    def report(self, outcome: Outcome) -> Report:
        kept, scale = self._dropped.share_kept, self._loss_scale.value
        record = outcome.record(overflowed=not kept)
        if self._own_limit:
            add_own_clip(record, self._own_limit, self._outside)
        record.dropped = tuple(self._dropped.positions)
        record.add_losses(
            float(self._loss.value) / kept if kept else None, self._shares.value.tolist()
        )
        record.loss_scale = None if scale is None else float(scale)
        return report_of(record)
