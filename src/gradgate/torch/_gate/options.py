"""The options that a gate and the two callbacks share. ``Gate`` documents them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from gradgate._core import checks
from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._core.schedule import Accumulate, as_schedule
from gradgate._log.writer import TENSORS_EVERY, LogTarget
from gradgate._rules.clip import Clip, as_rules
from gradgate.torch._rounding.rounder import checked_rounding


@dataclass
class Options:
    """Making one checks the values. A callback's older pickle may lack any that has a default."""

    clip: Clip = None
    accumulate: Accumulate = 1
    accumulate_dtype: torch.dtype | None = None
    on_nonfinite: str = "skip"
    max_consecutive_skips: int | None = 100
    on_skip: Callable[[Report], object] | None = None
    on_update: Callable[[Report], object] | None = None
    log: LogTarget = None
    log_tensors_every: int = TENSORS_EVERY
    explain: bool = False
    health: int | None = None
    rounding: str = "auto"
    recover: bool | Recover = False

    def __post_init__(self) -> None:
        self.clip = list(as_rules(self.clip)) or None
        self.accumulate = as_schedule(self.accumulate)
        if self.accumulate_dtype not in (None, torch.float32, torch.float64):
            raise TypeError(
                "accumulate_dtype must be torch.float32, torch.float64 or None, not "
                f"{self.accumulate_dtype!r}."
            )
        checks.choice("on_nonfinite", self.on_nonfinite, "skip", "raise", "drop")
        checked_rounding(self.rounding)
        checks.choice("explain", self.explain, True, False)
        if not isinstance(self.recover, bool | Recover):
            raise TypeError(
                f"recover must be True, False or a gradgate.Recover, not {self.recover!r}."
            )
        self.log_tensors_every = checks.integer("log_tensors_every", self.log_tensors_every, 1)
        for name, least in (("max_consecutive_skips", 0), ("health", 1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, value, least))
        for name in ("on_skip", "on_update"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be a function of the report, not {value!r}.")
