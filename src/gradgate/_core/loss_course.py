"""Noticing that a loss has risen and stays up. ``recover=`` and the log's findings both use it."""

from __future__ import annotations

import math
from collections import deque
from itertools import pairwise
from statistics import median_low

_WINDOW, _LEAST_WINDOW = 25, 5
"""The loss is smoothed by the median of so many, and at the start of a quarter of those seen."""
_DEVIATIONS, _STANDARD_ERRORS = 1.25, 3
_OF_THE_LOSS, _OF_THE_FALL = 0.05, 0.05
"""A rise is above the noise, and also above these shares. The second protects a loss near 0."""
_FADING = 0.99
_EXPLOSION = 100
"""A loss that is so many times its greatest early one is high, whatever the noise."""
_CALM, STAYED_UP = 2, 20
"""Values of ``LossCourse.high``."""


class LossCourse:
    """Counts up for each loss that is well above the best so far, and down for each that is not.

    That is a cumulative sum of signs, after Page, "Continuous inspection schemes", 1954.
    """

    def __init__(self, first: float = math.nan, size: float = 0.0) -> None:
        """One that goes on from another has that one's ``first`` loss and ``size``."""
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._seen, self._best_of, self._level = 0, 1, math.inf
        self.first, self.last = first, math.nan
        self.size = size
        """The greatest magnitude of the first few losses."""
        self.best = math.inf
        """The lowest running median."""
        self._large_jump = 0.0
        """It gives a scale to a loss that is not positive, as with rare rewards."""
        self.high = 0
        self.since = 0
        """While ``high`` is not 0: the step at which it left 0."""

    def add(self, step: int, loss: float) -> None:
        """For a finite loss."""
        self._seen, self.last = self._seen + 1, loss
        self._recent.append(loss)
        if math.isnan(self.first):
            self.first = loss
        if loss > self._level or self.has_exploded:
            self.since = self.since if self.high else step
            self.high = min(self.high + 1, 2 * STAYED_UP)
        elif self.high:
            self.high -= 1
        else:
            self._learn(loss)

    def anew(self) -> LossCourse:
        """A course for which the present loss is a usual one."""
        return LossCourse(self.first, max(self.size, abs(self.present)))

    @property
    def is_calm(self) -> bool:
        return self.high <= _CALM and not self.has_exploded

    @property
    def stays_up(self) -> bool:
        return self.high >= STAYED_UP

    @property
    def has_exploded(self) -> bool:
        return self.last > _EXPLOSION * self.size > 0

    @property
    def present(self) -> float:
        """The median of the last few losses."""
        return median_low(list(self._recent)[-_LEAST_WINDOW:])

    def _learn(self, loss: float) -> None:
        if self._seen <= _LEAST_WINDOW:
            self.size = max(self.size, abs(loss))
        if self._seen < _LEAST_WINDOW or (self._seen > 4 * _WINDOW and self._seen % _LEAST_WINDOW):
            return
        recent = list(self._recent)
        count = min(max(self._seen // 4, _LEAST_WINDOW), _WINDOW)
        # For normal noise the median jump is 0.95 deviations, and a median's error 1.25 a mean's.
        jumps = sorted(abs(b - a) for a, b in pairwise(recent))
        noise, median = jumps[len(jumps) // 2] / 0.95, median_low(recent[-count:])
        self._large_jump = max(_FADING * self._large_jump, jumps[-1])
        error = _STANDARD_ERRORS * 1.25 * noise
        if median + error / math.sqrt(count) < self.best + error / math.sqrt(self._best_of):
            self.best, self._best_of = median, count
        self._level = self.best + max(
            _DEVIATIONS * noise + error / math.sqrt(self._best_of),
            _OF_THE_LOSS * max(abs(self.best), 2 * self._large_jump * (self.best <= 0)),
            _OF_THE_FALL * (self.first - self.best),
        )
