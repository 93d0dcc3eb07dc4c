"""Reading a log into a ``LoggedRun``, by column, which takes far less memory than dicts."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import numpy as np

from gradgate._log.fields import is_addition
from gradgate._log.lines import records
from gradgate._log.run import (
    Drop,
    Explained,
    Ints,
    LoggedRun,
    LoggedSkip,
    Recovered,
    Rollback,
    Row,
    Series,
)

_PROGRESS_RECORDS = 2000
_COLUMNS = ("norm", "norm_after", "loss", "loss_scale", "weight", "lr", "epoch", "time")
_BY_UPDATE = ("skips", "drops", "explanations", "rows", "ratios", "batch_norms", "recoveries")
_BY_UPDATE_AT_STARTS = ("rules", "versions")
_ON_EVERY_LINE = frozenset(
    {*_COLUMNS, "step", "clipped", "skipped", "reason", "nonfinite", "nonfinite_batches"}
)


class NoUpdatesError(ValueError):
    """The log has no record yet."""


def read(file: BinaryIO, progress: Callable[[], object] = lambda: None) -> LoggedRun:
    """The current run in ``file``, or a ``ValueError`` with the line and the cause.

    ``progress`` is called now and then.
    """
    builder = _RunBuilder()
    for number, record in enumerate(records(file)):
        builder.add(record)
        if number % _PROGRESS_RECORDS == 0:
            progress()
    if not builder.steps:
        raise NoUpdatesError("no update has been recorded yet.")
    return builder.finish()


class _RunBuilder:
    """Takes checked records. One that goes back to a step ends all from that step on."""

    def __init__(self) -> None:
        self.steps = array("q")
        self._columns = {key: array("d") for key in _COLUMNS}
        self._clipped = bytearray()
        self._series: dict[tuple[str, str], tuple[array[int], array[float]]] = defaultdict(
            lambda: (array("q"), array("d"))
        )
        self._by_update: dict[str, dict[int, Any]] = {
            key: {} for key in (*_BY_UPDATE, *_BY_UPDATE_AT_STARTS)
        }
        self._rollbacks: list[Rollback] = []
        self._earlier = 0
        self._distinct_skips: dict[LoggedSkip, LoggedSkip] = {}
        self._layouts: dict[bytes, Ints] = {}
        self._last_names: list[str] = []
        self._last_layout: Ints = np.zeros(0, np.int64)
        self._index_by_name: dict[str, int] = {}

    def add(self, record: dict[str, Any]) -> None:
        step, steps = record["step"], self.steps
        if is_addition(record):
            if (update := bisect_left(steps, step)) < len(steps) and steps[update] == step:
                self._add_numbers(update, record["numbers"])
            return
        if steps and step <= steps[-1]:
            self._end_tail(step)
        update = len(steps)
        steps.append(step)
        for key, column in self._columns.items():
            value = record.get(key)
            column.append(math.nan if value is None else value)
            if value != value:
                self._add_series(update, "nan", [(key, math.nan)])
        self._clipped.append(record.get("clipped") or False)
        if record.get("skipped"):
            skip = LoggedSkip(record["reason"], tuple(record.get("nonfinite") or ()))
            self._by_update["skips"][update] = self._distinct_skips.setdefault(skip, skip)
        if not _ON_EVERY_LINE.issuperset(record):
            self._add_optional(update, record)

    def _add_optional(self, update: int, record: dict[str, Any]) -> None:
        get, by_update = record.get, self._by_update
        if (norms := get("tensor_norms")) is not None:
            by_update["rows"][update] = self._row(norms)
        if ratios := get("update_ratios"):
            by_update["ratios"][update] = self._row(ratios)
        if batch_norms := get("batch_norms"):
            by_update["batch_norms"][update] = np.array(batch_norms)
        if get("drops") or get("dropped"):
            positions = tuple(get("dropped") or ())
            by_update["drops"][update] = Drop(get("drops") or len(positions), positions)
        if explanation := get("explanation"):
            by_update["explanations"][update] = Explained(
                get("explanation_text") or "", explanation
            )
        for key in _BY_UPDATE_AT_STARTS:
            if get(key) is not None:
                by_update[key][update] = record[key]
        if (noise_scale := get("noise_scale")) is not None:
            self._add_series(update, "noise_scale", [("", noise_scale)])
        if losses := get("losses"):
            self._add_series(update, "losses", losses.items())
        if metrics := get("metrics"):
            self._add_series(update, "numbers", metrics.items())
        for key in ("peaks", "weight_norms"):
            self._add_series(update, key, (get(key) or {}).items())
        if (recovered := get("recovered")) is not None:
            by_update["recoveries"][update] = Recovered(recovered, get("lr_factor") or 1.0)
        if lrs := get("lrs"):
            self._add_series(update, "lrs", ((f"group {i}", lr) for i, lr in enumerate(lrs)))
        if numbers := get("numbers"):
            self._add_numbers(update, numbers)

    def _add_numbers(self, update: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            if name in self._columns:
                self._columns[name][update] = value
                self._add_series(update, "nan", [(name, value)] * math.isnan(value))
            else:
                self._add_series(update, "numbers", [(name, value)])

    def _add_series(self, update: int, key: str, pairs: Iterable[tuple[str, float]]) -> None:
        for name, value in pairs:
            updates, values = self._series[key, name]
            # A number can be added to an earlier step, and can replace one that is there.
            at = bisect_left(updates, update) if updates and update <= updates[-1] else len(updates)
            if at < len(updates) and updates[at] == update:
                values[at] = value
            else:
                updates.insert(at, update)
                values.insert(at, value)

    def _row(self, by_name: dict[str, float]) -> Row:
        if (names := list(by_name)) != self._last_names:
            index = self._index_by_name
            layout = np.array([index.setdefault(name, len(index)) for name in names], np.int64)
            self._last_names = names
            self._last_layout = self._layouts.setdefault(layout.tobytes(), layout)
        return Row(self._last_layout, np.fromiter(by_name.values(), np.float64, len(names)))

    def _end_tail(self, step: int) -> None:
        kept = bisect_left(self.steps, step)
        self._rollbacks = [rollback for rollback in self._rollbacks if rollback.step <= step]
        if kept or step:
            self._rollbacks.append(Rollback(step, self.steps[-1], len(self.steps) - kept))
        else:
            self._earlier = len(self.steps)
        del self.steps[kept:], self._clipped[kept:]
        for column in self._columns.values():
            del column[kept:]
        for updates, values in self._series.values():
            end = bisect_left(updates, kept)
            del updates[end:], values[end:]
        for entries in self._by_update.values():
            while entries and next(reversed(entries)) >= kept:
                entries.popitem()

    def finish(self) -> LoggedRun:
        # Only the layouts that are still in use, as an ended run may have had another model.
        rows = (row for key in ("rows", "ratios") for row in self._by_update[key].values())
        layouts = list({id(row.tensors): row.tensors for row in rows}.values())
        order, names = _model_order(layouts), list(self._index_by_name)
        positions = np.zeros(len(names), np.int64)
        positions[order] = np.arange(len(order))
        for layout in layouts:
            layout[:] = positions[layout]
        series = {
            key: Series(np.array(updates), np.array(values))
            for key, (updates, values) in self._series.items()
            if updates
        }
        fields: dict[str, Any] = {key: np.array(column) for key, column in self._columns.items()}
        fields.update(self._by_update)
        return LoggedRun(
            steps=np.array(self.steps),
            clipped=np.array(self._clipped, bool),
            series=series,
            names=[names[number] for number in order],
            rollbacks=self._rollbacks,
            earlier=self._earlier,
            **fields,
        )


def _model_order(layouts: list[Ints]) -> list[int]:
    """Recover the order of the model's tensors from records that each list only some.

    A record omits tensors with no gradient. Starting from the longest record, each new tensor
    is inserted after the one that precedes it in its record.
    """
    following: dict[int, int | None] = {-1: None}
    for layout in sorted(layouts, key=len, reverse=True):
        previous = -1
        for number in layout.tolist():
            if number not in following:
                following[number], following[previous] = following[previous], number
            previous = number
    order, current = [], following[-1]
    while current is not None:
        order.append(current)
        current = following[current]
    return order
