"""Putting a resumed Trainer at its checkpoint's point, and doing the work that was still due there.

Left to itself, Lightning leaves out a validation, an epoch's last hooks or a plateau scheduler's
step, and under ``max_steps`` it may lose an epoch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradgate._core.errors import warn
from gradgate.lightning._marks import Marks
from gradgate.lightning._packages import package_of
from gradgate.lightning._place import Place
from gradgate.lightning._point import FitPoint
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._hosts.base import replaced


class Restart:
    def __init__(self, trainer: Any, place: Place, marks: Marks) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self._place, self._marks = place, marks
        self._expected: Mapping[str, Any] | None = None
        """The callback's state in the checkpoint that is being loaded. It may be empty."""
        self._point: FitPoint | None = None
        """From then until the first epoch's loaders have started."""
        self._loaded_epoch = 0
        """The Trainer's epoch as the checkpoint has it, which may be the one that has ended."""
        self._first_epoch = ExitStack()
        self._is_searching = False
        """A search loads checkpoints of its own, while the loops run."""

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        stack = self._internals.around(
            load=self._load,
            validate=self._validate,
            begin_epoch=self._begin_epoch,
            reset_epoch=lambda reset: None if self._is_pending else reset(),
            start_loaders=self._start_loaders,
        )
        stack.enter_context(self._first_epoch)
        return stack

    @contextmanager
    def searching(self) -> Iterator[None]:
        with (
            replaced(self, "_is_searching", True),
            replaced(self._place.passes, "is_waiting", False),
        ):
            yield

    def expect(self, state: Mapping[str, Any]) -> None:
        if not self._is_searching:
            self._expected = state

    def buffers(self) -> Mapping[str, torch.Tensor]:
        """The earlier values of those that an unfinished batch has changed in the checkpoint."""
        return (self._place.saved or {}).get("buffers", {})  # type: ignore[no-any-return]

    @property
    def _is_pending(self) -> bool:
        return self._point is not None and not self._is_searching

    def _load(self, load: Callable[[], None]) -> None:
        load()
        state, self._expected = self._expected, None
        if state is None:
            return
        first = (state.get("places") or [{}])[0]
        point = FitPoint(**first["point"]) if "point" in first else self._internals.loaded_point()
        self._point, self._loaded_epoch = point, self._trainer.current_epoch
        self._internals.go_to(point)
        self._place.load(state, point)
        if not first and (state or point.is_in_epoch):
            rows = " Unless that order is fixed, this epoch repeats some rows and loses others."
            warn(
                "This checkpoint holds neither the random state nor the loader's order, so this "
                "run will not have the bits of one that never stopped."
                + rows * (point.is_in_epoch and not point.is_over)
                + " The checkpoints that this run saves will hold both."
            )

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """The hooks of a sanity check must not take it for the end of the next epoch."""
        if not (self._is_pending and self._trainer.sanity_checking):
            return validate()
        with self._internals.in_epoch(self._loaded_epoch):
            return validate()

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        self._first_epoch.close()
        if self._is_pending and (point := self._point):
            self._place.restore()
            plateaus = [c for c in self._trainer.lr_scheduler_configs if c.reduce_on_plateau]
            for config in plateaus:  # Lightning does not save the running means of an epoch
                self._first_epoch.enter_context(replaced(config, "strict", False))
            if point.stage == "epoch_plateaus":
                with self._internals.in_epoch(point.epoch - 1):
                    self._internals.step_schedulers(plateaus, "epoch", plateau=True)
                self._point = point._replace(stage="epoch")
                self._place.note_point(self._point)
            if point.is_in_epoch:
                self._start_weight_averaging()
        begin()

    def _start_weight_averaging(self) -> None:
        """It takes up its scheduler only at an epoch's start, and averages no epoch twice."""
        trainer = self._trainer
        kind = package_of(trainer).callbacks.StochasticWeightAveraging
        for callback in trainer.callbacks:
            if isinstance(callback, kind):
                kind.on_train_epoch_start(callback, trainer, trainer.lightning_module)

    def _start_loaders(self, start: Callable[[], None]) -> None:
        if not (self._is_pending and (point := self._point)):
            return start()
        self._place.resume_loaders(start, point)
        self._internals.end_restart()
        self._marks.start_at(point.stage if point.is_in_epoch else "batch", point.epoch)
        self._point = self._place.saved = None
        if point.stage in ("schedulers", "validation", "plateaus"):
            self._internals.finish_batch(point.stage)
