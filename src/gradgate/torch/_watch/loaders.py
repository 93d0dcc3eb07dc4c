"""Following the program's ``DataLoader`` objects from epoch to epoch."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

from torch.utils import data

from gradgate.torch._watch import private
from gradgate.torch._watch.events import LoaderRun

_FIRST_ROWS = 64
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_MOST_WRAPPERS = 4


class Loaders:
    def __init__(self) -> None:
        self.latest: LoaderRun | None = None
        """The epoch that gave the last batch."""
        self.batches = 0
        self._epochs: weakref.WeakKeyDictionary[Any, tuple[Any, LoaderRun]]
        self._epochs = weakref.WeakKeyDictionary()

    def note_indices(self, iterator: Any, indices: Any) -> None:
        epoch, rows = self._epoch_of(iterator), indices if type(indices) is list else [indices]
        epoch.batch_size = epoch.batch_size or len(rows)
        if room := _FIRST_ROWS - len(epoch.first_rows):
            epoch.first_rows += [row for row in rows[:room] if isinstance(row, int)]

    def note_batch(self, iterator: Any) -> LoaderRun:
        self.latest = self._epoch_of(iterator)
        self.batches += 1
        return self.latest

    def _epoch_of(self, iterator: Any) -> LoaderRun:
        """With persistent workers, one iterator serves all epochs."""
        dataset, sampler, order = private.sources_of(iterator)
        known = self._epochs.get(iterator)
        if known is None or known[0] is not order:
            epoch = LoaderRun(id(dataset), _length(dataset), _shuffler(sampler))
            known = self._epochs[iterator] = order, epoch
        return known[1]


def _length(dataset: Any) -> int:
    with suppress(TypeError, NotImplementedError):
        return 0 if isinstance(dataset, data.IterableDataset) else len(dataset)
    return 0


def _shuffler(sampler: Any) -> str | None:
    for _ in range(_MOST_WRAPPERS):
        if isinstance(sampler, _RANDOM) or getattr(sampler, "shuffle", None) is True:
            return type(sampler).__name__
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return None
