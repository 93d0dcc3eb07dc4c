"""The learning-rate schedulers that a gate steps, and that nothing else may step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.lr_scheduler import LRScheduler

from gradgate._core.errors import FirstError
from gradgate._core.skips import RateLimitedLog

_MAX_MOVES, _MEMORY = 2, 0.9
"""A load moves a schedule only once. Each quiet update multiplies the count by ``_MEMORY``."""

_MAX_AT_ZERO = 100
"""Updates in a row at a rate of 0, before the gate asks whether anything steps the scheduler."""

_left_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""The count at which a gate has left each scheduler. Two gates may share one."""


class Schedulers:
    def __init__(
        self, schedulers: Sequence[Any], optimizers: Sequence[Any], log: RateLimitedLog
    ) -> None:
        self._all, self._optimizers, self._log = schedulers, optimizers, log
        self._at_zero = self._loaded_updates = 0
        self._counting = [each for s in schedulers for each in _counting_in(s)]
        self._moves = 0.0

    def check(self) -> None:
        """Before a decision."""
        loaded, self._loaded_updates = self._loaded_updates, 0
        if loaded and self._counting and all(each.last_epoch <= 0 for each in self._counting):
            self._log.warn(
                "schedule",
                f"The gate was loaded at update {loaded}, and {type(self._counting[0]).__name__} "
                "is at the start of its schedule. Unless that is meant, load its state_dict too.",
            )
        if self._moves >= _MAX_MOVES and (moved := self._moved()):
            self.forget()
            raise RuntimeError(
                f"{type(moved[0]).__name__} is stepped by the loop as well as by the gate, so the "
                "learning rate runs ahead of its schedule. Remove scheduler.step() from the loop, "
                "or leave scheduler= out."
            )

    def step(self, errors: FirstError) -> None:
        if not self._all:
            self._check_for_zero()
            return
        self._moves = self._moves + 1 if self._moved() else self._moves * _MEMORY
        for scheduler in self._all:
            with errors:
                scheduler.step()
        for scheduler in self._counting:
            _left_at[scheduler] = scheduler.last_epoch

    def note_load(self, updates: int) -> None:
        self._loaded_updates = updates

    def forget(self) -> None:
        """After a load; or a skip, for which a loop may step the schedule to keep its pace."""
        self._moves = 0.0
        for scheduler in self._counting:
            _left_at.pop(scheduler, None)

    def _check_for_zero(self) -> None:
        """A warm-up starts at 0. It may be stepped once an epoch, so this is no error."""
        groups = (group for each in self._optimizers for group in each.param_groups)
        self._at_zero = self._at_zero + 1 if all(map(_is_scheduled_at_zero, groups)) else 0
        if self._at_zero == _MAX_AT_ZERO:
            self._log.warn(
                "schedule",
                f"The learning rate has been 0 for {_MAX_AT_ZERO} updates, so nothing is learned. "
                "If the optimizer's scheduler is to step at each update, pass it as scheduler=.",
            )

    def _moved(self) -> list[Any]:
        return [s for s in self._counting if s.last_epoch > _left_at.get(s, s.last_epoch)]


def _is_scheduled_at_zero(group: dict[str, Any]) -> bool:
    """A rate on a device is not read."""
    return "initial_lr" in group and isinstance(rate := group.get("lr"), int | float) and not rate


def _counting_in(scheduler: Any, depth: int = 3) -> list[Any]:
    """It and the schedulers that it wraps or chains, as far as they count their steps."""
    values = getattr(scheduler, "__dict__", {}).values() if depth else ()
    held = [x for value in values for x in (value if type(value) in (list, tuple) else [value])]
    inner = [
        each for x in held if isinstance(x, LRScheduler) for each in _counting_in(x, depth - 1)
    ]
    counts = isinstance(scheduler, LRScheduler) and hasattr(scheduler, "last_epoch")
    return [scheduler] * counts + inner
