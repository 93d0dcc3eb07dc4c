"""How many micro-batches make an update."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from gradgate._core import checks
from gradgate._core.containers import hint_for, plain
from gradgate._core.frozen import Frozen
from gradgate._core.text import Grammar
from gradgate._core.windows import Budget, FixedLength, WindowPolicy


class Schedule(Frozen):
    """Window lengths that change in the course of a run, for ``accumulate=``.

    Args:
        lengths: From a count to the length from then on: a number of micro-batches, a ``Budget``,
            or either as text. Before the first entry the length is 1. A count may be a string of
            digits, as the keys of JSON and TOML are.
        unit: Whether the keys count epochs, or updates that were applied.
        start: The number of the first epoch or update.

    Raises:
        TypeError: If ``lengths`` is empty, or is not a dict with integers as keys.
        ValueError: If a length is below 1, or a count is given twice.
        IndexError: If a key is below ``start``.

    Examples:
        One batch in epoch 0, two in epochs 1 and 2, and 4,096 tokens from epoch 3 on:

        >>> from gradgate import Budget, Schedule
        >>> Schedule({1: 2, 3: Budget(4096)})
        Schedule({1: 2, 3: Budget(4096)}, unit='epoch', start=0)
    """

    _changes: tuple[tuple[int, int | Budget], ...]
    """(count from 0, length from then on), in order."""
    unit: str = "epoch"
    start: int = 0

    def __init__(
        self,
        lengths: Mapping[int, int | Budget | str],
        unit: Literal["epoch", "update"] = "epoch",
        start: int = 0,
    ) -> None:
        checks.choice("unit", unit, "epoch", "update")
        start = checks.integer("start", start, 0)
        lengths = plain(lengths)
        if not isinstance(lengths, Mapping) or not lengths or hint_for(lengths):
            raise TypeError(
                f"A schedule takes a dict from {unit} to window length with at least one entry, "
                f"such as {{0: 2, 5: 4}}, not {lengths!r}.{hint_for(lengths)}"
            )
        changes: dict[int, int | Budget] = {}
        for key, length in lengths.items():
            if (count := _checked_count(unit, key)) < start:
                raise IndexError(
                    f"The schedule has the {unit} {count}, but {unit}s are counted from {start}. "
                    "Change the key, or start=."
                )
            if count - start in changes:
                raise ValueError(f"The schedule has the {unit} {count} twice. Remove one.")
            changes[count - start] = _checked_window(f"The window at {unit} {key}", length)
        vars(self).update(_changes=tuple(sorted(changes.items())), unit=unit, start=start)

    def __repr__(self) -> str:
        return f"Schedule({self._lengths()}, unit={self.unit!r}, start={self.start})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the arguments. Those of gradgate 0.1 hold the three fields above."""
        return type(self), (self._lengths(), self.unit, self.start)

    def _lengths(self) -> dict[int, int | Budget]:
        return {count + self.start: length for count, length in self._changes}

    def _has_budget(self) -> bool:
        return any(isinstance(length, Budget) for _, length in self._changes)

    def _policy(self, epochs: int, updates: int) -> WindowPolicy:
        """When a window ends that opens after this many epochs and updates."""
        length = self._length(epochs, updates)
        return length if isinstance(length, Budget) else FixedLength(length)

    def _length(self, epochs: int, updates: int) -> int | Budget:
        """The window's length once this many epochs are finished and updates applied."""
        count = epochs if self.unit == "epoch" else updates
        current: int | Budget = 1
        for first, length in self._changes:
            if first <= count:
                current = length
        return current

    def _total_updates(self, batches_per_epoch: int, epochs: int) -> int:
        """The windows in a whole run with no skips. The last batch of an epoch closes one."""
        batches_per_epoch = checks.integer("batches_per_epoch", batches_per_epoch, 0)
        updates = 0
        for epoch in range(checks.integer("epochs", epochs, 0)):
            updates += self._windows_in(batches_per_epoch, epoch, updates)
        return updates

    def _windows_in(self, batches: int, epoch: int, before: int) -> int:
        """In so many batches of one epoch, which follow ``before`` updates."""
        changes = [first for first, _ in self._changes] if self.unit == "update" else []
        updates = before
        while batches > 0:
            if isinstance(length := self._length(epoch, updates), Budget):
                raise ValueError(
                    f"Under {length} the number of updates depends on the batches' weights. "
                    "Estimate it as the run's total weight over the budget, or train for a "
                    "number of updates, and size the learning-rate schedule by that."
                )
            until_change = [first - updates for first in changes if first > updates]
            windows = min([-(-batches // length), *until_change])
            updates += windows
            batches -= windows * length
        return updates - before


Accumulate: TypeAlias = int | Budget | Schedule | Mapping[int, int | Budget | str] | str
"""What ``accumulate=`` takes."""

_GRAMMAR = Grammar(
    option="accumulate",
    classes=(Budget, Schedule),
    noun="names that it knows",
    example='"8", "Budget(65536)", or "Schedule({0: 2, 1000: 8}, unit=\'update\')".',
)


def as_schedule(accumulate: Accumulate) -> Schedule:
    if isinstance(accumulate, str):
        return _GRAMMAR.parse(accumulate, as_schedule)
    if isinstance(accumulate, Schedule):
        return accumulate
    if isinstance(accumulate := plain(accumulate), Mapping | list | tuple):
        return Schedule(accumulate)
    return Schedule({0: _checked_window("accumulate", accumulate)}, unit="update")


def _checked_count(unit: str, key: Any) -> int:
    if not isinstance(key, str):
        return checks.integer(f"The {unit} {key!r} of a schedule", key)
    if key.isdecimal():
        return int(key)
    remedy = ""
    if ":" in key:
        remedy = " YAML needs a space after each colon, as in {0: 2, 5: 4}."
    elif key in ("lengths", "unit", "start", "n"):
        remedy = " To name arguments, write Schedule(...) or Budget(...), which may be text."
    raise TypeError(f"The {unit} {key!r} of a schedule must be an integer.{remedy}")


def _checked_window(name: str, window: Any) -> int | Budget:
    if isinstance(window, str):
        return _GRAMMAR.parse(window, lambda value: _checked_window(name, value))
    return window if isinstance(window, Budget) else checks.integer(name, window, 1)
