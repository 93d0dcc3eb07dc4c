"""The log's definition of a spike, shared by the writer and the report."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque

WINDOW = 32
_MIN_HISTORY = 5  # with fewer norms than this, nothing counts as a spike
_MEDIAN_MULTIPLE = 2
_IQR_MULTIPLE = 5


class SpikeDetector:
    """Finds norms above twice the median of the last 32, and five interquartile ranges above it.

    The first condition prevents false alarms in a very smooth run, and the second in a noisy one.
    """

    def __init__(self) -> None:
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    @property
    def full(self) -> bool:
        """Whether the window is full, so that results no longer depend on where it started."""
        return len(self._recent) == WINDOW

    def update(self, norm: float) -> float | None:
        """Add the next norm. Returns the recent median if the norm is a spike, else None."""
        if not 0 < norm < math.inf:
            return None
        ordered, count, baseline = self._sorted, len(self._sorted), None
        if count >= _MIN_HISTORY and norm > _MEDIAN_MULTIPLE * (median := ordered[count // 2]):
            iqr = ordered[3 * count // 4] - ordered[count // 4]
            baseline = median if norm > median + _IQR_MULTIPLE * iqr else None
        if count == WINDOW:
            del ordered[bisect_left(ordered, self._recent.popleft())]
        self._recent.append(norm)
        insort(ordered, norm)
        return baseline
