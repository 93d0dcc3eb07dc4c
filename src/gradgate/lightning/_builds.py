"""Loaders that the Trainer makes anew in later epochs, and making the same ones after a resume."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gradgate._core import schema
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._gate import loaders
from gradgate.torch._passes import random_state
from gradgate.torch._passes.random_state import RandomState

SCHEMA = {"epoch": schema.INTEGER, "random": random_state.SCHEMA}
"""Any ``"counts"`` are the integers that ``train_dataloader`` changed, as they were before. Any
``"length"`` is the epoch's."""


class LoaderBuilds:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self.last: Mapping[str, Any] | None = None
        """How the present loaders were made."""
        self._repeats_last = False
        self._repeated_with: Mapping[str, Any] = {}
        """The data module's plain values, just after it has made the saved run's loaders again."""

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self.last = saved
        if saved and self._trainer.reload_dataloaders_every_n_epochs:
            self._repeats_last = True
            self._internals.outdate_loaders()  # estimated_stepping_batches may have made some

    def repeat_if_outdated(self) -> None:
        """Lightning makes the loaders before ``on_train_start`` can restore a curriculum."""
        length = self._trainer.num_training_batches
        has_changed = self._repeated_with.items() - self._plain_values().items()
        if self.last and (has_changed or self.last.get("length", length) != length):
            self.load(self.last)
            self._trainer.fit_loop.setup_data()

    def around(self, build: Callable[[], None]) -> None:
        trainer, internals = self._trainer, self._internals
        maker = trainer.datamodule or trainer.lightning_module
        if not (trainer.reload_dataloaders_every_n_epochs and internals.needs_new_loaders):
            build()
        elif self._repeats_last and (last := self.last):
            self._repeats_last = False
            state = RandomState.loaded(last["random"])
            vars(maker).update(last.get("counts", {}))
            with internals.in_epoch(last["epoch"]), loaders.keeping_random_state(state):
                build()
            self._repeated_with = self._plain_values()
        else:
            before, random = {**vars(type(maker)), **vars(maker)}, RandomState().stored()
            build()
            integers = {name: n for name, n in before.items() if type(n) is int}
            counts = {name: n for name, n in integers.items() if vars(maker).get(name, n) is not n}
            epoch, length = trainer.current_epoch, trainer.num_training_batches
            self.last = {"epoch": epoch, "random": random, "counts": counts, "length": length}

    def _plain_values(self) -> dict[str, Any]:
        maker = self._trainer.datamodule
        values = {} if maker is None else {**vars(type(maker)), **vars(maker)}
        return {name: x for name, x in values.items() if type(x) in (int, float, str, bool)}
