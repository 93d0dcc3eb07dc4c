"""``Gate.epoch``: giving out a loader's batches one at a time, and knowing which is the last."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loop import Loop
from gradgate.torch._gate.position import LoaderPosition
from gradgate.torch._gate.reader import LoaderReader
from gradgate.torch._hosts import accelerate

RUNNING: WeakKeyDictionary[Loop[Any], Epoch] = WeakKeyDictionary()
"""What ``gate.epoch`` has returned, for every gate. Two gates may share a loader."""
_clock = count(1)


class Epoch:
    """A loader with no length is read one batch ahead, but only where that can close a window."""

    def __init__(
        self, position: LoaderPosition, ranks: Ranks, loader: Iterable[Any], resume: str | None
    ) -> None:
        position.check(loader, resume)
        accelerate.check_loader(loader)
        self._position, self._ranks, self._loader, self._resume = position, ranks, loader, resume
        source = loaders.source_of(loader)
        self._inner = RUNNING.get(source) if isinstance(source, Loop) else None
        """The epoch of another gate, if that is the loader."""
        if self._inner is not None:
            used = self._inner._position.used if self._inner._resume else 0
            if resume == "skip" and used != position.used:
                raise loaders.changed_loader(f"the inner gate has used {used}, not {position.used}")
        self._is_prepared = accelerate.is_loader(loader)
        self._reader: LoaderReader | None = None
        self._lengths: tuple[float, float] = (0, 0)
        self._given, self._given_at, self._made_at = 0, 0, next(_clock)

    def advance(self, opens_window: bool, closes_window: bool) -> bool:
        """Read the next batch, if there is one. ``closes_window`` says that it fills its window."""
        position, inner, ranks = self._position, self._inner, self._ranks
        reader = position.reader(self._reader, self._loader, self._resume, inner is not None)
        if reader is not self._reader:
            self._start(reader)
        ranks.has_left_epoch = False
        position.before_batch(opens_window)
        if not reader.has(1):
            position.left = None
            return False
        position.in_hand, self._given, self._given_at = position.used, self._given + 1, next(_clock)
        position.left = self._left(must_know=ranks.lockstep or not closes_window)
        if ranks.lockstep:  # raise on all ranks before a forward pass that some could not run
            least, greatest = self._lengths
            # With lengths that are known and equal, there is nothing to ask.
            if least < 0 or (least < greatest and self._given >= least):
                ranks.agree_on_batch(last=position.left == 1)
        return True

    def batch(self) -> Any:
        assert self._reader is not None
        return self._reader.values()[0] if self._inner is None else self._inner.batch()

    @property
    def is_starting(self) -> bool:
        """Before the first batch, and again once a state has been loaded."""
        return self._reader is None or self._reader.is_stale

    def note_leaving(self) -> None:
        if self._position.is_reading(self._reader):
            self._ranks.has_left_epoch = True
            self._ranks.leave()

    def leave(self, is_early: bool) -> None:
        if is_early:
            self.note_leaving()
        self._position.leave(self._reader)

    def finish_zipped(self) -> None:
        """``zip`` stops with its first iterator. End the epochs that stand after this one in it."""
        for generator, other in list(RUNNING.items()):
            if other._is_zipped_after(self) and not generator.is_running:
                next(generator, None)

    def _is_zipped_after(self, first: Epoch) -> bool:
        """Whether this has kept pace with an epoch that has just ended, and has no batch left."""
        position, reader = self._position, self._reader
        if reader is None and self._made_at > first._made_at and not first._given:
            # Both were resumed after their last batch.
            if not (self._resume and position.used and position.order):
                return False
            reader = position.reader(None, self._loader, self._resume, self._inner is not None)
            self._start(reader)
            return not reader.has(1)
        has_used_it = position.in_hand is not None and position.used > position.in_hand
        if (
            self._given_at <= first._given_at
            or not has_used_it
            or not reader
            or reader.loader is None
        ):
            return False
        is_unknown = position.left is None and position.length is None
        return position.left == 1 or (is_unknown and not reader.has(1))

    def _start(self, reader: LoaderReader) -> None:
        position, self._reader = self._position, reader
        if self._inner is not None:
            position.length = self._inner._whole_length()
        if self._ranks.lockstep:
            remaining = None if position.length is None else position.length - position.used
            self._lengths, self._given = self._ranks.agree_on_epoch(remaining), 0

    def _whole_length(self) -> int | None:
        is_positioned = self._resume == "positioned" and self._position.used
        if self._reader is not None or is_positioned:
            return self._position.length
        return loaders.length_of(self._loader)

    def _left(self, must_know: bool) -> int | None:
        position, reader, length = self._position, self._reader, self._position.length
        assert reader is not None
        if self._inner is not None:
            return self._inner._left(must_know)
        left = length - position.used if length and position.used < length else None
        if self._is_prepared:  # which reads ahead by itself
            return accelerate.batches_left(self._loader, left)
        if length is not None or not must_know:
            return left
        if reader.is_stateful and not reader.take_state():
            return None  # its own state would be one batch ahead, and the gate cannot keep another
        return None if reader.has(2) else 1
