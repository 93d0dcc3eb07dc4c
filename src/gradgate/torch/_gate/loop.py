"""Micro-batches in, updates out: the work behind Gate and the Lightning callback."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from gradgate._core.chain import RuleChain
from gradgate._core.checks import choice
from gradgate._core.report import Report
from gradgate._core.rule import Rule
from gradgate._core.schedule import Accumulate, as_schedule
from gradgate._core.signals import DeferredSignals
from gradgate._core.skips import SkipPolicy
from gradgate._core.windows import WindowPolicy
from gradgate._log.writer import LogTarget
from gradgate._rules.clip import Clip, as_rules
from gradgate.torch._distributed.ranks import DataParallel
from gradgate.torch._distributed.status import Phase, Status
from gradgate.torch._gate.accumulator import WindowSource
from gradgate.torch._gate.explainer import Explainer
from gradgate.torch._gate.gradient_sums import GradientAccumulator
from gradgate.torch._gate.loss_scale import LossScale
from gradgate.torch._gate.observe import OnUpdate, Reporter, RunFacts
from gradgate.torch._gate.position import RUNNING, EpochTracker
from gradgate.torch._gate.split_limit import SplitLimit
from gradgate.torch._gate.stepper import OptimizerStepper, Schedulers
from gradgate.torch._gate.update import Observer, Update
from gradgate.torch._gate.updater import Pipeline
from gradgate.torch._gate.window import Window, check_options, checked_weight
from gradgate.torch._gradients.dtensors import whole
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._guards.buffers import BufferGuard
from gradgate.torch._guards.coverage import CoverageCheck
from gradgate.torch._guards.gradients import GradientMonitor
from gradgate.torch._guards.health import HealthMonitor
from gradgate.torch._guards.rounding import RoundingCheck
from gradgate.torch._hosts.base import Host
from gradgate.torch._passes.graphs import checked_loss

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def operation(method: F) -> F:
    """For whatever moves a loop on. No signal cuts it short, and DDP then learns what is next."""

    @wraps(method)
    def wrapper(loop: UpdateLoop, *arguments: Any, **options: Any) -> Any:
        loop.require_open()
        with DeferredSignals(), loop._host.operating():
            try:
                return method(loop, *arguments, **options)
            finally:
                loop.settle()

    return cast(F, wrapper)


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
        log: LogTarget,
        log_tensors_every: int,
        on_update: Callable[[Report], object] | None = None,
        scaler: Any = None,
        scheduler: Any = None,
        data_group: Any = None,
        explain: bool = False,
        health: int | None = None,
    ) -> None:
        self.schedule = as_schedule(accumulate)
        self.skips = SkipPolicy(on_nonfinite, max_consecutive_skips, on_skip)
        self.epochs = EpochTracker()
        self.updates = self.batches = self.drops = 0
        self.split_limit = SplitLimit()
        self.warned_of_writes = False
        self.closed = False
        self.clip, self.accumulate = clip, accumulate
        self._host = host
        self._next_rules: tuple[Rule, ...] | None = None
        self._told_ranks = False

        self._stepper = stepper = OptimizerStepper(optimizer, host)
        self.parameters = parameters = ParameterSet(model, stepper.optimizers)
        engine = stepper.engine_for(as_rules(clip))
        engine.bind(parameters.names)
        self.scale = LossScale(host.scaler(scaler), parameters)
        self.accumulator = GradientAccumulator(parameters, accumulate_dtype)
        self._coverage = CoverageCheck(parameters)
        schedulers, last = Schedulers(scheduler, host), OnUpdate(on_update)
        self.ranks = ranks = DataParallel(
            model, parameters.tensors, host.data_group(data_group), self.accumulator.widens
        )
        self.source = WindowSource(
            parameters, self.accumulator, ranks, self.scale, engine, self.skips.log
        )
        self.monitor = GradientMonitor(
            parameters, ranks.ddp.moves_gradients or ranks.fsdp.moves_gradients
        )
        self.source.keeps_skipped = self.skips.shows_gradients
        self.buffers = BufferGuard(model, self.skips.log)
        self.explainer = (
            Explainer(parameters, ranks, self.buffers, self.skips.log)
            if choice("explain", explain, True, False)
            else None
        )
        self.health = HealthMonitor(health, parameters, ranks, engine)
        epoch = partial(getattr, self.epochs, "finished")  # a lambda would not pickle
        facts = RunFacts(engine, stepper.optimizers, epoch, ranks.leads)
        reporter = Reporter(self.skips, log, log_tensors_every, facts)

        checks = [self.monitor, self._coverage, RoundingCheck(parameters)]
        self.checks = [self.buffers, *checks]
        first: list[Observer] = [self.buffers, self, self.scale, self.health]
        first += [*filter(None, [self.explainer]), reporter, self.accumulator]
        self._observers = [*first, *checks, host, schedulers, last]
        self.pipeline = Pipeline(self.source, engine, stepper, self._observers)
        self._batch_observers = [self.monitor, self.buffers, host]
        self.follow()

    @operation
    def set_clip(self, clip: Clip) -> None:
        rules, engine = as_rules(clip), self.pipeline.engine
        if self._stepper.engine_for(rules) is not engine:  # else the optimizer keeps its own
            RuleChain(rules, self.parameters.names)  # which refuses a pattern that matches nothing
            self._next_rules = rules
        self.clip = clip

    @operation
    def set_accumulate(self, accumulate: Accumulate) -> None:
        self.schedule, self.accumulate = as_schedule(accumulate), accumulate

    def settle(self) -> None:
        """After every operation."""
        if self._next_rules is not None and self.source.window is None:
            self.pipeline.engine.replace_rules(self._next_rules)
            self._next_rules = None
        if self.ranks.ddp and not self.closed:
            self.ranks.ddp.set_sync(self.next_batch_closes())

    def policy(self) -> WindowPolicy:
        """When the open window ends, or else the next one."""
        if (window := self.source.window) is not None:
            return window.policy
        return self.schedule._policy(self.epochs.finished, self.updates)

    def next_batch_closes(self) -> bool:
        window = self.source.window
        return (
            self.policy()._next_fills(len(window.weights) if window else 0)
            or self.epochs.next_is_last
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
        if (window := self.source.window) is not None:
            window.admit(weighted=weight is not None)
        drops = self.skips.drops and size > 0 and not whole(loss).isfinite()
        size = 0.0 if drops else size
        window = window or self.open_window(self.policy(), weighted=weight is not None)
        count = len(window.weights)
        try:
            backward = partial(self._backward, window, loss, size, options)
            self.add_batch(window, backward, loss, size, self.epochs.left == 1)
        except BaseException:
            if window.failed and len(window.weights) > count:
                self._keep_in_step(window)
            raise
        if drops:
            window.dropped.append(count)
            window.dropped_losses.append(count)
        self.batches += 1
        self.epochs.note_used()
        self.after_batch(loss, size)
        if drops:
            self.buffers.check_now(bad_batch=True)

    def _backward(self, window: Window, loss: torch.Tensor, weight: float, options: Any) -> None:
        share = weight and weight / window.divisor
        with self.health.measuring(len(window.weights), weight, [share], window.scale):
            self.source.backward(window, loss, weight, options)

    def open_window(self, policy: WindowPolicy, weighted: bool) -> Window:
        self.parameters.refresh()
        self.health.start_window()
        for observer in self._batch_observers:
            observer.before_batch(opens=True)
        return self.source.open(policy, weighted)

    def add_batch(
        self,
        window: Window,
        backward: Callable[[], None],
        loss: torch.Tensor | None,
        weight: float,
        last: bool,
    ) -> None:
        """Run one backward pass into the window. The caller then calls ``after_batch``."""
        left = 1 if last else self.epochs.left if window.shares is None else None
        if window.weights:
            self.parameters.refresh(only_if_grown=True)
            self.accumulator.note_joined()
            self._refuse_unscaled()
            for observer in self._batch_observers:
                observer.before_batch(opens=False)
        elif self._coverage.samples:
            backward = partial(self._coverage.watch_backward, backward, weight > 0)
        self.source.add(window, backward, loss, weight, left)

    def after_batch(self, loss: torch.Tensor | None, weight: float) -> None:
        for observer in self._batch_observers:
            observer.after_batch(loss, weight)

    def _keep_in_step(self, window: Window) -> None:
        """After a failed backward pass the caller will not call ``step``, but other ranks do."""
        self.epochs.note_used()
        if window.due:
            self.update()

    def _refuse_unscaled(self) -> None:
        if self.scale.has_unscaled(self._stepper.every_form):
            raise RuntimeError(
                "The scaler has unscaled these gradients, and the gate would unscale them twice. "
                f"Remove {self._host.unscaling_calls} from the loop, and give the gate clip=."
            )

    def step(self) -> Report | None:
        self.require_open()
        window = self.source.window
        if window is None or not window.awaits_step:
            raise RuntimeError(
                "gate.step() has no new micro-batch. Call gate.backward(loss) before each step, in "
                "place of loss.backward(); to close a short window, call gate.flush()."
            )
        if window.due:
            return self.update()
        window.awaits_step = False
        if self.monitor.moved_in_forward:
            self.monitor.check("between two micro-batches of a window")
        return None

    @operation
    def flush(self) -> Report | None:
        """A rank stays here, taking part in the others' updates, until all of them flush."""
        report = None
        while self._close_window(Phase.FLUSH):
            window = self.source.window
            report = self.pipeline.run()
            if window is not None and window.all_flush:
                break
        return report

    @operation
    def update(self) -> Report:
        self._close_window(Phase.CLOSE)
        return self.pipeline.run()

    def _close_window(self, phase: Phase) -> bool:
        """Says whether there is an update to make, on this rank or any other."""
        if self.pipeline.unfinished is not None:
            return True
        if self.source.window is not None:
            self._refuse_unscaled()
            self.ranks.fsdp.check(self.ranks.size)
            for observer in self._observers:
                observer.before_update(flushed=phase == Phase.FLUSH)
        return self.source.agree_to_close(phase, self.policy())

    def before_step(self, update: Update) -> None:
        window = self.source.window
        if window is not None and not window.decided:  # once, even if the step is tried again
            window.decided = True
            if window.shares is not None:
                window.shares.commit()
            self.ranks.ddp.rebuild_buckets()
            self.ranks.broadcast_buffers()

    def after_update(self, update: Update) -> None:
        """Among the first observers, so that the others find the window closed and counted."""
        self.updates += not update.skip
        self.drops += update.drops
        self.source.window, self._told_ranks = None, False

    def give_up_update(self) -> None:
        """After a failed step, for a caller that goes on without trying it again."""
        update = self.pipeline.unfinished
        assert update is not None
        if self.ranks.groups and not (self.ranks.lockstep or self._told_ranks):
            self._told_ranks = True  # the others would wait for this rank's next window
            self.ranks.agree(Status(Phase.STUCK, before_backward=True))
        if update.has_begun or self.ranks.spans_ranks:
            raise self.unfinished_error("the next micro-batch cannot be added")
        self.pipeline.abandon()
        self.monitor.remember()
        self.settle()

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

    def epoch(self, loader: Iterable[T], resume: str | None) -> Iterator[T]:
        self.require_open()
        epoch = self._run_epoch(self.epochs.begin(loader, resume))
        RUNNING[epoch] = self.epochs
        return epoch

    def _run_epoch(self, batches: Generator[T]) -> Iterator[T]:
        try:
            if (window := self.source.window) is not None and window.due:
                self.update()  # the state was saved between backward() and step()
            self.buffers.check_now()
            for batch in self._in_lockstep(batches) if self.ranks.lockstep else batches:
                if self.ranks.ddp:
                    self.follow()
                yield batch
            self._finish_epoch()
        finally:
            batches.close()
            if not self.closed:
                self.follow()
        self.epochs.finish_zipped()

    def _in_lockstep(self, batches: Iterator[T]) -> Iterator[T]:
        """Raise on all ranks before a forward pass for which some rank has no batch."""
        least, greatest = self.ranks.agree_on_epoch(self.epochs.remaining)
        for count, batch in enumerate(batches, start=1):
            # With lengths that are known and equal, there is nothing to ask.
            if least < 0 or (least < greatest and count >= least):
                self.ranks.agree_on_batch(last=self.epochs.left == 1)
            yield batch

    @operation
    def _finish_epoch(self) -> None:
        self.flush()  # in case the last batch was passed over, or len() was wrong
        self.buffers.check_now()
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
            self.ranks.ddp.restore()
            for observer in self._observers:
                observer.close()

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This gate is closed. Make a new one.")
