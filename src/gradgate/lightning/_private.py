"""Every private name of Lightning's that gradgate uses, and the check that each is there."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from gradgate.lightning._packages import package_of
from gradgate.lightning._point import FitPoint, Stage
from gradgate.torch._hosts.base import replaced
from gradgate.torch._hosts.lightning import support_of


class TrainerInternals:
    """A Trainer's loops, under plain names. Making one raises if Lightning has changed them."""

    def __init__(self, trainer: Any) -> None:
        package = package_of(trainer)
        support = support_of(package.__name__)
        support.check_version()
        require = support.require
        self._trainer, self._fit = trainer, trainer.fit_loop
        require(self._fit, "epoch_loop", "_data_fetcher", "_combined_loader_states_to_load")
        require(self._fit, "_combined_loader", "_should_reload_train_dl", "on_iteration_done")
        require(self._fit, "_last_train_dl_reload_epoch")
        require(trainer._logger_connector, "_callback_metrics")
        self._epoch = self._fit.epoch_loop
        require(self._epoch, "val_loop", "_skip_next_val", "_should_check_val_fx", "_results")
        require(self._epoch.val_loop, "setup_data", "_combined_loader")
        require(self._epoch, "automatic_optimization", "manual_optimization", "batch_idx")
        require(self._epoch, "_should_accumulate", "update_lr_schedulers", "total_batch_idx")
        require(self._epoch, "_num_ready_batches_reached", "_batches_that_stepped")
        require(self._epoch, "restarting", "batch_progress")
        require(self._epoch.manual_optimization, "optim_step_progress")
        self._automatic = self._epoch.automatic_optimization
        require(self._automatic, "run", "_training_step", "_skip_backward", "_optimizer_step")
        require(
            self._automatic, "_on_before_zero_grad", "_optimizer_zero_grad", "output_result_cls"
        )
        require(trainer.strategy, "lr_scheduler_configs")
        scaling = package.plugins.MixedPrecision, package.plugins.FSDPPrecision
        if isinstance(trainer.precision_plugin, scaling):
            require(trainer.precision_plugin, "scaler")
        self._update_lr_schedulers = self._epoch.update_lr_schedulers
        self._methods = {
            "load": (self._fit, "load_state_dict"),
            "build_loaders": (self._fit, "setup_data"),
            "load_loaders": (self._fit, "_load_combined_loader_states"),
            "begin_epoch": (self._fit, "on_advance_start"),
            "reset_epoch": (self._epoch, "reset"),
            "start_loaders": (self._epoch, "on_run_start"),
            "batch": (self._epoch, "advance"),
            "begin_batch": (self._epoch.batch_progress, "increment_ready"),  # just after its read
            "forward": (self._automatic, "_training_step"),
            "end_batch": (trainer._logger_connector, "on_batch_end"),  # after its last hook
            "end_validation": (self._epoch.val_loop, "on_run_end"),
            "after_batch": (self._epoch, "on_advance_end"),
            "validate": (self._epoch.val_loop, "run"),
            "end_epoch": (self._fit, "on_advance_end"),
        }
        for owner, name in self._methods.values():
            require(owner, name)

    def take_over(
        self,
        run_batch: Callable[..., Any],
        accumulates: Callable[[], bool],
        after_batch: Callable[..., None],
    ) -> ExitStack:
        """Put these in the place of three methods of the loops, until the result is closed."""
        stack = ExitStack()
        stack.enter_context(replaced(self._automatic, "run", run_batch))
        stack.enter_context(replaced(self._epoch, "_should_accumulate", accumulates))
        stack.enter_context(replaced(self._epoch, "update_lr_schedulers", after_batch))
        return stack

    def sharing_signals_in(self, block: Callable[[], Any]) -> AbstractContextManager[None]:
        """Newer releases have the ranks meet before each batch, to pass on a SIGTERM."""
        if (share := getattr(self._epoch, "_broadcast_sigterm_tensor", None)) is None:
            return nullcontext()

        def share_in_block() -> None:
            with block():
                share()

        return replaced(self._epoch, "_broadcast_sigterm_tensor", share_in_block)

    def around(self, **wrappers: Callable[[Callable[[], Any]], Any]) -> ExitStack:
        """Wrap the loops' methods of these plain names, until the result is closed.

        A wrapper is given the call that it stands in for, with the arguments bound.
        """

        def wrapped(wrapper: Any, method: Any, *arguments: Any, **options: Any) -> Any:
            return wrapper(partial(method, *arguments, **options))

        stack = ExitStack()
        for key, wrapper in wrappers.items():
            owner, name = self._methods[key]
            stack.enter_context(
                replaced(owner, name, partial(wrapped, wrapper, getattr(owner, name)))
            )
        return stack

    def in_hook(self, name: str) -> AbstractContextManager[None]:
        """``self.log`` goes by the name of the hook that is running."""
        return replaced(self._trainer.lightning_module, "_current_fx_name", name)

    # The loops' counters.

    def point(self, stage: Stage) -> FitPoint:
        batches, epoch = self._epoch.batch_progress, self._fit.epoch_progress.current.processed
        counts = batches.current.ready, batches.total.ready, self._epoch._batches_that_stepped
        return FitPoint(stage, epoch, *counts, self.epoch_is_over)

    def point_between_epochs(self) -> FitPoint:
        epochs = self._fit.epoch_progress.current
        is_ending = epochs.completed < epochs.processed and self.epoch_is_over
        return self.point("epoch_plateaus" if is_ending else "epoch")

    def loaded_point(self) -> FitPoint:
        """As far as Lightning's own counters show it, for a checkpoint that has no point."""
        epochs, progress = self._fit.epoch_progress.current, self._epoch.batch_progress
        batches, point = progress.current, self.point("batch")
        if epochs.started <= epochs.processed:
            # Lightning counts an epoch that was stopped as ended, but goes on under max_steps.
            goes_on = point.used and not point.is_over and self._trainer.max_steps != -1
            return point._replace(epoch=point.epoch - 1) if goes_on else self.point_between_epochs()
        if batches.processed < batches.ready:
            return point._replace(used=batches.processed, total=point.total - 1, is_over=False)
        return self.point("validation" if batches.completed < batches.ready else "plateaus")

    def go_to(self, point: FitPoint) -> None:
        """Set the counters so that Lightning finds nothing half done, and so corrects nothing."""
        epochs, batches = self._fit.epoch_progress, self._epoch.batch_progress
        epochs.reset()
        epochs.increment_by(point.epoch)
        batches.reset()
        batches.total.increment_by(point.total)
        if point.is_in_epoch:
            epochs.increment_ready()
            epochs.increment_started()
            batches.current.increment_by(point.used)
            batches.is_last_batch = point.is_over
        self._epoch._batches_that_stepped = point.logged
        self._fit.restarting = True  # Lightning's setter decides it anew, from the counters

    def end_restart(self) -> None:
        """From here the loops act like those of a run that never stopped."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def finish_batch(self, stage: Stage) -> None:
        """Do what follows a batch's update, from this stage on."""
        if stage == "schedulers":
            with warnings.catch_warnings():  # the optimizer has stepped, but in the saved run
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for interval in ["step", *["epoch"] * self.epoch_is_over]:
                    self._epoch.update_lr_schedulers(interval, update_plateau_schedulers=False)
        self._epoch._skip_next_val = stage == "plateaus"
        self._epoch.on_advance_end(self._fit._data_fetcher)

    def in_epoch(self, epoch: int) -> AbstractContextManager[None]:
        return replaced(self._fit.epoch_progress.current, "completed", epoch)

    @property
    def batches_processed(self) -> int:
        """Those of this epoch whose ``training_step`` and update are over."""
        return int(self._epoch.batch_progress.current.processed)

    @property
    def validates_only_to_stop(self) -> bool:
        """A Trainer that is told to stop validates once more, whether that is due or not."""
        if not self._trainer.should_stop:
            return False
        with replaced(self._trainer, "should_stop", False):
            return not self._epoch._should_check_val_fx(self._fit._data_fetcher)

    @property
    def metrics(self) -> Mapping[str, Any]:
        """``callback_metrics`` may wait for the other ranks, so it is not asked after a failure."""
        trainer = self._trainer
        known = trainer._logger_connector._callback_metrics
        return known if trainer.interrupted else trainer.callback_metrics  # type: ignore[no-any-return]

    def is_running_mean(self, name: str) -> bool:
        """Whether a training hook logs it with ``on_epoch=True``. Lightning saves no such sum."""
        metas = [each.meta for each in self._epoch._results.values() if each.meta.on_epoch]
        return any(name in (m.name, f"{m.name}_epoch") for m in metas if "epoch" not in m.fx)

    # The loaders.

    @property
    def combined_loader(self) -> Any:
        return self._fit._combined_loader

    @property
    def loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    def validation_loaders(self, build: bool = False) -> list[Any]:
        if build and (loop := self._epoch.val_loop)._combined_loader is None:
            self._trainer.validating = True
            loop.setup_data()
            self._trainer.training = True
        return list(getattr(self._epoch.val_loop._combined_loader, "flattened", ()))

    @property
    def needs_new_loaders(self) -> bool:
        return self._fit._combined_loader is None or bool(self._fit._should_reload_train_dl)

    @property
    def step_reads_batches(self) -> bool:
        """Whether ``training_step`` takes ``dataloader_iter``."""
        return not hasattr(self._fit._data_fetcher, "prefetch_batches")

    def restart_loaders(self) -> None:
        """Once the epoch has started."""
        iter(self._fit._data_fetcher)
        self._fit._data_fetcher.fetched += self.batch_in_epoch + 1

    def outdate_loaders(self) -> None:
        self._fit._last_train_dl_reload_epoch = -math.inf

    @property
    def loader_states(self) -> list[Any]:
        """Those of a loaded checkpoint, one for each stateful loader, until they are given."""
        return list(self._fit._combined_loader_states_to_load)

    def forget_loader_states(self) -> None:
        """They are the first rank's, and Lightning would give them to every rank."""
        self._fit._combined_loader_states_to_load = []

    def load_loader_states(self) -> None:
        """Lightning loads them when it sets up the data. If ``estimated_stepping_batches`` has had
        it do that before the checkpoint was read, they are left over."""
        loop = self._fit
        if loop.restarting and loop._combined_loader_states_to_load:
            loop._load_combined_loader_states()
            iter(loop._data_fetcher)

    # A batch and its update.

    @property
    def scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def without_scaler(self) -> AbstractContextManager[None]:
        return replaced(self._trainer.precision_plugin, "scaler", None)

    @property
    def batch_in_epoch(self) -> int:
        return int(self._epoch.batch_idx)

    @property
    def batch_in_run(self) -> int:
        return int(self._epoch.total_batch_idx)

    @property
    def epoch_is_over(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def skips_backward(self) -> bool:
        """As weight averaging asks, to measure batch norm's statistics."""
        return bool(self._automatic._skip_backward)

    def training_step(self, arguments: Any) -> Any:
        """With the loss as it was returned. Lightning's division by 1 would look like a count."""
        kind = self._automatic.output_result_cls

        def result_of(output: Any, *others: Any) -> Any:
            result = kind.from_training_step_output(output, *others)
            if result.closure_loss is not None:
                result.closure_loss = output["loss"] if isinstance(output, Mapping) else output
            return result

        undivided = SimpleNamespace(from_training_step_output=result_of)
        with replaced(self._automatic, "output_result_cls", undivided):
            return self._automatic._training_step(arguments)

    def zero_grad(self, batch_index: int, optimizer: Any) -> None:
        self._automatic._on_before_zero_grad(optimizer)
        self._automatic._optimizer_zero_grad(batch_index, optimizer)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any]) -> None:
        """Step by way of Lightning's hooks and counters."""
        if self._trainer.lightning_module.automatic_optimization:
            self._automatic._optimizer_step(self._epoch.batch_idx, closure)
        else:
            progress = self._epoch.manual_optimization.optim_step_progress
            progress.increment_ready()
            self._trainer.strategy.optimizer_step(optimizer, closure)
            progress.increment_completed()

    def step_schedulers(self, configs: list[Any], interval: str, plateau: bool) -> None:
        with replaced(self._trainer.strategy, "lr_scheduler_configs", configs):
            self._update_lr_schedulers(interval, plateau)

    def advance_loggers_step(self) -> None:
        self._epoch._batches_that_stepped += 1
