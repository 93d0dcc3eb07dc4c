"""When a window of micro-batches ends."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from gradgate._core import checks
from gradgate._core.frozen import Frozen

_MAX_IDLE_BATCHES = 64
"""Without this limit, a run whose batches are all empty or dropped would never reach a skip."""


class FixedLength(NamedTuple):
    """The policy of a window that ends after a number of micro-batches."""

    length: int

    def _is_full(self, batches: int, weight: float, idle: int = 0) -> bool:
        """Whether so many micro-batches on this rank, of this weight over all, make a window.

        ``idle`` counts the last ones in a row that have added no weight.
        """
        return batches >= self.length

    def _next_fills(self, batches: int) -> bool:
        """Whether one more is sure to. DDP must be told before that batch's forward pass."""
        return batches + 1 >= self.length

    def _expected_batches(self, weight: float) -> float:
        """How many it will take, if each has this weight over all ranks."""
        return self.length


class Budget(Frozen):
    """A window of so many tokens, or whatever ``weight`` counts, for ``accumulate=``.

    It closes at the first micro-batch with which its weight, over all ranks, reaches ``n``; or
    once 64 in a row have added nothing.

    Args:
        n: The weight that fills a window.

    Raises:
        ValueError: If ``n`` is not finite and above 0.

    Examples:
        >>> import torch
        >>> from gradgate import Budget
        >>> from gradgate.torch import Gate
        >>> model = torch.nn.Linear(2, 1)
        >>> gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=Budget(10))
        >>> batches = [torch.ones(rows, 2) for rows in (4, 7, 10)]
        >>> [r.weight for r in gate.train(batches, lambda x: model(x).mean(), weight=len)]
        [11.0, 10.0]
    """

    _n: float

    def __init__(self, n: float) -> None:
        size = checks.positive("A Budget's n", n)
        vars(self).update(_n=int(size) if size.is_integer() else size)

    @property
    def n(self) -> float:
        """The weight that fills a window."""
        return self._n

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.n,)

    def __repr__(self) -> str:
        return f"Budget({self.n})"

    def _is_full(self, batches: int, weight: float, idle: int = 0) -> bool:
        return weight >= self.n or idle >= _MAX_IDLE_BATCHES

    def _next_fills(self, batches: int) -> bool:
        return False

    def _expected_batches(self, weight: float) -> float:
        return self.n / weight if weight else math.inf


WindowPolicy: TypeAlias = FixedLength | Budget
