"""What all checks have in common."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from gradgate._log.wording import counted
from gradgate.torch._check.findings import Finding, short
from gradgate.torch._watch.events import Listener
from gradgate.torch._watch.watcher import Watcher


class Pair(NamedTuple):
    """What one check has shared on two ranks of a job."""

    first: Any
    second: Any
    ranks: str
    """Such as "0 and 1"."""
    are_wrapped: bool
    """Whether DDP or FSDP averages their gradients."""


class Check(Listener):
    """Judges the events for one code."""

    code: ClassVar[str]
    topic: ClassVar[str | None] = None
    """Which of a trainer's arguments its finding is about: a key in ``trainers.py``."""
    explained_by: ClassVar[tuple[str, ...]] = ()
    """Codes whose finding makes this one needless."""
    wants_lines = False
    """While it is set, a few forward passes are traced, so that their nodes know their lines."""

    def __init__(self, watcher: Watcher) -> None:
        """Most checks need only the events."""

    def finding(self, updates: int) -> Finding | None:
        """The verdict on this process, after so many updates. The run may go on."""
        return None

    def unchecked(self) -> str | None:
        """Why this check could not judge everything, if the user can do something about that."""
        return None

    def shared(self) -> Any:
        """JSON for ``compare``."""
        return None

    @classmethod
    def compare(cls, pair: Pair) -> Finding | None:
        """The verdict on two ranks, after the run."""
        return None

    @classmethod
    def _found(cls, where: str, evidence: str, fix: str, with_gate: str | None = None) -> Finding:
        gate = "" if with_gate is None else f"\nWith a Gate: {with_gate}"
        return Finding(cls.code, f"{evidence}\nFix: {fix}{gate}", where)


class Tally:
    """In how many updates a fault occurred, and at which lines."""

    def __init__(self) -> None:
        self.updates, self.first, self._last = 0, 0, -1
        self._places: dict[str, None] = {}

    def add(self, update: int, where: str) -> None:
        self.updates += update != self._last
        self.first, self._last = self.first or update, update
        self._places[where] = None

    def __bool__(self) -> bool:
        return bool(self.updates)

    @property
    def where(self) -> str:
        return next(iter(self._places))

    def of(self, updates: int) -> str:
        """Such as "in 3 of 20 updates"."""
        others = ", ".join(map(short, list(self._places)[1:4]))
        also = f" (also at {others})" if others else ""
        return f"in {self.updates:,} of {counted(max(updates, self.updates), 'update')}{also}"
