"""What the numbers of a run say: its spikes and skips, and each tensor's usual norm."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradgate._log.run import Flags, Floats, Ints, LoggedRun, Row, Series
from gradgate._log.spikes import SpikeDetector

_RECENT_ROWS = 16  # at an event, a tensor's usual norm is the median of this many earlier records
_SAMPLED_NORMS = 2_000_000  # bounds the memory for the medians over the whole run
_MAX_LIMITS = 12  # roughly the number of columns in the table of candidate limits
_ROUND_LIMITS = [float(f"{digit}e{decade}") for decade in range(-31, 32) for digit in (1, 2, 5)]


class Rise(NamedTuple):
    """What each tensor did at one update, against the ordinary updates just before."""

    ratios: Floats
    """Its norm over its usual norm: inf if it usually has none, and 0 if it has none now."""
    shares: Floats
    """Its share of all that the tensors' squared norms rose by."""


class Growth(NamedTuple):
    """How much a peak or a weight norm grew, from its first record to its greatest."""

    name: str
    series: Series
    times: float
    """0 for one that starts at 0, as a bias does."""


class Analysis:
    """The statistics of a ``LoggedRun`` that the findings and the charts are made from."""

    def __init__(self, run: LoggedRun) -> None:
        self.run = run
        detector = SpikeDetector()
        norms = enumerate(run.norm.tolist())
        self.spikes = {i: norm / usual for i, norm in norms if (usual := detector.update(norm))}
        """For each update that is a spike, its norm over the usual norm."""
        self.spiked = self._flags(list(self.spikes))
        self.skipped = self._flags(list(run.skips))
        recorded = np.array(list(run.rows), np.int64)
        usable = ~(self.spiked | self.skipped) & (run.norm > 0)
        self.ordinary: Ints = recorded[usable[recorded]]
        """The updates with tensor norms that had a gradient, and are neither spike nor skip."""
        empty = [update for update, skip in run.skips.items() if skip.reason == "empty"]
        self.norms: Floats = run.norm[np.isfinite(run.norm) & ~self._flags(empty)]
        """The norms that a limit could have acted on."""

    def _flags(self, updates: list[int]) -> Flags:
        flags = np.zeros(len(self.run.steps), bool)
        flags[updates] = True
        return flags

    def rise(self, update: int) -> Rise | None:
        """None if the tensors' norms are not on record, at this update and at ordinary ones."""
        if update not in self.run.rows or not len(self.ordinary) or not self.run.names:
            return None
        end = int(np.searchsorted(self.ordinary, update)) or _RECENT_ROWS
        usual = _median(self.run.norms_at(self.ordinary[max(0, end - _RECENT_ROWS) : end]))
        (norms,) = self.run.norms_at([update])
        norms = np.where(np.isfinite(norms) & (norms > 0), norms, 0)
        top = norms.max()  # dividing by it keeps the squares finite
        excess = np.fmax((norms / top) ** 2 - (usual / top) ** 2, 0)
        if not excess.any():
            return None
        return Rise(np.where(norms > 0, norms / usual, 0), excess / excess.sum())

    def growth(self, key: str) -> list[Growth]:
        """For ``"peaks"`` or ``"weight_norms"``, the most first."""
        found = []
        for (kind, name), series in self.run.series.items():
            if kind == key and len(finite := series.values[np.isfinite(series.values)]):
                moved = self.run.ratios.get(int(series.updates[0]))
                is_new = key == "weight_norms" and moved is not None and self._was_zero(name, moved)
                times = float(finite.max() / finite[0]) if finite[0] > 0 and not is_new else 0.0
                found.append(Growth(name, series, times))
        return sorted(found, key=lambda growth: -growth.times)

    def _was_zero(self, name: str, ratios: Row) -> bool:
        """Whether the tensor started as zeros, which shows as an update ratio of inf."""
        at_zero = ratios.tensors[np.isinf(ratios.values)]
        return name in map(self.run.names.__getitem__, at_zero.tolist())

    @cached_property
    def usual(self) -> Floats:
        """Each tensor's median norm over the run, or 0 if it never has one."""
        updates = self.ordinary if len(self.ordinary) else np.array(list(self.run.rows), np.int64)
        stride = 1 + len(updates) * len(self.run.names) // _SAMPLED_NORMS
        return _median(self.run.norms_at(updates[::stride]))

    def shares_above(self) -> dict[float, float]:
        """For every round limit, the share of the norms above it."""
        ordered = np.sort(self.norms)
        above = len(ordered) - np.searchsorted(ordered, _ROUND_LIMITS, side="right")
        return dict(zip(_ROUND_LIMITS, above / len(ordered), strict=True)) if len(ordered) else {}

    def limits(self) -> list[float]:
        """A few round limits that span the norms."""
        positive = self.norms[self.norms > 0]
        if not len(positive):
            return []
        # Ignore outliers, and offer limits from about a third of the low end of the norms
        # (10**-0.5) to about six times the high end (10**0.8). The common limit 1 is always shown.
        low, high = np.log10(np.clip(np.quantile(positive, [0.02, 0.995]), 1e-30, 1e30))
        rounds = _ROUND_LIMITS if high - low < 3 else _ROUND_LIMITS[::3]
        near = [limit for limit in rounds if low - 0.5 <= math.log10(limit) <= high + 0.8]
        return sorted({1.0, *near[:: 1 + len(near) // _MAX_LIMITS]})


def _median(matrix: Floats) -> Floats:
    """The median of each column's finite, positive entries, or 0 if it has none."""
    if not len(matrix):
        return np.zeros(matrix.shape[1])
    good = np.isfinite(matrix) & (matrix > 0)
    ordered = np.sort(np.where(good, matrix, 0), axis=0)
    middle = len(matrix) - 1 - good.sum(axis=0) // 2
    return np.asarray(ordered[middle, np.arange(matrix.shape[1])])
