"""When a window of micro-batches ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias


class FixedLength(NamedTuple):
    """The policy of a window that ends after a number of micro-batches."""

    length: int

    def is_full(self, weights: Sequence[float]) -> bool:
        """Whether micro-batches of these weights make a whole window."""
        return len(weights) >= self.length

    def next_fills(self, weights: Sequence[float]) -> bool:
        """Whether one more is sure to. DDP must be told before that batch's forward pass."""
        return len(weights) + 1 >= self.length


WindowPolicy: TypeAlias = FixedLength
