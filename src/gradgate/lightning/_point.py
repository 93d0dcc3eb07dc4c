"""Where a Trainer's loops stand, which Lightning's own checkpoints leave it to guess."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gradgate._core.schema import INTEGER

Stage = Literal["epoch", "batch", "schedulers", "validation", "plateaus", "epoch_plateaus"]
"""The loops' work, in its order. The plateau schedulers step after a validation or an epoch."""

SCHEMA = {
    "stage": str,
    **dict.fromkeys(["epoch", "used", "total", "logged"], INTEGER),
    "is_over": bool,
}


class FitPoint(NamedTuple):
    stage: Stage
    """What comes next."""
    epoch: int
    """The epochs that have ended."""
    used: int
    """The batches of this epoch, or between epochs those of the last."""
    total: int
    """The batches of all epochs."""
    logged: int
    """The loggers' step."""
    is_over: bool
    """Whether ``used`` includes the epoch's last batch."""

    @property
    def is_in_epoch(self) -> bool:
        return self.stage not in ("epoch", "epoch_plateaus")
