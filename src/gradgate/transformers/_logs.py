"""What the Trainer's logs say of the updates."""

from __future__ import annotations

import math
from typing import Any

from gradgate._core.report import Report
from gradgate._core.skips import nearest_the_loss
from gradgate.torch._gate.parts import Parts


class TrainerLogs:
    """Sums up the decisions since the Trainer last logged."""

    def __init__(self, parts: Parts, filters_nan: bool) -> None:
        self._skips, self._recovery, self._filters_nan = parts.skips, parts.recovery, filters_nan
        self._start_interval()

    def _start_interval(self) -> None:
        self._last: Report | None = None
        self._losses: list[float] = []
        self._clipped = self._drops = 0
        self._noise_scale: float | None = None
        self._nonfinite: dict[str, None] = {}

    def after_update(self, report: Report, drops: int) -> None:
        self._last = report
        self._losses.append(math.nan if report.loss is None else report.loss)
        self._drops += drops
        self._clipped += report.clipped
        self._noise_scale = self._noise_scale if report.noise_scale is None else report.noise_scale
        self._nonfinite.update(dict.fromkeys(report.nonfinite))

    def add_to(self, logs: dict[str, Any]) -> None:
        if (last := self._last) is None:
            return
        finite = list(filter(math.isfinite, self._losses))
        if self._filters_nan and (self._drops or len(finite) < len(self._losses)):
            # The Trainer's filter puts the earlier losses in a NaN's place, or 0.0 if it has none.
            logs["loss"] = math.fsum(finite) / len(finite) if finite else math.nan
        logs["grad_norm"] = last.norm
        logs["gradgate/norm_after"] = last.norm_after
        logs["gradgate/clipped"] = self._clipped / len(self._losses)
        logs["gradgate/skips"] = self._skips.total
        if self._skips.drops:
            logs["gradgate/dropped"] = self._drops
        if last.loss_scale is not None:
            logs["gradgate/loss_scale"] = last.loss_scale
        if self._recovery.count:
            logs["gradgate/recoveries"] = self._recovery.count
            logs["gradgate/lr_factor"] = self._recovery.lr_factor
        if self._noise_scale is not None:
            logs["gradgate/noise_scale"] = self._noise_scale
        if self._nonfinite:
            logs["gradgate/nonfinite"] = nearest_the_loss(list(self._nonfinite))
        self._start_interval()
