"""Where a gate is in its loader."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain, count, islice
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from gradgate._core import checks
from gradgate.torch._gate import shuffling
from gradgate.torch._hosts import accelerate

T = TypeVar("T")

_END: Any = object()

RUNNING: WeakKeyDictionary[Any, EpochTracker] = WeakKeyDictionary()
"""What ``gate.epoch`` has returned, for every gate, with that gate's tracker."""
_clock = count(1)


class EpochTracker:
    """Counts the epochs and the batches used of this one, and knows which batch is its last."""

    def __init__(self) -> None:
        self.finished = 0
        self.used = 0
        self.length: int | None = None
        self.order: dict[str, Any] | None = None
        """How the loader was shuffled for this epoch, once it has started."""
        self.left: int | None = None
        """The batches left in the epoch, the one in hand included, where that is known."""
        self.remaining: int | None = None
        """The batches that the epoch was to give when it was started or resumed, if known."""
        self._in_hand: int | None = None
        self._loaded_midway = False
        self._last_given_at = 0

    @property
    def next_is_last(self) -> bool:
        """Whether the epoch's last batch is in hand, and has not been backpropagated."""
        return self.left == 1 and self._in_hand == self.used

    def note_used(self) -> None:
        if self._in_hand is not None:
            self.used = self._in_hand + 1

    def follow(self, finished: int, index: int, left: int | None) -> None:
        """Take the position from a host that runs the loader itself."""
        self.finished, self.left = finished, left
        self.used = self._in_hand = index

    def begin(self, loader: Iterable[T], resume: str | None, held: bool = False) -> Generator[T]:
        """The epoch's batches. If they are ``held``, the caller counts those that it has used."""
        checks.choice("resume", resume, "skip", "positioned", None)
        if self._loaded_midway and resume is None:
            raise ValueError(
                f"The state was saved {self.used} batches into an epoch. Pass resume='skip' to "
                "pass over them, or resume='positioned' if the loader starts after them."
            )
        if not held:
            accelerate.check_loader(loader)
        start, inner = self.used if resume else 0, _tracker_of(loader)
        if inner is not None:  # another gate's epoch, which passes over the used batches itself
            if resume == "skip" and inner.used != start:
                raise shuffling.changed_loader(f"the inner gate has used {inner.used}, not {start}")
            length, resume = inner.remaining and start + inner.remaining, "positioned"
        elif resume == "positioned" and start:
            length = self.length  # len() may be the epoch's or the remainder's
        else:
            length = _length_of(loader)
        if resume == "skip" and start:
            if None not in (length, self.length) and length != self.length:
                raise shuffling.changed_loader(
                    f"it had {self.length} batches, and the loader has {length}"
                )
            if self.order is not None:
                shuffling.check_same(loader, self.order)
        self.remaining = None if length is None else length - start
        if held:
            return self._run_held(loader, start, resume, length)
        return self._run(loader, start, resume, length, inner)

    def _run_held(
        self, loader: Iterable[T], start: int, resume: str | None, length: int | None
    ) -> Generator[T]:
        batches = self._start(loader, start, resume)
        self.used, self.length, self._loaded_midway = start, length, False
        yield from batches

    def _run(
        self,
        loader: Iterable[T],
        start: int,
        resume: str | None,
        length: int | None,
        inner: EpochTracker | None,
    ) -> Generator[T]:
        batches = self._start(loader, start, resume)
        self.used, self.length, self._loaded_midway = start, length, False
        prepared = accelerate.is_loader(loader)
        look_ahead = length is None and not prepared and inner is None  # to tell the last batch
        try:
            batch = next(batches, _END)
            while batch is not _END:
                index = self._in_hand = self.used
                if look_ahead:
                    following = next(batches, _END)
                    self.left = 1 if following is _END else None
                elif inner is not None:
                    self.left = inner.left
                else:
                    self.left = length - index if length and index < length else None
                if prepared:
                    self.left = accelerate.batches_left(loader, self.left)
                self._last_given_at = next(_clock)
                yield batch
                self.used = index + 1
                batch = following if look_ahead else next(batches, _END)
        finally:
            self.left = self._in_hand = None

    def _start(self, loader: Iterable[T], start: int, resume: str | None) -> Iterator[T]:
        """The loader's iterator, after the batches that are used."""
        order = self.order if resume == "skip" else None
        if not start and order is None:
            self.order = shuffling.describe(loader)
        skip = start if resume == "skip" else 0
        with nullcontext() if order is None else shuffling.replaying(loader, order):
            batches = iter(loader)
            if order is not None and not skip:  # a sampler shuffles when it is first asked
                return chain(list(islice(batches, 1)), batches)
            found = sum(1 for _ in islice(batches, skip))
        if found < skip:
            raise ValueError(
                f"resume='skip' must pass over {skip} batches, but the loader has {found}. Pass "
                "the whole loader of the saved run, or resume='positioned' with what is left."
            )
        return batches

    def finish(self) -> None:
        self.finished, self.used, self.length, self.order = self.finished + 1, 0, None, None

    def finish_zipped(self) -> None:
        """``zip`` stops with its first iterator. End the epochs that stand after this one in it."""
        for epoch, other in list(RUNNING.items()):
            later = other._last_given_at > self._last_given_at and not epoch.gi_running
            if later and epoch.gi_frame and other.left == 1 and other.used == other._in_hand + 1:  # type: ignore[operator]
                next(epoch, None)

    def resume_at(
        self, finished: int, used: int, length: int | None, order: dict[str, Any] | None
    ) -> None:
        self.finished, self.used, self.length, self.order = finished, used, length, order
        self._loaded_midway = used > 0


def _tracker_of(loader: Any) -> EpochTracker | None:
    while hasattr(loader, "iterable") and loader.iterable is not loader:  # a progress bar
        loader = loader.iterable
    return (
        RUNNING.get(loader)
        if isinstance(loader, Generator) and hasattr(loader, "gi_frame")
        else None
    )


def _length_of(loader: Any) -> int | None:
    # A DataLoader over an endless dataset has the method, and raises.
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None
