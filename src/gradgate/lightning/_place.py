"""A rank's place in its data and its random numbers, neither of which Lightning saves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch

from gradgate._core import schema
from gradgate.lightning import _reading
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._reading import Reading, orders_of
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import LoaderState, Order
from gradgate.torch._gate.reader import Trail, fingerprint
from gradgate.torch._gate.resuming import check_last_batch
from gradgate.torch._hosts.base import replaced
from gradgate.torch._passes import random_state
from gradgate.torch._passes.random_state import RandomState

SCHEMA = {
    "rank": schema.INTEGER,
    "ranks": schema.INTEGER,
    "random": random_state.SCHEMA,
    "orders": [loaders.ORDER_SCHEMA],
    "reading": schema.OrNone(_reading.SCHEMA),
}
"""What ``Place.stored`` returns."""
OPTIONAL = {
    "monitored": schema.Values(schema.NUMBER),
    "built": {"epoch": schema.INTEGER, "random": random_state.SCHEMA},
}
"""For plateau schedulers; and for loaders that the Trainer makes anew from time to time."""


def place_of(state: Mapping[str, Any], rank: int) -> Any:
    """The first rank's if this one has none. Version 1 has no places."""
    places = state.get("places") or [None]
    return places[rank if rank < len(places) else 0]


class Place:
    """Follows the Trainer's reads during a fit, and repeats them in a fit that is resumed."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        device = trainer.strategy.root_device
        self._devices = [] if device.type == "cpu" else [device]
        self._reading: Reading | None = None
        self._saved: Mapping[str, Any] | None = None
        """The place that was loaded, until the first epoch has started."""
        self._random: RandomState | None = None
        """The state that was loaded. Lightning may validate again first, so it is set late."""
        self._replay: _Replay | None = None
        self._built: Mapping[str, Any] | None = None
        """The epoch and the random state in which the present loaders were made."""
        self._builds_again = False

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        stack = self._internals.watch_loaders(self._start_epoch, self._start, self._read)
        stack.enter_context(self._internals.mend_restarts())
        if self._trainer.reload_dataloaders_every_n_epochs:
            stack.enter_context(self._internals.around_building(self._build))
        return stack

    def expect(self, state: Mapping[str, Any]) -> None:
        """As soon as the checkpoint is read, since the loaders are made before ``load``."""
        self._built = (place_of(state, self._trainer.global_rank) or {}).get("built")
        self._builds_again = bool(self._built)

    def stored(self) -> dict[str, Any]:
        if self._saved is not None:
            return dict(self._saved)
        reading, optional = self._reading, {"built": self._built}
        optional["monitored"] = self._internals.monitored()
        return {
            **{key: value for key, value in optional.items() if value},
            "rank": self._trainer.global_rank,
            "ranks": self._trainer.world_size,
            "random": (self._random or RandomState(self._devices)).stored(),
            "orders": [order.stored() for order in orders_of(reading.sources if reading else ())],
            "reading": reading and reading.stored(),
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Another rank's place gives the order of the data, and not its random numbers."""
        self._saved = saved
        for name, value in saved.get("monitored", {}).items():
            self._trainer.callback_metrics.setdefault(
                name, torch.tensor(value, dtype=torch.float64)
            )
        if self._internals.plateaus_are_due:
            self._internals.step_plateaus()
        if self._is_ours(saved):
            self._random = RandomState.loaded(saved["random"], self._devices)

    def restore_random_state(self) -> None:
        state, self._random = self._random, None
        if state is not None:
            state.restore()

    def _build(self, build: Callable[[], None]) -> None:
        """A resumed run first makes the loaders that the saved one had, in the same way."""
        if self._builds_again and (built := self._built):
            self._builds_again = False
            state = RandomState.loaded(built["random"])
            with self._internals.in_epoch(built["epoch"]), loaders.keeping_random_state(state):
                build()
            return
        self.restore_random_state()
        self._built = {"epoch": self._trainer.current_epoch, "random": RandomState().stored()}
        build()

    def _is_ours(self, saved: Mapping[str, Any]) -> bool:
        trainer = self._trainer
        return bool(saved["rank"] == trainer.global_rank and saved["ranks"] == trainer.world_size)

    def _start_epoch(self, start: Callable[[], None]) -> None:
        """Resumed, Lightning would repeat an epoch's first batches, and never reach its last."""
        saved, self._saved, internals = self._saved, None, self._internals
        if saved is None or (reading := saved["reading"]) is None:
            internals.skip_in_fixed_order()
            start()
            return
        if reading["epoch"] != self._trainer.current_epoch:
            internals.forget_ended_epoch()
        sources, used = internals.loaders, internals.batches_used
        is_left = all(map(loaders.is_stateful, sources)) and not all(reading["states"])
        is_same_epoch = used or reading["epoch"] == self._trainer.current_epoch
        is_over = used >= self._trainer.num_training_batches
        if is_over or not is_same_epoch:
            self._give_generators(saved)
        if is_same_epoch:
            with replaced(self, "_random", None), loaders.keeping_random_state(None, self._devices):
                start()
                if not (is_left or is_over):
                    self._replay = _Replay(reading, self._is_ours(saved), self._trainer, used)
                    internals.restart_loaders()
            return
        self.restore_random_state()
        before = self._reading
        start()
        if self._reading is before and not any(map(loaders.is_one_shot, sources)):
            internals.restart_loaders()  # they were started before all this was loaded

    def _give_generators(self, saved: Mapping[str, Any]) -> None:
        """Those that a loader carries into its next epoch."""
        sources = self._internals.loaders
        if self._is_ours(saved) and len(sources) == len(saved["orders"]):
            for source, order in zip(sources, saved["orders"], strict=True):
                replace(Order.loaded(order), sampler_epoch=None).give_to(source)

    def _start(self, start: Callable[[], None], next_item: Callable[[], Any]) -> None:
        """In the place of ``iter`` of the loaders."""
        sources, replay = self._internals.loaders, self._replay
        if replay is None or replay.has_started:
            self._replay = None
            self.restore_random_state()
            self._reading = Reading(sources, self._trainer.current_epoch)
            start()
            return
        replay.prepare(sources)
        if self._reading is None or not all(map(loaders.is_one_shot, sources)):
            self._reading = Reading(sources, replay.saved["epoch"])
        start()
        replay.catch_up(self._reading, next_item)

    def _read(self, next_item: Callable[[], Any]) -> Any:
        """In the place of their ``next``."""
        self.restore_random_state()
        if self._reading is None:
            return next_item()
        if self._replay is not None:
            return self._replay.read(self._reading, next_item)
        return self._reading.read(next_item)


class _Replay:
    """Reads a saved pass again, and refuses loaders that do not give the batches that they gave."""

    def __init__(self, saved: Mapping[str, Any], is_ours: bool, trainer: Any, used: int) -> None:
        self.saved, self._is_ours, self._trainer = saved, is_ours, trainer
        self._trail = Trail.loaded(saved["trail"])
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
            raise _refusal("the number of ranks, the loaders or their batch size have changed")
        for source, order, state in zip(sources, orders, saved["states"], strict=False):
            order.give_to(source)
            if state is not None and loaders.is_stateful(source):
                LoaderState(**state).give_to(source)
                self._first_read = state["read"]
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
                reading.start_at(self._used + 1, self.saved)
                self._early = first
                return
            lengths = list(map(loaders.length_of, sources))
            if lengths != self.saved["lengths"]:
                raise _refusal(f"the loaders' lengths were {self.saved['lengths']}, not {lengths}")
        while reading.trail.reads < self._used:
            self._next(reading, next_item)

    def read(self, reading: Reading, next_item: Callable[[], Any]) -> Any:
        if self._early:
            return self._early.pop()
        if (read := reading.trail.reads) >= self._trail.reads:
            return reading.read(next_item)
        if (state := dict(self._trail.draws).get(read)) is not None:
            state.restore()
        item = reading.read(next_item)
        if reading.trail.reads == self._trail.reads and self._is_ours:
            is_known = all(map(loaders.has_known_order, reading.sources))
            try:
                check_last_batch(fingerprint(reading.trail.last), self._trail, is_known)
            except ValueError:
                raise _refusal(f"batch {read} is not the one that the loader gave then") from None
        return item

    def _next(self, reading: Reading, next_item: Callable[[], Any]) -> Any:
        with suppress(StopIteration):
            return self.read(reading, next_item)
        raise _refusal(f"the loader ends before the {self._used} batches that were used")

    def _may_keep_its_place(self, source: Any) -> bool:
        """Whether the program may have given a part of it the place that it had."""
        parts = *loaders.parts_of(source), getattr(source, "dataset", None)
        return any(hasattr(part, "load_state_dict") for part in parts) or bool(
            self._trainer.datamodule and self._trainer.datamodule.state_dict()
        )


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"This checkpoint is from the middle of an epoch, which cannot be continued, as {reason}. "
        "Some rows would be repeated and others lost. Resume with the loader and the ranks of that "
        "run, or from the end of an epoch. A loader that has state_dict() and load_state_dict() "
        "is left to find its own place."
    )
