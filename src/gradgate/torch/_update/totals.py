"""A window's weight and loss over all ranks, and the factor that makes its sums a mean."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.record import Record
from gradgate.torch._kernels.arrays import backend_on, to_backend
from gradgate.torch._update.reduce import DataParallel
from gradgate.torch._update.update import Answer, Update
from gradgate.torch._update.window import Window

_FLOAT32_MAX = torch.finfo(torch.float32).max


class _Sums(NamedTuple):
    """Each of these is summed over the ranks."""

    weight: Any
    divisors: Any
    ranks_with_divisor: Any
    batches: Any
    weighted_batches: Any
    failed: Any


class WindowTotals:
    """What is on a device stays there, until the update's one wait fetches it."""

    def __init__(self, window: Window, ranks: DataParallel, update: Update) -> None:
        self._weights, self._ranks = window.weights, ranks.size
        self._scale = Answer(1.0) if window.scale is None else update.ask(window.scale)
        self._scaled = window.scale is not None
        self._losses = _losses(window, update)
        batches = len(window.weights)
        sums = _Sums(
            math.fsum(window.weights),
            window.divisor,
            window.divisor > 0,
            batches,
            batches * window.weighted,
            window.failed,
        )
        self._sums, self._loss = Answer(np.array(sums, np.float64)), None
        if ranks.groups:
            backend = backend_on(ranks.device)
            loss = backend.array(self._losses.value) @ backend.array(window.weights)
            both = ranks.sum(torch.cat([loss[None], backend.array(list(sums))]))
            self._loss, self._sums = update.ask(both[0]), update.ask(both[1:])

    def factor(self, backend: ArrayBackend) -> Array:
        """What makes the sums the true mean; inf, which makes the rules skip, if nothing does."""
        sums, scale = (_moved(answer.value, backend) for answer in (self._sums, self._scale))
        weight, divisors, having, batches, weighted, failed = _Sums(*sums)
        # The ranks' gradients are averaged, and all were divided by the same number.
        factor = divisors / having * self._ranks / weight / scale
        # A factor beyond float32 (a collapsed scale) counts as the overflow that it would cause.
        usable = (
            (factor <= _FLOAT32_MAX) & (failed == 0) & ((weighted == 0) | (weighted == batches))
        )
        return backend.xp.where(usable, factor, math.inf)

    @property
    def fetched(self) -> _Sums:
        return _Sums(*self._sums.value.tolist())

    def record(self, outcome: Outcome) -> Record:
        sums, losses = self.fetched, self._losses.value.tolist()
        record = outcome.record(weight=sums.weight, failed=bool(sums.failed))
        if self._loss is None:
            loss = sum(each * weight for each, weight in zip(losses, self._weights, strict=True))
        else:
            loss = float(self._loss.value)
        record.add_losses(loss / sums.weight if sums.weight else None, losses)
        record.loss_scale = float(self._scale.value) if self._scaled else None
        if record.reason in ("empty", "failed"):  # the rules saw only a factor of inf
            record.norm, record.norm_after, record.nonfinite, record.tensor_norms = 0.0, 0.0, (), {}
        return record


def _losses(window: Window, update: Update) -> Answer:
    tensors = [loss for loss in window.losses if isinstance(loss, torch.Tensor)]
    if not tensors:
        return Answer(np.array(window.losses, np.float64))
    if len(tensors) < len(window.losses) or len({loss.device for loss in tensors}) > 1:
        tensors = list(map(backend_on(tensors[0].device).array, window.losses))
    return update.ask(torch.stack(tensors))


def _moved(values: Any, backend: ArrayBackend) -> Array:
    return to_backend(backend, values) if torch.is_tensor(values) else backend.array(values)
