"""A window's weight and loss over all ranks, and the factor that makes its sums a mean."""

from __future__ import annotations

import math

import torch

from gradgate._core.engine import Outcome
from gradgate._core.record import Record
from gradgate.torch._kernels.arrays import backend_on, to_backend
from gradgate.torch._update.reduce import DataParallel
from gradgate.torch._update.window import Window


class WindowTotals:
    """Sums on the device, which are fetched together with the rules' outcome."""

    def __init__(self, window: Window, ranks: DataParallel) -> None:
        backend = backend_on(ranks.device)
        self._scale = None if window.scale is None else backend.array(window.scale)
        if all(isinstance(loss, float) for loss in window.losses):
            self._losses = backend.array(window.losses)
        else:
            self._losses = torch.stack([backend.array(x).reshape(()) for x in window.losses])
        batches, counted = len(window.weights), window.divisor > 0
        local = [
            math.fsum(window.weights),
            window.divisor,
            counted,
            batches,
            batches * window.weighted,
        ]
        loss = (self._losses * backend.array(window.weights)).sum()
        self._sums = ranks.sum(torch.cat([loss[None], backend.array(local)]))
        self.mean_weight: float | None = None
        self.mixed = False
        """Whether only some ranks gave weights. Known, as is the mean, once they are fetched."""

        # The ranks' gradients are averaged. Those with any weight all used the same divisor.
        _, weight, divisors, having, everywhere, weighted = self._sums
        factor = divisors / having * ranks.size / weight
        if self._scale is not None:
            factor = factor / self._scale
        # A factor beyond float32 (a collapsed scale) counts as the overflow that it would cause.
        usable = factor <= torch.finfo(torch.float32).max
        usable &= (weighted == 0) | (weighted == everywhere)
        self.factor = torch.where(usable, factor, math.inf)

    def fetch_record(self, outcome: Outcome) -> Record:
        extras = [self._sums, self._losses] + ([] if self._scale is None else [self._scale])
        outcome, (sums, losses, *scale) = outcome.fetch(
            *(to_backend(outcome.backend, x) for x in extras)
        )
        loss, weight, _, _, batches, weighted = sums.tolist()
        self.mixed = 0 < weighted < batches
        self.mean_weight = weight / batches if weighted else None
        record = outcome.record(weight=weight)
        record.add_losses(loss / weight if weight else None, losses.tolist())
        record.loss_scale = float(scale[0]) if scale else None
        if not weight:  # the factor was inf, which is what made the rules skip
            record.norm, record.norm_after, record.nonfinite, record.tensor_norms = 0.0, 0.0, (), {}
        return record
