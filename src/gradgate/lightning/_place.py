"""A rank's place in its data and its random numbers, neither of which Lightning saves."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from gradgate._core import schema
from gradgate._core.errors import warn
from gradgate.lightning import _builds, _generators, _origin, _point, _reading, _rest, _splits
from gradgate.lightning._builds import LoaderBuilds
from gradgate.lightning._changes import Changes
from gradgate.lightning._origin import Origin
from gradgate.lightning._passes import LoaderPasses
from gradgate.lightning._point import FitPoint
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._reading import Reading, orders_of
from gradgate.lightning._replay import Replay
from gradgate.lightning._rest import Rest
from gradgate.lightning._scalars import Scalar, Scalars
from gradgate.lightning._settings import Settings
from gradgate.lightning._sources import is_only_counted
from gradgate.lightning._switches import Switches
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
    "built": _builds.SCHEMA,  # for reloaded loaders
    "validation": [loaders.ORDER_SCHEMA],  # for loaders with generators or persistent workers
    "rests": [schema.OrNone(_rest.SCHEMA)],  # after an epoch
    "origin": _origin.SCHEMA,  # after an epoch
    "generators": schema.Values(str),  # after an epoch
    "settings": schema.Values([str]),  # changed between passes
    "attributes": schema.Values([str]),  # changed at any time
    "switches": schema.Values(bool),  # of the model, if they have changed
    "scalars": schema.Values(Scalar),  # of the model, if the run has set them
    "splits": schema.Values([schema.INTEGER]),  # for a resume between epochs
}


class PlaceCopy(NamedTuple):
    """A place, as it is kept for a checkpoint that may never be saved."""

    random: RandomState
    reading: Reading | None
    orders: Sequence[Order]
    validation: Sequence[Order]
    built: Mapping[str, Any] | None
    rests: Sequence[Rest]
    origin: Origin
    generators: Mapping[str, str]
    settings: Changes
    switches: Mapping[str, bool]
    scalars: Mapping[str, Scalar]
    moves: int


def moment(place: Mapping[str, Any]) -> str:
    """It is the same for ranks that have saved at the same point."""
    return "{total}/{stage}".format(**place["point"]) if "point" in place else ""


class Place:
    """Saves the place during a fit, and goes back to it in a fit that is resumed."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        device = trainer.strategy.root_device
        self._devices = [] if device.type == "cpu" else [device]
        self.saved: Mapping[str, Any] | None = None
        """The place that was loaded, until the loaders are back at it."""
        self._hosts_states: Sequence[Any] = ()
        """The loaders' states that Lightning has loaded, from a checkpoint with no place."""
        self._builds, self._settings = LoaderBuilds(trainer), Settings(trainer)
        self.passes = LoaderPasses(trainer, self._settings.reading)
        self._validation: Sequence[Any] = ()
        """The validation's loaders, if they carry anything into their next pass."""
        self._switches, self._scalars = Switches(trainer.lightning_module), Scalars(trainer)

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        stack = self.passes.follow()
        stack.enter_context(self._internals.around(build_loaders=self._builds.around))
        stack.enter_context(self._settings.follow())
        stack.enter_context(self._scalars.follow())
        return stack

    # Saving.

    def note_validated(self) -> None:
        if not self._trainer.reload_dataloaders_every_n_epochs:
            sources = self._internals.validation_loaders()
            self._validation = sources if any(map(Order.after_epoch, sources)) else ()

    def note_epoch_end(self) -> None:
        if self.passes.reading is not None:
            self.passes.reading.drift.note_end()

    def snapshot(self, before_read: bool) -> PlaceCopy:
        reading = self.passes.reading and self.passes.reading.copy()
        orders = orders_of(reading.sources) if reading and not before_read else ()
        random = RandomState(self._devices)
        rests: Sequence[Rest] = ()
        origin, generators = Origin(), {}
        if reading and not before_read and self._internals.epoch_is_over:
            rests, origin = reading.rests(), reading.next_origin()
            generators = _generators.states_of(reading.sources, self._trainer)
        return PlaceCopy(
            random,
            reading,
            orders,
            orders_of(self._validation),  # now, since training may draw from the same generators
            self._builds.last,
            rests,
            origin,
            generators,
            self._settings.changes(),
            self._switches.changed(before_read),
            self._scalars.now(),
            self.passes.moves,
        )

    def stored(self, snapshot: PlaceCopy) -> dict[str, Any]:
        trainer, is_mean = self._trainer, self._internals.is_running_mean
        watchers = *trainer.lr_scheduler_configs, *trainer.callbacks
        names = [name for each in watchers if isinstance(name := getattr(each, "monitor", 0), str)]
        metrics = self._internals.metrics if names else {}
        attributes, sources = self._settings.all_changes(), self._internals.loaders
        changed = [*attributes, *snapshot.settings]
        optional = {
            "is_ahead": snapshot.moves != self.passes.moves,
            "monitored": {name: float(metrics[name]) for name in names if name in metrics},
            "means": [c.monitor for c in trainer.lr_scheduler_configs if is_mean(c.monitor)],
            "built": snapshot.built,
            "rests": list(snapshot.rests),
            "origin": snapshot.origin.reads and snapshot.origin._asdict(),
            "generators": snapshot.generators,
            "settings": snapshot.settings,
            "switches": snapshot.switches,
            "scalars": snapshot.scalars,
            "splits": snapshot.orders and _splits.splits_of(sources, trainer, changed),
            "attributes": attributes,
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

    def load(self, state: Mapping[str, Any], point: FitPoint) -> None:
        """Another rank's place gives the order of the data, and not its random numbers."""
        if (saved := self._own(state)) is None:
            self._hosts_states = copy.deepcopy(self._internals.loader_states)
            return
        self.saved = {**saved, "buffers": state["places"][0].get("buffers", {})}
        self.note_point(point)
        self.passes.is_waiting = True
        self._builds.load(saved.get("built"))
        self._settings.load(saved.get("settings", {}), saved.get("attributes", {}))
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
        """All but the place in an epoch. This comes last before the first epoch's work."""
        if (saved := self.saved) is None:
            return
        self._switches.give(saved.get("switches", {}))
        self._scalars.give(saved.get("scalars", {}))
        self._builds.repeat_if_outdated()
        self.passes.is_waiting = False
        if (point := FitPoint(**saved["point"])).is_over or not point.is_in_epoch:
            self._go_between_epochs(saved)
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
            before = self.passes.reading
            start()
            is_stale = self.passes.reading is before and not any(map(loaders.is_one_shot, sources))
            if is_new_epoch and (is_stale or self.passes.must_restart):
                internals.restart_loaders()  # they were started before all this was loaded
            return
        used = point.used if point.is_in_epoch else 0
        with loaders.keeping_random_state(None, self._devices):
            start()
            if saved is None or saved["reading"] is None:
                self._go_on_without_place(used)
            else:
                self._read_again(saved["reading"], used)
            if self.passes.must_restart:
                internals.restart_loaders()

    def _go_on_without_place(self, used: int) -> None:
        """Loaders that have a state have got it from Lightning."""
        are_counted = (
            is_only_counted(x) or (type(x) is DataLoader and loaders.has_known_order(x))
            for x in self._internals.loaders
        )
        if used and all(are_counted):
            self.passes.restart_after(used)  # now that the samplers have been told the epoch
        elif used and self.passes.reading is not None:
            self.passes.reading.start_late(used, self._hosts_states)

    def _read_again(self, reading: Mapping[str, Any], used: int) -> None:
        """A recent state may lack a shuffle buffer. The loaders then read the epoch again."""
        replay = partial(Replay, self._trainer, self._settings.lost, self._is_ours, used)
        if reading.get("start") and any(reading["states"]):
            with suppress(Exception):  # the loader's own error too, if it cannot load its state
                return self.passes.repeat(replay(reading))
            reading = {**reading, "states": [None] * len(reading["states"])}
        return self.passes.repeat(replay(reading))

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

    def _go_between_epochs(self, saved: Mapping[str, Any]) -> None:
        """Give the loaders what they carry into their next pass, before any are reloaded."""
        sources, rests = self._internals.loaders, saved.get("rests", ())
        origin = Origin(**saved.get("origin", {}))
        if not self._is_ours:
            for source, rest in zip(sources, rests, strict=False):
                _rest.check_needless(rest, source, saved["ranks"])
            self.passes.go_on_from((), origin._replace(first_two=()))
            return
        _splits.check(saved.get("splits", {}), sources, self._trainer)
        for source, rest in zip(sources, rests, strict=False):
            _rest.give(rest, source)
        self._give(saved["orders"], sources)
        _generators.give(saved.get("generators", {}), sources, self._trainer)
        self.passes.go_on_from(rests, origin)

    def _give(self, orders: Sequence[Any], sources: Sequence[Any]) -> None:
        """The generators and the workers that a loader carries into its next pass."""
        if self.saved and self._is_ours and len(sources) == len(orders):
            random = RandomState.loaded(self.saved["random"])  # from which the workers are seeded
            for source, order in zip(sources, orders, strict=True):
                replace(Order.loaded(order), sampler_epoch=None, random_state=random).give_to(
                    source
                )
