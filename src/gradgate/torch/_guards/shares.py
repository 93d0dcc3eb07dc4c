"""Whether one weight for each micro-batch can make the large batch of a window.

It can if all the counts in its losses are in proportion to the weights. With 10 and 30 labels, a
second mean over 4 and 12 rows is, and one over 8 and 8 rows is not. So the check takes the
logarithm of each such ratio, and looks at its spread over the passes of all ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gradgate._core.skips import RateLimitedLog
from gradgate.torch._gradients.sampling import is_sampled
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes.other_counts import OtherCounts

_FIRST_WINDOWS = 16
_MAX_SPREAD = 0.05
"""That of two batches whose ratios are 10% apart."""

_SEVERAL = (
    "The loss is a sum of means whose counts are not in proportion, so no weight for a batch "
    "gives the large batch. The first mean has its exact share, and the others follow its count. "
    "To make all exact, return them as a dict under Gate.train, and let weight= give the count of "
    "each."
)
_HIDDEN = (
    "The loss's graph does not show what it is a mean of, and the batches {} in that. If so, their "
    "shares are not those of the large batch. Give the count, such as the labels that are not "
    "ignored, as the weight."
)


class Spread(NamedTuple):
    """Sums over the passes that have other counts."""

    passes: Any = 0.0
    logs: Any = 0.0
    squares: Any = 0.0
    hidden: Any = 0.0
    unknown: Any = 0.0


class ShareCheck:
    """Looks at the first windows, and then now and again. It waits for no device."""

    def __init__(self, log: RateLimitedLog) -> None:
        self._log, self._windows, self._has_told = log, 0, False
        self._passes: list[tuple[Any, OtherCounts]] | None = None
        """The open window's, with their weights, if it is looked at."""

    def start_window(self) -> None:
        is_due = self._windows < _FIRST_WINDOWS or is_sampled(self._windows)
        self._passes = [] if is_due and not self._has_told else None

    def pass_over_window(self) -> None:
        self._passes = None

    def note(
        self, losses: Iterable[torch.Tensor], weight: Any, ratio: torch.Tensor | None = None
    ) -> None:
        """Before the backward pass. The batch's true weight is ``weight`` times any ``ratio``."""
        if self._passes is not None:
            self._passes.append(
                (weight if ratio is None else weight * ratio, OtherCounts([*losses]))
            )

    def spread(self) -> torch.Tensor | None:
        """This rank's ``Spread``, unless it is all 0."""
        if not self._passes:
            return None
        passes = [each for each in self._passes if each[1].counts or each[1].is_unknown]
        backend, rows = backend_on(self._passes[0][1].device), []
        for weight, others in passes:
            numbers = torch.stack([backend.array(each) for each in (weight, *others.counts)])
            logs = numbers.clamp(min=0.5).log()
            ratio = (logs[1:] - logs[0]).sum()
            row = Spread(1, ratio, ratio**2, int(others.is_hidden), int(others.is_unknown))
            rows.append(torch.stack(list(map(backend.array, row))) * (numbers[0] > 0))
        return torch.stack(rows).sum(0) if rows else None

    def end_window(self, sums: Sequence[float] | None) -> None:
        """``sums`` are those of all ranks' ``spread``."""
        self._windows, self._passes = self._windows + 1, None
        if sums is None or self._has_told or (total := Spread(*sums)).passes < 2:
            return
        variance = total.squares / total.passes - (total.logs / total.passes) ** 2
        if total.unknown or math.sqrt(max(variance, 0.0)) > _MAX_SPREAD:
            self._has_told = True
            hidden = _HIDDEN.format("may differ" if total.unknown else "seem to differ")
            self._log.warn("shares", hidden if total.hidden else _SEVERAL)
