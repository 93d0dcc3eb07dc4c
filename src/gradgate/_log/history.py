"""What a writer knows of the steps: which its file has, and whether they keep going back."""

from __future__ import annotations

import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradgate._core.errors import warn
from gradgate._core.record import Record
from gradgate._log.fields import is_addition
from gradgate._log.format import GATES_FILL
from gradgate._log.lines import records

_TAIL_BYTES = 2**20
_STEP_LINE = re.compile(rb'\{"step":(\d+),"norm":')
_MAX_RETURNS, _SOON = 5, 20  # steps go back so many times in a row, each within so many writes
_Names = tuple[frozenset[str], frozenset[str]]


class Entry(NamedTuple):
    """What the log has for one step."""

    previous: int | None
    """The step that was recorded before it."""
    first_names: frozenset[str]
    """The names of the numbers that were written with the step."""
    names: frozenset[str]
    """Those, and the names that were added later."""


class History:
    """The steps of a log's current run, in 24 bytes each. It takes lines as the readers do.

    The lines that the file had before are read only if one of their steps is asked for.
    """

    def __init__(self, path: str) -> None:
        self._path, self._has_unread = path, os.path.isfile(path)
        self._steps, self._decisions = array("q"), array("q")
        self._names: list[_Names] = []
        self._distinct: dict[_Names, _Names] = {}
        self.last = _last_step(path) if self._has_unread else None
        if self._has_unread and self.last is None:
            self._read()

    def add(self, line: Mapping[str, Any]) -> None:
        step, new = line["step"], frozenset(line.get("numbers") or ())
        if not is_addition(line):
            self._put(step, _decision(line), (new, new | (line.keys() & GATES_FILL)))
        elif (at := bisect_left(self._steps, step)) < len(self._steps) and self._steps[at] == step:
            names = self._names[at][0], self._names[at][1] | new
            self._names[at] = self._distinct.setdefault(names, names)

    def find(self, record: Record) -> Entry | None:
        """None unless the run has this step, with these values."""
        if self.last is None or record.step > self.last:
            return None
        if self._has_unread and not (self._steps and self._steps[0] <= record.step):
            self._read()
        at = bisect_left(self._steps, record.step)
        if at == len(self._steps) or self._decisions[at] != _decision(vars(record)):
            return None
        return Entry(self._steps[at - 1] if at else None, *self._names[at])

    def _read(self) -> None:
        """The steps that were added here stay, since the file may be damaged before them."""
        self._has_unread = False
        own = list(zip(self._steps, self._decisions, self._names, strict=True))
        try:
            with open(self._path, "rb") as file:
                for line in records(file):
                    self.add(line)
        except (OSError, ValueError) as error:
            warn(f"The log {self._path!r} is continued, but cannot be read to its end: {error}")
        for each in own:
            self._put(*each)

    def _put(self, step: int, decision: int, names: _Names) -> None:
        """End what was recorded from ``step`` on, and append it."""
        at, self.last = bisect_left(self._steps, step), step
        del self._steps[at:], self._decisions[at:], self._names[at:]
        self._steps.append(step)
        self._decisions.append(decision)
        self._names.append(self._distinct.setdefault(names, names))


def _decision(fields: Mapping[str, Any]) -> int:
    """Equal for a report and its line, and for two reports of one decision, also with NaN."""
    values = (fields.get(key) for key in ("norm", "norm_after", "loss"))
    floats = [None if value is None else float(value) for value in values]
    return hash(repr((fields["step"], fields.get("reason"), floats)))


def _last_step(path: str) -> int | None:
    """The last step in the file, if its end shows that, so that the rest need not be read."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = file.read().splitlines()
    except OSError:
        return None
    last = next(filter(None, map(_STEP_LINE.match, reversed(lines))), None)
    return None if last is None else int(last[1])


class ReturnCounter:
    """Warns once if steps go back again and again, which rollbacks seldom do."""

    def __init__(self, path: str) -> None:
        self._path, self._returns, self._writes, self._warned = path, 0, 0, False

    def add(self, step: int, previous: int) -> None:
        self._writes += 1
        if step > previous or self._warned:
            return
        self._returns = 1 + self._returns * (step == 0 or self._writes <= _SOON)
        self._writes = 0
        if self._returns == _MAX_RETURNS:
            self._warned = True
            warn(
                f"The steps in the log {self._path!r} keep going back, now to {step} after "
                f"{previous}, and each time readers leave out what was recorded from there on. "
                "Either two Clippers or optimizers write to it: give each a Log of its own. Or one "
                "is made anew, and so counts from 0 again: make it once, before the loop."
            )
