"""What a writer knows of the steps: which its file has, and whether they keep going back."""

from __future__ import annotations

import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradgate._core.errors import warn
from gradgate._log.fields import is_addition
from gradgate._log.format import GATES_FILL
from gradgate._log.lines import records

_TAIL_BYTES = 2**20
_STEP_LINE = re.compile(rb'\{"step":(\d+),"norm":')
_MAX_RETURNS, _SOON = 5, 20  # steps go back so many times in a row, each within so many writes


class NumberNames(NamedTuple):
    """The names of a step's numbers."""

    first: frozenset[str]
    """Those that were written with the step."""
    all: frozenset[str]


class StepIndex:
    """The steps of the current run, in 24 bytes each. It takes lines as the readers do."""

    def __init__(self, path: str) -> None:
        self._steps, self._decisions = array("q"), array("q")
        self._names: list[NumberNames] = []
        self._distinct: dict[NumberNames, NumberNames] = {}
        try:
            with open(path, "rb") as file:
                for line in records(file):
                    self.add(line)
        except (OSError, ValueError) as error:
            warn(f"The log {path!r} is continued, but cannot be read to its end: {error}")

    def add(self, line: Mapping[str, Any]) -> None:
        at, new = bisect_left(self._steps, line["step"]), frozenset(line.get("numbers") or ())
        if not is_addition(line):
            del self._steps[at:], self._decisions[at:], self._names[at:]
            self._steps.append(line["step"])
            self._decisions.append(decision(line))
            names = NumberNames(new, new.union(key for key in GATES_FILL if key in line))
            self._names.append(self._distinct.setdefault(names, names))
        elif at < len(self._steps) and self._steps[at] == line["step"]:
            names = NumberNames(self._names[at].first, self._names[at].all | new)
            self._names[at] = self._distinct.setdefault(names, names)

    def find(self, fields: Mapping[str, Any]) -> NumberNames | None:
        """None unless the run has this step, with these values."""
        at = bisect_left(self._steps, fields["step"])
        found = at < len(self._steps) and self._decisions[at] == decision(fields)
        return self._names[at] if found else None

    @property
    def last(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def are_adjacent(self, earlier: int, later: int) -> bool:
        return bisect_left(self._steps, later) - bisect_left(self._steps, earlier) == 1


def decision(fields: Mapping[str, Any]) -> int:
    """Equal for a report and its line, and for two reports of one decision, also with NaN."""
    values = (fields.get(key) for key in ("norm", "norm_after", "loss"))
    floats = [None if value is None else float(value) for value in values]
    return hash(repr((fields["step"], fields.get("reason"), floats)))


def last_step(path: str) -> int | None:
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
