"""``Log``: who may write to a path, and what each call adds to it."""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from gradgate._core import checks
from gradgate._core.errors import warn
from gradgate._core.record import Record
from gradgate._core.report import Report
from gradgate._log.file import LockedError, LogFile, is_regular
from gradgate._log.numbers import checked_numbers
from gradgate._log.recorder import LineRecorder

TENSORS_EVERY = 20
"""The default number of updates from one record of each tensor's norm to the next."""

_PICKLE_FORMAT, _PICKLE_VERSION = "gradgate.Log", 1
_LOCK_WAIT_SECONDS = 1.0  # another rank holds the lock for a moment, while it makes its own Log
_WRITERS: weakref.WeakValueDictionary[str, Log] = weakref.WeakValueDictionary()
"""For each path, the log of this process that has it."""
_FROM_GATES: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
"""The records that gates have logged, by ``id``."""


class Log:
    """A file with a line for each step, for ``gradgate report`` and ``read_log``.

    Every ``log=`` takes one. Reports from a ``Clipper``, an optimizer or JAX go in through
    ``write``. Every rank may make one on the same path and give it to its gate: it then writes
    on one rank, and does nothing on the others. It can be pickled, and the copy appends.

    Args:
        path: The file. Its directory must exist.
        mode: ``"a"`` continues the log that is there, and ``"w"`` overwrites any file.

    Raises:
        RuntimeError: If a log or a gate of this process is writing to the path. One of another
            process is found when this log is first written to, or given to a gate.
        ValueError: If ``mode`` is ``"a"`` and the file holds something other than a log.
        OSError: If the file cannot be written.

    Examples:
        >>> import numpy, tempfile, gradgate.numpy
        >>> folder = tempfile.TemporaryDirectory()
        >>> clipper = gradgate.numpy.Clipper(1.0)
        >>> with gradgate.Log(f"{folder.name}/run.jsonl") as log:
        ...     log.write(clipper([numpy.array([3.0, 4.0])]), loss=2.5, accuracy=0.75)
        >>> (step,) = gradgate.read_log(f"{folder.name}/run.jsonl")
        >>> step["norm"], step["loss"], step["accuracy"]
        (5.0, 2.5, 0.75)
        >>> folder.cleanup()
    """

    _afresh: bool
    """Whether the file has yet to be emptied."""

    def __init__(self, path: str | os.PathLike[str], mode: Literal["a", "w"] = "a") -> None:
        self._set_up(path, afresh=checks.choice("mode", mode, "a", "w") == "w")
        self._claim(from_unused=False)
        # Only a gate knows which rank writes, so the file is made ready now and locked later.
        with suppress(LockedError):
            LogFile(self._path, afresh=self._afresh, wait_seconds=0, warns=False).close()
            self._afresh = False
        _WRITERS[self._key] = self

    def _set_up(self, path: str | os.PathLike[str], afresh: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"A log needs the path of a file, such as 'run.jsonl', not {path!r}. "
                "log= also takes a gradgate.Log."
            )
        self._path, self._key, self._afresh = os.path.abspath(path), os.path.realpath(path), afresh
        self._recorder: LineRecorder | None = None
        self._closed = self._on_other_rank = self._made_for_gate = False
        self._tensors_every = TENSORS_EVERY
        self._gate: object | None = None
        """Stands for the gate that writes here now."""
        self._early: tuple[Record, dict[str, float]] | None = None
        """Numbers for a step that the gate has yet to record."""

    def write(self, report: Report | None, /, **numbers: Any) -> None:
        """Record a step, with any numbers of your own.

        If the log has this report, with the same step and values, only the numbers are added.
        The original replaces numbers of the same name, and a copy, from JAX or a pickle, does
        not. Copies of two steps in a row are a deterministic run that has started again, unless
        they bring only names that those steps were not first written with.

        Args:
            report: What a gate, a ``Clipper``, an optimizer or JAX reported. With None, nothing
                is written, and the numbers are thrown away.
            **numbers: Python's or NumPy's numbers, or tensors of one element. ``lr`` and ``epoch``
                fill those fields if there is no gate, as ``loss``, ``weight`` and ``loss_scale``
                do if the report has none. None is left out.

        Raises:
            TypeError: If ``report`` is no report, or a value is not one number.
            ValueError: If a name is that of another field, or the log is closed.
            RuntimeError: If the path has another writer.

        Examples:
            >>> folder = tempfile.TemporaryDirectory()
            >>> log = gradgate.Log(f"{folder.name}/run.jsonl")
            >>> report = clipper([numpy.array([3.0, 4.0])])
            >>> log.write(report, loss=2.5)
            >>> log.write(report, accuracy=0.75)
            >>> [(s["loss"], s["accuracy"]) for s in gradgate.read_log(f"{folder.name}/run.jsonl")]
            [(2.5, 0.75)]
            >>> log.close()
            >>> folder.cleanup()
        """
        self._require_open()
        if report is None:
            return
        if not isinstance(report, Report):
            raise TypeError(
                f"write() takes a gradgate.Report, not a {type(report).__name__}. Pass what "
                "gate.step() or a Clipper returned, optimizer.report or gradgate.jax.report(state)."
            )
        record = report._record()
        of_gate = self._gate is not None or id(record) in _FROM_GATES
        numbers = checked_numbers(numbers, record, of_gate)
        if self._on_other_rank:
            return
        recorder = self._open()
        if self._gate is None:
            recorder.write(record, numbers, self._tensors_every)
        elif not (recorder.wrote(record) and recorder.add_numbers(record, numbers)):
            # The gate may have decided, and will then record the step once it has stepped.
            self._early = record, self._take_early(record) | numbers

    def close(self) -> None:
        """Free the path for another writer. Each line was written at once, so none is pending.

        Examples:
            >>> import os
            >>> log = gradgate.Log(os.devnull)
            >>> log.close()
            >>> log
            Log(..., closed)
        """
        self._closed = True
        try:
            self._take_early(None)
        finally:
            self._release()

    def __enter__(self) -> Log:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Log({self._path!r}{', closed' * self._closed})"

    def __getstate__(self) -> dict[str, Any]:
        header = {"format": _PICKLE_FORMAT, "version": _PICKLE_VERSION}
        return {**header, "path": self._path, "afresh": self._afresh}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        checks.stored(state, _PICKLE_FORMAT, _PICKLE_VERSION, "path", "afresh")
        self._set_up(state["path"], state["afresh"])

    def _take_early(self, record: Record | None) -> dict[str, float]:
        early, self._early = self._early, None
        if early is None or early[0] is record:
            return early[1] if early else {}
        if not self._open().add_numbers(*early):
            warn(
                f"The log {self._path!r} left out a report of step {early[0].step}, which is not "
                "from the gate that writes it. Close that gate first, or use another log."
            )
        return {}

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"The log {self._path!r} is closed. Make a new gradgate.Log.")

    def _open(self) -> LineRecorder:
        if self._recorder is None or self._recorder.file.closed:
            self._claim(from_unused=True)
            file = LogFile(self._path, afresh=self._afresh, wait_seconds=_LOCK_WAIT_SECONDS)
            self._recorder = LineRecorder(file, self._path)
            _WRITERS[self._key], self._afresh = self, False
        else:
            self._recorder.follow_path()
        return self._recorder

    def _claim(self, from_unused: bool) -> None:
        """Raise if another log of this process has the path, and cannot give it up."""
        if self._rival() is not None:
            gc.collect()  # it may be kept only by a gate that is garbage
        if (rival := self._rival()) is None:
            return
        if (self._made_for_gate and rival._made_for_gate) or not os.path.exists(self._key):
            # As when a notebook's cell is run again. The old gate raises if it ever writes.
            rival._gate = rival._early = None
            rival._release()
        elif not (from_unused and (rival._recorder is None or rival._recorder.file.closed)):
            raise RuntimeError(
                f"The log {self._path!r} is open already, and a log has one writer. First close() "
                "the Log or the gate that has it, or use another path. To add numbers to a gate's "
                "log, make one gradgate.Log and give it to the gate as log=."
            )

    def _rival(self) -> Log | None:
        """A device such as /dev/null can have any number of writers."""
        holder = _WRITERS.get(self._key)
        return holder if holder is not self and is_regular(self._key) else None

    def _release(self) -> None:
        recorder, self._recorder = self._recorder, None
        if _WRITERS.get(self._key) is self:
            del _WRITERS[self._key]
        if recorder is not None:
            recorder.file.close()


LogTarget: TypeAlias = str | os.PathLike[str] | Log | None
"""What ``log=`` takes."""


class GateLog:
    """A gate's use of a log. The newest gate on a log or a path is its writer."""

    def __init__(
        self, target: str | os.PathLike[str] | Log, tensors_every: int, leads: bool = True
    ) -> None:
        tensors_every = checks.integer("log_tensors_every", tensors_every, 1)
        if isinstance(target, Log):
            log = target
        else:
            if target == "None":
                warn("log= is the text 'None', so a file gets that name. For no log, write null.")
            log = Log.__new__(Log)
            log._set_up(target)
            log._made_for_gate = True
        log._require_open()
        if leads:
            log._open().start_again()
        self._log: Log = log
        self._token = log._gate = object()
        log._tensors_every, log._on_other_rank = tensors_every, not leads

    def write(self, report: Report, drops: int = 0, **facts: Any) -> None:
        """``drops`` counts the micro-batches that all ranks together dropped in this step."""
        log = self._log
        log._require_open()
        if log._gate is not self._token:
            raise RuntimeError(
                f"A newer gate has taken over the log {log._path!r}, and a log has one writer. "
                "Give each gate that is in use a path of its own."
            )
        if not log._on_other_rank:
            known = {key: value for key, value in facts.items() if value is not None}
            record = report._record()
            _FROM_GATES[id(record)], numbers = record, log._take_early(record)
            log._open().add_step(record, drops, known, numbers, log._tensors_every)

    def close(self) -> None:
        """Free the path. A ``Log`` that the user made takes it again if it is written to."""
        if self._log._gate is self._token:
            self._log._gate = None
            try:
                self._log._take_early(None)
            finally:
                self._log._release()
