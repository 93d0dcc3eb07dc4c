"""What the Trainer's own clip, which comes after the gate has measured, does to a report."""

from __future__ import annotations

import math
from collections.abc import Collection

from gradgate._core.record import Record

_EPSILON = 1e-6  # that of torch.nn.utils.clip_grad_norm_


def add_own_clip(record: Record, limit: float, outside: Collection[str]) -> None:
    """The Trainer clips only the model's parameters, and not those that are named ``outside``."""
    if record.skipped:
        return
    norms = record.tensor_norms
    inside = math.hypot(*(norm for name, norm in norms.items() if name not in outside))
    if (factor := limit / (inside + _EPSILON)) < 1:
        others = (norm for name, norm in norms.items() if name in outside)
        record.clipped, record.norm_after = True, math.hypot(inside * factor, *others)
