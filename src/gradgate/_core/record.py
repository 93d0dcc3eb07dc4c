"""The record of one update: the fields behind a ``Report``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradgate._core.explanation import Explanation


@dataclass
class Record:
    """Plain Python values, which ``Report`` documents. Each stage fills in those that it knows.

    A new field needs a default here, a line in ``Report``, and a key in its pickle.
    """

    step: int = 0
    norm: float = 0.0
    norm_after: float = 0.0
    clipped: bool = False
    skipped: bool = False
    reason: str | None = None
    tensor_norms: dict[str, float] = field(default_factory=dict)
    nonfinite: tuple[str, ...] = ()
    loss: float | None = None
    weight: float | None = None
    loss_scale: float | None = None
    nonfinite_batches: tuple[int, ...] = ()
    dropped: tuple[int, ...] = ()
    losses: dict[str, float] | None = None
    explanation: Explanation | None = None
    update_ratios: dict[str, float] | None = None
    batch_norms: tuple[float, ...] | None = None
    noise_scale: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    peaks: dict[str, float] | None = None
    weight_norms: dict[str, float] | None = None
    recovered: int | None = None

    def add_losses(self, mean: float | None, each: Sequence[float]) -> None:
        """The window's loss over all ranks, and that of each micro-batch on this one."""
        self.loss = mean
        self.nonfinite_batches = tuple(i for i, loss in enumerate(each) if not math.isfinite(loss))


def skip_reason(
    record: Record, *, empty: bool | None = None, overflowed: bool = False, failed: bool = False
) -> str | None:
    """Why an update was skipped.

    ``overflowed`` says that a loss scaler saw NaN or inf, and ``failed`` that the backward pass
    raised on some rank. By default a window is ``empty`` if its weight is 0.
    """
    if not record.skipped:
        return None
    if failed:
        return "failed"
    if record.weight == 0 if empty is None else empty:
        return "empty"
    return "nonfinite" if record.nonfinite or overflowed else "spike"
