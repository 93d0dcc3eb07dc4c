"""Every private name of Lightning's that gradgate uses, and the check that each is there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.utils import data

from gradgate.lightning._packages import package_of
from gradgate.torch._gate.loaders import keeping_random_state
from gradgate.torch._hosts.base import replaced
from gradgate.torch._hosts.lightning import support_of


class TrainerInternals:
    """A Trainer's loops, under plain names. Making one raises if Lightning has changed them."""

    def __init__(self, trainer: Any) -> None:
        package = package_of(trainer)
        support = support_of(package.__name__)
        support.check_version()
        require = support.require
        require(trainer.fit_loop, "epoch_loop", "_data_fetcher", "_combined_loader_states_to_load")
        require(trainer.fit_loop, "_load_combined_loader_states", "_combined_loader")
        require(
            trainer.fit_loop, "reset", "setup_data", "on_advance_end", "_should_reload_train_dl"
        )
        self._trainer, self._epoch = trainer, trainer.fit_loop.epoch_loop
        require(self._epoch.val_loop, "increment_progress_to_evaluation_end")
        require(self._epoch, "automatic_optimization", "manual_optimization", "batch_idx")
        require(self._epoch, "_should_accumulate", "update_lr_schedulers", "total_batch_idx")
        require(self._epoch, "_num_ready_batches_reached", "_batches_that_stepped")
        require(self._epoch, "on_run_start", "restarting", "batch_progress")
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
        self.plateaus_are_due = False
        """Whether the checkpoint was saved at an epoch's end, before such schedulers stepped."""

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

    def watch_loaders(
        self,
        start_epoch: Callable[[Callable[[], None]], None],
        start: Callable[[Callable[[], Any], Callable[[], Any]], None],
        read: Callable[[Callable[[], Any]], Any],
    ) -> ExitStack:
        """Put these around the start of an epoch, and the training loaders' ``iter`` and ``next``.

        Each is given the call that it stands in for, and ``start`` that of ``next`` as well.
        """
        stack, loop = ExitStack(), self._trainer.fit_loop
        load_states, on_run_start = loop._load_combined_loader_states, self._epoch.on_run_start

        def watch() -> None:
            if (combined := loop._combined_loader) is None or hasattr(combined, "is_watched"):
                return
            found = type(combined)

            def iterate(_: Any) -> Any:
                start(partial(found.__iter__, combined), partial(found.__next__, combined))
                return combined

            members = {"__iter__": iterate, "is_watched": True}
            members["__next__"] = lambda _: read(partial(found.__next__, combined))
            unwatch.close()  # the last loaders, if the Trainer has made new ones
            combined.__class__ = type(found.__name__, (found,), members)
            unwatch.callback(setattr, combined, "__class__", found)

        def before_first_start() -> None:
            load_states()
            watch()

        unwatch = stack.enter_context(ExitStack())
        watch()
        stack.enter_context(replaced(loop, "_load_combined_loader_states", before_first_start))
        stack.enter_context(
            replaced(self._epoch, "on_run_start", lambda f: start_epoch(partial(on_run_start, f)))
        )
        return stack

    @property
    def loaders(self) -> list[Any]:
        return list(self._trainer.fit_loop._combined_loader.flattened)

    @property
    def batches_used(self) -> int:
        """In this epoch."""
        return int(self._epoch.batch_progress.current.ready)

    @property
    def step_reads_batches(self) -> bool:
        """Whether ``training_step`` takes ``dataloader_iter``."""
        return not hasattr(self._trainer.fit_loop._data_fetcher, "prefetch_batches")

    def around_building(self, build: Callable[[Callable[[], None]], None]) -> Any:
        """Until the result is closed, ``build`` gets each call that makes new training loaders."""
        loop = self._trainer.fit_loop
        found = loop.setup_data

        def setup_data() -> None:
            if loop._combined_loader is None or loop._should_reload_train_dl:
                build(found)

        return replaced(loop, "setup_data", setup_data)

    def in_epoch(self, epoch: int) -> AbstractContextManager[None]:
        return replaced(self._trainer.fit_loop.epoch_progress.current, "completed", epoch)

    def mend_restarts(self) -> ExitStack:
        """Until the result is closed, a resumed Trainer does what one that never stopped would."""
        stack, loop, validation = ExitStack(), self._trainer.fit_loop, self._epoch.val_loop
        reset, end_epoch = loop.reset, loop.on_advance_end
        pass_over_validation = validation.increment_progress_to_evaluation_end

        def reset_loop() -> None:
            epochs = loop.epoch_progress.total
            if self._epoch.batch_progress.is_last_batch and epochs.started == epochs.processed:
                # With max_steps it would go back into that epoch, and count it as the next one.
                if loop.restarting and epochs.ready == epochs.started:
                    super(type(loop), type(loop)).restarting.fset(loop, False)  # type: ignore[misc]
                self.plateaus_are_due = epochs.completed < epochs.processed
            reset()

        def end_of_epoch() -> None:
            end_epoch()
            if loop.restarting and self.epoch_is_over:  # in which case it leaves them out
                self.step_plateaus()

        def with_the_same_draws() -> None:
            with keeping_random_state():  # it starts the validation's loaders
                pass_over_validation()

        stack.enter_context(replaced(loop, "reset", reset_loop))
        stack.enter_context(replaced(loop, "on_advance_end", end_of_epoch))
        stack.enter_context(
            replaced(validation, "increment_progress_to_evaluation_end", with_the_same_draws)
        )
        return stack

    def monitored(self) -> dict[str, float]:
        """The values that the plateau schedulers go by."""
        metrics = self._trainer.callback_metrics if self._plateaus() else {}
        return {
            c.monitor: float(metrics[c.monitor]) for c in self._plateaus() if c.monitor in metrics
        }

    def step_plateaus(self) -> None:
        """For the epoch that has just been counted, as far as their values are known."""
        known = self.monitored()
        with self.in_epoch(self._trainer.current_epoch - 1):
            self.step_schedulers([c for c in self._plateaus() if c.monitor in known], "epoch", True)

    def _plateaus(self) -> list[Any]:
        return [each for each in self._trainer.lr_scheduler_configs if each.reduce_on_plateau]

    def forget_ended_epoch(self) -> None:
        """Lightning goes by the next epoch's length to tell whether the last one was over."""
        if (progress := self._epoch.batch_progress).is_last_batch:
            progress.reset_on_run()

    def restart_loaders(self) -> None:
        """Once the epoch has started."""
        fetcher = self._trainer.fit_loop._data_fetcher
        iter(fetcher)
        fetcher.fetched += self.batches_used

    def skip_in_fixed_order(self) -> None:
        """Pass over the batches that were used, for a checkpoint that does not hold their order."""
        fetcher, used = self._trainer.fit_loop._data_fetcher, self.batches_used
        is_midway = self._epoch.restarting and 0 < used < (fetcher.length or 0)
        if is_midway and all(map(_repeats_its_order, self.loaders)):
            iter(fetcher)  # now that the samplers have been told the epoch
            for _ in range(used):
                next(fetcher.iterator)

    def load_loader_states(self) -> None:
        """Lightning loads them when it sets up the data. If ``estimated_stepping_batches`` has had
        it do that before the checkpoint was read, they are left over."""
        loop = self._trainer.fit_loop
        if loop.restarting and loop._combined_loader_states_to_load:
            loop._load_combined_loader_states()
            iter(loop._data_fetcher)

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


def _repeats_its_order(loader: Any) -> bool:
    """A loader or a sampler of the user's own may position itself."""
    if type(loader) is not data.DataLoader or isinstance(loader.dataset, data.IterableDataset):
        return False
    if type(loader.batch_sampler) not in (type(None), data.BatchSampler):
        return False
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return type(sampler) in (data.SequentialSampler, data.DistributedSampler)
