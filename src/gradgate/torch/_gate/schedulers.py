"""The learning-rate schedulers that a gate steps, and that nothing else may step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.lr_scheduler import LRScheduler

from gradgate._core.errors import FirstError

_MAX_MOVES, _MEMORY = 2, 0.9
"""A load moves a schedule only once. Each quiet update multiplies the count by ``_MEMORY``."""

_left_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""The count at which a gate has left each scheduler. Two gates may share one."""


class Schedulers:
    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._all = schedulers
        self._counting = [each for s in schedulers for each in _counting_in(s)]
        self._moves = 0.0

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
        self._moves = self._moves + 1 if self._moved() else self._moves * _MEMORY
        for scheduler in self._all:
            with errors:
                scheduler.step()
        for scheduler in self._counting:
            _left_at[scheduler] = scheduler.last_epoch

    def forget(self) -> None:
        """After a load; or a skip, for which a loop may step the schedule to keep its pace."""
        self._moves = 0.0
        for scheduler in self._counting:
            _left_at.pop(scheduler, None)

    def _moved(self) -> list[Any]:
        return [s for s in self._counting if s.last_epoch > _left_at.get(s, s.last_epoch)]


def _counting_in(scheduler: Any, depth: int = 3) -> list[Any]:
    """It and the schedulers that it wraps or chains, as far as they count their steps."""
    values = getattr(scheduler, "__dict__", {}).values() if depth else ()
    held = [x for value in values for x in (value if type(value) in (list, tuple) else [value])]
    inner = [
        each for x in held if isinstance(x, LRScheduler) for each in _counting_in(x, depth - 1)
    ]
    counts = isinstance(scheduler, LRScheduler) and hasattr(scheduler, "last_epoch")
    return [scheduler] * counts + inner
