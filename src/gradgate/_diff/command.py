"""Running a shell command under the observer, with its output kept and its progress shown."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gradgate._diff.merging import jobs_of
from gradgate._diff.runs import Result
from gradgate._launch.launcher import Launched, launch

_OBSERVER = "gradgate.torch._diff.observer:DiffObserver"
_TAIL_BYTES, _TAIL_LINES = 8000, 20
_PROGRESS_SECONDS = 15


class FailedError(Exception):
    """A command has given no run that can be compared."""


class Interrupted(BaseException):
    """By the signal in its arguments. The command has been ended."""


def run_command(name: str, line: str, settings: dict[str, Any], purpose: str) -> list[Result]:
    _say(f"running {name} {purpose}")
    environment = {
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # the order of a set of words
        "PYTHONUNBUFFERED": "1",  # so that the output ends with the error
        "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
    }
    with tempfile.TemporaryDirectory(prefix="gradgate-") as folder:
        progress, shell = Path(folder, "progress"), ["sh", "-c", line]
        settings = {**settings, "progress": str(progress)}
        with open(Path(folder, "output"), "a+b") as output:
            with _showing(name, progress, settings["updates"]):
                outcome = launch(shell, _OBSERVER, settings, output=output, environment=environment)
            if outcome.interrupted_by is not None:
                raise Interrupted(outcome.interrupted_by)
            if problem := _problem(outcome):
                raise FailedError(f"{name}, run {purpose}, {problem}\n$ {line}\n{_tail(output)}")
    return outcome.results


def _problem(outcome: Launched) -> str | None:
    if status := outcome.status:
        return f"failed with {f'signal {-status}' if status < 0 else f'status {status}'}."
    if outcome.unwatched:
        return f"could not be watched in {outcome.unwatched[0]}. Install this gradgate there."
    if not outcome.observers:
        return (
            "was not seen to import PyTorch. A command that sets PYTHONPATH must keep what is in "
            "it, as in PYTHONPATH=.:$PYTHONPATH."
        )
    if reason := next((each["gave_up"] for each in outcome.results if each["gave_up"]), None):
        return f"could not be watched: {reason}."
    if not all(each["is_final"] for each in outcome.results):
        return "has a process that was killed while it trained."
    if not (jobs := jobs_of(outcome.results)):
        return "never stepped a torch.optim.Optimizer."
    for job in jobs:
        if len(job) < job[0]["size"]:
            return (
                f"stepped on only {len(job)} of its {job[0]['size']} ranks. The command must "
                "start all of them, on this machine."
            )
    return None


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
    lines = output.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
    return "\n".join(lines) or "(no output)"


@contextmanager
def _showing(name: str, progress: Path, updates: int) -> Iterator[None]:
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            count = min(progress.stat().st_size if progress.exists() else 0, updates)
            _say(
                f"{name} has made {count} of {updates} updates in {time.monotonic() - start:.0f} s"
            )

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"gradgate diff: {text}", file=sys.stderr, flush=True)
