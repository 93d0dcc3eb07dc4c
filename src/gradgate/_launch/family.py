"""All the processes that a command has started, and how they are ended."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from gradgate._core.errors import needs_extra
from gradgate._launch.folder import END_SIGNAL, Folder, pid_of

with needs_extra("torch", "psutil"):
    import psutil

POLL_SECONDS = 0.02
_UNWIND_SECONDS = 10
"""The time that a process gets to run its ``finally`` blocks and exit handlers."""
_SETTLE_SECONDS = 0.5
"""The time that ``tee`` and multiprocessing's resource tracker get to end by themselves."""
_PR_SET_CHILD_SUBREAPER = 36


class Family:
    """The descendants that this process gains within the ``with`` block. None outlives it."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._launcher = folder, psutil.Process()
        self._older = set(self._launcher.children())
        self._known: set[psutil.Process] = set()

    def __enter__(self) -> Family:
        _adopt_orphans(True)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._folder.write("go")
            wait_until(lambda: not self.living(), _SETTLE_SECONDS)
            self._end(self.living())
        finally:
            while left := [each for each in self.living() if _call(each.kill)]:
                wait_until(lambda: not any(map(_is_alive, left)), _SETTLE_SECONDS)
            for process in self._known:
                with suppress(psutil.Error):
                    process.wait(0)  # so that no zombie stays
            _adopt_orphans(False)

    def living(self) -> list[psutil.Process]:
        for child in set(self._launcher.children()) - self._older:
            with suppress(psutil.Error):
                self._known.update([child, *child.children(recursive=True)])
        return sorted(filter(_is_alive, self._known), key=lambda process: process.pid)

    def that_wrote(self, kind: str) -> list[psutil.Process]:
        """The living ones that have written such a file."""
        pids = set(map(pid_of, self._folder.names(kind)))
        return [process for process in self.living() if process.pid in pids]

    def release(self, stopping: Sequence[psutil.Process]) -> None:
        """Let these processes exit while their ancestors are suspended.

        Otherwise a shell would run its next command, and a script what follows ``mp.spawn``.
        """
        family, depths = set(self.living()), {}
        for process in stopping:
            with suppress(psutil.Error):
                line = [each for each in process.parents() if each in family]
                depths.update({each: len(line) - place for place, each in enumerate(line)})
        ancestors = sorted(depths.keys() - set(stopping), key=depths.__getitem__)
        for process in ancestors:
            _call(process.suspend)
        self._folder.write("go")
        wait_until(lambda: not any(map(_is_alive, stopping)), _UNWIND_SECONDS)
        for process in stopping:
            _call(process.kill)
        for process in reversed(ancestors):
            self._end([process])

    def _end(self, processes: Sequence[psutil.Process]) -> None:
        observed = set(self.that_wrote("joined"))
        for process in processes:
            _call(process.send_signal, END_SIGNAL if process in observed else signal.SIGTERM)
            _call(process.resume)
        seconds = _UNWIND_SECONDS if observed.intersection(processes) else 4 * _SETTLE_SECONDS
        wait_until(lambda: not any(map(_is_alive, processes)), seconds)
        for process in processes:
            _call(process.kill)


def youngest_age(processes: Iterable[psutil.Process]) -> float:
    """The age of the newest process, in seconds."""
    ages = [float("inf")]
    for process in processes:
        with suppress(psutil.Error):
            ages.append(time.time() - process.create_time())
    return min(ages)


def wait_until(is_done: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def is_in_foreground() -> bool:
    """Whether a terminal sends its Ctrl-C to this process, and so to the command as well."""
    for stream in range(3):
        with suppress(AttributeError, OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _call(method: Callable[..., object], *arguments: object) -> bool:
    """False if the process has gone, or is another user's."""
    with suppress(psutil.Error):
        method(*arguments)
        return True
    return False


def _adopt_orphans(adopts: bool) -> None:
    """On Linux, a descendant whose parent exits then becomes a child of this process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopts), 0, 0, 0)
