"""The observe stage: everything that follows a step or a skip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradgate._core.engine import RuleEngine
from gradgate._core.report import Report
from gradgate._core.skips import SkipPolicy, checked_callback
from gradgate._log.writer import GateLog, LogTarget
from gradgate.torch._gate.update import Observer, Update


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
        self._skips, self._facts = skips, facts
        self._log = None if log is None else GateLog(log, tensors_every, facts.leads)

    def after_update(self, update: Update) -> None:
        try:
            if self._log is not None:
                self._log.write(update.report, update.drops, **self._current_facts())
        finally:
            self._skips.apply(update.report)

    def _current_facts(self) -> dict[str, Any]:
        """The schedulers step after this observer, so the rates are those that the update used."""
        facts = self._facts
        if not facts.leads:
            return {}
        groups = (group for optimizer in facts.optimizers for group in optimizer.param_groups)
        rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
        return {
            "epoch": facts.epoch(),
            "lr": rates[0] if rates else None,
            "lrs": rates if len(set(rates)) > 1 else None,
            "rules": facts.engine.rules,
        }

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
