"""A log in memory: one entry for each update, in the order of the steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


class Row(NamedTuple):
    """The tensors' norms at one update."""

    tensors: Ints
    """Positions in ``Run.names``."""
    norms: Floats


class Skip(NamedTuple):
    """Why an update was skipped, and the names of the gradients that held NaN or inf."""

    reason: str
    nonfinite: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    """A parsed log. Each array has one entry per update, and a missing number is NaN.

    ``skips`` and ``rows`` are keyed by position in the arrays, in ascending order.
    """

    steps: Ints
    norm: Floats
    norm_after: Floats
    loss: Floats
    loss_scale: Floats
    clipped: Flags
    skips: dict[int, Skip]
    rows: dict[int, Row]
    names: list[str]
    """In the model's order."""
    replaced: int
    """The number of records that were replaced by a later one of the same step."""

    def norms_at(self, updates: Sequence[int] | Ints) -> Floats:
        """Updates by tensors, with 0 for an absent gradient."""
        matrix = np.zeros((len(updates), len(self.names)))
        for line, update in zip(matrix, updates, strict=True):
            row = self.rows[update]
            line[row.tensors] = row.norms
        return matrix

    @property
    def span(self) -> int:
        """The number of steps from the first to the last, whether or not each has a record."""
        return int(self.steps[-1] - self.steps[0]) + 1

    def columns(self, count: int) -> Ints:
        """Divide the steps into ``count`` equal bins, and return each update's bin."""
        share = (self.steps - self.steps[0] + 0.5) / self.span
        return np.asarray(np.minimum(share * count, count - 1), np.int64)
