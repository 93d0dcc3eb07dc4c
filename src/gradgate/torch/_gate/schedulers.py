"""The learning-rate schedulers that a gate steps, and that nothing else may step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.lr_scheduler import LRScheduler

from gradgate._core.errors import FirstError

_MAX_MOVES = 2
"""In a row. Loading a state or winding a schedule forward moves it only once."""

_left_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""The count at which a gate has left each scheduler. Two gates may share one."""


class Schedulers:
    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._all = schedulers
        self._counting = [
            s for s in schedulers if isinstance(s, LRScheduler) and hasattr(s, "last_epoch")
        ]
        self._moves = 0

    def check(self) -> None:
        """Before a decision."""
        if self._moves >= _MAX_MOVES and (moved := self._moved()):
            self.forget()
            raise RuntimeError(
                f"{type(moved[0]).__name__} is stepped by the loop as well as by the gate, so the "
                "learning rate runs ahead of its schedule. Remove scheduler.step() from the loop, "
                "or leave scheduler= out."
            )

    def step(self, errors: FirstError) -> None:
        if not self._all:
            return
        self._moves = self._moves + 1 if self._moved() else 0
        for scheduler in self._all:
            with errors:
                scheduler.step()
        for scheduler in self._counting:
            _left_at[scheduler] = scheduler.last_epoch

    def forget(self) -> None:
        """After a load; or a skip, for which a loop may step the schedule to keep its pace."""
        self._moves = 0
        for scheduler in self._counting:
            _left_at.pop(scheduler, None)

    def _moved(self) -> list[Any]:
        return [s for s in self._counting if s.last_epoch > _left_at.get(s, s.last_epoch)]
