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
        self._was_changed = self._is_astray = False
        self._regular, self._size = is_regular(path), 0
        try:
            self._open(afresh, wait_seconds)
        except OSError as error:
            raise type(error)(
                f"Cannot write the log {path!r}: {error.strerror}. Give log= a file in a "
                "directory that exists and can be written to."
            ) from None
        _OPEN.add(self)
        self.append(b"")

    def _open(self, afresh: bool, wait_seconds: float) -> None:
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(open(self._path, "a+b" if self._regular else "ab", 0))
            if self._regular:
                self._lock(file, wait_seconds)
                if afresh:
                    file.truncate(0)
            has_header = self._regular and self._prepare(file)
            on_error.pop_all()
        self._file: BinaryIO = file
        self._close = weakref.finalize(self, file.close)
        # Bytes that must precede the next record: the header, or the rest of a partial line.
        self._unwritten = b"" if has_header else HEADER

    def follow_path(self) -> bool:
        """Go on in the file at the path, if ours was replaced, removed or cut. Returns whether so.

        Nothing is written while the path holds something else, or has another writer.
        """
        if not self._regular:
            return False
        try:
            own = os.fstat(self._file.fileno())
            try:
                is_ours = os.path.samestat(own, os.stat(self._path))
            except FileNotFoundError:
                is_ours = False
        except OSError:  # a network file system's handle is stale once its file is gone
            is_ours = False
        if is_ours and own.st_size >= self._size and not self._is_astray:
            return False
        try:
            if is_ours:
                self._unwritten = b"" if self._prepare(self._file) else HEADER
            else:
                close_old = self._close
                self._open(afresh=False, wait_seconds=0)
                with contextlib.suppress(OSError):
                    close_old()
        except (OSError, ValueError, LockedError) as error:
            self._is_astray = True
            self._warn(error)
            return False
        self._is_astray = False
        if not self._was_changed:
            self._was_changed = True
            warn(
                f"The log {self._path!r} was replaced, removed or cut short while it was being "
                "written. It goes on in the file at that path, which may lack earlier updates."
            )
        return True

    @property
    def closed(self) -> bool:
        return self._file.closed

    def append(self, line: bytes) -> None:
        if self._is_astray:
            return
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
            self._size += written

    def close(self) -> None:
        try:
            self._close()
        except OSError as error:  # a network file system may report a full disk only now
            self._warn(error)

    def _lock(self, file: BinaryIO, wait_seconds: float) -> None:
        if sys.platform == "win32":
            return
        deadline = time.monotonic() + wait_seconds
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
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

    def _prepare(self, file: BinaryIO) -> bool:
        """Make the file end in a complete line. Returns whether it has a header."""
        file.seek(0)
        first_bytes = file.read(_HEADER_SEARCH_BYTES)
        start = first_bytes.decode("utf-8-sig", "replace").lstrip()
        is_all = len(first_bytes) < _HEADER_SEARCH_BYTES
        if (
            is_all
            and HEADER.decode().startswith(re.sub(r"(?<=:)\d$", "", start))
            and "\n" not in start
        ):
            file.truncate(0)
            self._size = 0
            return False
        try:
            check_header(next(iter(start.splitlines()), ""))
        except ValueError as error:
            raise ValueError(
                f"Cannot append to {self._path!r}: {error} The file is left as it is. Give the log "
                "another path."
            ) from None
        _repair_last_line(file)
        self._size = file.seek(0, os.SEEK_END)
        return True

    def _warn(self, error: Exception) -> None:
        if self._warns and not self._failing:
            self._failing = True
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"Cannot write the log {self._path!r}: {error.strerror}."
            warn(
                f"{cause} Training goes on, and updates are left out of the log until it can be "
                "written again."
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
