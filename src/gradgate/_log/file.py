"""A log's file: its lock, the repair of its end, and appending to it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
import weakref
from typing import BinaryIO

from gradgate._core.errors import warn
from gradgate._log.format import HEADER, LONGEST_LINE, check_header

if sys.platform != "win32":
    import fcntl

_HEADER_SEARCH_BYTES = 4096  # far more than a header takes
_POLL_SECONDS = 0.02


class LockedError(RuntimeError):
    """Another process is writing the file."""


class LogFile:
    """A locked file that takes whole lines, unbuffered, so that a killed run loses none.

    A bad path raises here. Once training runs, a failure to write is only a warning. The lock is
    the operating system's, so it ends with the process, however that ends.
    """

    def __init__(self, path: str, *, afresh: bool, wait_seconds: float, warns: bool = True) -> None:
        self._path, self._warns, self._failing = path, warns, False
        self.had_records = False
        has_header = False
        try:
            with contextlib.ExitStack() as on_error:
                regular = is_regular(path)
                self._file = on_error.enter_context(open(path, "a+b" if regular else "ab", 0))
                if regular:
                    self._lock(wait_seconds)
                    if afresh:
                        self._file.truncate(0)
                    has_header = self._prepare()
                on_error.pop_all()
        except OSError as error:
            raise type(error)(
                f"Cannot write the log {path!r}: {error.strerror}. Give log= a file in a "
                "directory that exists and can be written to."
            ) from None
        self._close = weakref.finalize(self, self._file.close)
        _OPEN.add(self)
        # Bytes that must precede the next record: the header, or the rest of a partial line.
        self._unwritten = b"" if has_header else HEADER
        self.append(b"")

    @property
    def closed(self) -> bool:
        return self._file.closed

    def append(self, line: bytes) -> None:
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

    def close(self) -> None:
        try:
            self._close()
        except OSError as error:  # a network file system may report a full disk only now
            self._warn(error)

    def _lock(self, wait_seconds: float) -> None:
        if sys.platform == "win32":
            return
        deadline = time.monotonic() + wait_seconds
        while True:
            try:
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise LockedError(
                        f"Another process is writing the log {self._path!r}, and a log has one "
                        "writer. Give each run a path of its own. With several ranks, give the log "
                        "to the gate, or write on one rank only."
                    ) from None
                time.sleep(_POLL_SECONDS)
            except OSError:  # some cluster file systems have no locks
                return

    def _prepare(self) -> bool:
        """Make the file end in a complete line. Returns whether it has a header."""
        self._file.seek(0)
        first_bytes = self._file.read(_HEADER_SEARCH_BYTES)
        start = first_bytes.decode("utf-8-sig", "replace").lstrip()
        is_all = len(first_bytes) < _HEADER_SEARCH_BYTES
        if is_all and HEADER.decode().startswith(re.sub(r"\d$", "", start)) and "\n" not in start:
            self._file.truncate(0)
            return False
        header, *records = start.splitlines() or [""]
        try:
            check_header(header)
        except ValueError as error:
            raise ValueError(
                f"Cannot append to {self._path!r}: {error} To start a new log, give another path, "
                'or gradgate.Log(path, mode="w").'
            ) from None
        _repair_last_line(self._file)
        self.had_records = bool(records)
        return True

    def _warn(self, error: OSError) -> None:
        if self._warns and not self._failing:
            self._failing = True
            warn(
                f"Cannot write the log {self._path!r}: {error.strerror}. Training goes on, and "
                "updates are left out of the log until it can be written again."
            )


def is_regular(path: str) -> bool:
    """Whether the path is, or will be, an ordinary file and not a pipe or a device."""
    return os.path.isfile(path) or not os.path.exists(path)


def _repair_last_line(file: BinaryIO) -> None:
    """End the last line if it is valid JSON, and remove it if it was cut off."""
    size = file.seek(0, os.SEEK_END)
    file.seek(size - 1)
    if file.read(1) in b"\r\n":
        return
    file.seek(max(0, size - LONGEST_LINE))
    last = file.read().splitlines()[-1]
    try:
        json.loads(last)
    except (ValueError, RecursionError):
        file.truncate(size - len(last))
    else:
        file.write(b"\n")


_OPEN: weakref.WeakSet[LogFile] = weakref.WeakSet()


def _close_inherited_files() -> None:
    """A forked child shares the lock. A loader's worker would hold it after a killed run's end."""
    for file in list(_OPEN):
        file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_files)
