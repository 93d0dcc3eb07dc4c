"""The launcher's side within a watched process: it makes the observer, and sees it to its end."""

from __future__ import annotations

import atexit
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from gradgate import __version__
from gradgate._launch.folder import END_SIGNAL, Folder, new_name

_GO_SECONDS = 120
"""How long to wait for a launcher, which may have been killed."""
_SAVING_SHARE = 0.01


class Stopped(SystemExit):
    """Raised into a script to end it early. ``except Exception`` does not catch it."""


class Observer(Protocol):
    """One is made from a ``LauncherLine`` in each fork, and wherever the package is imported."""

    def finish(self) -> None:
        """The process is ending. An observer that has seen nothing should save nothing."""

    def abandon(self) -> None:
        """This is a fork, which gets a new observer. Take the hooks out, and save nothing."""


class LauncherLine:
    """An observer's line to the launcher. All that passes through it is JSON."""

    def __init__(self, folder: Folder, settings: Any) -> None:
        self.settings = settings
        self.launcher = folder.path.name
        """The same for all processes of one command."""
        self._folder, self._name = folder, new_name()
        self._next_save = 0.0
        self._write("joined")

    def save(self, result: Any) -> None:
        """Replace this process's result. From the first one on, an early end waits for it."""
        self._write("result", result)

    def save_now_and_then(self, result: Callable[[], Any]) -> None:
        """Save in case the process is killed, using at most about 1% of its time."""
        if (start := time.monotonic()) >= self._next_save:
            self.save(result())
            self._next_save = start + min((time.monotonic() - start) / _SAVING_SHARE, 10)

    def earlier(self) -> list[Any]:
        """The results of the processes that have ended, as the first in ``save && resume``."""
        ended = set(self._folder.names("ended"))
        names = [name for name in self._folder.names("result") if name in ended]
        return [self._folder.read(f"{name}.result") for name in names]

    def stop(self, peers: int = 1) -> NoReturn:
        """End the whole command once ``peers`` processes have called this. Save first."""
        self._write("stopping", peers)
        deadline = time.monotonic() + _GO_SECONDS
        while self._folder.has("task") and not self._folder.has("go"):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        raise Stopped

    def close(self, is_fork: bool) -> None:
        """A loader forks its workers anew in each epoch, and they must not fill the folder."""
        if is_fork and not self._folder.has(f"{self._name}.result"):
            (self._folder.path / f"{self._name}.joined").unlink(missing_ok=True)
        else:
            self._write("ended")

    def _write(self, kind: str, value: Any = None) -> None:
        with suppress(OSError):  # the launcher may have gone, and its folder with it
            self._folder.write(f"{self._name}.{kind}", value)


class _Child:
    def __init__(
        self, folder: Folder, make: Callable[[LauncherLine], Observer], settings: Any
    ) -> None:
        self._folder, self._make, self._settings = folder, make, settings
        self._first_pid = os.getpid()
        self._begin()

    def _begin(self) -> None:
        self._pid, self._channel = os.getpid(), LauncherLine(self._folder, self._settings)
        self._observer: Observer | None = self._make(self._channel)

    def after_fork(self) -> None:
        if self._observer is not None:
            self._observer.abandon()
            self._begin()

    def finish(self) -> None:
        observer, self._observer = self._observer, None
        if observer is not None and os.getpid() == self._pid:
            observer.finish()
            self._channel.close(is_fork=self._pid != self._first_pid)

    def on_end_signal(self, *_: object) -> None:
        if self._observer is not None and self._folder.has("go"):
            raise Stopped


def start(path: str) -> None:
    folder = Folder(path)
    task = folder.read("task")
    if task["version"] != __version__:
        raise ImportError(f"it has gradgate {__version__}, and not {task['version']}")
    child = _Child(folder, pkgutil.resolve_name(task["observer"]), task["settings"])
    exit_at_once = os._exit

    def finish_and_exit(status: int) -> NoReturn:
        try:
            child.finish()
        finally:
            exit_at_once(status)

    atexit.register(child.finish)
    os._exit = finish_and_exit  # multiprocessing's forks leave this way, past the exit handlers
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=child.after_fork)
        with suppress(ValueError):  # off the main thread
            signal.signal(END_SIGNAL, child.on_end_signal)
