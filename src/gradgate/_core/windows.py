"""When a window of micro-batches ends."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gradgate._core import checks


class FixedLength(NamedTuple):
    """The policy of a window that ends after a number of micro-batches."""

    length: int

    def _is_full(self, batches: int, weight: float) -> bool:
        """Whether so many micro-batches on this rank, of this weight over all, make a window."""
        return batches >= self.length

    def _next_fills(self, batches: int) -> bool:
        """Whether one more is sure to. DDP must be told before that batch's forward pass."""
        return batches + 1 >= self.length

    def _expected_batches(self, weight: float) -> float:
        """How many it will take, if each has this weight over all ranks."""
        return self.length


@dataclass(frozen=True)
class Budget:
    """A window of so many tokens, or whatever ``weight`` counts, for ``accumulate=``.

    It closes at the first micro-batch with which its weight, over all ranks, reaches ``n``.
    """

    n: float

    def __post_init__(self) -> None:
        size = checks.positive("A Budget's n", self.n)
        object.__setattr__(self, "n", int(size) if size.is_integer() else size)

    def __repr__(self) -> str:
        return f"Budget({self.n})"

    def _is_full(self, batches: int, weight: float) -> bool:
        return weight >= self.n

    def _next_fills(self, batches: int) -> bool:
        return False

    def _expected_batches(self, weight: float) -> float:
        return self.n / weight if weight else math.inf


WindowPolicy: TypeAlias = FixedLength | Budget
