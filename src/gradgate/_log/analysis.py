"""What the numbers of a run say: its spikes and skips, and each tensor's usual norm."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradgate._log.run import Flags, Floats, Ints, Run, Skip
from gradgate._log.spikes import SpikeWatch

_RECENT_ROWS = 16  # that give a tensor's usual norm at an event
_SAMPLED_NORMS = 2_000_000  # that give the tensors' usual norms over the whole run
_MOVERS = 3
_LEAST_MOVE = 1.1


class Mover(NamedTuple):
    name: str
    times: float
    """Its norm over its usual norm; inf if it usually has none."""


class Event(NamedTuple):
    """A spike, a skip or both. ``times`` is its norm over the usual one, or NaN if no spike."""

    update: int
    times: float
    skip: Skip | None


class Analysis:
    def __init__(self, run: Run) -> None:
        self.run = run
        watch = SpikeWatch()
        norms = enumerate(run.norm.tolist())
        self.spikes = {i: norm / usual for i, norm in norms if (usual := watch.see(norm))}
        """For each update that is a spike, its norm over the usual norm."""
        self.spiked = self._flags(list(self.spikes))
        self.skipped = self._flags(list(run.skips))
        recorded = np.array(list(run.rows), np.int64)
        self.calm: Ints = recorded[~(self.spiked | self.skipped)[recorded]]
        """The updates with tensor norms that are neither a spike nor a skip."""
        empty = [update for update, skip in run.skips.items() if skip.reason == "empty"]
        self.norms: Floats = run.norm[np.isfinite(run.norm) & ~self._flags(empty)]
        """The norms that a limit could have acted on."""

    def _flags(self, updates: list[int]) -> Flags:
        flags = np.zeros(len(self.run.steps), bool)
        flags[updates] = True
        return flags

    def events(self) -> list[Event]:
        """All of them: the spikes from the greatest down, and the other skips in turn with them."""
        skips = self.run.skips
        spikes = sorted(self.spikes, key=self.spikes.__getitem__, reverse=True)
        others = [update for update in skips if update not in self.spikes]
        ranked = sorted([*enumerate(spikes), *enumerate(others)])
        return [Event(i, self.spikes.get(i, math.nan), skips.get(i)) for _, i in ranked]

    def moves(self, update: int) -> Floats:
        """Each tensor's norm over its own of the calm updates just before, or 0 if it has none."""
        if update not in self.run.rows or not len(self.calm):
            return np.zeros(len(self.run.names))
        end = int(np.searchsorted(self.calm, update)) or _RECENT_ROWS
        usual = _median(self.run.norms_at(self.calm[max(0, end - _RECENT_ROWS) : end]))
        (norms,) = self.run.norms_at([update])
        return np.where(np.isfinite(norms) & (norms > 0), norms / usual, 0)

    def movers(self, update: int) -> list[Mover]:
        """The few tensors that rose most."""
        times = self.moves(update)
        most = np.argsort(-times, kind="stable")[:_MOVERS]
        return [Mover(self.run.names[i], float(times[i])) for i in most if times[i] > _LEAST_MOVE]

    @cached_property
    def usual(self) -> Floats:
        """Each tensor's median norm over the run, or 0 if it never has one."""
        updates = self.calm if len(self.calm) else np.array(list(self.run.rows), np.int64)
        stride = 1 + len(updates) * len(self.run.names) // _SAMPLED_NORMS
        return _median(self.run.norms_at(updates[::stride]))

    @cached_property
    def last_gradient(self) -> Ints:
        """For each tensor, the last update at which its norm is recorded and not 0, or -1."""
        last = np.full(len(self.run.names), -1)
        for update, row in self.run.rows.items():
            last[row.tensors[row.norms != 0]] = update
        return last

    def limits(self) -> dict[float, float]:
        """Round limits that span the norms, and the share of the updates above each."""
        positive = self.norms[self.norms > 0]
        if not len(positive):
            return {}
        low, high = np.log10(np.clip(np.quantile(positive, [0.02, 0.995]), 1e-30, 1e30))
        decades = range(math.floor(low) - 1, math.ceil(high) + 2)
        digits = (1, 2, 5) if high - low < 3 else (1,)
        rounds = [float(f"{digit}e{decade}") for decade in decades for digit in digits]
        near = [limit for limit in rounds if low - 0.5 <= math.log10(limit) <= high + 0.8]
        chosen = sorted({1.0, *near[:: 1 + len(near) // 12]})
        return {limit: float(np.mean(self.norms > limit)) for limit in chosen}


def _median(matrix: Floats) -> Floats:
    """Of each column, leaving out what is 0 or not finite. 0 if that leaves nothing."""
    if not len(matrix):
        return np.zeros(matrix.shape[1])
    good = np.isfinite(matrix) & (matrix > 0)
    ordered = np.sort(np.where(good, matrix, 0), axis=0)
    middle = len(matrix) - 1 - good.sum(axis=0) // 2
    return np.asarray(ordered[middle, np.arange(matrix.shape[1])])
