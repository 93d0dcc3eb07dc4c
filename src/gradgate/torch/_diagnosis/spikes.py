"""Explaining a spike: which micro-batch and which rows carry it."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from gradgate._core.explanation import Explanation
from gradgate.torch._diagnosis import wording
from gradgate.torch._diagnosis.trials import Trials
from gradgate.torch._diagnosis.wording import Culprit
from gradgate.torch._passes.rows import count_rows

_STANDS_OUT = 3.0
"""A micro-batch or a row carries a spike if the gradient is this many times smaller without it."""
_STANDS_OUT_ALONE = 8.0
"""The same for a row, where its micro-batch does not stand out."""


class _Size(NamedTuple):
    """Of a pass's gradient: its norm in the window's, and that of its own mean."""

    contribution: float
    own: float
    rank: int | None
    place: int


def explain_spike(trials: Trials, norm: float) -> Explanation | None:
    """``norm`` is the window's."""
    sizes = [
        size for part in trials.lockstep.together(lambda: _sizes(trials)) for size in part or ()
    ]
    if not (trials.lockstep.is_complete and sizes):
        return None
    if sum(size.contribution for size in sizes) / trials.team.replicas < norm / _STANDS_OUT:
        return wording.transient(Culprit(), "spike")  # the norm of a sum is at most this
    largest = max(sizes, key=lambda size: size.contribution)
    others = [size for size in sizes if size.place != largest.place or size.rank != largest.rank]
    times, alike = None, 0
    if others and not (trials.team.shares_batches and len({s.place for s in sizes}) == 1):
        typical = statistics.median_low(size.own for size in others)
        if largest.own > _STANDS_OUT * typical:
            times = largest.own / typical if typical else math.inf
            alike = sum(size.own > max(largest.own / 10, _STANDS_OUT * typical) for size in others)

    def conclude() -> Explanation:
        limit = largest.contribution / (_STANDS_OUT if times else _STANDS_OUT_ALONE)
        rows = trials.rows(largest.place, lambda outcome: not outcome.norm <= limit)
        if rows and 2 * len(rows) > count_rows(trials.passes[largest.place].batch):
            rows = None  # most of them do not stand out from the rest
        return wording.spike(trials.culprit(largest.place, rows), times, alike)

    is_ours = largest.rank == trials.team.rank
    return trials.from_one_rank(largest.place, conclude if is_ours else None)


def _sizes(trials: Trials) -> list[_Size]:
    trials.survey()
    pairs = enumerate(zip(trials.passes, trials.outcomes, strict=False))
    return [
        _Size(outcome.norm, outcome.norm / share, trials.team.rank, index)
        for index, (one, outcome) in pairs
        if (share := 1.0 if one.shares is None else next(iter(one.shares.values()), 0.0))
    ]
