"""Seeing whether a loader that has no state carries anything from one pass into the next.

Its batches cannot show that, since noise and global shuffles also make every pass differ. Its
attributes can: a count or a generator that is elsewhere at each start, or a kept iterator.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from gradgate.lightning._sources import data_loaders_of, holder_of, is_indexed
from gradgate.torch._gate import loaders
from gradgate.torch._gate.attributes import checksum, walk
from gradgate.torch._gate.streams import is_stream
from gradgate.torch._passes.reachable import generator_state, has_generator_state


class Need(IntEnum):
    """What of each earlier pass a new loader must repeat."""

    NOTHING = 0
    STARTS = 1
    READS = 2


class Look(NamedTuple):
    """The loaders' attributes at one moment, by their paths."""

    values: Mapping[str, int | str]
    """A count, or the checksum of anything else."""
    streams: Mapping[str, int]
    """The ``id`` of each iterator."""

    @classmethod
    def at(cls, sources: Sequence[Any]) -> Look:
        roots = {(i, j): x for i, each in enumerate(sources) for j, x in enumerate(_movers(each))}
        datasets = [source.dataset for source in sources if is_indexed(source)]
        values, streams = {}, {}
        for path, item in walk(roots, datasets):
            if is_stream(item) and loaders.is_one_shot(item):
                streams[repr(path)] = id(item)
                continue
            with suppress(RuntimeError):  # a deque that a thread fills
                if (value := _value_of(item)) is not None:
                    values[repr(path)] = value
        return cls(values, streams)

    def changes_until(self, later: Look) -> dict[str, int | str]:
        """The values that differ later, as they were. One that did not yet exist is empty."""
        paths = {path for path, _ in self.values.items() ^ later.values.items()}
        return {path: self.values.get(path, "") for path in paths}

    def has(self, values: Mapping[str, int | str]) -> bool:
        """Counts decide if there are any, since a generator may be seeded anew in every run."""
        counts = {path: value for path, value in values.items() if type(value) is int}
        return all(self.values.get(path, "") == then for path, then in (counts or values).items())


class Drift:
    """One pass's looks. Make it just before the loaders are started."""

    def __init__(self, sources: Sequence[Any], last: Drift | None) -> None:
        self._sources, self.before = sources, Look.at(sources)
        self._first: Look | None = None
        self._end: Look | None = None
        self.last: Look | None = None
        """The values after the last pass's first read, and the iterators at its end."""
        if last is not None:
            self.last = Look((last._first or last.before).values, last.end.streams)

    def note_first_read(self) -> None:
        self._first = Look.at(self._sources)

    def note_end(self) -> None:
        """Before the hooks that may prepare the next epoch."""
        self._end = self.end

    @property
    def end(self) -> Look:
        return self._end or Look.at(self._sources)

    def verdict(self) -> tuple[Need, dict[str, int | str]]:
        """Also returns what the pass has changed. With no last pass, all of that may matter."""
        first, end = self._first or self.before, self.end
        changed = self.before.changes_until(end)
        drifting, kept = set(changed), set(end.streams.items())
        if self.last is not None:  # a value that each start puts back carries nothing
            drifting &= self.last.changes_until(first).keys()
            kept = self.last.streams.items() & first.streams.items()
        if kept or drifting & first.changes_until(end).keys():
            return Need.READS, changed
        return Need.STARTS if drifting else Need.NOTHING, changed


def may_drift(source: Any) -> bool:
    return bool(_movers(source)) or drifts_in_workers(source)


def drifts_in_workers(source: Any) -> bool:
    """Persistent workers keep copies of a stream, which cannot be looked at."""
    inner = data_loaders_of(source) if holder_of(source) is None else []
    return any(each.persistent_workers and not is_indexed(each) for each in inner)


def _movers(source: Any) -> list[Any]:
    """What decides a loader's rows in this process, unless a state or an ``Order`` holds that."""
    if holder_of(source) is not None or loaders.has_known_order(source) or loaders.is_inert(source):
        return []
    movers = [] if isinstance(source, DataLoader) else [source]
    for loader in data_loaders_of(source):
        if is_indexed(loader):
            movers += loaders.parts_of(loader)[1:]
        elif not loader.num_workers:
            movers.append(loader.dataset)
    return movers


def _value_of(item: Any) -> int | str | None:
    if type(item) is int:
        return item
    if has_generator_state(item):
        return checksum(repr(generator_state(item)))
    is_scalar = isinstance(item, np.integer) or (type(item) is torch.Tensor and not item.dim())
    return checksum(item) if is_scalar or type(item) in (list, deque, str) else None
