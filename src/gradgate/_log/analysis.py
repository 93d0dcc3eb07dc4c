"""What the numbers of a run say: its spikes and skips, and each tensor's usual norm."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradgate._log.run import Flags, Floats, Ints, Run, Skip
from gradgate._log.spikes import SpikeDetector

_RECENT_ROWS = 16  # at an event, a tensor's usual norm is the median of this many earlier records
_SAMPLED_NORMS = 2_000_000  # bounds the memory for the medians over the whole run
_MAX_RISES = 3  # the number of tensors listed for an event
_MIN_RISE = 1.1  # a tensor is listed only if its norm is above this multiple of its usual norm
_MAX_LIMITS = 12  # roughly the number of rows in the table of candidate limits


class TensorRise(NamedTuple):
    """A tensor whose gradient norm rose at some update."""

    name: str
    ratio: float
    """Its norm over its usual norm; inf if it usually has none."""


class Event(NamedTuple):
    """A spike, a skip or both. ``ratio`` is its norm over the usual one, or NaN if no spike."""

    update: int
    ratio: float
    skip: Skip | None


class Analysis:
    """The statistics of a ``Run`` that the findings and the charts are made from."""

    def __init__(self, run: Run) -> None:
        self.run = run
        detector = SpikeDetector()
        norms = enumerate(run.norm.tolist())
        self.spikes = {i: norm / usual for i, norm in norms if (usual := detector.update(norm))}
        """For each update that is a spike, its norm over the usual norm."""
        self.spiked = self._flags(list(self.spikes))
        self.skipped = self._flags(list(run.skips))
        recorded = np.array(list(run.rows), np.int64)
        self.ordinary: Ints = recorded[~(self.spiked | self.skipped)[recorded]]
        """The updates with tensor norms that are neither a spike nor a skip."""
        empty = [update for update, skip in run.skips.items() if skip.reason == "empty"]
        self.norms: Floats = run.norm[np.isfinite(run.norm) & ~self._flags(empty)]
        """The norms that a limit could have acted on."""

    def _flags(self, updates: list[int]) -> Flags:
        flags = np.zeros(len(self.run.steps), bool)
        flags[updates] = True
        return flags

    def events(self) -> list[Event]:
        """All events by priority: spikes, largest first, alternating with the other skips."""
        skips = self.run.skips
        spikes = sorted(self.spikes, key=self.spikes.__getitem__, reverse=True)
        others = [update for update in skips if update not in self.spikes]
        ranked = sorted([*enumerate(spikes), *enumerate(others)])
        return [Event(i, self.spikes.get(i, math.nan), skips.get(i)) for _, i in ranked]

    def norm_ratios(self, update: int) -> Floats:
        """Each tensor's norm over its median in the ordinary updates just before, or 0."""
        if update not in self.run.rows or not len(self.ordinary):
            return np.zeros(len(self.run.names))
        end = int(np.searchsorted(self.ordinary, update)) or _RECENT_ROWS
        usual = _median(self.run.norms_at(self.ordinary[max(0, end - _RECENT_ROWS) : end]))
        (norms,) = self.run.norms_at([update])
        return np.where(np.isfinite(norms) & (norms > 0), norms / usual, 0)

    def top_rises(self, update: int) -> list[TensorRise]:
        """The few tensors whose norms rose most at this update."""
        ratios = self.norm_ratios(update)
        largest = np.argsort(-ratios, kind="stable")[:_MAX_RISES]
        return [
            TensorRise(self.run.names[i], float(ratios[i]))
            for i in largest
            if ratios[i] > _MIN_RISE
        ]

    @cached_property
    def usual(self) -> Floats:
        """Each tensor's median norm over the run, or 0 if it never has one."""
        updates = self.ordinary if len(self.ordinary) else np.array(list(self.run.rows), np.int64)
        stride = 1 + len(updates) * len(self.run.names) // _SAMPLED_NORMS
        return _median(self.run.norms_at(updates[::stride]))

    @cached_property
    def last_gradient(self) -> Ints:
        """For each tensor, the last update at which its norm is recorded and not 0, or -1."""
        last = np.full(len(self.run.names), -1)
        for update, row in self.run.rows.items():
            last[row.tensors[row.values != 0]] = update
        return last

    def limits(self) -> dict[float, float]:
        """Round limits that span the norms, and the share of the updates above each."""
        positive = self.norms[self.norms > 0]
        if not len(positive):
            return {}
        # Ignore outliers, and offer limits from about a third of the low end of the norms
        # (10**-0.5) to about six times the high end (10**0.8). The common limit 1 is always shown.
        low, high = np.log10(np.clip(np.quantile(positive, [0.02, 0.995]), 1e-30, 1e30))
        decades = range(math.floor(low) - 1, math.ceil(high) + 2)
        digits = (1, 2, 5) if high - low < 3 else (1,)
        rounds = [float(f"{digit}e{decade}") for decade in decades for digit in digits]
        near = [limit for limit in rounds if low - 0.5 <= math.log10(limit) <= high + 0.8]
        chosen = sorted({1.0, *near[:: 1 + len(near) // _MAX_LIMITS]})
        return {limit: float(np.mean(self.norms > limit)) for limit in chosen}


def _median(matrix: Floats) -> Floats:
    """The median of each column's finite, positive entries, or 0 if it has none."""
    if not len(matrix):
        return np.zeros(matrix.shape[1])
    good = np.isfinite(matrix) & (matrix > 0)
    ordered = np.sort(np.where(good, matrix, 0), axis=0)
    middle = len(matrix) - 1 - good.sum(axis=0) // 2
    return np.asarray(ordered[middle, np.arange(matrix.shape[1])])
