"""The temporary folder through which a launcher and its observers talk.

| File | Written by | Means |
|---|---|---|
| ``site/sitecustomize.py``, ``package``, ``task`` | the launcher | what to start, and when |
| ``NAME.joined`` | a process | it has an observer, and ends cleanly on ``END_SIGNAL`` |
| ``NAME.result`` | its observer | the latest that it has saved |
| ``NAME.stopping`` | its observer | it has seen enough, and expects so many processes to say so |
| ``NAME.ended`` | the process | it is about to exit |
| ``PID.unwatched`` | a process | why it could start no observer |
| ``go`` | the launcher | those that are stopping may exit now |

A ``NAME`` is the time at which the process joined, and its id.
"""

from __future__ import annotations

import json
import os
import signal
import time
from pathlib import Path
from typing import Any

END_SIGNAL = getattr(signal, "SIGURG", signal.SIGTERM)
"""Asks a process to unwind and exit in silence. Trainers handle SIGTERM and SIGINT themselves."""


def new_name() -> str:
    return f"{time.time_ns():020}-{os.getpid()}"


def pid_of(name: str) -> int:
    return int(name.rpartition("-")[2])


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def write(self, file: str, value: Any = None) -> None:
        """In one move, so that no reader and no kill meets half a file."""
        partial = self.path / f"{file}.partial"
        partial.write_text(json.dumps(value), "utf-8")
        partial.replace(self.path / file)

    def read(self, file: str) -> Any:
        return json.loads((self.path / file).read_text("utf-8"))

    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def names(self, kind: str) -> list[str]:
        """Of the processes that have written such a file, in the order in which they joined."""
        return sorted(path.stem for path in self.path.glob(f"*.{kind}"))

    def changed_at(self) -> float:
        return self.path.stat().st_mtime
