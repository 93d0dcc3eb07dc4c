"""One pass over the Trainer's loaders, with what it takes to make the same pass again."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any

from gradgate._core import schema
from gradgate.lightning import _generators, _origin, _rest, _signs
from gradgate.lightning._drift import Drift, drifts_in_workers, may_drift
from gradgate.lightning._origin import Origin
from gradgate.lightning._rest import Rest
from gradgate.lightning._signs import Signs
from gradgate.lightning._sources import holder_of
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import LoaderState, Order
from gradgate.torch._gate.reader import TRAIL_SCHEMA, Trail, fingerprint
from gradgate.torch._passes import random_state
from gradgate.torch._passes.batch import Batch
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private import forget_loaded_state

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
OPTIONAL = {
    "start": [schema.OrNone(_rest.SCHEMA)],
    "dataset_epochs": [schema.OrNone(schema.INTEGER)],
    "next": [schema.INTEGER],
    "origin": _origin.SCHEMA,
    "generators": schema.Values(str),
    "last_generators": schema.Values(str),
    "late": schema.INTEGER,
    "signs": _signs.SCHEMA,
}

READS_PER_LARGE_STATE = 100
"""A state that is slow to copy is taken this seldom. A resume repeats the reads since then."""


class Reading:
    """Make it just before the loaders are started. It reads nothing that Lightning would not."""

    def __init__(
        self,
        sources: Sequence[Any],
        trainer: Any,
        epoch: int,
        start: Sequence[Rest],
        origin: Origin,
        last: Drift | None = None,
    ) -> None:
        self.sources, self._epoch, self._random = sources, epoch, RandomState()
        self._orders, self._lengths = orders_of(sources), list(map(loaders.length_of, sources))
        self._dataset_epochs = list(map(dataset_epoch, sources))
        self._generators = _generators.states_of(sources, trainer)
        self._drawn_from: Mapping[str, Any] = {}
        """The generators, as of the first read. A validation or a hook may draw from them too."""
        self._last_generators: Mapping[str, Any] = {}
        """Their states, in a copy."""
        self._is_stateful = [holder_of(source) is not None for source in sources]
        self._unread = list(compress(sources, self._is_stateful))
        """Any state that these have loaded is for this pass alone."""
        self._states: list[LoaderState | None] = [None] * len(sources)
        self._start = start
        """The loaders' states before this pass, if they have any."""
        self.origin = origin
        """What was read before this pass."""
        self.drift = Drift(sources, last)
        self._has_small_states = all(self._is_stateful)
        self._has_ended = False
        self._due: float = 0
        """The read before which the states are next taken."""
        self._draws: dict[object, tuple[int, RandomState]] = {}
        self._firsts: Sequence[list[int]] = ()
        """The fingerprints of the first two batches."""
        self._trainer = trainer
        self.signs = Signs.before_start(sources)
        self.late = 0
        """The epoch's batches that came before this pass, in a run whose place is not known."""
        self.trail = Trail()
        self._next: list[Any] = []
        """It gets the next batch's contents, so that a copy learns what was read after it."""

    def read(self, next_item: Callable[[], Any]) -> Any:
        """An item is a batch, its index and its loader's."""
        read = self.trail.reads
        if read >= self._due:
            self._take_states(read)
        before = RandomState()
        try:
            item = next_item()
        except StopIteration:
            self._has_ended = True
            raise
        finally:
            while self._unread:
                forget_loaded_state(self._unread.pop())
        if not before.equals(RandomState()):
            # A loader shuffles in its first read, and a short one again each time that it cycles.
            starts = [i for i, length in enumerate(self._lengths) if length and not read % length]
            kept = 2 if self._has_small_states or not any(self._states) else READS_PER_LARGE_STATE
            keys = [*starts, ("recent", read % kept), *["first"] * (not read)]
            self._draws = self._draws | dict.fromkeys(keys, (read, before))
        contents = Batch(item[0]).contents
        self._next += contents
        self._next = []
        if not self.trail.last:
            self._drawn_from = _generators.all_of(self.sources, self._trainer)
        if not read:
            self.drift.note_first_read()
            self.signs = self.signs.after_first_read(self.sources, self._trainer.datamodule)
        if read == len(self._firsts) < 2:
            self._firsts = [*self._firsts, fingerprint(contents)]
        self.trail = Trail(read + 1, last=contents, before_last=self.trail.last)
        return item

    def copy(self) -> Reading:
        other = copy.copy(self)
        other._last_generators = _generators.raw_states(self._drawn_from)
        return other

    def start_at(self, read: int, saved: Mapping[str, Any]) -> None:
        """For loaders whose own state has taken them so far.

        They are not asked for it again before a read, which would spoil the one that litdata keeps.
        """
        if any(saved["states"]):
            self._states, self._due = [x and LoaderState(**x) for x in saved["states"]], read + 1
        self.trail, self._firsts = Trail(read), [saved["first"]]
        self.signs = Signs(**saved.get("signs", {}))
        self._orders = list(map(Order.loaded, saved["orders"]))
        draws = Trail.loaded(saved["trail"]).draws
        self._draws = {("saved", n) if n else "first": (n, x) for n, x in draws if n < read}

    def start_late(self, used: int, states: Sequence[Any]) -> None:
        """The loaders go on from these states, or from wherever they are."""
        self.late = used
        if not self.trail.reads and any(self._is_stateful):
            self._start = _rest.as_loaded(self.sources, states)

    @property
    def first(self) -> list[int]:
        return self._firsts[0] if self._firsts else []

    @property
    def may_be_at_origin(self) -> bool:
        """Whether the loaders lack what earlier passes had changed, as far as attributes show."""
        can_lack = self.origin.need and any(map(may_drift, self.sources))
        return bool(can_lack) and self.drift.before.has(self.origin.values)

    def stored(self) -> dict[str, Any]:
        draws = tuple(sorted(dict(self._draws.values()).items()))
        return {
            "epoch": self._epoch,
            "lengths": self._lengths,
            "orders": [order.stored() for order in self._orders],
            "random": self._random.stored(),
            "first": self.first,
            "origin": self.origin._asdict(),
            "next": fingerprint(self._next),
            "trail": self.trail._replace(draws=draws).stored(),
            "states": [state and state._asdict() for state in self._states],
            "start": list(self._start),
            "dataset_epochs": self._dataset_epochs,
            "generators": self._generators,
            "last_generators": _generators.as_text(self._last_generators),
            "late": self.late,
            "signs": self.signs._asdict(),
        }

    def rests(self) -> Sequence[Rest]:
        """What the loaders would carry into their next pass."""
        if not (self.trail.reads and any(self._is_stateful)):
            return self._start
        ended = [self._has_ended or each == self.late + self.trail.reads for each in self._lengths]
        return [
            _rest.rest_of(source, "ended" if has_ended else "cut", start)
            for source, has_ended, start in zip_longest(self.sources, ended, self._start)
        ]

    def next_origin(self) -> Origin:
        is_used_up = self._has_ended and any(map(loaders.is_one_shot, self.sources))
        if is_used_up or not any(map(may_drift, self.sources)):
            return Origin()
        if not self._firsts:
            return self.origin
        reads, drawn = self.trail.reads, self._draws.get("first", (0, None))[1]
        random = [
            each.stored() for each in (self._random, drawn) if each and not self.origin.passes
        ]
        own = Origin(1, reads, reads + self._has_ended, first_two=self._firsts, random=random)
        return self.origin.after_pass(own, self.drift, any(map(drifts_in_workers, self.sources)))

    def restore_start(self) -> None:
        """Give back the states, the orders and the random numbers from before this pass."""
        for source, order, rest in zip_longest(self.sources, self._orders, self._start):
            _rest.give(rest, source)
            order.give_to(source)
        _generators.give(self._generators, self.sources, self._trainer)
        self._random.restore()

    def _take_states(self, read: int) -> None:
        """Lightning saves a loader's state too, but only one from before a read can be checked.

        Beside a loader that has no state, all must start from the epoch's first batch.
        """
        self._due = math.inf
        if not (read or self._start) and any(self._is_stateful):
            self._start = [_rest.rest_of(source, "started") for source in self.sources]
        if not all(self._is_stateful):
            return
        if read and self._has_small_states:
            self._states = [_rest.state_of(each, read, may_be_large=False) for each in self.sources]
            self._has_small_states = all(self._states)
        if not self._has_small_states:
            self._states = [_rest.state_of(each, read, may_be_large=True) for each in self.sources]
        self._due = read + (1 if self._has_small_states else READS_PER_LARGE_STATE)


def orders_of(sources: Sequence[Any]) -> list[Order]:
    """Without the global generators, which all loaders share."""
    return [replace(Order.of(source), random_state=None) for source in sources]


def dataset_epoch(source: Any) -> int | None:
    dataset = getattr(source, "dataset", None)
    epoch = getattr(dataset, "epoch", None) if hasattr(dataset, "set_epoch") else None
    return epoch if type(epoch) is int else None
