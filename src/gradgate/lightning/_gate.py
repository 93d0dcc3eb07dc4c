"""A Trainer's loop, with a gate in the place of its backward pass and its step.

A callback's hooks can neither hold a scheduler nor move the end of a window, so three methods of
the loop are replaced for the length of a fit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from gradgate._core.report import Report
from gradgate._core.schedule import Schedule
from gradgate.lightning import _refusals
from gradgate.lightning._host import LightningHost
from gradgate.torch._gate.gate import Gate
from gradgate.torch._gate.losses import checked_weight
from gradgate.torch._gate.options import Options
from gradgate.torch._gate.parts import Parts
from gradgate.torch._guards.buffers import BufferGuard

_LOGGED = (
    *("norm", "norm_after", "clipped", "skipped"),
    *("loss", "weight", "loss_scale", "noise_scale"),
)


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


class TrainerGate(Gate):
    """To the Trainer, a batch "accumulates" unless it ends in an update that is applied.

    So a skip moves neither ``global_step``, nor the schedulers, nor the loggers' step.
    """

    def __init__(self, trainer: Any, callback: Any, options: Options) -> None:
        self.trainer, self.optimizers = trainer, list(trainer.optimizers)
        self.host = LightningHost(trainer, callback)
        self._internals = self.host.internals
        self._assemble(Parts(trainer.model, self.optimizers, self.host, options))
        self._updater.updates = trainer.global_step // len(self.optimizers)
        if self._parts.explainer is not None:
            self._parts.explainer.shares_are_weights = True
        self.unlogged: dict[str, float] = {}
        """The last report's metrics, until the callback has given them to the module."""
        self._logged: Report | None = None
        self._patches = self._internals.take_over(
            self._run_batch, self._accumulates, self._after_batch
        )
        if (watch := self._parts.ranks.watch) is not None:
            self._patches.enter_context(self._internals.sharing_signals_in(watch.waiting))

    @property
    def has_window(self) -> bool:
        return self._accumulator.window is not None

    @property
    def buffers(self) -> BufferGuard:
        return self._parts.buffers

    @property
    def usual_weight(self) -> float | None:
        return self._accumulator.usual_weight

    def add(
        self, loss: torch.Tensor, weight: Any, options: Mapping[str, Any], batch: Any = None
    ) -> None:
        """As ``backward``, which is refused under ``explain=True``."""
        with self._logging():
            self._stepwise.backward(loss, weight, None, options, batch)

    def step(self) -> Report | None:
        with self._logging():
            return super().step()

    def flush(self) -> Report | None:
        with self._logging():
            return super().flush()

    def begin_batch(self) -> None:
        trainer, index = self.trainer, self._internals.batch_in_epoch
        if index == 0:  # the last run may have stopped in mid-window, in an epoch now over
            self.close_window()
        left = 1 if trainer.is_last_batch else trainer.num_training_batches - index
        self._position.follow(trainer.current_epoch, index, left if 0 < left < math.inf else None)
        self._stepwise.settle()
        self._parts.before_forward(opens_window=not self.has_window)

    def step_if_due(self) -> Report | None:
        with self._without_autocast():
            return self.step()

    def close_window(self) -> None:
        """Close a window after its last batch is over, and do what would have followed that."""
        if not self.has_window:
            return
        with self._without_autocast():
            self.flush()
        if not self._accumulates():
            self._after_batch("step", update_plateau_schedulers=False)
            self._after_batch("step", update_plateau_schedulers=True)
            self._internals.advance_loggers_step()
            self.host.updated_at = None

    def end_epoch(self) -> None:
        self.close_window()
        self._parts.buffers.check_now()

    def average_open_sums(self) -> None:
        self._accumulator.average_now()

    def save(self) -> dict[str, Any]:
        return self._state.save_version_1()

    def load(self, state: Mapping[str, Any]) -> None:
        self._state.load_version_1(state)
        self._stepwise.settle()

    def abandon_step(self) -> str | None:
        """When a fit ends. Returns why there is no state to save, if half an update is applied."""
        if (update := self._updater.unfinished) is None:
            return None
        if update.has_begun:
            return update.torn or (
                "The fit ended with only some optimizers stepped, so a checkpoint saved now would "
                "not resume rightly. Resume from the last one."
            )
        self._updater.abandon(update)
        self.host.updated_at = None
        return None

    def release(self) -> None:
        """Give the Trainer its own methods back."""
        with self._patches:
            self._shut_down()

    @contextmanager
    def _logging(self) -> Iterator[None]:
        try:
            yield
        finally:  # a skip that raises is logged too
            report = self.report
            if report is not None and report is not self._logged and not self._updater.unfinished:
                self._logged = report
                self._log(report)

    def _log(self, report: Report) -> None:
        values = {name: getattr(report, name) for name in _LOGGED}
        values.update(skips=self.skips, drops=self.drops if self._parts.skips.drops else None)
        if self.recoveries or self._parts.recovery.is_on:
            values.update(recoveries=self.recoveries, lr_factor=self.lr_factor)
        self.unlogged = {f"gate/{k}": float(v) for k, v in values.items() if v is not None}
        if report.skipped:  # the Trainer logs only with an update
            for logger in self.trainer.loggers:
                logger.log_metrics(dict(self.unlogged), step=self.trainer.global_step)

    def _run_batch(self, optimizer: Optimizer, batch_idx: int, kwargs: Any) -> Any:
        window, explainer = self._accumulator.window, self._parts.explainer
        if explainer is not None:
            loss_of = partial(self._loss_of, {**kwargs, "batch": None})
            one = explainer.before_pass(
                len(window.weights) if window else 0, kwargs["batch"], loss_of
            )
        with torch.enable_grad():
            result = self._internals.training_step(kwargs)
        if (loss := result.closure_loss) is None:
            return {}
        if not self._internals.skips_backward:
            _refusals.check_accumulation(self.trainer)
            if window is None:
                self._internals.zero_grad(batch_idx, optimizer)
            weight = result.extra.get("weight")
            self.add(loss, weight, {}, kwargs.get("batch"))
            if explainer is not None and (window := self._accumulator.window) is not None:
                is_dropped = len(window.weights) - 1 in window.dropped
                usual = self._accumulator.usual_weight or 1.0
                share = checked_weight(usual if weight is None else weight)
                explainer.after_pass(one, loss, share if is_dropped else window.weights[-1])
            self.step_if_due()
        return result.asdict()

    def _loss_of(self, arguments: Mapping[str, Any], batch: Any) -> Any:
        output = self.trainer.strategy.training_step(*{**arguments, "batch": batch}.values())
        return output["loss"] if isinstance(output, Mapping) else output

    def _accumulates(self) -> bool:
        return self.host.updated_at != self._internals.batch_in_run

    def _after_batch(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Step the schedulers. Lightning asks after each batch, even one that was passed over."""
        first_call = interval == "step" and not update_plateau_schedulers
        if first_call and self.has_window and self._internals.epoch_is_over:
            with self._without_autocast():
                self.flush()
        configs = self.trainer.lr_scheduler_configs
        if interval == "step" and any(config.frequency != 1 for config in configs):
            # Lightning counts a frequency in batches, and those need never fall on a window's end.
            due = [config for config in configs if self.updates % config.frequency == 0]
            configs = [replace(config, frequency=1) for config in due]
        self._internals.step_schedulers(configs, interval, update_plateau_schedulers)

    def _without_autocast(self) -> torch.autocast:
        """Under manual optimization the update is inside training_step, and so inside autocast."""
        return torch.autocast(self.trainer.strategy.root_device.type, enabled=False)
