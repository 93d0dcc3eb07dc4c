"""Running ``training_step`` again for ``explain=True``, out of sight of Lightning's logs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from gradgate.lightning._packages import package_of
from gradgate.torch._gate.explainer import Explainer
from gradgate.torch._gate.loop import UpdateLoop
from gradgate.torch._hosts.base import replaced


class StepKeeper:
    """Gives the explainer each call of ``training_step``."""

    def __init__(self, trainer: Any, loop: UpdateLoop, explainer: Explainer) -> None:
        self._trainer, self._loop, self._explainer = trainer, loop, explainer
        explainer.silenced, explainer.shares_are_weights = self._silenced, True

    def before_step(self, arguments: Mapping[str, Any]) -> None:
        if (window := self._loop.source.window) is None:
            self._explainer.forget()
            self._loop.buffers.mark()
        position, others = len(window.weights) if window else 0, {**arguments, "batch": None}
        loss_of = partial(self._loss_of, others)
        self._pass = self._explainer.about_to_run(position, arguments["batch"], loss_of)

    def after_step(self, weight: float) -> None:
        """Unless ``training_step`` has passed over its batch."""
        self._explainer.keep(self._pass._replace(shares={None: weight} if weight else {}))
        del self._pass

    def _loss_of(self, arguments: Mapping[str, Any], batch: Any) -> Any:
        output = self._trainer.strategy.training_step(*{**arguments, "batch": batch}.values())
        return output["loss"] if isinstance(output, Mapping) else output

    @contextmanager
    def _silenced(self) -> Iterator[None]:
        trainer = self._trainer
        dummies = [package_of(trainer).loggers.logger.DummyLogger() for _ in trainer.loggers]
        with (
            replaced(trainer.lightning_module, "log", lambda *_, **__: None),
            replaced(trainer, "loggers", dummies),
        ):
            yield
