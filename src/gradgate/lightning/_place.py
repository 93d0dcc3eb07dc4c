"""A rank's place in its data and its random numbers, neither of which Lightning saves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from gradgate._core import schema
from gradgate._core.errors import warn
from gradgate.lightning import _point, _reading
from gradgate.lightning._point import FitPoint
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._reading import Reading, orders_of
from gradgate.lightning._replay import Replay
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import Order
from gradgate.torch._passes import random_state
from gradgate.torch._passes.random_state import RandomState

SCHEMA = {
    "rank": schema.INTEGER,
    "ranks": schema.INTEGER,
    "random": random_state.SCHEMA,
    "orders": [loaders.ORDER_SCHEMA],
    "reading": schema.OrNone(_reading.SCHEMA),
}
OPTIONAL = {
    "point": _point.SCHEMA,
    "buffers": schema.Values(torch.Tensor),  # as they were at the point, if they have changed
    "is_ahead": bool,  # whether the loaders have been read since the point
    "monitored": schema.Values(schema.NUMBER),  # for plateau schedulers and callbacks
    "means": [str],  # the running means that plateau schedulers monitor
    "built": {"epoch": schema.INTEGER, "random": random_state.SCHEMA},  # for reloaded loaders
    "validation": [loaders.ORDER_SCHEMA],  # for loaders with generators or persistent workers
}


class PlaceCopy(NamedTuple):
    """A place, as it is kept for a checkpoint that may never be saved."""

    random: RandomState
    reading: Reading | None
    orders: Sequence[Order]
    validation: Sequence[Order]
    built: Mapping[str, Any] | None
    moves: int


def moment(place: Mapping[str, Any]) -> str:
    """It is the same for ranks that have saved at the same point."""
    return "{total}/{stage}".format(**place["point"]) if "point" in place else ""


class Place:
    """Follows the Trainer's reads during a fit, and repeats them in a fit that is resumed."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        device = trainer.strategy.root_device
        self._devices = [] if device.type == "cpu" else [device]
        self.saved: Mapping[str, Any] | None = None
        """The place that was loaded, until the loaders are back at it."""
        self._reading: Reading | None = None
        self._replay: Replay | None = None
        self._moves = 0
        """How often the loaders have been started or read."""
        self._validation: Sequence[Order] = ()
        self._built: Mapping[str, Any] | None = None
        """The epoch and the random state in which the present loaders were made."""
        self._builds_again = False
        self._watching = ExitStack()

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        stack = self._internals.around(load_loaders=self._watch, build_loaders=self._build)
        stack.enter_context(self._watching)
        self._watch(lambda: None)
        return stack

    # Saving.

    def note_validated(self) -> None:
        if not self._trainer.reload_dataloaders_every_n_epochs:
            orders = orders_of(self._internals.validation_loaders())
            self._validation = orders * any(o.generators or o.keeps_workers for o in orders)

    def snapshot(self, before_read: bool) -> PlaceCopy:
        reading = self._reading and self._reading.copy(before_read)
        orders = orders_of(reading.sources) if reading and not before_read else ()
        random = RandomState(self._devices)
        return PlaceCopy(random, reading, orders, self._validation, self._built, self._moves)

    def stored(self, snapshot: PlaceCopy) -> dict[str, Any]:
        trainer, is_mean = self._trainer, self._internals.is_running_mean
        watchers = *trainer.lr_scheduler_configs, *trainer.callbacks
        names = [name for each in watchers if isinstance(name := getattr(each, "monitor", 0), str)]
        metrics = self._internals.metrics if names else {}
        optional = {
            "is_ahead": snapshot.moves != self._moves,
            "monitored": {name: float(metrics[name]) for name in names if name in metrics},
            "means": [c.monitor for c in trainer.lr_scheduler_configs if is_mean(c.monitor)],
            "built": snapshot.built,
            "validation": [order.stored() for order in snapshot.validation],
        }
        return {
            **{key: value for key, value in optional.items() if value},
            "rank": trainer.global_rank,
            "ranks": trainer.world_size,
            "random": snapshot.random.stored(),
            "orders": [order.stored() for order in snapshot.orders],
            "reading": snapshot.reading and snapshot.reading.stored(),
        }

    # Resuming, in the order of the calls.

    def expect(self, state: Mapping[str, Any]) -> None:
        """As soon as the checkpoint is read, since the loaders may be made before ``load``."""
        self._built = (self._own(state) or {}).get("built")
        self._builds_again = bool(self._built)

    def load(self, state: Mapping[str, Any], point: FitPoint) -> None:
        """Another rank's place gives the order of the data, and not its random numbers."""
        if (saved := self._own(state)) is None:
            return
        self.saved = {**saved, "buffers": state["places"][0].get("buffers", {})}
        self.note_point(point)
        if saved.get("is_ahead"):
            self._internals.forget_loader_states()
        if not self._is_ours and saved["ranks"] == self._trainer.world_size:
            warn(
                f"Rank {self._trainer.global_rank} did not save this checkpoint along with rank 0, "
                "so it draws other random numbers than in a run that never stopped."
            )
        if point.is_in_epoch and point.used and "means" in saved:
            warn(
                f"A scheduler monitors {saved['means'][0]!r}, a running mean that Lightning does "
                "not save, so this epoch's value lacks the batches before the checkpoint. For an "
                "exact resume, monitor a validation's metric or save at the end of an epoch."
            )

    def note_point(self, point: FitPoint) -> None:
        self.saved = self.saved and {**self.saved, "point": point._asdict()}

    def restore(self) -> None:
        """All but the training loaders. This comes last before the first epoch's work."""
        if (saved := self.saved) is None:
            return
        for name, value in saved.get("monitored", {}).items():
            metric = torch.tensor(value, dtype=torch.float64)
            self._trainer.callback_metrics.setdefault(name, metric)
        if "validation" in saved:
            self._give(saved["validation"], self._internals.validation_loaders(build=True))
            self.note_validated()
        if self._is_ours:
            RandomState.loaded(saved["random"], self._devices).restore()

    def resume_loaders(self, start: Callable[[], None], point: FitPoint) -> None:
        """Resumed, Lightning would repeat an epoch's first batches, and never reach its last."""
        saved, internals, sources = self.saved, self._internals, self._internals.loaders
        is_new_epoch = bool(point.epoch and not point.is_in_epoch)
        if is_new_epoch or (point.is_in_epoch and point.is_over):
            self._give(saved["orders"] if saved else (), sources)
            before = self._reading
            start()
            is_stale = self._reading is before and not any(map(loaders.is_one_shot, sources))
            if is_new_epoch and is_stale:
                internals.restart_loaders()  # they were started before all this was loaded
            return
        used = point.used if point.is_in_epoch else 0
        is_loaded = point.is_in_epoch and not (saved or {}).get("is_ahead")
        has_own_states = is_loaded and all(map(loaders.is_stateful, sources))
        with loaders.keeping_random_state(None, self._devices):
            start()
            if saved is None or (reading := saved["reading"]) is None:
                is_plain = all(type(source) is DataLoader for source in sources)
                if used and is_plain and all(map(loaders.has_known_order, sources)):
                    internals.restart_loaders()  # now that the samplers have been told the epoch
                    for _ in range(used):
                        next(internals.combined_loader)
            elif has_own_states and not all(reading["states"]):
                self._leave_to_loaders(reading, used)
            else:
                self._replay = Replay(saved, self._is_ours, self._trainer, used)
                internals.restart_loaders()

    def _leave_to_loaders(self, saved: Mapping[str, Any], used: int) -> None:
        """Lightning has given them their own states."""
        assert self._reading is not None
        reads = saved["trail"]["reads"]
        self._reading.start_at(reads + self._reading.trail.reads, saved)
        if None in saved["lengths"] and reads > used and not self._internals.step_reads_batches:
            warn(
                "The loader has no length, so Lightning had read one batch ahead when it saved the "
                "loader's state, and that batch is lost. Give the loader a length, or a smaller "
                "state of plain values, which GateCallback can copy before each read."
            )

    def _own(self, state: Mapping[str, Any]) -> Any:
        """The first rank's place if this one has none at that point. Version 1 has no places."""
        places, rank = state.get("places"), self._trainer.global_rank
        if places and rank < len(places) and moment(places[rank]) == moment(places[0]):
            return places[rank]
        return places[0] if places else None

    @property
    def _is_ours(self) -> bool:
        saved, trainer = self.saved or {}, self._trainer
        return (saved.get("rank"), saved.get("ranks")) == (trainer.global_rank, trainer.world_size)

    def _give(self, orders: Sequence[Any], sources: Sequence[Any]) -> None:
        """The generators and the workers that a loader carries into its next pass."""
        if self._is_ours and len(sources) == len(orders):
            for source, order in zip(sources, orders, strict=True):
                replace(Order.loaded(order), sampler_epoch=None).give_to(source)

    # In the place of Lightning's calls.

    def _build(self, build: Callable[[], None]) -> None:
        """A resumed run first makes the loaders that the saved one had, in the same way."""
        trainer, internals = self._trainer, self._internals
        if not (trainer.reload_dataloaders_every_n_epochs and internals.needs_new_loaders):
            build()
        elif self._builds_again and (built := self._built):
            self._builds_again = False
            state = RandomState.loaded(built["random"])
            with internals.in_epoch(built["epoch"]), loaders.keeping_random_state(state):
                build()
        else:
            self._built = {"epoch": trainer.current_epoch, "random": RandomState().stored()}
            build()

    def _watch(self, load_states: Callable[[], None]) -> None:
        """Before new loaders are first started. Only a class can change ``iter`` and ``next``."""
        load_states()
        combined = self._internals.combined_loader
        if combined is None or hasattr(combined, "is_watched"):
            return
        found = type(combined)
        start, next_item = partial(found.__iter__, combined), partial(found.__next__, combined)

        def iterate(_: Any) -> Any:
            self._start(start, next_item)
            return combined

        members = {"__iter__": iterate, "__next__": lambda _: self._read(next_item)}
        self._watching.close()  # the last loaders, if the Trainer has made new ones
        combined.__class__ = type(found.__name__, (found,), {**members, "is_watched": True})
        self._watching.callback(setattr, combined, "__class__", found)

    def _start(self, start: Callable[[], None], next_item: Callable[[], Any]) -> None:
        sources, replay = self._internals.loaders, self._replay
        self._moves += 1
        if replay is None or replay.has_started:
            self._replay = None
            self._reading = Reading(sources, self._trainer.current_epoch)
            start()
            return
        replay.prepare(sources)
        if self._reading is None or not all(map(loaders.is_one_shot, sources)):
            self._reading = Reading(sources, replay.saved["epoch"])
        start()
        replay.catch_up(self._reading, next_item)

    def _read(self, next_item: Callable[[], Any]) -> Any:
        self._moves += 1
        if self._reading is None:
            return next_item()
        if self._replay is not None:
            return self._replay.read(self._reading, next_item)
        return self._reading.read(next_item)
