"""A decided update, on its way from ``Updater.decide`` to the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradgate._core.arrays import Array
from gradgate._core.report import Report
from gradgate.torch._gate.sums import Sums
from gradgate.torch._rounding.rounder import Rounder


@dataclass(eq=False)
class Update:
    sums: Sums
    report: Report
    skip: Array | bool
    """An array, where it could not be read without waiting for the device."""
    factors: Array | None
    """What the step must still multiply by: one for all (0-d), one for each, or None."""
    rules_before: tuple[Any, ...]
    """The rules' state before the decision, for ``Updater.discard``."""

    rounder: Rounder | None = None
    """A gate's, which takes the place of an optimizer's own."""

    # How far a step has come that may fail, and be tried again.
    is_prepared: bool = False
    stepped: list[Any] = field(default_factory=list)
    """The optimizers that are done."""
    stepped_parameters: list[torch.Tensor] = field(default_factory=list)
    """Those that the next optimizer had finished, if it has failed."""
    torn: str | None = None
    """Why the update can be neither finished nor taken back, if a failure has left it so."""

    @property
    def step(self) -> int:
        """As the report's, which may still be on a device."""
        return self.rules_before[0]  # type: ignore[no-any-return]

    @property
    def has_begun(self) -> bool:
        """Whether any weight or any state of an optimizer has changed."""
        return bool(self.stepped or self.stepped_parameters or self.torn)

    def names_of(self, parameters: Sequence[torch.Tensor]) -> list[str]:
        ids, sums = set(map(id, parameters)), self.sums
        return [n for n, p in zip(sums.names.first, sums.parameters, strict=True) if id(p) in ids]
