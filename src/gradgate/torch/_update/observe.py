"""The observe stage: everything that follows a step or a skip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradgate._core.engine import RuleEngine
from gradgate._core.report import Report
from gradgate._core.skips import SkipPolicy, checked_callback
from gradgate._log.writer import LogTarget, LogWriter
from gradgate.torch._update.update import Observer, Update


def observe(update: Update, observers: Sequence[Observer]) -> None:
    """The weights have changed by now, so one observer's error must not keep it from the rest."""
    for observer in observers:
        try:
            observer.after_update(update)
        except BaseException as error:
            update.error = update.error or error
    if update.error is not None:
        try:
            raise update.error
        finally:
            update.error = None  # or its traceback would keep the gradients alive, in a cycle


class RunFacts(NamedTuple):
    """Where the log gets what is not in a report."""

    engine: RuleEngine
    optimizers: Sequence[Any]
    epoch: Callable[[], int]
    leads: bool
    """Whether this is the rank that writes."""


class Reporter(Observer):
    """Writes each report to the log, and then gives it to the skip policy, which may raise."""

    def __init__(
        self, skips: SkipPolicy, log: LogTarget, tensors_every: int, facts: RunFacts
    ) -> None:
        self._skips = skips
        self._log = (
            None if log is None or not facts.leads else LogWriter(log, tensors_every=tensors_every)
        )

    def after_update(self, update: Update) -> None:
        try:
            if self._log is not None:
                self._log.write(update.report, update.drops)
        finally:
            self._skips.apply(update.report)

    def close(self) -> None:
        if self._log is not None:
            self._log.close()


class OnUpdate(Observer):
    """Calls the user's ``on_update``. It comes last, so that a state saved in it is whole."""

    def __init__(self, on_update: Callable[[Report], object] | None) -> None:
        self._on_update = checked_callback("on_update", on_update)

    def after_update(self, update: Update) -> None:
        if self._on_update is not None and not update.skip:
            self._on_update(update.report)
