"""One pass over the Trainer's loaders, with what it takes to make the same pass again."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradgate._core import schema
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import LoaderState, Order
from gradgate.torch._gate.reader import TRAIL_SCHEMA, Trail, fingerprint
from gradgate.torch._passes import random_state
from gradgate.torch._passes.batch import Batch
from gradgate.torch._passes.random_state import RandomState

SCHEMA = {
    "epoch": schema.INTEGER,
    "lengths": [schema.OrNone(schema.INTEGER)],
    "orders": [loaders.ORDER_SCHEMA],
    "random": random_state.SCHEMA,
    "first": [schema.INTEGER],
    "trail": TRAIL_SCHEMA,
    "states": [schema.OrNone(loaders.STATE_SCHEMA)],
}
"""What ``Reading.stored`` returns."""


class Reading:
    """Make it just before the loaders are started. It reads nothing that Lightning would not."""

    def __init__(self, sources: Sequence[Any], epoch: int) -> None:
        self.sources, self._epoch, self._random = sources, epoch, RandomState()
        self._orders, self._lengths = orders_of(sources), list(map(loaders.length_of, sources))
        self._is_stateful = list(map(loaders.is_stateful, sources))
        self._states: list[LoaderState | None] = [None] * len(sources)
        self._has_small_states = all(self._is_stateful)
        self._draws: dict[object, tuple[int, RandomState]] = {}
        self.first: list[int] = []
        """The fingerprint of the first batch."""
        self.trail = Trail()

    def read(self, next_item: Callable[[], Any]) -> Any:
        """An item is a batch, its index and its loader's."""
        read = self.trail.reads
        self._take_states(read)
        before, item = RandomState(), next_item()
        if not before.equals(RandomState()):
            # A loader shuffles in its first read, and a short one again each time that it cycles.
            starts = [i for i, length in enumerate(self._lengths) if length and not read % length]
            keys = [*starts, ("recent", read % 2), *["first"] * (not read)]
            self._draws = self._draws | dict.fromkeys(keys, (read, before))
        contents = Batch(item[0]).contents
        self.first = self.first if read else fingerprint(contents)
        self.trail = Trail(read + 1, last=contents, before_last=self.trail.last)
        return item

    def start_at(self, read: int, saved: Mapping[str, Any]) -> None:
        """For loaders whose own state has taken them so far."""
        self.trail, self.first = Trail(read), saved["first"]

    def copy(self, before_read: bool) -> Reading:
        """``before_read`` adds the loaders' own states, as Lightning would save them too late."""
        copied = copy.copy(self)
        if before_read and self._has_small_states and None not in self._lengths:
            copied._states = [LoaderState.of(each, self.trail.reads) for each in self.sources]
            self._has_small_states = all(copied._states)
        return copied

    def stored(self) -> dict[str, Any]:
        draws = tuple(sorted(dict(self._draws.values()).items()))
        return {
            "epoch": self._epoch,
            "lengths": self._lengths,
            "orders": [order.stored() for order in self._orders],
            "random": self._random.stored(),
            "first": self.first,
            "trail": self.trail._replace(draws=draws).stored(),
            "states": [state and state._asdict() for state in self._states],
        }

    def _take_states(self, read: int) -> None:
        """Lightning saves a loader's state too, but that of a stream is one batch too far on.

        Beside a loader that has no state, all must start from the epoch's first batch.
        """
        if all(self._is_stateful):
            is_due = None in self._lengths and (not read or all(self._states))
        else:
            is_due = not read
        if is_due:
            pairs = zip(self.sources, self._is_stateful, strict=True)
            self._states = [LoaderState.of(each, read) if has else None for each, has in pairs]


def orders_of(sources: Sequence[Any]) -> list[Order]:
    """Without the global generators, which all loaders share."""
    return [replace(Order.of(source), random_state=None) for source in sources]
