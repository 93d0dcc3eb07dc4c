"""Micro-batches in, updates out: the work behind Gate and the Lightning callback."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from gradgate._core.report import Report
from gradgate._core.schedule import Accumulate, as_schedule
from gradgate._core.signals import DeferredSignals
from gradgate._core.skips import SkipPolicy
from gradgate._core.windows import WindowPolicy
from gradgate._rules.clip import Clip, as_rules
from gradgate.torch._update.accumulate import GradientAccumulator
from gradgate.torch._update.epochs import EpochTracker
from gradgate.torch._update.host import Host
from gradgate.torch._update.loss_scale import LossScale
from gradgate.torch._update.observe import OnUpdate, Reporter
from gradgate.torch._update.parameters import ParameterSet
from gradgate.torch._update.pipeline import Pipeline
from gradgate.torch._update.reduce import DataParallel
from gradgate.torch._update.step import OptimizerStepper, Schedulers
from gradgate.torch._update.update import Observer, Update
from gradgate.torch._update.verify import GradientMonitor
from gradgate.torch._update.window import check_options, checked_loss, checked_weight
from gradgate.torch._update.window_source import WindowSource

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def operation(method: F) -> F:
    """For whatever moves a loop on. No signal cuts it short, and DDP then learns what is next."""

    @wraps(method)
    def whole(loop: UpdateLoop, *arguments: Any, **options: Any) -> Any:
        loop.require_open()
        with DeferredSignals():
            try:
                return method(loop, *arguments, **options)
            finally:
                if loop.ranks.wrapped and not loop.closed:
                    loop.ranks.set_ddp_sync(loop.next_batch_closes())

    return cast(F, whole)


class UpdateLoop(Observer):
    """Fills windows, and runs the pipeline on each. The options are those of ``Gate``."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        host: Host,
        *,
        clip: Clip,
        accumulate: Accumulate,
        accumulate_dtype: torch.dtype | None,
        on_nonfinite: str,
        max_consecutive_skips: int | None,
        on_skip: Callable[[Report], object] | None,
        log: str | os.PathLike[str] | None,
        log_tensors_every: int,
        on_update: Callable[[Report], object] | None = None,
        scaler: Any = None,
        scheduler: Any = None,
        data_group: Any = None,
    ) -> None:
        self.schedule = as_schedule(accumulate)
        self.skips = SkipPolicy(on_nonfinite, max_consecutive_skips, on_skip)
        self.epochs = EpochTracker()
        self.updates = self.batches = 0
        self.closed = False
        self._host = host

        stepper = OptimizerStepper(optimizer, host)
        self.parameters = ParameterSet(model, stepper.optimizers)
        engine = stepper.engine_for(as_rules(clip))
        engine.bind(self.parameters.names)
        scale = LossScale(host.scaler(scaler), self.parameters)
        self.accumulator = GradientAccumulator(self.parameters, accumulate_dtype)
        self.ranks = DataParallel(
            model, self.parameters.tensors, data_group, self.accumulator.widens
        )
        self.source = WindowSource(
            self.parameters, self.accumulator, self.ranks, scale, self.skips.log
        )
        # A wrapper moves gradients about by itself.
        self.monitor = GradientMonitor(self.parameters, warns=not self.ranks.groups)

        last = [Schedulers(scheduler, host), OnUpdate(on_update)]
        reporter = Reporter(self.skips, log if self.ranks.leads else None, log_tensors_every)
        self._observers = [self, self.monitor, scale, reporter, self.accumulator, host, *last]
        self.pipeline = Pipeline(self.source, engine, stepper, self._observers)
        self._batch_observers = [self.monitor, host]
        self.follow()

    def policy(self) -> WindowPolicy:
        """When the open window ends, or else the next one."""
        if (window := self.source.window) is not None:
            return window.policy
        return self.schedule._policy(self.epochs.finished, self.updates)

    def next_batch_closes(self) -> bool:
        window = self.source.window
        return (
            self.policy().next_fills(window.weights if window else ()) or self.epochs.next_is_last
        )

    @operation
    def backward(self, loss: torch.Tensor, weight: Any, options: dict[str, Any]) -> None:
        self._host.backward(loss, partial(self._add_batch, loss, weight, options))

    def _add_batch(self, loss: torch.Tensor, weight: Any, options: dict[str, Any]) -> None:
        size = checked_weight(weight)
        checked_loss(loss, needs_graph=size > 0 or self.ranks.wrapped)
        check_options(options)
        if self.pipeline.unfinished is not None:
            self.give_up_update()
        self.parameters.refresh(only_if_grown=True)
        if (window := self.source.window) is not None:
            window.admit(weighted=weight is not None)
        for observer in self._batch_observers:
            observer.before_batch(opens=window is None)
        if window is None:
            window = self.source.open(self.policy(), self.epochs.left, weighted=weight is not None)
        self.source.add(window, loss, size, options, last=self.epochs.left == 1)
        self.batches += 1
        self.epochs.note_used()
        for observer in self._batch_observers:
            observer.after_batch(loss, size)

    def step(self) -> Report | None:
        self.require_open()
        window = self.source.window
        if window is None or not window.awaits_step:
            raise RuntimeError(
                "gate.step() has no new micro-batch. Call gate.backward(loss) before each step, in "
                "place of loss.backward(); to close a short window, call gate.flush()."
            )
        if window.due:
            return self._update()
        window.awaits_step = False
        return None

    @operation
    def flush(self) -> Report | None:
        if self.source.window is not None and not self.source.window.due:
            self.monitor.check()
        if self.pipeline.unfinished is None and not self.source.prepare_flush(self.policy()):
            return None
        return self._update()

    @operation
    def _update(self) -> Report:
        return self.pipeline.run()

    def after_update(self, update: Update) -> None:
        """The first observer, so that the others find the window closed and counted."""
        self.updates += not update.skip
        self.source.window = None

    def give_up_update(self) -> None:
        """After a failed step, for a caller that goes on without trying it again."""
        update = self.pipeline.unfinished
        assert update is not None
        if update.has_begun or self.ranks.spans_ranks:
            raise self.unfinished_error("the next micro-batch cannot be added")
        self.pipeline.abandon()

    def drop_window(self) -> None:
        """Without a word. An update that has begun stays unfinished, so that it cannot be saved."""
        window, self.source.window = self.source.window, None
        if window is not None and (update := self.pipeline.unfinished) and not update.has_begun:
            self.pipeline.abandon()
        self.accumulator.clear()

    def unfinished_error(self, consequence: str) -> RuntimeError:
        assert self.pipeline.unfinished is not None
        return RuntimeError(
            self.pipeline.unfinished.torn
            or f"An optimizer's step failed and the update is unfinished, so {consequence}. Call "
            "step() again first, or load the last checkpoint."
        )

    def epoch(self, batches: Generator[T]) -> Iterator[T]:
        """Yield what ``EpochTracker.begin`` returned, and then close the window and the epoch."""
        try:
            if (window := self.source.window) is not None and window.due:
                self._update()  # the state was saved between backward() and step()
            for batch in batches:
                if self.ranks.wrapped:
                    self.follow()
                yield batch
            self._finish_epoch()
        finally:
            batches.close()
            if not self.closed:
                self.follow()

    @operation
    def _finish_epoch(self) -> None:
        self.flush()  # in case the last batch was passed over, or len() was wrong
        self.epochs.finish()

    @operation
    def follow(self, position: tuple[int, int, int | None] | None = None) -> None:
        """The loader has moved. A host that runs it says where, as for ``EpochTracker.follow``."""
        if position is not None:
            self.epochs.follow(*position)

    def shut_down(self) -> None:
        """Hand the model back and close the log. The gradients and the window stay, to be saved."""
        if not self.closed:
            self.closed = True
            self.ranks.restore()
            for observer in self._observers:
                observer.close()

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This gate is closed. Make a new one.")
