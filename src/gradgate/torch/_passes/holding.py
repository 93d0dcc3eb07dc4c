"""Keeping held batches safe from a loader that writes later batches into the same memory.

Nothing tells in advance whether a loader does that. So batches are copied until the loader has left
some alone for as many reads as they must now last. From then on they are only watched.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gradgate.torch._passes.batch import (
    Batch,
    Overwritten,
    RecordedArray,
    are_equal,
    copy_of,
    is_in_shared_memory,
)

_TRIAL_BATCHES = 4
"""A loader is not trusted before so many of its batches have outlasted a read."""


class BatchHolder:
    """What is known of one loader. ``held`` is always its batches that are in use, oldest first."""

    def __init__(self) -> None:
        self._reuses_memory = False
        self._tried = 0
        self._safe_reads = 0
        """The most reads that a batch has outlasted."""

    def before_read(self, held: Sequence[Batch]) -> None:
        try:
            if len(held) > 1:
                held[-2].replace_where(is_in_shared_memory)
            if self._reuses_memory or self._tried < _TRIAL_BATCHES or len(held) > self._safe_reads:
                self._copy(held)
        except Overwritten:
            raise self._too_late() from None

    def after_reads(self, held: Sequence[Batch], outlasted: int) -> None:
        """Give each batch the values that it had. The first ``outlasted`` have met a later read."""
        uses = Counter(each.address for batch in held for each in batch.arrays.values())
        try:
            for batch in held[:outlasted]:
                changed = {
                    key: each.first_values()
                    for key, each in batch.arrays.items()
                    if self._was_overwritten(each, uses[each.address] > 1)
                }
                self._reuses_memory |= bool(changed)
                batch.rebuild(changed)
        except Overwritten:
            raise self._too_late() from None
        self._tried += outlasted
        self._safe_reads = max(self._safe_reads, outlasted)

    def _copy(self, held: Sequence[Batch]) -> None:
        for index in reversed(range(len(held))):
            batch = held[index]
            if batch.is_copied:
                return
            earlier = held[index - 1].arrays if index and not self._reuses_memory else {}
            for key, each in batch.arrays.items():
                # A constant that every batch holds, such as a graph's features, is copied once.
                copy = earlier[key].copy if key in earlier else None
                is_constant = copy is not None and are_equal(each.array, copy)
                each.copy = copy if is_constant else copy_of(each)
            batch.is_copied = True

    def _was_overwritten(self, array: RecordedArray, came_twice: bool) -> bool:
        if self._reuses_memory and array.copy is not None:
            return True
        return array.has_changed(exactly=came_twice)

    def _too_late(self) -> RuntimeError:
        self._reuses_memory = True
        return RuntimeError(
            "The loader has begun to write new batches into the memory of earlier ones, and one "
            "that the gate held is lost. Nothing was trained on it. Have the loader give copies, "
            "or go on with resume='skip': the gate now copies this loader's batches."
        )
