"""Where a gate is in its loader."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

from gradgate._core import checks
from gradgate.torch._update import accelerate

T = TypeVar("T")

_END: Any = object()


class EpochTracker:
    """Counts the epochs and the batches used of this one, and knows which batch is its last."""

    def __init__(self) -> None:
        self.finished = 0
        self.left: int | None = None
        """The batches left in the epoch, the one in hand included, where that is known."""
        self.used = 0
        self.length: int | None = None
        self._in_hand: int | None = None
        self._loaded_midway = False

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

    def begin(self, loader: Iterable[T], resume: str | None) -> Generator[T]:
        checks.choice("resume", resume, "skip", "positioned", None)
        if self._loaded_midway and resume is None:
            raise ValueError(
                f"The state was saved {self.used} batches into an epoch. Pass resume='skip' to "
                "pass over them, or resume='positioned' if the loader starts after them."
            )
        accelerate.check_loader(loader)
        start = self.used if resume else 0
        # A positioned loader's len() may be the epoch's or the remainder's. The saved one is known.
        length = self.length if resume == "positioned" and start else _length_of(loader)
        return self._run(loader, start, start if resume == "skip" else 0, length)

    def _run(self, loader: Iterable[T], start: int, skip: int, length: int | None) -> Generator[T]:
        batches = iter(loader)
        if (found := sum(1 for _ in islice(batches, skip))) < skip:
            raise ValueError(
                f"resume='skip' must pass over {skip} batches, but the loader has {found}. Pass "
                "the whole loader of the saved run, or resume='positioned' with what is left."
            )
        self.used, self.length, self._loaded_midway = start, length, False
        prepared = accelerate.is_loader(loader)
        look_ahead = length is None and not prepared  # nothing else can tell the last batch
        try:
            batch = next(batches, _END)
            while batch is not _END:
                index = self._in_hand = self.used
                if look_ahead:
                    following = next(batches, _END)
                    self.left = 1 if following is _END else None
                else:
                    self.left = length - index if length and index < length else None
                if prepared:
                    self.left = accelerate.batches_left(loader, self.left)
                yield batch
                self.used = index + 1
                batch = following if look_ahead else next(batches, _END)
        finally:
            self.left = self._in_hand = None

    def finish(self) -> None:
        self.finished, self.used, self.length = self.finished + 1, 0, None

    def resume_at(self, finished: int, used: int, length: int | None) -> None:
        self.finished, self.used, self.length = finished, used, length
        self._loaded_midway = used > 0


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):  # as a DataLoader over an endless dataset does
        return None
