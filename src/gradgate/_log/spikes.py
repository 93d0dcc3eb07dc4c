"""What the log calls a spike. The writer and the report both go by this."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque

WINDOW = 32
_LEAST = 5
_TIMES_THE_MEDIAN = 2
_QUARTILE_RANGES = 5


class SpikeWatch:
    """Finds norms above twice the median of the last 32, and five interquartile ranges above it.

    The first condition keeps a smooth run from being all spikes, and the second a noisy one.
    """

    def __init__(self) -> None:
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    @property
    def full(self) -> bool:
        """Whether the answers no longer depend on when the watch began."""
        return len(self._recent) == WINDOW

    def see(self, norm: float) -> float | None:
        """Take in the next norm. If it is a spike, return the usual norm."""
        if not 0 < norm < math.inf:
            return None
        ordered, count, usual = self._sorted, len(self._sorted), None
        if count >= _LEAST and norm > _TIMES_THE_MEDIAN * (median := ordered[count // 2]):
            spread = ordered[3 * count // 4] - ordered[count // 4]
            usual = median if norm > median + _QUARTILE_RANGES * spread else None
        if count == WINDOW:
            del ordered[bisect_left(ordered, self._recent.popleft())]
        self._recent.append(norm)
        insort(ordered, norm)
        return usual
