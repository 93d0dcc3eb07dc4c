"""Whether one weight for each micro-batch can make the large batch of a window.

It can if all the counts in its losses are in proportion to the weights. With 10 and 30 labels, a
second mean over 4 and 12 rows is, and one over 8 and 8 rows is not. So the check takes the
logarithm of each such ratio, and looks at its spread over the passes of all ranks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gradgate._core.skips import RateLimitedLog
from gradgate.torch._gradients.sampling import is_sampled
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes.other_counts import Doubt, OtherCounts

SPREAD_LENGTH = 2 + len(Doubt)
"""The sums of the logarithms and of their squares, and then the passes that have each doubt."""

_FIRST_WINDOWS, _MAX_UNEVEN = 16, 8
"""A run is refused only at its start, and not for an odd window such as an epoch's last."""
_MAX_DEVIATION = 0.05
"""That of two batches whose ratios are 10% apart."""

_SEVERAL = (
    "The loss is a sum of means whose counts are not in proportion, so no weight for a batch "
    "gives the large batch. The first mean has its exact share, and the others follow its count."
)
_SEVERAL_REMEDY = (
    "To make all exact, return them as a dict under Gate.train, and let weight= give each count."
)
_HIDDEN = (
    "The loss's graph does not show what it is a mean of, and the batches {} in that. If they do, "
    "their shares are not those of the large batch."
)
_HIDDEN_REMEDY = (
    "Give each batch's weight: its rows for a mean over the rows, or its labels that are not "
    "ignored for a mean over those. The weight 1 gives equal shares."
)
_REMEDY_WITHOUT_WEIGHT = "Let the loss end in a sum, and a division by that count."


class ShareCheck:
    """Looks at the first windows, and then now and again. It waits for no device."""

    def __init__(self, log: RateLimitedLog, takes_weight: bool) -> None:
        """Where the user cannot give a weight, there is nothing to refuse a run for."""
        self._log, self._takes_weight = log, takes_weight
        self._windows = self._uneven = 0
        self._has_told = False
        self._passes: list[tuple[Any, OtherCounts]] | None = None
        """The open window's, with their weights, if it is looked at."""

    @property
    def looks(self) -> bool:
        return self._passes is not None

    def start_window(self) -> None:
        is_due = is_sampled(self._windows) and not self._has_told
        self._passes = [] if is_due or self._windows < _FIRST_WINDOWS else None

    def pass_over_window(self) -> None:
        self._passes = None

    def note(
        self, losses: Iterable[torch.Tensor], weight: Any, ratio: torch.Tensor | None = None
    ) -> None:
        """Before the backward pass. The batch's true weight is ``weight`` times any ``ratio``."""
        if self._passes is not None:
            weight = weight if ratio is None else weight * ratio
            self._passes.append((weight, OtherCounts([*losses])))

    def spread(self) -> torch.Tensor | None:
        """This rank's sums, unless they are all 0."""
        rows = []
        for weight, others in self._passes or ():
            if others.counts or others.doubt is Doubt.UNKNOWN:
                backend = backend_on(others.device)
                numbers = torch.stack([backend.array(each) for each in (weight, *others.counts)])
                logs = numbers.clamp(min=0.5).log()
                ratio = (logs[1:] - logs[0]).sum().reshape(1)
                doubts = backend.constant(tuple(float(others.doubt is each) for each in Doubt))
                rows.append(torch.cat([ratio, ratio**2, doubts]) * (numbers[0] > 0))
        return torch.stack([row.to(rows[0].device) for row in rows]).sum(0) if rows else None

    def check(self, sums: Sequence[float] | None) -> None:
        """Before the update. ``sums`` are those of all ranks' ``spread``."""
        may_refuse = self._uneven + 1 >= _MAX_UNEVEN and self._windows < _FIRST_WINDOWS
        if may_refuse and self._takes_weight and _doubt_in(sums) is Doubt.HIDDEN:
            raise ValueError(
                "A custom autograd function or a checkpoint hides what the loss is a mean of, and "
                f"by its gradients the batches may differ in that, as in {_MAX_UNEVEN} of the "
                f"first {self._windows + 1} windows. This update was not applied. {_HIDDEN_REMEDY}"
            )

    def end_window(self, sums: Sequence[float] | None) -> None:
        self._windows, self._passes = self._windows + 1, None
        self._uneven += (doubt := _doubt_in(sums)) is Doubt.HIDDEN
        if doubt is None or self._has_told:
            return
        self._has_told = True
        if doubt is Doubt.SEVERAL:
            message = f"{_SEVERAL} {_SEVERAL_REMEDY}" if self._takes_weight else _SEVERAL
        else:
            message = _HIDDEN.format("may differ" if doubt is Doubt.UNKNOWN else "seem to differ")
            message += f" {_HIDDEN_REMEDY if self._takes_weight else _REMEDY_WITHOUT_WEIGHT}"
        self._log.warn("shares", message)


def _doubt_in(sums: Sequence[float] | None) -> Doubt | None:
    """The gravest of a window's passes, unless their counts are in proportion."""
    if sums is None or (passes := sum(sums[2:])) < 2:
        return None
    doubt = max(each for each in Doubt if sums[2 + each])
    variance = sums[1] / passes - (sums[0] / passes) ** 2
    return doubt if doubt is Doubt.UNKNOWN or variance > _MAX_DEVIATION**2 else None
