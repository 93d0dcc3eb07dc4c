"""Which line a report becomes: a step of its own, or numbers for a step that the log has."""

from __future__ import annotations

import logging
import os
import time
import weakref
from typing import Any

from gradgate._core.record import Record
from gradgate._core.rule import Rule
from gradgate._log.file import LogFile, is_regular
from gradgate._log.format import GATES_FILL, encode, fields_of, versions
from gradgate._log.history import ReturnCounter, StepIndex, decision, last_step
from gradgate._log.spikes import SpikeDetector

_logger = logging.getLogger("gradgate")

_ORIGINALS: weakref.WeakValueDictionary[tuple[str, int], Record] = weakref.WeakValueDictionary()
"""The records that this process has written, by path and ``id``. Any other is new, or a copy."""


class Recorder:
    """Writes the lines of one open file."""

    def __init__(self, file: LogFile, path: str) -> None:
        self.file, self._path, self._key = file, path, os.path.realpath(path)
        self._returns = ReturnCounter(path)
        self._rules: tuple[Rule, ...] | None = None
        self._weighting: str | None = None
        self._last_numbers: dict[str, float | None] = {}
        self._told_of_hidden = False
        self._forget()

    def _forget(self) -> None:
        self._last: Record | None = None
        self._written: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
        self._index: StepIndex | None = None
        """Read from the file only once a step comes that may be in it."""
        self._copy: tuple[Record, dict[str, float]] | None = None
        """The copy of an earlier step that came last, with its numbers."""

    def follow_path(self) -> None:
        if self.file.follow_path():
            self._forget()

    def start_again(self) -> None:
        self._last = self._copy = None
        self._told_of_hidden = False

    def wrote(self, record: Record) -> bool:
        """Whether this very record went to this path before, through any log."""
        return (self._key, id(record)) in _ORIGINALS

    def write(self, record: Record, numbers: dict[str, float], tensors_every: int) -> None:
        """Record a report that no gate records."""
        first = self._copy
        if self._repeats_the_run(record, numbers):
            if first is not None and first[0].step == 0:  # so it is a new run, and no rollback
                self._add_own_step(*first, tensors_every)
        elif self.add_numbers(record, numbers):
            return
        self._add_own_step(record, numbers, tensors_every)

    def _repeats_the_run(self, record: Record, numbers: dict[str, float]) -> bool:
        """Whether a deterministic run has started again.

        One copy does not show that, as it may bring late numbers, or come from a JAX state that
        was just restored. A copy of the next step does, if it is written as that step first was.
        """
        if self._copy is None or self._index is None or self.wrote(record):
            return False
        names = self._index.find(vars(record))
        if names is None or not self._index.are_adjacent(self._copy[0].step, record.step):
            return False
        return not numbers or not names.first.isdisjoint(numbers)

    def _add_own_step(self, record: Record, numbers: dict[str, float], tensors_every: int) -> None:
        last = self._last
        self.add_step(record, len(record.dropped), {}, numbers, tensors_every)
        if last is not None:
            self._returns.add(record.step, last.step)

    def add_numbers(self, record: Record, numbers: dict[str, float]) -> bool:
        """Returns False, and writes nothing, if the log lacks this step with these values."""
        last, is_original = self._last, self.wrote(record)
        if last is not None and record.step == last.step:
            if record is not last and decision(vars(record)) != decision(vars(last)):
                return False
            known = self._last_numbers
            numbers = {
                name: x
                for name, x in numbers.items()
                if name not in known or (is_original and known[name] != x)
            }
            known.update(numbers)
        elif self._written.get(record.step) is not record:
            index = self._index_for(record.step)
            if index is None or (names := index.find(vars(record))) is None:
                return False
            if not is_original:
                if self._copy is None or self._copy[0].step != record.step:
                    self._copy = record, numbers
                numbers = {name: x for name, x in numbers.items() if name not in names.all}
        if numbers:
            # Readers pass over a torn line only if the next is a start, which has the versions.
            start = {"versions": versions()} if last is None else {}
            self._append({"step": record.step, "numbers": numbers} | start)
        return True

    def _index_for(self, step: int) -> StepIndex | None:
        """None if the file cannot have ``step``."""
        if self._last is not None and step > self._last.step:
            return None
        if self._index is None and is_regular(self._path) and self.file.had_records:
            last = last_step(self._path)
            self._index = StepIndex(self._path) if last is None or step <= last else None
        return self._index

    def _tell_what_is_hidden(self, step: int) -> None:
        """Say once if a start at ``step`` ends records of the file."""
        if self._told_of_hidden or not (self.file.had_records and is_regular(self._path)):
            return
        last = last_step(self._path) if self._last is None else self._last.step
        if last is None and (index := self._index_for(step)) is not None:
            last = index.last
        if last is not None and step <= last:
            self._told_of_hidden = True
            _logger.warning(
                f"The log {self._path!r} reaches step {last}, and this run starts from step "
                f"{step}. The earlier records from there on are now hidden from the report. They "
                "stay in the file, and gradgate.read_log(path, hidden=True) returns them."
            )

    def add_step(
        self,
        record: Record,
        drops: int,
        facts: dict[str, Any],
        numbers: dict[str, float],
        tensors_every: int,
    ) -> None:
        last = self._last
        if last is None or record.step <= last.step:
            self._tell_what_is_hidden(record.step)
            facts["versions"], self._rules, is_due = versions(), None, True
            self._weighting = None
            self._spikes = SpikeDetector()
            self._continues = record.step > 0 and self.file.had_records
        else:
            is_due = record.step // tensors_every > last.step // tensors_every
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
        self._last = self._written[record.step] = _ORIGINALS[self._key, id(record)] = record
        self._last_numbers = {key: facts[key] for key in GATES_FILL if key in facts} | numbers
        self._copy, self.file.had_records = None, True

    def _append(self, line: dict[str, Any]) -> None:
        self.file.append(encode(line))
        if self._index is not None:
            self._index.add(line)
