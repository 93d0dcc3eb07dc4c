"""A step on gradients that were clipped while a ``GradScaler`` still had them scaled.

It is right to clip those to ``limit * scaler.get_scale()``.
"""

from __future__ import annotations

import math

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._watch.events import Step
from gradgate.torch._watch.watcher import Watcher


class ClipWhileScaled(Check):
    code, topic = "clip-while-scaled", "clip"

    def __init__(self, watcher: Watcher) -> None:
        self._tally = Tally()
        self._limit = self._scale = 0.0

    def after_step(self, step: Step) -> None:
        for clip, scale in {pair for slot in step.slots for pair in slot.clips}:
            if scale > 1 and not _is_scaled(clip.limit, scale):
                self._tally.add(step.update, clip.where)
                self._limit, self._scale = clip.limit, scale

    def finding(self, updates: int) -> Finding | None:
        if not self._tally:
            return None
        limit, scale = self._limit, self._scale
        return self._found(
            self._tally.where,
            f"The clip ran on scaled gradients {self._tally.of(updates)}. At a loss scale of "
            f"{scale:g}, its limit of {limit:g} acts as {limit / scale:.2g}.",
            "call scaler.unscale_(optimizer) before the clip.",
            "pass scaler= and clip=.",
        )


def _is_scaled(limit: float, scale: float) -> bool:
    """Guess whether the limit includes the scale. Plain limits are round, and near 1."""

    def digits(number: float) -> int:
        return len(f"{number:.5e}".partition("e")[0].rstrip("0"))

    return limit > math.sqrt(scale) or digits(limit / scale) < digits(limit)
