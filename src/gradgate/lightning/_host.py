"""How a gate runs backward and steps inside Lightning's Trainer, with all the Trainer's hooks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from gradgate.lightning._packages import overrides, package_of
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._hosts.base import Host, replaced
from gradgate.torch._hosts.lightning import call_pre_backward, has_own


class LightningHost(Host):
    def __init__(self, trainer: Any, callback: Any) -> None:
        self._trainer, self.internals = trainer, TrainerInternals(trainer)
        module, strategy = trainer.lightning_module, trainer.strategy
        others = [module, *(each for each in trainer.callbacks if each is not callback)]
        self.reads_gradients = (
            any(overrides(other, "on_before_optimizer_step") for other in others)
            or overrides(module, "optimizer_step")
            or any(has_own(each, "optimizer_step") for each in (strategy, trainer.precision_plugin))
        )
        self.is_stepping = False
        self.updated_at: int | None = None
        """The batch, counted over all epochs, that ended in the last update."""
        self._loss: torch.Tensor | None = None

    def scaler(self, given: Any) -> Any:
        return self.internals.scaler

    def before_backward(self, loss: torch.Tensor) -> None:
        strategy = self._trainer.strategy
        strategy.pre_backward(loss)
        call_pre_backward(strategy.precision_plugin, strategy.lightning_module, loss)

    def after_backward(self, loss: torch.Tensor) -> None:
        strategy = self._trainer.strategy
        self._loss = strategy.precision_plugin.post_backward(loss, strategy.lightning_module)
        strategy.post_backward(self._loss)

    def step(self, optimizer: Optimizer) -> None:
        self.updated_at = self.internals.batch_in_run  # first, or Lightning would not count it
        with self.internals.without_scaler(), replaced(self, "is_stepping", True):
            self.internals.optimizer_step(optimizer, lambda: self._loss)

    @contextmanager
    def silenced(self) -> Iterator[None]:
        trainer = self._trainer
        dummies = [package_of(trainer).loggers.logger.DummyLogger() for _ in trainer.loggers]
        with (
            replaced(trainer.lightning_module, "log", lambda *_, **__: None),
            replaced(trainer, "loggers", dummies),
        ):
            yield
