"""Cutting a batch into pieces that fit into memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate._core.schema import INTEGER, NUMBER, OrNone
from gradgate.torch._gate.losses import weigh
from gradgate.torch._gate.plan import HeldBatch
from gradgate.torch._gate.weighting import Weights
from gradgate.torch._passes.containers import walk
from gradgate.torch._passes.rows import NoRows, count_rows, guess_rows, take_rows

_ARRAY = (torch.Tensor, np.ndarray)
_SMALLEST_SHARE = 2.0**-10
"""Of a batch that has no size to go by, and so counts as 1."""
_FIRST_PATIENCE, _MAX_PATIENCE = 16, 256
"""Windows until twice the size is tried. Each try that fails wastes part of a window, and so
doubles the wait."""

_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|out of memory|STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
    r"|OUT_OF_(DEVICE_)?MEMORY|HOST_ALLOCATION_FAILED|DEVICE_ALLOCATION_FAILED"
)
_CHECKS = 4
"""The pieces on which a cut is checked at most. One with a NaN or no labels cannot tell."""

REMEDY = (
    "Pass split=f, where f(batch) returns two batches: that cut is trusted. If the loss compares "
    "rows, as a contrastive one does, no cut is right, so use smaller batches."
)

SCHEMA = {"size": OrNone(NUMBER), "patience": INTEGER, "windows": INTEGER, "trying": bool}


@dataclass
class SplitLimit:
    """It is part of a gate's state, since how a batch is cut decides the update's last bits."""

    size: float | None = None
    patience: int = _FIRST_PATIENCE
    windows: int = 0
    """Since the size last changed."""
    trying: bool = False
    """Whether that change was upward."""

    def allows(self, size: float) -> bool:
        return self.size is None or size <= self.size

    def lower(self, size: float) -> None:
        if self.trying:
            self.patience = min(2 * self.patience, _MAX_PATIENCE)
        self.size, self.windows, self.trying = size, 0, False

    def after_window(self, was_cut: bool) -> None:
        """Only a window that had to be cut counts toward the next try."""
        if self.size is not None and was_cut:
            self.windows += 1
            if self.windows >= self.patience:
                self.size, self.windows, self.trying = 2 * self.size, 0, True


@dataclass
class CutRecord:
    """What is known of ``split=True`` under one ``loss_of``."""

    checks_left: int = _CHECKS
    is_proven: bool = False


class Piece(NamedTuple):
    """A batch or a part of one, with its weights and its size."""

    batch: Any
    weights: Weights
    size: float
    first_row: int | None = 0
    """In the whole batch. It is not known where the user's function has cut."""


class Splitter:
    """Halves batches until they are within a limit, which falls when memory runs out."""

    def __init__(
        self, split: Any, weight: Callable[[Any], Any] | None, limit: SplitLimit, record: CutRecord
    ) -> None:
        if not (isinstance(split, bool) or callable(split)):
            raise TypeError(
                f"split must be True, False or a function from a batch to two, not {split!r}."
            )
        self.enabled = split is not False
        self._cut = split if callable(split) else halves
        self._weight, self._limit, self._record = weight, limit, record

    @property
    def is_unproven(self) -> bool:
        return self._cut is halves and self._limit.size is not None and not self._record.is_proven

    def to_check(self, held: HeldBatch) -> Iterator[tuple[Piece, list[Piece], bool]]:
        """Ever smaller pieces that may fit, each with its halves and True. Last comes the smallest
        with False, for a try without gradients."""
        piece, last = _whole(held), None
        if self.is_unproven and self._record.checks_left and not self._limit.allows(piece.size):
            while (two := self._halve(piece)) is not None:
                if self._limit.allows(piece.size):
                    yield piece, two, True
                last, piece = (piece, two, False), two[0]
        if last is not None:
            yield last

    def note_check(self, has_passed: bool) -> None:
        self._record.checks_left -= 1
        self._record.is_proven = has_passed

    def pieces(self, held: HeldBatch) -> list[Piece]:
        if not self.enabled:
            return [Piece(held.value, held.weights, 0)]
        return self._within_limit(_whole(held))

    def shrink(self, failed: Piece) -> bool:
        """After this piece has run out of memory. Says whether there are smaller ones to try."""
        if (two := self._halve(failed)) is None:
            return False
        self._limit.lower(max(piece.size for piece in two))
        return True

    def _within_limit(self, piece: Piece) -> list[Piece]:
        if self._limit.allows(piece.size) or (two := self._halve(piece)) is None:
            return [piece]
        return [part for half in two for part in self._within_limit(half)]

    def _halve(self, piece: Piece) -> list[Piece] | None:
        if (two := self._cut(piece.batch)) is None:
            return None
        if not (isinstance(two, tuple | list) and len(two) == 2):
            raise TypeError(f"split(batch) must return two batches, not a {type(two).__name__}.")
        sizes = [piece.size / 2 if (size := _size(half)) is None else size for half in two]
        if min(sizes) < _SMALLEST_SHARE or max(sizes) >= piece.size:
            return None
        # The halves share out the piece's own weights, which the window's totals were made from.
        counts = [
            weigh(half, self._weight) if self._weight else {None: _rows(half)} for half in two
        ]
        if self._weight and any(
            0 < w == counts[0][k] == counts[1][k] for k, w in piece.weights.items()
        ):
            raise ValueError(
                "Memory ran out and a batch was cut in two, but weight gives each half the count "
                "of the whole. Have it count from the batch's tensors. If the batch is a list of "
                "samples, or holds its own count, pass a split=f that cuts it rightly."
            )
        totals = {key: sum(count[key] for count in counts) for key in piece.weights}
        start = piece.first_row if self._cut is halves else None
        starts = [start, None if start is None else start + count_rows(two[0])]
        return [
            Piece(
                half,
                {
                    k: w * (count[k] / totals[k] if totals[k] else 0.5)
                    for k, w in piece.weights.items()
                },
                size,
                first_row,
            )
            for half, count, size, first_row in zip(two, counts, sizes, starts, strict=True)
        ]


def is_out_of_memory(error: BaseException) -> bool:
    """Only the GPU's caching allocator has an error of its own, and TorchScript rewords that."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def halves(batch: Any) -> tuple[Any, Any] | None:
    """Cut along the first axis of every tensor. None if there is only one row."""
    try:
        rows = count_rows(batch)
        middle = (rows + 1) // 2
        two = take_rows(batch, slice(middle)), take_rows(batch, slice(middle, None))
    except NoRows as error:
        raise TypeError(
            f"Memory ran out, and split=True cannot cut this batch, as {error}. Pass split=f, "
            "where f(batch) returns two batches."
        ) from None
    return two if rows > 1 else None


def _whole(held: HeldBatch) -> Piece:
    return Piece(held.value, held.weights, _size(held.value) or 1.0)


def _size(batch: Any) -> float | None:
    """What the memory of a pass is taken to grow with: the elements, or else the length."""
    if arrays := [item for _, item, _ in walk(batch) if isinstance(item, _ARRAY)]:
        return sum(
            each.numel() if torch.is_tensor(each) else each.size for each in arrays if each.ndim
        )
    return (
        len(batch) if isinstance(batch, Sized) and not isinstance(batch, tuple | Mapping) else None
    )


def _rows(batch: Any) -> float:
    if (size := guess_rows(batch)) is None:
        raise TypeError(
            f"The rows of a {type(batch).__name__} cannot be counted, so its pieces have no "
            "shares. With split=f, pass weight= too."
        )
    return size
