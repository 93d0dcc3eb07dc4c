"""A Trainer's loop, with a gate in the place of its backward pass and its step.

A callback's hooks can neither hold a scheduler nor move the end of a window, so three methods of
the loop are replaced for the length of a fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from gradgate._core.report import Report
from gradgate._core.schedule import Schedule
from gradgate.lightning import _refusals
from gradgate.lightning._again import StepKeeper
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._gate.loop import UpdateLoop
from gradgate.torch._gate.update import Update
from gradgate.torch._gate.window import checked_weight
from gradgate.torch._hosts.base import Host, replaced
from gradgate.torch._hosts.lightning import backward_between_hooks


@contextmanager
def estimating(trainer: Any, schedule: Schedule) -> Iterator[None]:
    """Make ``estimated_stepping_batches`` count windows. Only a class can change a property."""
    found = type(trainer)

    def estimated_stepping_batches(self: Any) -> Any:
        estimate = found.estimated_stepping_batches.fget(self)  # which also loads the data
        if self.max_epochs == -1 or self.num_training_batches == math.inf:
            return estimate
        if self.max_steps != -1 and schedule._has_budget():
            return self.max_steps
        return min(
            estimate, schedule._total_updates(self.num_training_batches, self.max_epochs or 1)
        )

    members = {"estimated_stepping_batches": property(estimated_stepping_batches)}
    trainer.__class__ = type(found.__name__, (found,), members)
    try:
        yield
    finally:
        trainer.__class__ = found


class LightningHost(Host):
    """To the Trainer, a batch "accumulates" unless it ends in an update that is applied.

    So a skip moves neither ``global_step``, nor the schedulers, nor the loggers' step.
    """

    def __init__(
        self,
        trainer: Any,
        options: Mapping[str, Any],
        reads_gradients: bool,
        on_report: Callable[[Report], None],
    ) -> None:
        self.trainer, self.reads_gradients, self._on_report = trainer, reads_gradients, on_report
        self.optimizers = list(trainer.optimizers)
        self.stepping = False
        self.updated_at: int | None = None
        """The batch, counted over all epochs, that ended in the last update."""
        self._internals = TrainerInternals(trainer)
        self._loss: torch.Tensor | None = None
        self.loop = UpdateLoop(trainer.model, self.optimizers, self, **options)
        self.loop.updates = trainer.global_step // len(self.optimizers)
        explainer = self.loop.explainer
        self._keeper = StepKeeper(trainer, self.loop, explainer) if explainer else None
        self._patches = self._internals.take_over(
            self._run_batch, self._accumulates, self._after_batch
        )

    # What the pipeline asks of a host.

    def scaler(self, given: Any) -> Any:
        return self._internals.scaler

    def backward(self, loss: torch.Tensor, add_to_window: Callable[[], None]) -> None:
        strategy = self.trainer.strategy
        strategy.pre_backward(loss)
        self._loss = backward_between_hooks(
            strategy.precision_plugin, strategy.lightning_module, loss, add_to_window
        )
        strategy.post_backward(self._loss)

    def step(self, optimizer: Optimizer) -> None:
        self.updated_at = self._internals.batch_in_run  # first, or Lightning would not count it
        with self._internals.without_scaler(), replaced(self, "stepping", True):
            self._internals.optimizer_step(optimizer, lambda: self._loss)

    def after_update(self, update: Update) -> None:
        self._on_report(update.report)

    def close(self) -> None:
        self._patches.close()

    # What the Trainer's loop is to do.

    @property
    def has_window(self) -> bool:
        return self.loop.source.window is not None

    def begin_batch(self) -> None:
        trainer, index = self.trainer, self._internals.batch_in_epoch
        if index == 0:
            self.flush()  # the last run was stopped in mid-window, and its epoch is not resumed
        left = 1 if trainer.is_last_batch else trainer.num_training_batches - index
        self.loop.follow((trainer.current_epoch, index, left if 0 < left < math.inf else None))

    def step_if_due(self) -> Report | None:
        with self._without_autocast():
            return self.loop.step()

    def flush(self) -> None:
        """Close a window after its last batch is over, and do what would have followed that."""
        if not self.has_window:
            return
        with self._without_autocast():
            self.loop.flush()
        if not self._accumulates():
            self._after_batch("step", update_plateau_schedulers=False)
            self._after_batch("step", update_plateau_schedulers=True)
            self._internals.advance_loggers_step()
            self.updated_at = None

    def _run_batch(self, optimizer: Optimizer, batch_idx: int, kwargs: Any) -> Any:
        if self._keeper is not None:
            self._keeper.before_step(kwargs)
        with torch.enable_grad():
            result = self._internals.training_step(kwargs)
        if result.closure_loss is None:
            return {}
        if not self._internals.skips_backward:
            _refusals.check_accumulation(self.trainer)
            if not self.has_window:
                self._internals.zero_grad(batch_idx, optimizer)
            weight = result.extra.get("weight")
            if self._keeper is not None:
                self._keeper.after_step(checked_weight(weight))
            self.loop.backward(result.closure_loss, weight, {})
            self.step_if_due()
        return result.asdict()

    def _accumulates(self) -> bool:
        return self.updated_at != self._internals.batch_in_run

    def _after_batch(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Step the schedulers. Lightning asks after each batch, even one that was passed over."""
        first_call = interval == "step" and not update_plateau_schedulers
        if first_call and self.has_window and self._internals.epoch_is_over:
            with self._without_autocast():
                self.loop.flush()
        configs = self.trainer.lr_scheduler_configs
        if interval == "step" and any(config.frequency != 1 for config in configs):
            # Lightning counts a frequency in batches, and those need never fall on a window's end.
            due = [config for config in configs if self.loop.updates % config.frequency == 0]
            configs = [replace(config, frequency=1) for config in due]
        self._internals.step_schedulers(configs, interval, update_plateau_schedulers)

    def _without_autocast(self) -> torch.autocast:
        """Under manual optimization the update is inside training_step, and so inside autocast."""
        return torch.autocast(self.trainer.strategy.root_device.type, enabled=False)
