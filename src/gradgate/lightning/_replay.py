"""Reading the Trainer's loaders up to a saved place in an epoch, exactly or not at all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from gradgate.lightning import _generators, _rest
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._reading import Reading, dataset_epoch, orders_of
from gradgate.lightning._sources import has_library_order, holder_of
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
        place: Mapping[str, Any],
    ) -> None:
        self.saved, self._is_ours, self._trainer = place["reading"], is_ours, trainer
        self._lost = lost
        """It names any setting of the data that this run lacks."""
        self._is_from_start = place.get("is_ahead") or any(self.saved.get("start", ()))
        """Whether a stateful loader starts at its first batch, and not at Lightning's state."""
        self._trail = Trail.loaded(self.saved["trail"])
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
        for source, epoch in zip(sources, saved.get("dataset_epochs", ()), strict=False):
            if epoch is not None and dataset_epoch(source) is not None:
                source.dataset.set_epoch(epoch)  # Lightning does not repeat the hook that did so
        rests = [] if any(saved["states"]) else saved.get("start", [])
        for source, order, state, rest in zip_longest(sources, orders, saved["states"], rests):
            is_started = rest is not None and rest["pass"] == "started"
            _rest.give(None if is_started else rest, source)
            if order is not None:
                order.give_to(source)
            _rest.give(rest if is_started else None, source)
            if state is not None and (holder := holder_of(source)) is not None:
                LoaderState(**state).give_to(holder)
                self._first_read = state["read"]
        _generators.give(saved.get("generators", {}), sources)
        RandomState.loaded(saved["random"]).restore()

    def catch_up(self, reading: Reading, next_item: Callable[[], Any]) -> None:
        sources = reading.sources
        if self._first_read:
            reading.start_at(self._first_read, self.saved)
        elif self._used:
            first = [] if reading.trail.reads else [self._next(reading, next_item)]
            is_known = all(map(loaders.has_known_order, sources))
            is_same = self._is_ours and reading.first == self.saved["first"]
            if not (is_known or is_same) and all(map(self._may_keep_its_place, sources)):
                self._check_positioned(reading)
                reading.start_at(self._used + 1, self.saved)
                self._early = first
                return
            lengths = list(map(loaders.length_of, sources))
            if lengths != self.saved["lengths"]:
                raise self._refusal(
                    f"the loaders' lengths were {self.saved['lengths']}, not {lengths}"
                )
        while reading.trail.reads < self._used:
            self._next(reading, next_item)

    def read(self, reading: Reading, next_item: Callable[[], Any]) -> Any:
        if self._early:
            return self._early.pop()
        if (read := reading.trail.reads) >= self._trail.reads:
            return reading.read(next_item)
        if (state := dict(self._trail.draws).get(read)) is not None:
            state.restore()
        try:
            item = reading.read(next_item)
        except StopIteration:
            raise self._refusal(f"the loader ends before its batch {read}") from None
        if reading.trail.reads == self._trail.reads and self._is_ours:
            self._check_last_batch(reading)
        return item

    def _check_last_batch(self, reading: Reading) -> None:
        """A known order with other values gets only a warning, unless a setting explains them."""
        found = fingerprint(reading.trail.last)
        is_known = not self._first_read and all(map(has_library_order, reading.sources))
        with suppress(ValueError):
            if found == fingerprint(self._trail.last) or not self._lost():
                return check_last_batch(found, self._trail, is_known)
        raise self._refusal(f"batch {self._trail.reads - 1} is not the one that the loader gave")

    def _check_positioned(self, reading: Reading) -> None:
        """If the saved run had read a batch that it did not use, the loader must start with it."""
        last, before_last = map(fingerprint, (self._trail.last, self._trail.before_last))
        was_ahead = self._trail.reads > self._used
        wanted, other = (last, before_last) if was_ahead else (self.saved.get("next"), last)
        if self._is_ours and wanted and not have_same_rows(reading.first, wanted, other):
            raise self._refusal(
                f"the loader starts with neither its first batch nor batch {self._used}. A "
                "position that the program has saved is too far on, so do not load it"
            )

    def _next(self, reading: Reading, next_item: Callable[[], Any]) -> Any:
        with suppress(StopIteration):
            return self.read(reading, next_item)
        raise self._refusal(f"the loader ends before the {self._used} batches that were used")

    def _may_keep_its_place(self, source: Any) -> bool:
        """Whether the program may have given a part of it the place that it had."""
        if self._is_from_start and holder_of(source) is not None:
            return False
        parts = *loaders.parts_of(source), getattr(source, "dataset", None)
        return any(hasattr(part, "load_state_dict") for part in parts) or bool(
            self._trainer.datamodule and self._trainer.datamodule.state_dict()
        )

    def _refusal(self, reason: str) -> ValueError:
        opening = "This checkpoint is from the middle of an epoch, which cannot be continued, as"
        if lost := self._lost():
            return ValueError(f"{opening} {reason}: {lost}.")
        return ValueError(
            f"{opening} {reason}. Some rows would be repeated and others lost. Resume with the "
            "loader and the ranks of that run, or from the end of an epoch. A StatefulDataLoader "
            "finds its own place, if its stream or sampler has state_dict() and load_state_dict()."
        )
