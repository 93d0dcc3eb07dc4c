"""A run in memory: one entry for each update, in the order of the steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


class Row(NamedTuple):
    """A number for each of some tensors, at one update."""

    tensors: Ints
    """Positions in ``Run.names``."""
    values: Floats


class Series(NamedTuple):
    """A number that only some updates have."""

    updates: Ints
    values: Floats


class LoggedSkip(NamedTuple):
    """Why an update was skipped, and the names of the gradients that held NaN or inf."""

    reason: str
    nonfinite: tuple[str, ...]


class Drop(NamedTuple):
    """How many micro-batches all ranks dropped, and their positions on the rank that wrote."""

    batches: int
    positions: tuple[int, ...]


class Explained(NamedTuple):
    """An explanation's sentences, and its ``as_dict()``."""

    text: str
    fields: dict[str, Any]


class Recovered(NamedTuple):
    """The gate went back to the weights of ``step``, and now multiplies the rate by this."""

    step: int
    lr_factor: float


class Rollback(NamedTuple):
    """The run went back to ``step`` after ``last_step``, which ended this many records."""

    step: int
    last_step: int
    ended: int


@dataclass(frozen=True)
class LoggedRun:
    """A log's current run. Each array has one entry per update, and a missing number is NaN.

    An update is a position in the arrays. The dicts that are keyed by it are in ascending order.
    """

    steps: Ints
    norm: Floats
    norm_after: Floats
    loss: Floats
    loss_scale: Floats
    weight: Floats
    lr: Floats
    epoch: Floats
    time: Floats
    clipped: Flags
    series: dict[tuple[str, str], Series]
    """By the record's key and a name within it, such as ``("numbers", "accuracy")``. Under
    ``"nan"`` are the updates at which a column was recorded as NaN."""
    skips: dict[int, LoggedSkip]
    drops: dict[int, Drop]
    explanations: dict[int, Explained]
    recoveries: dict[int, Recovered]
    rows: dict[int, Row]
    """The norms of the gradients."""
    ratios: dict[int, Row]
    """The update-to-weight ratios."""
    batch_norms: dict[int, Floats]
    rules: dict[int, list[str]]
    versions: dict[int, dict[str, Any]]
    """One entry for each start of the run."""
    names: list[str]
    """In the model's order."""
    rollbacks: list[Rollback]
    earlier: int
    """The length of the run that this one replaced by starting afresh, or 0."""

    def matrix(self, rows: Sequence[Row], absent: float = 0.0) -> Floats:
        """Rows by tensors."""
        matrix = np.full((len(rows), len(self.names)), absent)
        for line, row in zip(matrix, rows, strict=True):
            line[row.tensors] = row.values
        return matrix

    def norms_at(self, updates: Sequence[int] | Ints) -> Floats:
        """Updates by tensors, with 0 for an absent gradient."""
        return self.matrix([self.rows[update] for update in updates])

    def recorded(self, key: str) -> Series:
        """The updates for which the log has this column, including recorded NaNs."""
        values = getattr(self, key)
        is_known = ~np.isnan(values)
        if (given := self.series.get(("nan", key))) is not None:
            is_known[given.updates] = True
        return Series(np.flatnonzero(is_known), values[is_known])

    @property
    def span(self) -> int:
        """The number of steps from the first to the last, whether or not each has a record."""
        return int(self.steps[-1] - self.steps[0]) + 1

    def columns(self, count: int) -> Ints:
        """Divide the steps into ``count`` equal bins, and return each update's bin."""
        share = (self.steps - self.steps[0] + 0.5) / self.span
        return np.asarray(np.minimum(share * count, count - 1), np.int64)
