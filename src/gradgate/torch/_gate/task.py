"""The checked arguments of ``Gate.train`` and ``Gate.update``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gradgate.torch._gate.counting import Basis
from gradgate.torch._gate.reruns import Reruns
from gradgate.torch._gate.splitting import Splitter


class Task(NamedTuple):
    """What all windows of one call of ``Gate.train`` or ``Gate.update`` share."""

    loss_of: Callable[[Any], Any]
    weight: Callable[[Any], Any] | None
    splitter: Splitter
    reruns: Reruns
    may_repeat: bool
    """Whether a batch may be run more than once."""
    basis: Basis

    @property
    def is_weighted(self) -> bool:
        return self.basis is Basis.GIVEN

    @property
    def counts(self) -> bool:
        """Whether a batch's weight is known only once its loss is."""
        return self.basis is Basis.LOSS
