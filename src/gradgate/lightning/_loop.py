"""A Trainer's loop, with a gate in the place of its backward pass and its step.

A callback's hooks can neither hold a scheduler nor move the end of a window, so three methods of
the loop are replaced for the length of a fit. Lightning's private names are all in this file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from gradgate._core.report import Report
from gradgate._core.schedule import Schedule
from gradgate.lightning import _refusals
from gradgate.lightning._packages import package_of
from gradgate.torch._update.hosted import HostedGate


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    inherited, found = name not in vars(owner), getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, found)


@contextmanager
def estimating(trainer: Any, schedule: Schedule) -> Iterator[None]:
    """Make ``estimated_stepping_batches`` count windows. Only a class can change a property."""
    found = type(trainer)

    def estimated_stepping_batches(self: Any) -> Any:
        most = found.estimated_stepping_batches.fget(self)  # which also loads the data
        if self.max_epochs == -1 or self.num_training_batches == math.inf:
            return most
        return min(most, schedule._total_updates(self.num_training_batches, self.max_epochs or 1))

    members = {"estimated_stepping_batches": property(estimated_stepping_batches)}
    trainer.__class__ = type(found.__name__, (found,), members)
    try:
        yield
    finally:
        trainer.__class__ = found


class Loop:
    """To the Trainer, a batch "accumulates" unless it ends in an update that is applied.

    So a skip moves neither ``global_step``, nor the schedulers, nor the loggers' step.
    """

    def __init__(
        self, trainer: Any, gate: HostedGate, watched: bool, on_report: Callable[[Report], None]
    ) -> None:
        self.trainer, self.gate, self._on_report = trainer, gate, on_report
        self.optimizers = list(trainer.optimizers)
        self.stepping = False
        self.updated_at: int | None = None
        """The batch, counted over all epochs, that ended in the last update."""
        self._epoch = trainer.fit_loop.epoch_loop
        self._automatic = self._epoch.automatic_optimization
        self._call = package_of(trainer).trainer.call
        self._step_schedulers = self._epoch.update_lr_schedulers
        self._loss: torch.Tensor | None = None
        gate.step_through(self._step_optimizer, watched)
        self._patches = ExitStack()
        for patch in (
            _replaced(self._automatic, "run", self._run_batch),
            _replaced(self._epoch, "_should_accumulate", self._accumulates),
            _replaced(self._epoch, "update_lr_schedulers", self._after_batch),
        ):
            self._patches.enter_context(patch)

    def close(self) -> None:
        self._patches.close()
        self.gate.leave()

    def begin_batch(self) -> None:
        trainer, index = self.trainer, self._epoch.batch_idx
        if index == 0:
            self.flush()  # the last run was stopped in mid-window, and its epoch is not resumed
        left = 1 if trainer.is_last_batch else trainer.num_training_batches - index
        self.gate.follow(trainer.current_epoch, index, left if 0 < left < math.inf else None)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        self.trainer.strategy.pre_backward(loss)
        self._announce("on_before_backward", loss)
        self.gate.backward(loss, **options)
        self._loss = loss.detach()
        self._announce("on_after_backward")
        self.trainer.strategy.post_backward(self._loss)

    def step(self) -> Report | None:
        return self._decide(self.gate.step)

    def flush(self) -> None:
        """Close a window after its last batch is over, and do what would have followed that."""
        if not self.gate.has_window:
            return
        self._decide(self.gate.flush)
        if not self._accumulates():
            self._after_batch("step", update_plateau_schedulers=False)
            self._after_batch("step", update_plateau_schedulers=True)
            self._epoch._batches_that_stepped += 1
            self.updated_at = None

    def _run_batch(self, optimizer: Optimizer, batch_idx: int, kwargs: Any) -> Any:
        loop = self._automatic
        with torch.enable_grad():
            result = loop._training_step(kwargs)
        if result.closure_loss is None:
            return {}
        if not loop._skip_backward:  # as weight averaging asks, to measure batch norm's statistics
            _refusals.check_accumulation(self.trainer)
            if not self.gate.has_window:
                loop._on_before_zero_grad(optimizer)
                loop._optimizer_zero_grad(batch_idx, optimizer)
            self.backward(result.closure_loss, weight=result.extra.get("weight"))
            self.step()
        return result.asdict()

    def _accumulates(self) -> bool:
        return bool(self.updated_at != self._epoch.total_batch_idx)

    def _after_batch(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Step the schedulers. Lightning asks after each batch, even one that was passed over."""
        first_call = interval == "step" and not update_plateau_schedulers
        if first_call and self.gate.has_window and self._epoch._num_ready_batches_reached():
            self._decide(self.gate.flush)
        configs = self.trainer.lr_scheduler_configs
        if interval == "step" and any(config.frequency != 1 for config in configs):
            # Lightning counts a frequency in batches, and those need never fall on a window's end.
            due = [config for config in configs if self.gate.updates % config.frequency == 0]
            configs = [replace(config, frequency=1) for config in due]
        with _replaced(self.trainer.strategy, "lr_scheduler_configs", configs):
            self._step_schedulers(interval, update_plateau_schedulers)

    def _decide(self, decide: Callable[[], Report | None]) -> Report | None:
        # Under manual optimization this is inside training_step, and so inside its autocast.
        with torch.autocast(self.trainer.strategy.root_device.type, enabled=False):
            report = decide()
        if report is not None:
            self._on_report(report)
        return report

    def _step_optimizer(self, optimizer: Optimizer) -> None:
        """Step by way of Lightning's hooks and counters, but not of its scaler: that is done."""
        self.updated_at = self._epoch.total_batch_idx
        unscaled = _replaced(self.trainer.precision_plugin, "scaler", None)
        with unscaled, _replaced(self, "stepping", True):
            if self.trainer.lightning_module.automatic_optimization:
                self._automatic._optimizer_step(self._epoch.batch_idx, lambda: self._loss)
            else:
                progress = self._epoch.manual_optimization.optim_step_progress
                progress.increment_ready()
                self.trainer.strategy.optimizer_step(optimizer, lambda: self._loss)
                progress.increment_completed()

    def _announce(self, hook: str, *arguments: Any) -> None:
        self._call._call_callback_hooks(self.trainer, hook, *arguments)
        self._call._call_lightning_module_hook(self.trainer, hook, *arguments)
