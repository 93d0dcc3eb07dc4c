"""Keeping the ranks' passes in step while only some of them search.

Any pass may communicate: FSDP gathers weights, and a loss may gather embeddings or metrics. So
whenever one rank runs a pass, the others run their own pass of the same place in the window.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from gradgate.torch._diagnosis.origins import OriginTracker
from gradgate.torch._diagnosis.rerun import Pass, PassResult, Rerunner
from gradgate.torch._gradients.collectives import gather_objects

T = TypeVar("T")


class Team(NamedTuple):
    """The ranks that run passes together."""

    groups: Sequence[Any] = ()
    rank: int | None = None
    replicas: int = 1
    """How many of them see different batches."""
    shares_batches: bool = False
    """Whether some hold parts of one model. Each then sees only a part of a row's gradient."""
    recover: Callable[[], None] = lambda: None
    """After a pass that raised. It raises ``OutOfStep`` if the ranks cannot go on."""


class OutOfStep(RuntimeError):
    """A pass has failed on some ranks, and the others are left in its collectives."""


class Lockstep:
    """Runs this rank's passes. In a team with no groups, nothing is communicated."""

    def __init__(self, rerunner: Rerunner, passes: Sequence[Pass], team: Team) -> None:
        self._rerunner, self._passes, self._team = rerunner, passes, team
        self.error: Exception | None = None
        """The first that was survived on this rank."""
        self.is_complete = True
        """Whether every step so far has run to its end on all ranks."""

    def together(self, step: Callable[[], T]) -> list[T | None]:
        """Run a step, and then along with the others. Returns each rank's result, or None."""
        result: list[T] = []
        with self.surviving():
            result.append(step())
        while True:
            messages = self._exchange(None, result)
            running = [index for index, _ in messages if index is not None]
            if not running:
                self.is_complete &= all(each for _, each in messages)
                return [each[0] if each else None for _, each in messages]
            if self._passes:
                with self.surviving(notes=False):
                    self._run(self._passes[min(running[0], len(self._passes) - 1)])

    def run(
        self,
        index: int,
        *,
        batch: Any = None,
        tracker: OriginTracker | None = None,
        stays: bool = False,
        records: bool = False,
    ) -> PassResult:
        """Inside a step: one pass, with ``batch`` in the place of its own if that is given."""
        self._exchange(index, [])
        one = self._passes[index]
        outcome = self._run(
            one if batch is None else one._replace(batch=batch), tracker, stays, records
        )
        if tracker is not None and tracker.error is not None:
            raise tracker.error
        return outcome

    @contextmanager
    def surviving(self, notes: bool = True) -> Iterator[None]:
        """An error must not end the search on one rank alone."""
        try:
            yield
        except OutOfStep:
            raise
        except Exception as error:
            if notes and self.error is None:
                self.error = _without_frames(error)

    def _run(self, one: Pass, *how: Any) -> PassResult:
        try:
            return self._rerunner.run(one, *how)
        except Exception:
            self._team.recover()
            raise

    def _exchange(self, running: int | None, result: list[T]) -> list[tuple[int | None, list[T]]]:
        messages = [(running, result)]
        for group in self._team.groups:
            messages = [each for part in gather_objects(messages, group) for each in part]
        return messages


def _without_frames(error: Exception) -> Exception:
    """The error, with its traceback as text. The frames would keep the pass's activations."""
    text = "".join(traceback.format_exception(error))
    error.__context__, error.__cause__ = None, RuntimeError(f"The pass failed here:\n{text}")
    return error.with_traceback(None)
