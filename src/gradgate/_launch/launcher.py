"""Running a command to its end, or until its observers have seen enough."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from gradgate import __version__
from gradgate._launch import startup
from gradgate._launch.family import Family, is_in_foreground, wait_until, youngest_age
from gradgate._launch.folder import Folder

_TICK_SECONDS = 0.1
_START_SECONDS = 10
"""The time that a background process gets to import PyTorch, and a slow rank to report."""
_IDLE_SECONDS = 60
"""How long observers may be silent, once the command itself has ended or others wait for them."""


class Launched(NamedTuple):
    results: list[Any]
    """What each observer saved last, in the order in which their processes joined."""
    status: int
    """The command's exit status, or 0 if its observers ended it."""
    was_stopped: bool
    """Whether the observers ended the command."""
    interrupted_by: int | None
    """The signal that this process got, if any."""
    observers: int
    """How many were started, whether or not they saved anything."""
    unwatched: list[str]
    """For each Python that imported the package and could start none, its path and the error."""


def launch(
    command: Sequence[str],
    observer: str,
    settings: Any = None,
    *,
    package: str = "torch",
    output: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Launched:
    """Run a command, with an observer in each of its Python processes that imports ``package``.

    ``observer`` names a ``child.Observer`` as ``"module:Class"``, and ``settings`` is JSON for it.
    ``output`` takes the place of stdout and stderr, and ``environment`` adds variables. No process
    and no file is left when this returns. Call it on the main thread.
    """
    with _noting_signals() as signals, tempfile.TemporaryDirectory(prefix="gradgate-") as path:
        folder, variables = Folder(path), {**os.environ, **(environment or {})}
        (site := folder.path / "site").mkdir()
        shutil.copyfile(startup.__file__, site / "sitecustomize.py")
        (folder.path / "package").write_text(package)
        folder.write("task", {"version": __version__, "observer": observer, "settings": settings})
        paths = filter(None, [str(site), variables.get("PYTHONPATH")])
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        with Family(folder) as family:
            # Descriptors stay open, as a path such as /dev/fd/63 may stand among the arguments.
            root = subprocess.Popen(
                command, env=variables, stdout=output, stderr=output, close_fds=False
            )
            was_stopped = _follow(root, family, folder, signals)
            status = root.poll()
        root.poll()
        results = [folder.read(f"{name}.result") for name in folder.names("result")]
        unwatched = sorted({file.read_text() for file in folder.path.glob("*.unwatched")})
        status = 0 if was_stopped else 1 if status is None else status
        interrupted_by, observers = next(iter(signals), None), len(folder.names("joined"))
        return Launched(results, status, was_stopped, interrupted_by, observers, unwatched)


def _follow(
    root: subprocess.Popen[bytes], family: Family, folder: Folder, signals: list[int]
) -> bool:
    """Wait for the command's end, or a signal. Returns whether its observers stopped it."""
    while not signals:
        if folder.names("stopping"):
            wait_until(lambda: signals or _all_are_stopping(family, folder), _IDLE_SECONDS)
            family.release(family.that_wrote("stopping"))
            return True
        if root.poll() is not None and (root.returncode or not _may_still_train(family, folder)):
            return False
        time.sleep(_TICK_SECONDS)
    if signals[0] == signal.SIGINT:  # which may have gone to the whole process group
        wait_until(lambda: root.poll() is not None, 1)
    if signals[0] != signal.SIGINT or not is_in_foreground():
        with suppress(ValueError):  # Windows cannot send SIGINT
            root.send_signal(signals[0])
    wait_until(lambda: root.poll() is not None or len(signals) > 1, _START_SECONDS)
    return False


def _all_are_stopping(family: Family, folder: Folder) -> bool:
    """Also true if the rest have gone quiet, like a rank that waits for a stopped one."""
    names = folder.names("stopping")
    are_enough = len(names) >= max(folder.read(f"{name}.stopping") for name in names)
    if are_enough and set(family.that_wrote("result")) <= set(family.that_wrote("stopping")):
        return True
    return time.time() - folder.changed_at() > _START_SECONDS


def _may_still_train(family: Family, folder: Folder) -> bool:
    """Whether a process that the command left running, as by ``train.py &``, may yet train."""
    if family.that_wrote("joined") and time.time() - folder.changed_at() < _IDLE_SECONDS:
        return True
    return youngest_age(family.living()) < _START_SECONDS and (
        time.time() - folder.changed_at() < _START_SECONDS
    )


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """The signals that would end this process go into the list, so that it can clean up."""
    noted: list[int] = []
    numbers = [n for name in ("SIGINT", "SIGTERM", "SIGHUP") if (n := getattr(signal, name, None))]
    before = {
        number: signal.signal(number, lambda number, _: noted.append(number))
        for number in numbers
        if signal.getsignal(number) not in (signal.SIG_IGN, None)  # as under nohup
    }
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
