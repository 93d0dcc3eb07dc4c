"""Which line a report becomes: a step of its own, or numbers for a step that the log has.

A report that the log has, with the same step and values, only adds numbers, and a copy of it
replaces none. But copies of two steps in a row are a deterministic run that has started again,
unless they bring only names that those steps were not first written with. One copy does not show
that: it may bring late numbers, or come from a JAX state that was just restored.
"""

from __future__ import annotations

import logging
import os
import time
import weakref
from typing import Any

from gradgate._core.record import Record
from gradgate._core.rule import Rule
from gradgate._log.file import LogFile, is_regular
from gradgate._log.format import encode, fields_of, versions
from gradgate._log.history import History, ReturnCounter
from gradgate._log.spikes import SpikeDetector

_logger = logging.getLogger("gradgate")

_ORIGINALS: weakref.WeakValueDictionary[tuple[str, int], Record] = weakref.WeakValueDictionary()
"""The records that this process has written, by path and ``id``. Any other is new, or a copy."""


class LineRecorder:
    """Writes the lines of one open file."""

    def __init__(self, file: LogFile, path: str) -> None:
        self.file, self._path, self._key = file, path, os.path.realpath(path)
        self._history, self._returns = History(path), ReturnCounter(path)
        self._rules: tuple[Rule, ...] | None = None
        self._weighting: str | None = None
        self.start_again()

    def start_again(self) -> None:
        self._last: int | None = None
        """The step that was recorded last since this start."""
        self._copy: tuple[Record, dict[str, float]] | None = None
        """The first copy of the step that was copied last, with its numbers."""
        self._said: set[str] = set()

    def follow_path(self) -> None:
        if self.file.follow_path():
            self._history = History(self._path)
            self.start_again()

    def wrote(self, record: Record) -> bool:
        """Whether this very record went to this path before, through any log."""
        return (self._key, id(record)) in _ORIGINALS

    def write(self, record: Record, numbers: dict[str, float], tensors_every: int) -> None:
        """Record a report that no gate records."""
        entry, copy = self._history.find(record), self._copy
        if entry is not None and not self.wrote(record):
            if copy is None or copy[0].step != record.step:
                self._copy = record, numbers
            is_as_first = not numbers or not entry.first_names.isdisjoint(numbers)
            if copy is not None and copy[0].step == entry.previous and is_as_first:
                if copy[0].step == 0:  # after a resume, the first copy is of a step that stays
                    self._add_own_step(*copy, tensors_every)
                self._add_own_step(record, numbers, tensors_every)
                return
        if not self.add_numbers(record, numbers):
            self._add_own_step(record, numbers, tensors_every)

    def _add_own_step(self, record: Record, numbers: dict[str, float], tensors_every: int) -> None:
        last = self._last
        self.add_step(record, len(record.dropped), {}, numbers, tensors_every)
        if last is not None:
            self._returns.add(record.step, last)

    def add_numbers(self, record: Record, numbers: dict[str, float]) -> bool:
        """Returns False, and writes nothing, if the log lacks this step with these values."""
        if (entry := self._history.find(record)) is None:
            return False
        if not self.wrote(record):
            # JAX repeats a step's first numbers in good health, so only late ones are told of.
            late = numbers.keys() & (entry.names - entry.first_names)
            if late and record.step != self._last:
                self._say_once(
                    "kept",
                    f"The log {self._path!r} keeps the {min(late)!r} that it has for step "
                    f"{record.step}, since a copy of a report replaces no number. To record the "
                    "new value too, give it another name.",
                )
            numbers = {name: x for name, x in numbers.items() if name not in entry.names}
        if numbers:
            # Readers pass over a torn line only if the next is a start, which has the versions.
            start = {"versions": versions()} if self._last is None else {}
            self._append({"step": record.step, "numbers": numbers} | start)
        return True

    def add_step(
        self,
        record: Record,
        drops: int,
        facts: dict[str, Any],
        numbers: dict[str, float],
        tensors_every: int,
    ) -> None:
        last, end = self._last, self._history.last
        if end is not None and record.step <= end and is_regular(self._path):
            self._say_once(
                "hidden",
                f"The log {self._path!r} reaches step {end}, and this run starts from step "
                f"{record.step}. The earlier records from there on are now hidden from the report. "
                "They stay in the file, and gradgate.read_log(path, hidden=True) returns them.",
            )
        if last is None or record.step <= last:
            facts["versions"], self._rules, self._weighting, is_due = versions(), None, None, True
            self._spikes = SpikeDetector()
            self._continues = record.step > 0 and end is not None
        else:
            is_due = record.step // tensors_every > last // tensors_every
        if (rules := facts.pop("rules", None)) not in (None, self._rules):
            facts["rules"], self._rules = [repr(rule) for rule in rules], rules
        if (weighting := facts.pop("weighting", None)) not in (None, self._weighting):
            facts["weighting"] = self._weighting = weighting
        # After a resume, the report judges spikes by earlier norms that this detector has not
        # seen. Until its window is full, keep the per-tensor norms of every update.
        may_be_spike = self._continues and not self._spikes.full
        is_spike = self._spikes.update(record.norm) is not None
        with_tensors = is_due or is_spike or may_be_spike or record.skipped
        line = fields_of(record, drops, with_tensors) | {"time": round(time.time(), 3)} | facts
        self._append(line | {"numbers": numbers} if numbers else line)
        self._last, self._copy, _ORIGINALS[self._key, id(record)] = record.step, None, record

    def _append(self, line: dict[str, Any]) -> None:
        self.file.append(encode(line))
        self._history.add(line)

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _logger.warning(message)
