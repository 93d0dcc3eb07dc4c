"""How a gate gives its factors to an optimizer that can apply them inside its step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradgate._core.arrays import Array
from gradgate._core.engine import RuleEngine
from gradgate._core.report import Report


class Handover(NamedTuple):
    """A decision to step. The gradients are finite, and the true ones once multiplied."""

    parameters: Sequence[torch.Tensor]
    """The gate's parameters, which include the optimizer's."""
    factors: Array | None
    """One for all parameters (0-d), one for each, or None for 1. On the host or on a device."""
    report: Report


class TakesFactors(torch.optim.Optimizer):
    """While ``_handover`` is set, ``step`` uses it and measures nothing itself."""

    _engine: RuleEngine
    """The rules of ``clip=``. A gate runs them in the optimizer's place."""
    _handover: Handover | None = None
    report: Report | None = None
    """What became of the gradients in the last step; None before the first."""
