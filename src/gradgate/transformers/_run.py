"""One call of ``Trainer.train``, as the pipeline's source of gradients and its host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from gradgate._core.arrays import ArrayBackend
from gradgate._core.engine import Outcome, RuleEngine
from gradgate._core.pending import Unscale
from gradgate._core.report import Report, report_of
from gradgate._core.skips import RateLimitedLog, SkipPolicy
from gradgate.torch._distributed.topology import Topology
from gradgate.torch._gate.explainer import Explainer
from gradgate.torch._gate.loss_scale import LossScale
from gradgate.torch._gate.observe import OnUpdate, Reporter, RunFacts
from gradgate.torch._gate.stepper import OptimizerStepper
from gradgate.torch._gate.sums import GradientSource
from gradgate.torch._gate.update import Observer, Update
from gradgate.torch._gate.updater import Pipeline
from gradgate.torch._gradients.collect import collect, grads_of
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._guards.buffers import BufferGuard
from gradgate.torch._guards.coverage import CoverageCheck
from gradgate.torch._guards.health import HealthMonitor
from gradgate.torch._guards.noise import NoiseScale
from gradgate.torch._guards.rounding import RoundingCheck
from gradgate.torch._hosts.accelerate import AccelerateHost
from gradgate.transformers import _checkpoint
from gradgate.transformers._again import LossKeeper
from gradgate.transformers._drops import Dropper
from gradgate.transformers._health import BatchMeter
from gradgate.transformers._logs import TrainerLogs
from gradgate.transformers._names import named_elsewhere
from gradgate.transformers._outside import OutsideGradients
from gradgate.transformers._own_clip import add_own_clip
from gradgate.transformers._private import TrainerPatches, own_limit


class TrainerHost(AccelerateHost):
    """The Trainer accumulates and unscales by itself, and what is put in ``.grad`` is seen."""

    reads_gradients = True

    def _check_accumulation(self) -> None:
        """Here accumulating is the Trainer's job."""


class Run(GradientSource):
    """Decides when the Trainer announces its optimizer's step, and steps when it makes it."""

    def __init__(self, trainer: Any, callback: Any, options: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._host = host = TrainerHost([trainer.optimizer])
        stepper = OptimizerStepper(trainer.optimizer, host)
        self._parameters = ParameterSet(
            trainer.model,
            stepper.optimizers,
            partial(named_elsewhere, trainer, stepper.optimizers[0]),
        )
        engine = stepper.engine_for(options["clip"])
        if engine.rules and not options["clip"]:
            raise ValueError(
                "The optimizer has clip= of its own, and would skip where the Trainer cannot hold "
                "its schedule. Give the rules to GateCallback alone."
            )
        engine.bind(self._parameters.names)
        self._scaler = host.scaler(None)
        self._scale = LossScale(self._scaler, self._parameters)
        skips = SkipPolicy(
            options["on_nonfinite"], options["max_consecutive_skips"], options["on_skip"]
        )
        self._buffers = BufferGuard(trainer.model, skips.log)
        diagnosing = self._diagnose(options, engine, skips.log)
        noise = self._meter.monitor.noise if self._meter else NoiseScale()
        checkpoint = _checkpoint.StateKeeper(
            trainer.state, engine, skips, noise, self._parameters.outside
        )
        logs = TrainerLogs(skips, trainer.args.logging_nan_inf_filter)
        leads = trainer.state.is_world_process_zero
        facts = RunFacts(engine, stepper.optimizers, lambda: int(trainer.state.epoch or 0), leads)
        reporter = Reporter(skips, options["log"], options["log_tensors_every"], facts)
        checks = [CoverageCheck(self._parameters), RoundingCheck(self._parameters)]
        self._outside = OutsideGradients(self._parameters, trainer.accelerator, bool(engine.rules))
        observers = [self._buffers, host, self._scale, self._outside, *diagnosing, logs, reporter]
        observers += [checkpoint, *checks, OnUpdate(options["on_update"])]
        self.pipeline = Pipeline(self, engine, stepper, observers)

        self._losses: list[torch.Tensor] = []
        self._stepping = False
        self._patches = TrainerPatches(trainer, callback, on_release=self.close)
        self._patches.apply(self._training_step, self._unscale, self._optimizer_step, logs.add_to)
        self._own_limit = own_limit(trainer)
        if self._own_limit:
            self._patches.intercept_clip(self._own_clip)
        self._dropper = Dropper(trainer) if skips.drops else None
        if self._dropper is not None or self._meter is not None:
            self._patches.intercept_backward(self._backward)
        if self._keeper is not None:
            self._patches.intercept_loss(self._keeper.compute_loss)

    def _diagnose(
        self, options: Mapping[str, Any], engine: RuleEngine, log: RateLimitedLog
    ) -> list[Observer]:
        """Those for ``health=`` and ``explain=``, which an older pickle of the callback lacks."""
        self._meter: BatchMeter | None = None
        self._keeper: LossKeeper | None = None
        if not (options.get("health") or options.get("explain")):
            return []
        ranks = Topology(self._trainer.model_wrapped, self._parameters.tensors)
        observers: list[Observer] = []
        if options["health"]:
            observers.append(
                monitor := HealthMonitor(options["health"], self._parameters, ranks, engine)
            )
            self._meter = BatchMeter(self._trainer, monitor, ranks.size)
        if options["explain"]:
            observers.append(explainer := Explainer(self._parameters, ranks, self._buffers, log))
            self._keeper = LossKeeper(self._trainer, explainer)
        return observers

    def decide(self) -> Report:
        self._outside.compare_ranks()
        return self.pipeline.run(until_step=True)

    def accumulate(self) -> Update:
        self._parameters.refresh()
        self._unscale()
        parameters = self._parameters.tensors
        return Update(self._parameters.names, parameters, grads_of(parameters))

    def reduce(self, update: Update) -> None:
        update.gradients = collect(update.parameters, update.grads, self._parameters.model)
        # Each is a micro-batch's share of this rank's loss.
        shares, self._losses = torch.stack(self._losses), []
        self._shares = update.ask(shares)
        self._dropped, update.drops, self._kept = (
            self._dropper.close_window() if self._dropper else ([], 0, 1.0)
        )
        kept = shares.nan_to_num(0.0, 0.0, 0.0) if self._dropped else shares
        self._loss = update.ask(self._trainer.accelerator.reduce(kept.sum(), "mean"))
        scale = self._scale.current()
        self._loss_scale = None if scale is None else update.ask(scale)

    def unscale(self, update: Update, backend: ArrayBackend) -> Unscale | None:
        if self._kept == 1:
            return None
        limits = backend.constant(
            tuple(1.0 if g is None else torch.finfo(g.dtype).max for g in update.grads)
        )
        nothing_left = backend.full((), not self._kept, backend.xp.bool)
        return Unscale(backend.full((), 1 / (self._kept or 1)), limits, limits, nothing_left)

    def report(self, update: Update, outcome: Outcome) -> Report:
        record = outcome.record(overflowed=not self._kept)
        if self._own_limit:
            add_own_clip(record, self._own_limit, set(self._parameters.outside.values()))
        record.dropped = tuple(self._dropped)
        loss = float(self._loss.value) / self._kept if self._kept else None
        record.add_losses(loss, self._shares.value.tolist())
        record.loss_scale = None if self._loss_scale is None else float(self._loss_scale.value)
        return report_of(record)

    def close(self) -> None:
        if self._patches.release():
            self._host.mark_skipped(False)
            self._scale.hold()  # in case an exception came between the decision and the step
            for observer in self.pipeline.observers:
                observer.close()

    def _training_step(self, training_step: partial[torch.Tensor]) -> torch.Tensor:
        names = ("model", "inputs", "num_items_in_batch")
        given = dict(zip(names, training_step.args, strict=False), **training_step.keywords)
        total = given.get("num_items_in_batch")
        if getattr(self._trainer, "loss_is_scaled_for_ga", None) is False:
            total = None
        if not self._losses:
            self._outside.before_window()
        if self._dropper is not None:
            self._dropper.before_batch(given["inputs"], total)
        if self._meter is not None:
            self._meter.before_batch(given["inputs"], total)
        if self._keeper is not None:
            self._keeper.position = len(self._losses)
            if not self._losses:
                self._buffers.mark()
        loss = training_step()
        self._losses.append(loss.detach().float().reshape(()))
        self._buffers.after_batch(loss, 1.0)
        return loss

    def _own_clip(self, clip: Callable[[], Any]) -> Any:
        """Decide before the Trainer clips, which would spread one NaN to every gradient."""
        return None if self.pipeline.run(until_step=True).skipped else clip()

    def _backward(self, call: partial[Any]) -> None:
        meter = self._meter
        with meter.measuring(len(self._losses), self._scale.current()) if meter else nullcontext():
            call() if self._dropper is None else self._dropper.backward(call)

    def _optimizer_step(self, step: Callable[[], object]) -> None:
        if self._stepping:  # the pipeline's own call
            step()
            return
        self._stepping = True
        try:
            self.pipeline.run()
        except BaseException:
            self.close()
            raise
        finally:
            self._stepping = False

    def _unscale(self) -> None:
        if self._scaler and not self._scale.has_unscaled(self._parameters.optimizers):
            self._scale.current()  # which starts a scaler that has scaled no loss
            self._scaler.unscale_(self._parameters.optimizers[0])
