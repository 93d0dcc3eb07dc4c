"""Where a loader that is no iterator may keep its place from one pass to the next.

Its batches cannot show that it has gone on, since a new shuffle also gives new ones. But it must
keep its place somewhere: in a stream that outlives the pass, or in a value that the pass changes.
If it gives new batches although nothing in it has changed, its place is outside, as on a server.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gradgate.torch._gate.attributes import (
    UNREADABLE,
    Path,
    glimpse_of,
    members,
    place_in,
    starts_again,
    walk,
)
from gradgate.torch._gate.loaders import is_one_shot, source_of
from gradgate.torch._gate.streams import iterables_behind, reference
from gradgate.torch._passes.reachable import GENERATORS

_SHUFFLERS = (*GENERATORS, DataLoader)

Places = dict[Path, Any]
"""By the ``id`` of a loader and the names below it: a plain value, or a reference to a stream."""


class Cursors:
    """Make one just after the first read of a pass. It keeps no loader alive."""

    def __init__(self, loader: Any) -> None:
        self._keepers = list(map(reference, _keepers_of(loader)))
        self._may_be_outside = not (is_one_shot(loader) or starts_again(source_of(loader)))
        """Not so for an iterator, since a new one may simply have been given other arguments."""
        self._first, self._last = self._places(), Places()
        self._settings = self._find(glimpse_of)
        """Glimpses of all that a pass leaves as it is."""
        self.is_touched = False
        """Whether the program has changed any of that since it left the pass."""

    def note_leaving(self) -> None:
        """Only the streams that it still has, and the values that the pass has changed, count."""
        self._last = {
            path: last
            for path, last in self._places().items()
            if path in self._last or (path in self._first and _is_in_use(self._first[path], last))
        }
        self._settings = dict(self._settings.items() & self._find(glimpse_of).items())
        if used := {path[0] for path in self._last}:
            self._keepers = [each for each in self._keepers if id(each()) in used]

    def __bool__(self) -> bool:
        """Whether the loader may go on."""
        may_go_on = self.have_moved or self._may_be_outside
        return may_go_on and all(each() is not None for each in self._keepers)

    @property
    def have_moved(self) -> bool:
        return bool(self._last)

    @property
    def has_stream(self) -> bool:
        """Whether it still reads from the stream of that pass."""
        now = self._places()
        return any(callable(x) and _is_in_use(x, now.get(path)) for path, x in self._last.items())

    def note_return(self) -> None:
        """Just before the loader's next pass."""
        self.is_touched = bool(self._changed_settings())

    @property
    def may_be_outside(self) -> bool:
        return self._may_be_outside and not self.is_touched

    @property
    def can_shuffle(self) -> bool:
        """Whether the loader has a random generator of its own, or has counted a new epoch."""
        has_counted = any(type(glimpse) is int for glimpse in self._changed_settings())
        return has_counted or any(isinstance(item, _SHUFFLERS) for _, item in self._walk())

    def are_of(self, loader: Any) -> bool:
        ours = {id(each()) for each in self._keepers}
        return bool(self) and ours <= set(map(id, _keepers_of(loader)))

    def moved_from_start(self) -> list[bool]:
        """For each cursor, whether it is elsewhere than after the pass's first read."""
        return self._moved_from(self._first)

    def moved_from_end(self) -> list[bool]:
        return self._moved_from(self._last)

    def _moved_from(self, then: Places) -> list[bool]:
        now = self._places()
        return [path in now and _is_in_use(then[path], now[path]) for path in self._last]

    def _changed_settings(self) -> list[Any]:
        return [glimpse for _, glimpse in self._settings.items() - self._find(glimpse_of).items()]

    def _places(self) -> Places:
        return self._find(place_in)

    def _find(self, look: Callable[[Any], Any]) -> Places:
        found = Places()
        for path, item in self._walk():
            with suppress(*UNREADABLE):
                if (value := look(item)) is not None:
                    found[path] = value
        return found

    def _walk(self) -> Iterator[tuple[Path, Any]]:
        keepers = [keeper for each in self._keepers if (keeper := each()) is not None]
        roots = {(id(each), name): x for each in keepers for name, x in members(each).items()}
        return walk(roots)


def _keepers_of(loader: Any) -> list[Any]:
    """A new wrapper or ``DataLoader`` may be made for each loop over one of these."""
    source, found = source_of(loader), []
    for each in iterables_behind(source) if is_one_shot(source) else [source]:
        is_streamed = isinstance(each, DataLoader) and isinstance(each.dataset, IterableDataset)
        found.append(each.dataset if is_streamed and not each.num_workers else each)
    return found


def _is_in_use(then: Any, now: Any) -> bool:
    """A value has changed, or a stream is still the same one."""
    if callable(then) or callable(now):
        return callable(then) and callable(now) and then() is now() is not None
    return bool(then != now)
