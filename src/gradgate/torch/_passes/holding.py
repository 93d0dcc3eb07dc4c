"""Keeping held batches safe from a loader that writes later batches into the same memory.

Nothing tells in advance whether a loader does that. So batches are copied until the loader has left
some alone for as many reads as they must now last. From then on they are only watched.

A loader's thread may refill a buffer at any time after the next read. So in a program with other
threads or processes the copies are what is trained on, and one batch is watched for longer.
"""

from __future__ import annotations

import multiprocessing
import threading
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
_WITNESS_READS = 16
"""Nor, beside other threads, before one batch has outlasted so many more."""


class BatchHolder:
    """What is known of one loader. ``held`` is always its batches that are in use, oldest first."""

    def __init__(self) -> None:
        self._reuses_memory = False
        self._tried = 0
        self._safe_reads = 0
        """The most reads that a batch has outlasted."""
        self._witness: list[RecordedArray] = []
        self._witness_reads = 0

    def before_read(self, held: Sequence[Batch]) -> None:
        self._look_at_witness()
        is_on_trial = self._tried < _TRIAL_BATCHES or self._witness or len(held) > self._safe_reads
        try:
            held[-1].replace_where(is_in_shared_memory)
            if self._reuses_memory or is_on_trial:
                self._copy(held)
        except Overwritten:
            raise self._too_late() from None

    def after_reads(self, held: Sequence[Batch], outlasted: int) -> None:
        """Give each batch the values that it had. The first ``outlasted`` have met a later read."""
        uses = Counter(each.address for batch in held for each in batch.arrays.values())
        may_change_later = self._witness_reads < _WITNESS_READS and _has_company()
        try:
            for batch in held[:outlasted]:
                changed = {
                    key: each.first_values()
                    for key, each in batch.arrays.items()
                    if self._was_overwritten(each, uses[each.address] > 1)
                }
                self._reuses_memory |= bool(changed)
                if may_change_later and not self._reuses_memory:
                    changed = self._set_aside(batch, uses)
                batch.rebuild(changed)
        except Overwritten:
            raise self._too_late() from None
        self._tried += outlasted
        self._safe_reads = max(self._safe_reads, outlasted)

    def forget_witness(self) -> None:
        """When a loop ends. A trial that is not over then starts again."""
        if self._witness:
            self._witness, self._tried = [], 0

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

    def _set_aside(self, batch: Batch, uses: Counter[int]) -> dict[int, object]:
        """The copies to train on. Constants stay, and so do tensors that want a gradient."""
        arrays = {
            key: each
            for key, each in batch.arrays.items()
            if each.copy is not None
            and uses[each.address] == 1
            and not getattr(each.array, "requires_grad", False)
        }
        self._witness = self._witness or [each.alias() for each in arrays.values()]
        return {key: each.copy for key, each in arrays.items()}

    def _look_at_witness(self) -> None:
        if self._witness:
            self._reuses_memory |= any(each.has_changed() for each in self._witness)
            self._witness_reads += 1
            if self._reuses_memory or self._witness_reads == _WITNESS_READS:
                self._witness = []

    def _too_late(self) -> RuntimeError:
        self._reuses_memory = True
        return RuntimeError(
            "The loader has begun to write new batches into the memory of earlier ones, and one "
            "that the gate held is lost. Nothing was trained on it. Have the loader give copies, "
            "or go on with resume='skip': the gate now copies this loader's batches."
        )


def _has_company() -> bool:
    others = [each for each in threading.enumerate() if not each.name.startswith("gradgate")]
    return len(others) > 1 or bool(multiprocessing.active_children())
