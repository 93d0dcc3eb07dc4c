"""Appending reports to a log."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import weakref
from typing import BinaryIO, TypeAlias

from gradgate._core import checks
from gradgate._core.errors import warn
from gradgate._core.report import Report
from gradgate._log.format import HEADER, LONGEST_LINE, check_header, encode
from gradgate._log.spikes import SpikeDetector

TENSORS_EVERY = 20
"""The default number of updates from one record of each tensor's norm to the next."""

LogTarget: TypeAlias = str | os.PathLike[str] | None
"""What ``log=`` takes."""

_HEADER_SEARCH_BYTES = 4096  # far more than a header takes


class LogWriter:
    """Appends one line for each report, unbuffered, so that a killed run loses none.

    A bad path raises here. Once training runs, a failure to write is only a warning.
    """

    def __init__(self, path: str | os.PathLike[str], *, tensors_every: int = TENSORS_EVERY) -> None:
        self._every = checks.integer("log_tensors_every", tensors_every, 1)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"log must be the path of a file, such as 'run.jsonl', not {path!r}.")
        self._path = os.fspath(path)
        try:
            self._resumed = os.path.isfile(path) and _prepare(self._path)
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise type(error)(
                f"Cannot write the log {self._path!r}: {error.strerror}. Give log= a file in a "
                "directory that exists and can be written to."
            ) from None
        self._close = weakref.finalize(self, self._file.close)
        self._spike_detector = SpikeDetector()
        self._failing = False
        # Bytes that must precede the next record: the header, or the rest of a partial line.
        self._unwritten = b"" if self._resumed else HEADER
        self._append(b"")

    def write(self, report: Report, drops: int = 0) -> None:
        """``drops`` counts the micro-batches that all ranks together dropped in this step."""
        record = {**report.as_dict(), "drops": drops}
        optional = ("explanation", "update_ratios", "batch_norms", "noise_scale")
        for key in ("dropped", "drops", "losses", *optional):
            if not record[key]:
                del record[key]
        # After a resume, the report judges spikes by earlier norms that this detector has not
        # seen. Until its window is full, keep the per-tensor norms of every update.
        may_be_spike = self._resumed and not self._spike_detector.full
        spike = self._spike_detector.update(record["norm"]) is not None
        if not (spike or may_be_spike or record["skipped"] or record["step"] % self._every == 0):
            del record["tensor_norms"]
        self._append(encode(record))

    def close(self) -> None:
        # A network file system may report a full disk only now.
        try:
            self._close()
        except OSError as error:
            self._warn(error)

    def _append(self, line: bytes) -> None:
        data, written = self._unwritten + line, 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            if written:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._file.tell() - written)
                    written = 0
            # If the partial line could not be truncated away, the next write completes it.
            self._unwritten = data[written:] if written else self._unwritten
            self._warn(error)
        else:
            self._unwritten, self._failing = b"", False

    def _warn(self, error: OSError) -> None:
        if not self._failing:
            self._failing = True
            warn(
                f"Cannot write the log {self._path!r}: {error.strerror}. Training goes on, and "
                "updates are left out of the log until it can be written again."
            )


def _prepare(path: str) -> bool:
    """Make an existing file end in a complete line. Returns whether it already holds a log."""
    with open(path, "r+b") as file:
        start = file.read(_HEADER_SEARCH_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        if len(start) < len(HEADER) and HEADER.startswith(start) and not file.read(1):
            file.truncate(0)
            return False
        try:
            check_header(start.partition(b"\n")[0])
        except ValueError as error:
            raise ValueError(
                f"Cannot append to {path!r}: {error} To start a new log, give log= another path."
            ) from None
        _repair_last_line(file)
    return True


def _repair_last_line(file: BinaryIO) -> None:
    """End the last line if it is valid JSON, and remove it if it was cut off."""
    size = file.seek(0, os.SEEK_END)
    file.seek(size - 1)
    if file.read(1) == b"\n":
        return
    file.seek(max(0, size - LONGEST_LINE))
    last = file.read().rpartition(b"\n")[2]
    try:
        json.loads(last)
    except (ValueError, RecursionError):
        file.truncate(size - len(last))
    else:
        file.write(b"\n")
