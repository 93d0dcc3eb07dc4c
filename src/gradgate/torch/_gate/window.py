"""What is known of the micro-batches of one update: their weights and their losses."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from gradgate._core.windows import WindowPolicy
from gradgate.torch._gate.weighting import Weighting


class LossTerm(NamedTuple):
    """One loss of one micro-batch, if it has any weight."""

    position: int
    column: int
    """Which of several losses it is, in the sorted order of their names."""
    weight: float
    loss: float | torch.Tensor


class Verdict(Enum):
    """What one rank has found of its passes. All ranks learn it when the window closes."""

    SOUND = auto()
    FAILED = auto()
    """A pass has raised."""
    UNPROVEN = auto()
    """They were a rerun, and must be run once more to show that reruns can be trusted."""
    INCOMPLETE = auto()
    """They were a rerun, for which a tensor could not be restored."""
    UNREPEATABLE = auto()
    """They were a rerun, and a good batch gave another loss than before."""


@dataclass
class Window:
    policy: WindowPolicy
    weighting: Weighting
    is_weighted: bool
    scale: torch.Tensor | None
    """The loss scale when the window opened, which holds for all of it."""
    weights: list[float] = field(default_factory=list)
    """For each backward pass, that of its first loss."""
    terms: list[LossTerm] = field(default_factory=list)
    dropped: dict[int, bool] = field(default_factory=dict)
    """The positions that are left out, and for each whether its loss was not finite."""
    keys: list[Any] | None = None
    """The names of the losses, if this rank has seen any."""
    columns: int = 1
    """The number of losses, which a rank with no batch learns from the others."""
    some_idle: bool = False
    """Whether any rank has made no pass, and must be told the names of the losses."""
    verdict: Verdict = Verdict.SOUND

    awaits_step: bool = False
    """Whether ``step`` has yet to be called for the last micro-batch."""
    is_due: bool = False
    """Whether that call makes an update."""
    is_full: bool = False
    is_agreed: bool = False
    """Whether all ranks have said that they close their windows."""
    all_flush: bool = False
    """Whether all have done so by ``flush``. If not, some have more micro-batches to come."""
