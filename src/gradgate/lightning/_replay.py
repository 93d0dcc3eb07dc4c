"""Reading the Trainer's loaders up to a saved place in an epoch, exactly or not at all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from gradgate.lightning import _generators, _rest
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._reading import Reading, dataset_epoch, orders_of
from gradgate.lightning._signs import Signs
from gradgate.lightning._sources import (
    has_common_order,
    has_library_order,
    holder_of,
    is_only_counted,
)
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import LoaderState, Order
from gradgate.torch._gate.reader import Trail, fingerprint, have_same_rows
from gradgate.torch._gate.resuming import check_last_batch
from gradgate.torch._passes.random_state import RandomState


class Replay:
    """Reads a saved pass again, and refuses loaders that do not give the batches that they gave."""

    def __init__(
        self,
        trainer: Any,
        lost: Callable[[], str | None],
        is_ours: bool,
        used: int,
        saved: Mapping[str, Any],
    ) -> None:
        self.saved, self._is_ours, self._trainer = saved, is_ours, trainer
        self._lost = lost
        """It names any setting of the data that this run lacks."""
        self._trail = Trail.loaded(self.saved["trail"])
        used -= self.saved.get("late", 0)
        self._used = self._trail.reads if TrainerInternals(trainer).step_reads_batches else used
        self._early: list[Any] = []
        """A batch that was read to find the loaders' place, and is still to be used."""
        self._first_read = 0
        self.has_started = False

    def prepare(self, sources: list[Any]) -> None:
        self.has_started, saved = True, self.saved
        orders = list(map(Order.loaded, saved["orders"]))
        now = [(order.ranks, order.batch_size) for order in orders_of(sources)]
        if now != [(order.ranks, order.batch_size) for order in orders] and self._used:
            raise self._refusal("the number of ranks, the loaders or their batch size have changed")
        if not (self._is_ours or all(map(has_common_order, sources))):
            raise self._refusal("it holds no place in the data for this rank")
        for source in filter(is_only_counted, sources):
            if loaders.has_loaded_a_state(source):
                iter(source)  # which uses up the count that the program has loaded
        for source, epoch in zip(sources, saved.get("dataset_epochs", ()), strict=False):
            if epoch is not None and dataset_epoch(source) is not None:
                source.dataset.set_epoch(epoch)  # Lightning does not repeat the hook that did so
        random = RandomState.loaded(saved["random"])
        rests = [] if any(saved["states"]) else saved.get("start", [])
        for source, order, state, rest in zip_longest(sources, orders, saved["states"], rests):
            is_started = rest is not None and rest["pass"] == "started"
            _rest.give(None if is_started else rest, source)
            if order is not None:
                replace(order, random_state=random).give_to(source)
            _rest.give(rest if is_started else None, source)
            if state is not None and (holder := holder_of(source)) is not None:
                LoaderState(**state).give_to(holder)
                self._first_read = state["read"]
        _generators.give(saved.get("generators", {}), sources, self._trainer)
        random.restore()

    def catch_up(self, reading: Reading, next_item: Callable[[], Any]) -> None:
        sources = reading.sources
        if self._first_read:
            reading.start_at(self._first_read, self.saved)
        elif self._used:
            first = [] if reading.trail.reads else [self._read_before(reading, next_item)]
            if self._is_ours and self._is_positioned(reading):
                reading.start_at(self._used + 1, self.saved)
                self._early = first
                return
            lengths = list(map(loaders.length_of, sources))
            if lengths != self.saved["lengths"]:
                raise self._refusal(
                    f"the loaders' lengths were {self.saved['lengths']}, not {lengths}"
                )
            self._check_if_last(reading)
        while reading.trail.reads < self._used:
            self._read_before(reading, next_item)
            self._check_if_last(reading)

    def read(self, reading: Reading, next_item: Callable[[], Any]) -> Any:
        if self._early:
            return self._early.pop()
        if reading.trail.reads >= self._trail.reads:
            return reading.read(next_item)
        item = self._read_before(reading, next_item)
        self._check_if_last(reading)
        return item

    def _read_before(self, reading: Reading, next_item: Callable[[], Any]) -> Any:
        """A batch that the saved run has read too."""
        read = reading.trail.reads
        if (state := dict(self._trail.draws).get(read)) is not None:
            state.restore()
        with suppress(StopIteration):
            return reading.read(next_item)
        raise self._refusal(f"the loader ends before its batch {read}")

    def _check_if_last(self, reading: Reading) -> None:
        """A known order with other values gets only a warning, unless a setting explains them."""
        if reading.trail.reads != self._trail.reads or not self._is_ours:
            return
        found = fingerprint(reading.trail.last)
        sources, states = reading.sources, self.saved.get("last_generators", {})
        is_known = not self._first_read and all(map(has_library_order, sources))
        orders = map(Order.loaded, self.saved["orders"])
        is_known &= all(map(Order.has_the_split_of, orders, sources))
        was_shared = is_known and _generators.have_other_noise(states, sources, self._trainer)
        _generators.give(states, sources, self._trainer)
        with suppress(ValueError):
            if found == fingerprint(self._trail.last) or not self._lost():
                if not was_shared:  # or else the draws of others explain any other values
                    check_last_batch(found, self._trail, is_known)
                return
        raise self._refusal(f"batch {self._trail.reads - 1} is not the one that the loader gave")

    def _is_positioned(self, reading: Reading) -> bool:
        """Whether the program has moved the loader on, judged after its first read."""
        last, before_last = map(fingerprint, (self._trail.last, self._trail.before_last))
        was_ahead = self._trail.reads > self._used
        wanted, other = (last, before_last) if was_ahead else (self.saved.get("next"), last)
        if have_same_rows(reading.first, self.saved["first"], wanted or last):
            return False
        if not reading.signs.show_a_move_from(Signs(**self.saved.get("signs", {}))):
            return reading.first == wanted
        if wanted and not have_same_rows(reading.first, wanted, other):
            raise self._refusal(
                f"the loader starts with neither its first batch nor batch {self._used}. A "
                "position that the program has saved is too far on, so do not load it"
            )
        return True

    def _refusal(self, reason: str) -> ValueError:
        opening = "This checkpoint is from the middle of an epoch, which cannot be continued, as"
        if lost := self._lost():
            return ValueError(f"{opening} {reason}: {lost}.")
        return ValueError(
            f"{opening} {reason}. Some rows would be repeated and others lost. Resume with the "
            "loader and the ranks of that run, or from the end of an epoch. Seed any random_split, "
            "and shuffle no list in place. A StatefulDataLoader finds its own place, if its stream "
            "or sampler has state_dict() and load_state_dict()."
        )
