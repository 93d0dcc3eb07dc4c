"""Noticing that an optimizer with no gate keeps skipping, with no wait for the device."""

from __future__ import annotations

from collections import deque

import torch

from gradgate._core.errors import TooManySkipsError
from gradgate._core.report import Report
from gradgate._core.skips import RateLimitedLog, nearest_the_loss
from gradgate.torch._kernels.arrays import download

MAX_IN_A_ROW = 100
# A GradScaler halves its scale at each skip, so it has found a working one long before this.
_MAX_ROUTINE_OVERFLOWS = 50
_STEPS_PER_COPY = 16
_NOT_ARRIVED = 2  # a flag is 0 or 1


class SkipWatch:
    """Warns of skipped steps, and raises after too many in a row.

    Flags that lie on a device are copied to the host in groups. A group is read when the next one
    is sent. By then it has almost always arrived, so that all ranks raise in the same step.
    """

    def __init__(self) -> None:
        self._in_a_row, self._log = 0, RateLimitedLog()
        self._flags: list[torch.Tensor] = []
        self._copies: deque[torch.Tensor] = deque()

    def add(self, skip: bool | torch.Tensor, report: Report, has_scaler: bool) -> None:
        if isinstance(skip, bool):
            self._count(skip, has_scaler, report)
        elif skip.is_meta:  # which has no values
            return
        else:
            for arrived in self._exchange(skip):
                self._count(bool(arrived), has_scaler, None)
        if self._in_a_row > MAX_IN_A_ROW:
            count, self._in_a_row = self._in_a_row, 0
            raise TooManySkipsError(
                f"The optimizer skipped {count} steps in a row, the last because "
                f"{_why(report if skip is True else None)}. Look at the data, and at the weights "
                "for NaN. For another limit, use a Gate with max_consecutive_skips."
            )

    def _exchange(self, flag: torch.Tensor) -> list[int]:
        """Take this step's flag, and return earlier ones that have reached the host."""
        if self._flags and self._flags[0].device != flag.device:
            self._flags.clear()
        self._flags.append(flag)
        arrived: list[int] = []
        if len(self._flags) >= _STEPS_PER_COPY:
            while self._copies and _NOT_ARRIVED not in (values := self._copies[0].tolist()):
                arrived += values
                self._copies.popleft()
            self._copies.append(download(torch.stack(self._flags).view(torch.uint8), _NOT_ARRIVED))
            self._flags.clear()
        return arrived

    def _count(self, skipped: bool, has_scaler: bool, report: Report | None) -> None:
        self._in_a_row = self._in_a_row + 1 if skipped else 0
        if self._in_a_row > (_MAX_ROUTINE_OVERFLOWS if has_scaler else 0):
            steps = "a step" if self._in_a_row == 1 else f"{self._in_a_row} steps in a row"
            kind = "spike" if report is not None and report.reason == "spike" else "nonfinite"
            self._log.warn(kind, f"The optimizer skipped {steps} because {_why(report)}.")


def _why(report: Report | None) -> str:
    """There is no report if reading it would wait for the device."""
    if report is None:
        return "the gradients held NaN or inf, or were a spike (optimizer.report says which)"
    if report.reason == "spike":
        return f"the norm of {report.norm:.4g} was a spike"
    names = f" of {nearest_the_loss(report.nonfinite)}" if report.nonfinite else ""
    return f"the gradients{names} held NaN or inf"
