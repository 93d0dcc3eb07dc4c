"""Reading a log, line by line."""

from __future__ import annotations

import codecs
import json
import math
import re
from array import array
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from gradgate._log.format import DEEPEST_LINE, LONGEST_LINE, check_header
from gradgate._log.run import Ints, Row, Run, Skip

_NUMBERS = ("norm", "norm_after", "loss", "loss_scale")
_NONFINITE_STRINGS = ("NaN", "Infinity", "-Infinity")
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_LAST_STEP = 2**48  # well within the integers that a float64, and so a chart's axis, holds exactly
_PROGRESS_BYTES = 2**20
# Bypass json.loads, whose overhead per call adds up over a million short lines.
_decode = json.JSONDecoder().raw_decode


def read(file: BinaryIO, progress: Callable[[int], object] = lambda size: None) -> Run:
    """The run in ``file``, or a ``ValueError`` with the line and the cause.

    ``progress`` is told the number of bytes read since its last call.
    """
    builder, started = _RunBuilder(), False
    truncation_error: ValueError | None = None
    for number, line in _lines(file, progress):
        try:
            record = _parse(line) if started else None
        except json.JSONDecodeError as error:
            broken = ValueError(f"line {number}: not JSON ({error.msg}, at column {error.colno}).")
            if truncation_error or not _is_truncated(line):
                raise truncation_error or broken from None
            truncation_error = broken
            continue
        except ValueError as error:
            raise truncation_error or ValueError(f"line {number}: {error}") from None
        is_header = record is None or "format" in record
        if truncation_error and not is_header:
            raise truncation_error
        try:
            if record is None or is_header:
                check_header(line)
                started, truncation_error = True, None
            else:
                builder.add(record)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if not started:
        raise ValueError("line 1: the file is empty. A log is written by Gate(..., log=PATH).")
    if not builder.steps:
        raise ValueError(f"line {number}: the log ends before its first update.")
    return builder.finish()


def _lines(file: BinaryIO, progress: Callable[[int], object]) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers."""
    number = unreported_bytes = 0
    while line := file.readline(LONGEST_LINE + 1):
        number += 1
        if len(line) > LONGEST_LINE:
            raise ValueError(
                f"line {number}: longer than the limit of {LONGEST_LINE // 2**20} MiB, so this is "
                "not a gradgate log, or is a damaged one."
            )
        unreported_bytes += len(line)
        if unreported_bytes >= _PROGRESS_BYTES:
            progress(unreported_bytes)
            unreported_bytes = 0
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line
    progress(unreported_bytes)


def _parse(line: bytes) -> dict[str, Any]:
    if line.count(b"[") + line.count(b"{") > DEEPEST_LINE and _depth(line) > DEEPEST_LINE:
        raise ValueError(f"nested deeper than the limit of {DEEPEST_LINE} levels.")
    text = line.decode(errors="replace")
    record, end = _decode(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    if type(record) is not dict:
        raise ValueError(f"a record is a JSON object, not {_brief(record)}.")
    return record


def _is_truncated(line: bytes) -> bool:
    """Whether a killed run could have left this line: a partial record, or zero bytes."""
    brackets = _brackets(line)
    return line[0] == 0 or (line.startswith(b"{") and brackets.count(b"{") > brackets.count(b"}"))


def _brackets(line: bytes) -> bytes:
    return re.sub(rb"[^][{}]+", b"", _STRING.sub(b"", line))


def _depth(line: bytes) -> int:
    depth = deepest = 0
    for bracket in _brackets(line):
        depth += 1 if bracket in b"[{" else -1
        deepest = max(depth, deepest)
        if not 0 <= depth <= DEEPEST_LINE:
            break
    return deepest


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:40] + "..."


def _field_error(field: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"{field} must be {wanted}, not {_brief(value)}.")


def _number(field: str, value: Any) -> float:
    if (
        type(value) is float
        or value in _NONFINITE_STRINGS
        or (type(value) is int and abs(value) < 1e308)
    ):
        return float(value)
    raise _field_error(field, "a number", value)


class _RunBuilder:
    """Validates records and stores them by column, which takes far less memory than dicts."""

    def __init__(self) -> None:
        self.steps = array("q")
        self._numbers = {field: array("d") for field in _NUMBERS}
        self._clipped = bytearray()
        self._skips: dict[int, Skip] = {}
        self._distinct_skips: dict[Skip, Skip] = {}
        self._rows: dict[int, Row] = {}
        self._layouts: dict[bytes, Ints] = {}
        self._last: tuple[list[str], Ints] = ([], np.zeros(0, np.int64))
        self._index_by_name: dict[str, int] = {}

    def add(self, record: dict[str, Any]) -> None:
        step = record.get("step")
        if type(step) is not int or not 0 <= step <= _LAST_STEP:
            raise _field_error("step", "a whole number from 0 to 2^48", step)
        if (norm := _number("norm", record.get("norm"))) < 0:
            raise _field_error("norm", "0 or more", norm)
        for field, column in self._numbers.items():
            value = record.get(field)
            if type(value) is not float:
                value = math.nan if value is None else _number(field, value)
            column.append(value)
        clipped, skipped = record.get("clipped", False), record.get("skipped", False)
        if type(clipped) is not bool or type(skipped) is not bool:
            raise _field_error("clipped and skipped", "true or false", [clipped, skipped])
        self._clipped.append(clipped)
        if skipped:
            self._skips[len(self.steps)] = self._skip(record)
        if (norms := record.get("tensor_norms")) is not None:
            self._rows[len(self.steps)] = self._row(norms)
        self.steps.append(step)

    def _skip(self, record: dict[str, Any]) -> Skip:
        reason, names = record.get("reason"), record.get("nonfinite", [])
        if type(reason) is not str:
            raise _field_error("the reason of a skip", "a string", reason)
        if type(names) is not list or not all(type(name) is str for name in names):
            raise _field_error("nonfinite", "a list of names", names)
        skip = Skip(reason, tuple(names))
        return self._distinct_skips.setdefault(skip, skip)

    def _row(self, norms: Any) -> Row:
        if type(norms) is not dict:
            raise _field_error("tensor_norms", "an object", norms)
        values = list(norms.values())
        if set(map(type, values)) != {float}:
            values = [_number("a tensor's norm", value) for value in values]
        if (names := list(norms)) != self._last[0]:
            numbers = [
                self._index_by_name.setdefault(name, len(self._index_by_name)) for name in names
            ]
            layout = np.array(numbers, np.int64)
            self._last = names, self._layouts.setdefault(layout.tobytes(), layout)
        return Row(self._last[1], np.array(values, np.float64))

    def finish(self) -> Run:
        # A resumed run may repeat steps. Keep the last record of each.
        steps, from_end = np.unique(np.array(self.steps)[::-1], return_index=True)
        kept = len(self.steps) - 1 - from_end
        numbers = {field: np.array(column)[kept] for field, column in self._numbers.items()}

        def by_update(by_record: dict[int, Any]) -> dict[int, Any]:
            updates = np.flatnonzero(np.isin(kept, list(by_record)))
            pairs = zip(updates.tolist(), kept[updates].tolist(), strict=True)
            return {update: by_record[record] for update, record in pairs}

        order, names = self._model_order(), list(self._index_by_name)
        positions = np.argsort(order)
        for layout in self._layouts.values():
            layout[:] = positions[layout]
        return Run(
            steps=steps,
            clipped=np.array(self._clipped, bool)[kept],
            skips=by_update(self._skips),
            rows=by_update(self._rows),
            names=[names[number] for number in order],
            replaced=len(self.steps) - len(steps),
            **numbers,
        )

    def _model_order(self) -> list[int]:
        """Recover the order of the model's tensors from records that each list only some.

        A record omits tensors with no gradient. Starting from the longest record, each new tensor
        is inserted after the one that precedes it in its record.
        """
        following: dict[int, int | None] = {-1: None}
        for layout in sorted(self._layouts.values(), key=len, reverse=True):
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
