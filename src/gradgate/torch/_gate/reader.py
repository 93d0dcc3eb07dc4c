"""Reading a loader: the batches that are out of it and not yet used, and how to get there again."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from gradgate._core.schema import INTEGER
from gradgate.torch._gate import loaders
from gradgate.torch._gate.cursors import Cursors
from gradgate.torch._gate.loaders import LoaderState
from gradgate.torch._gate.streams import Streams, reference
from gradgate.torch._passes import random_state
from gradgate.torch._passes.batch import Batch, Imprint, Overwritten
from gradgate.torch._passes.holding import BatchHolder
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private import forget_loaded_state

TRAIL_SCHEMA = {
    "reads": INTEGER,
    "ended": bool,
    "draws": [{"read": INTEGER, "random": random_state.SCHEMA}],
    "last": [INTEGER],
    "before_last": [INTEGER],
}

_END: Any = object()
_KEPT_DRAWS = 4
_FINGERPRINTED_PARTS = 64


class Trail(NamedTuple):
    """How far an epoch's loader has been read, with what it takes to read as far again."""

    reads: int = 0
    ended: bool = False
    draws: tuple[tuple[int, RandomState], ...] = ()
    """The last reads in which the loader drew global random numbers, and the state before each."""
    last: Sequence[Any] = ()
    """The contents of the last batch, or their checksums."""
    before_last: Sequence[Any] = ()

    @property
    def shows_batches(self) -> bool:
        """False if they all look alike, as on an accelerator, where their values are not read."""
        return fingerprint(self.last) != fingerprint(self.before_last)

    def stored(self) -> dict[str, Any]:
        return {
            "reads": self.reads,
            "ended": self.ended,
            "draws": [{"read": read, "random": state.stored()} for read, state in self.draws],
            "last": fingerprint(self.last),
            "before_last": fingerprint(self.before_last),
        }

    @classmethod
    def loaded(cls, stored: Mapping[str, Any]) -> Trail:
        draws = tuple(
            (each["read"], RandomState.loaded(each["random"])) for each in stored["draws"]
        )
        last, before_last = (list(map(_Checksum, stored[key])) for key in ("last", "before_last"))
        return cls(stored["reads"], stored["ended"], draws, last, before_last)


class _Checksum(int):
    """Stands for a part of a batch in a trail that was loaded."""


def fingerprint(contents: Sequence[Any]) -> list[int]:
    """A checksum for each part of a batch."""

    def checksum(part: Any) -> int:
        if isinstance(part, Imprint):
            return zlib.crc32(repr(part.shape).encode() + part.data)
        return int(part) if isinstance(part, _Checksum) else zlib.crc32(repr(part).encode())

    return list(map(checksum, contents[:_FINGERPRINTED_PARTS]))


def have_same_rows(found: Sequence[int], wanted: Sequence[int], other: Sequence[int]) -> bool:
    """For fingerprints. A part that changes from batch to batch, as labels do, shows the rows."""
    parts = zip(found, wanted, other, strict=False)
    return found == wanted or any(now == then != elsewhere for now, then, elsewhere in parts)


class LoaderReader:
    """One pass over a loader. It never closes the loader, nor reads more than it is asked to."""

    def __init__(
        self,
        loader: Iterable[Any],
        holder: BatchHolder,
        leaves_trail: bool = True,
        is_inert: bool = False,
    ) -> None:
        self.holder, self.trail = holder, Trail()
        self.held: list[Batch] = []
        self.is_inert = is_inert or loaders.is_inert(loader)
        self.is_one_shot = loaders.is_one_shot(loader)
        self.is_stale = False
        """Set when a state is loaded, after which the loop must open its loader again."""
        self._leaves_trail = leaves_trail and not self.is_inert
        self._saves_states = self._leaves_trail and loaders.is_stateful(loader)
        self.is_stateful = self._saves_states
        self.states: list[LoaderState] = []
        """A stateful loader's first state in the epoch, and its last few."""
        self._loaded: LoaderState | None = None
        self._outlasted = 0
        self.loader: Any = loader
        self._iterator: Iterator[Any] | None = None
        self._source = reference(loaders.source_of(loader))
        self._streams: Streams | None = None
        """Once the loop is left, those from which the held batches came."""
        self.cursors: Cursors | None = None
        self.first: Sequence[Any] = ()
        """The contents of the pass's first batch."""

    def copy_for(self, loader: Iterable[Any]) -> LoaderReader:
        """A reader for a new loop over the same iterator, which takes over the held batches."""
        reader = LoaderReader(loader, self.holder)
        reader.trail, reader.held, reader._outlasted = self.trail, self.held, self._outlasted
        reader.states, reader.cursors, reader.first = self.states, self.cursors, self.first
        self.held = []
        return reader

    def detach(self) -> None:
        """Let go of the loader, whose workers can then end.

        The held batches are kept only if the loader may go on after them.
        """
        if self.is_one_shot and self.held and self.loader is not None:
            self._streams = Streams(self.loader)
        if self.cursors is not None and self.loader is not None:
            self.cursors.note_leaving()
        self.loader = self._iterator = None
        self._saves_states = False
        self.holder.forget_witness()
        if not (self.is_one_shot or self.cursors):
            self.held = []

    def is_of(self, loader: Iterable[Any]) -> bool:
        """Also for a new wrapper around the iterator whose next batches this holds."""
        if self._source() is loaders.source_of(loader):
            return True
        streams = self._streams if self.held and loaders.is_one_shot(loader) else None
        return streams is not None and streams.are_those_of(loader)

    @property
    def is_awaited(self) -> bool:
        """Whether it holds batches of a loader that a later loop may go on with."""
        return bool(self.held and (self._source() is not None or self._streams or self.cursors))

    def before_next_pass(self) -> None:
        """Copy the held batches. ``values`` then raises for a batch that is lost."""
        if self.cursors is not None:
            self.cursors.note_return()
        self._outlasted = len(self.held)
        with suppress(Overwritten):
            for batch in self.held:
                batch.take_over()
            self._outlasted = 0

    def put_first(self, earlier: LoaderReader, used: int) -> None:
        """Take over the batches that it has not used, but for any that the loader gives again.

        They come after ``used`` others.
        """
        self.values()
        own, left, earlier.held = self.held, earlier.held, []
        known = [fingerprint(batch.contents) for batch in left]
        if own and earlier.trail.shows_batches and (first := fingerprint(own[0].contents)) in known:
            left = left[: known.index(first)]
        seen = [earlier.trail.before_last, earlier.trail.last]
        *_, before_last, last = seen + [batch.contents for batch in own]
        reads = used + len(left) + len(own)
        shift = reads - self.trail.reads
        self.held, self._outlasted = [*left, *own], min(earlier._outlasted, len(left))
        self.trail = Trail(reads, self.trail.ended, (), last, before_last)
        self.states = [state._replace(read=state.read + shift) for state in self.states]
        self.cursors = earlier.cursors  # which has seen the loader move for longer

    def has(self, count: int) -> bool:
        """Read until so many batches are held. Says whether the loader had enough."""
        while len(self.held) < count and not self.trail.ended:
            self._read()
        return len(self.held) >= count

    def values(self) -> list[Any]:
        """The held batches, as the loader gave them."""
        if self._outlasted:
            outlasted, self._outlasted = self._outlasted, 0
            try:
                self.holder.after_reads(self.held, outlasted)
            except RuntimeError:
                self.held = []
                raise
        return [batch.value for batch in self.held]

    def take_over(self, index: int) -> Any:
        """A held batch, for a pass that may write to it before the next is read."""
        self.values()
        self.held[index].take_over()
        return self.held[index].value

    def release(self, count: int) -> None:
        del self.held[:count]

    def load(self, state: LoaderState) -> None:
        state.give_to(self.loader)
        self._loaded = state
        if not state.read:
            forget_loaded_state(loaders.source_of(self.loader))

    def take_state(self) -> bool:
        """Keep a stateful loader's state before its next read. Says whether it could be had."""
        read = self.trail.reads
        is_known = self.trail.ended or (self.states and self.states[-1].read == read)
        if self._saves_states and not is_known:
            state = LoaderState.of(self.loader, read)
            self._saves_states = state is not None
            self.states = [*self.states[:1], *self.states[1:][-2:], state] if state else []
        return self._saves_states

    def states_for(self, used: int) -> list[LoaderState]:
        """The epoch's first state, and the last from which the last batch is read again."""
        self.take_state()
        early = [each for each in self.states if each.read <= min(used, self.trail.reads - 1)]
        return [*self.states[:1], *early[1:][-1:]]

    def catch_up(self, first: int, used: int, trail: Trail) -> Sequence[Any]:
        """The loader's next batch is number ``first``. Read it as far as it was read before.

        Returns the contents of the last batch, if that was among those read.
        """
        draws, target = dict(trail.draws), max(trail.reads, used)
        self.trail, self.held, self._outlasted = Trail(first), [], 0
        if trail.ended and first == target:  # a stateful loader would start its next epoch
            self.trail = trail
            return ()
        if not (target or trail.ended):  # the first read starts the loader, and notes its draws
            return ()
        if first in draws:  # starting the loader is a part of its first read
            draws.pop(first).restore()
        looks_at_first = not first or self.is_one_shot or self._loaded is not None
        iterator = self._start(first < target and looks_at_first)
        for stop in sorted({*draws, min(used, max(target - 1, first))}):
            if (reads := self.trail.reads) <= stop <= min(used, target - 1):
                self.trail = Trail(reads + sum(1 for _ in islice(iterator, stop - reads)))
                if stop in draws:
                    draws[stop].restore()
        while self.trail.reads < target + trail.ended and not self.trail.ended:
            if self.trail.reads in draws:
                draws[self.trail.reads].restore()
            self._read()
        if self.trail.reads < used:
            return ()
        self.values()
        self.release(len(self.held) - (self.trail.reads - used))
        found = {target: self.trail.last, target + 1: self.trail.before_last}.get(
            self.trail.reads, ()
        )
        if self.trail.reads == trail.reads:
            self.trail = trail._replace(ended=self.trail.ended)
        return found

    def _read(self) -> None:
        trail = self.trail
        if self.is_inert:
            value, draws = self._next(), trail.draws
        else:
            if self.held:
                self.holder.before_read(self.held)
                self._outlasted = len(self.held)
            before = RandomState() if self._leaves_trail else None
            if len(self.held) < 2:
                self.take_state()
            value, draws = self._next(), trail.draws
            if before is not None and not before.equals(RandomState()):
                draws = (*draws[1 - _KEPT_DRAWS :], (trail.reads, before))
        if value is _END:
            self.trail = trail._replace(ended=True, draws=draws)
            return
        batch = Batch(value, record=not self.is_inert)
        self.held.append(batch)
        self.trail = Trail(trail.reads + 1, False, draws, batch.contents, trail.last)

    def _next(self) -> Any:
        return next(self._iterator or self._start(reads_first=True), _END)

    def _start(self, reads_first: bool) -> Iterator[Any]:
        """``reads_first`` reads one batch at once, and keeps it for the next read."""
        with loaders.safe_from_closing(self.loader):  # a progress bar looks at its first read
            # islice and chain call iter() again, which would rewind an iterator that resets in it.
            iterator = map(next, repeat(iter(self.loader)))
            first = list(islice(iterator, int(reads_first)))
        if reads_first and (loaded := self._loaded) is not None:
            self._loaded = None
            forget_loaded_state(loaders.source_of(self.loader))
            if not (first or loaded.read):  # the state was that at the end of the epoch before
                return self._start(reads_first)
        if self._leaves_trail:
            self.cursors = Cursors(self.loader)
            self.first = Batch(first[0]).contents if first else ()
        self._iterator = chain(map(first.pop, [0] * len(first)), iterator)
        return self._iterator
