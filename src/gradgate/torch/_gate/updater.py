"""The update, stage by stage. Gate, the callbacks and gradgate's optimizers all run this one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from gradgate._core.engine import RuleEngine
from gradgate._core.report import Report
from gradgate._core.signals import DeferredSignals
from gradgate.torch._gate.decide import decide
from gradgate.torch._gate.observe import observe
from gradgate.torch._gate.sums import GradientSource
from gradgate.torch._gate.update import Observer, Update


class Stepper(Protocol):
    """A way to change the weights."""

    def takes_factors(self) -> bool:
        """Whether the step multiplies by ``update.factors``, so that they need not be written."""

    def step(self, update: Update) -> None:
        """Step unless the update is skipped. Called again, it does only what is left."""


class Pipeline:
    """Makes each update whole or absent.

    A signal waits until the update is over. An error before the decision leaves all as it was, and
    one in the step leaves the update ``unfinished``. Either way, ``run`` can be called again.
    """

    def __init__(
        self,
        source: GradientSource,
        engine: RuleEngine,
        stepper: Stepper,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.source, self.engine, self.stepper, self.observers = source, engine, stepper, observers
        self.unfinished: Update | None = None
        """An update that is decided, and has yet to be stepped to its end."""
        self._last_report: Report | None = None
        self._engine_before: tuple[Any, ...] = ()

    def run(self, *, until_step: bool = False) -> Report:
        """One update. A host that steps later passes ``until_step``, and then calls this again."""
        with DeferredSignals():
            if (update := self.unfinished) is None:
                with torch.no_grad():
                    update = self.source.accumulate()  # 1. accumulate
                    self.source.reduce(update)  # 2. reduce
                    for observer in self.observers:
                        observer.verify(update)  # 3. verify
                    self._decide(update)  # 4. decide
                self.unfinished = update
            if not until_step:
                self._step(update)  # 5. step
                self.unfinished, self._last_report = None, update.report
                observe(update, self.observers)  # 6. observe
            return update.report

    @property
    def report(self) -> Report | None:
        """That of the last decision."""
        return self._last_report if self.unfinished is None else self.unfinished.report

    def abandon(self) -> None:
        """Take back the decision of an unfinished update that has changed no weight."""
        self.engine.restore(self._engine_before)
        self.unfinished = None
        self.source.discard()

    def reset(self) -> None:
        """Forget the last update, finished or not, as another state has been loaded."""
        self.unfinished = self._last_report = None

    def _decide(self, update: Update) -> None:
        self._engine_before = self.engine.snapshot()
        try:
            decide(update, self.engine, self.source, self.stepper.takes_factors())
        except BaseException:
            self.engine.restore(self._engine_before)
            if update.pending is not None and update.pending.written:
                self.source.discard()  # some gradients are unscaled or clipped, and some are not
            raise

    def _step(self, update: Update) -> None:
        if update.torn is not None:
            raise RuntimeError(update.torn)
        self.source.deliver()
        for observer in self.observers:
            observer.before_step(update)
        self.stepper.step(update)
