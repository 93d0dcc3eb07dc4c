"""A window's weight and loss over all ranks, and the factor that makes its sums a mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.record import Record
from gradgate.torch._distributed.ranks import DataParallel
from gradgate.torch._distributed.status import first_given
from gradgate.torch._gate.update import Answer, Update
from gradgate.torch._gate.window import Term, Window
from gradgate.torch._kernels.arrays import backend_on, to_backend

_FLOAT32_MAX = torch.finfo(torch.float32).max


class _Sums(NamedTuple):
    """Each of these is summed over the ranks."""

    weight: Any
    divisors: Any
    ranks_with_divisor: Any
    batches: Any
    weighted_batches: Any
    failed: Any
    dropped: Any


class WindowTotals:
    """What is on a device stays there, until the update's one wait fetches it."""

    def __init__(self, window: Window, ranks: DataParallel, update: Update) -> None:
        self._window, self._ranks, self._terms = window, ranks.size, window.terms()
        self._groups = ranks.groups
        self._columns = 1 if window.shares is None else window.shares.columns
        self._scale = Answer(1.0) if window.scale is None else update.ask(window.scale)
        self._losses = _losses(self._terms, update)
        batches = len(window.weights)
        sums = _Sums(
            math.fsum(window.weights),
            window.divisor,
            window.divisor > 0,
            batches,
            batches * window.weighted,
            window.failed,
            len(window.dropped),
        )
        self._sums, self._loss_sums = Answer(np.array(sums, np.float64)), None
        if ranks.groups:
            backend = backend_on(ranks.device)
            weights = backend.array([term.weight for term in self._terms])
            columns = backend.array([term.column for term in self._terms], torch.int64)
            both = backend.array([0.0] * self._columns + list(sums))
            both.index_add_(0, columns, backend.array(self._losses.value) * weights)
            ranks.sum(both)
            self._loss_sums = update.ask(both[: self._columns])
            self._sums = update.ask(both[self._columns :])

    def factor(self, backend: ArrayBackend) -> Array:
        """What makes the sums the true mean; inf, which makes the rules skip, if nothing does."""
        values, scale = (_moved(answer.value, backend) for answer in (self._sums, self._scale))
        sums, scale, shares = _Sums(*values), scale[()], self._window.shares
        if shares is None:
            # The ranks' gradients are averaged, and all were divided by the same number.
            factor = sums.divisors / sums.ranks_with_divisor * self._ranks / sums.weight / scale
        else:
            factor = (1.0 if any(shares.totals) else math.inf) / scale
        # A factor beyond float32 (a collapsed scale) counts as the overflow that it would cause.
        usable = (factor <= _FLOAT32_MAX) & (sums.failed == 0)
        usable &= (sums.weighted_batches == 0) | (sums.weighted_batches == sums.batches)
        return backend.xp.where(usable, factor, math.inf)

    @property
    def fetched(self) -> _Sums:
        return _Sums(*self._sums.value.tolist())

    def record(self, outcome: Outcome) -> Record:
        window, sums = self._window, self.fetched
        totals = [sums.weight] if window.shares is None else window.shares.totals
        nothing = not any(totals)
        record = outcome.record(
            weight=sums.weight,
            empty=nothing and not sums.dropped,
            overflowed=nothing,  # all that had any weight was dropped
            failed=bool(sums.failed),
        )
        self._add_losses(record, totals)
        record.dropped = tuple(window.dropped)
        record.loss_scale = None if window.scale is None else float(self._scale.value)
        if nothing or sums.failed:  # the rules saw only a factor of inf
            record.norm = record.norm_after = math.nan if record.reason == "nonfinite" else 0.0
            record.nonfinite, record.tensor_norms = (), {}
        return record

    def _add_losses(self, record: Record, totals: Sequence[float]) -> None:
        window, sums, bad = self._window, [0.0] * self._columns, set(self._window.dropped_losses)
        for term, loss in zip(self._terms, self._losses.value.ravel().tolist(), strict=True):
            sums[term.column] += term.weight * loss
            if not math.isfinite(loss):
                bad.add(term.position)
        if self._loss_sums is not None:
            sums = self._loss_sums.value.tolist()
        # Without weight=, all losses have the one total.
        means = {i: s / total for i, s in enumerate(sums) if (total := totals[i % len(totals)])}
        record.loss = sum(means.values()) if means else None
        record.nonfinite_batches = tuple(sorted(bad))
        keys = window.shares and window.shares.keys
        if window.shares is not None and window.shares.some_idle:
            keys = first_given(keys, self._groups)
        if keys and None not in keys:
            columns = {key: column for column, key in enumerate(sorted(keys, key=str))}
            record.losses = {key: means[columns[key]] for key in keys if columns[key] in means}


def _losses(terms: Sequence[Term], update: Update) -> Answer:
    losses = [term.loss for term in terms]
    tensors = [loss for loss in losses if isinstance(loss, torch.Tensor)]
    if not tensors:
        return Answer(np.array(losses, np.float64))
    if len(tensors) < len(losses) or len({loss.device for loss in tensors}) > 1:
        tensors = list(map(backend_on(tensors[0].device).array, losses))
    return update.ask(torch.stack(tensors) if len(tensors) > 1 else tensors[0])


def _moved(values: Any, backend: ArrayBackend) -> Array:
    return to_backend(backend, values) if torch.is_tensor(values) else backend.array(values)
