"""One call of ``Trainer.train``, with an ``Updater`` in the place of its clip and its step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from gradgate._core.report import Report
from gradgate._core.signals import DeferredSignals
from gradgate.torch._gate.losses import loss_value
from gradgate.torch._gate.options import Options
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.updater import Updater
from gradgate.torch._hosts.accelerate import AccelerateHost
from gradgate.torch._hosts.base import replaced
from gradgate.transformers._checkpoint import StateKeeper
from gradgate.transformers._drops import Dropper
from gradgate.transformers._health import BatchMeter
from gradgate.transformers._logs import TrainerLogs
from gradgate.transformers._names import named_elsewhere
from gradgate.transformers._outside import OutsideGradients
from gradgate.transformers._private import TrainerPatches, own_limit
from gradgate.transformers._sums import Dropped, TrainerSums


class TrainerHost(AccelerateHost):
    """The Trainer accumulates and unscales by itself, and what is put in ``.grad`` is seen."""

    reads_gradients = True

    def __init__(self, trainer: Any) -> None:
        super().__init__([trainer.optimizer])
        self._trainer, self.leads = trainer, trainer.state.is_world_process_zero

    def silenced(self) -> AbstractContextManager[Any]:
        return replaced(self._trainer, "log", lambda *_, **__: None)

    def metric_holders(self) -> list[object]:
        return [self._trainer]  # as TRL's trainers do

    def _check_accumulation(self) -> None:
        """Here accumulating is the Trainer's job."""


class TrainerRun:
    """Decides when the Trainer announces its optimizer's step, and applies when it makes it."""

    def __init__(self, trainer: Any, callback: Any, options: Options) -> None:
        self._trainer, self._host = trainer, TrainerHost(trainer)
        self._parts = parts = Parts(
            trainer.model,
            trainer.optimizer,
            self._host,
            options,
            wrapped=trainer.model_wrapped,
            alone=not (options.health or options.explain),
            named_elsewhere=partial(named_elsewhere, trainer, self._host.unwrap(trainer.optimizer)),
        )
        if parts.engine.rules and not options.clip:
            raise ValueError(
                "The optimizer has clip= of its own, and would skip where the Trainer cannot "
                "hold its schedule. Give the rules to GateCallback alone."
            )
        self._checkpoint = StateKeeper(
            trainer.state,
            parts.engine,
            parts.skips,
            parts.health.noise,
            parts.parameters.outside,
        )
        parts.open_log()
        self._updater = Updater(parts.engine, parts.stepper, parts)
        self._logs = TrainerLogs(parts.skips, trainer.args.logging_nan_inf_filter)
        self._outside = OutsideGradients(parts.parameters, trainer.accelerator, bool(options.clip))
        self._dropper = Dropper(trainer) if parts.skips.drops else None
        self._meter = (
            BatchMeter(trainer, parts.health, parts.ranks.size) if options.health else None
        )
        self._own_limit = own_limit(trainer)
        self._losses: list[torch.Tensor] = []
        self._awaits_loss = self._is_stepping = False

        self._patches = patches = TrainerPatches(trainer, callback, on_release=self.close)
        patches.apply(self._training_step, self._unscale, self._optimizer_step, self._logs.add_to)
        if self._own_limit:
            patches.intercept_clip(self._own_clip)
        if self._dropper is not None or self._meter is not None:
            patches.intercept_backward(self._backward)
        if options.explain:
            patches.intercept_loss(self._compute_loss)

    def before_step(self) -> Report:
        self._outside.compare_ranks()
        return self._decide()

    def close(self) -> None:
        if self._patches.release():
            self._host.mark_skipped(False)
            self._parts.scale.hold()  # in case an exception came between the decision and the step
            self._outside.close()
            self._parts.close()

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
        self._awaits_loss = True
        loss = training_step()
        self._losses.append(loss.detach().float().reshape(()))
        self._parts.buffers.after_batch([loss_value(loss)] if loss.is_cpu else [])
        return loss

    def _compute_loss(self, call: partial[Any]) -> Any:
        """This is later than ``training_step``, in which a trainer may generate text or samples."""
        explainer, is_training, self._awaits_loss = self._parts.explainer, self._awaits_loss, False
        if explainer is None or not is_training:
            return call()
        options = dict(zip(("model", "inputs"), call.args, strict=False), **call.keywords)
        model, inputs = options.pop("model"), options.pop("inputs")

        def loss_of(batch: Any) -> torch.Tensor:
            with self._trainer.compute_loss_context_manager():
                return _mean_loss(call.func(model, batch, *call.args[2:], **options))

        one = explainer.before_pass(len(self._losses), inputs, loss_of)
        result = call()
        explainer.after_pass(one, _mean_loss(result), 1.0)
        return result

    def _backward(self, call: partial[Any]) -> None:
        meter, scale = self._meter, self._parts.scale
        with meter.measuring(len(self._losses), scale.current()) if meter else nullcontext():
            call() if self._dropper is None else self._dropper.backward(call)

    def _own_clip(self, clip: Callable[[], Any]) -> Any:
        """Decide before the Trainer clips, which would spread one NaN to every gradient."""
        return None if self._decide().skipped else clip()

    def _decide(self) -> Report:
        """Once for each update, however often it is called."""
        parts, updater = self._parts, self._updater
        if (update := updater.unfinished) is None:
            with DeferredSignals(), torch.no_grad():
                parts.parameters.refresh()
                self._unscale()
                losses, self._losses = self._losses, []
                dropped = self._dropper.close_window() if self._dropper else Dropped()
                accelerator = self._trainer.accelerator
                sums = TrainerSums(parts, accelerator, losses, dropped, self._own_limit)
                update = updater.decide(sums)
        return update.report

    def _optimizer_step(self, step: Callable[[], object]) -> None:
        if self._is_stepping:  # the updater's own call
            step()
            return
        with DeferredSignals(), replaced(self, "_is_stepping", True):
            try:
                self._decide()
                self._apply()
            except BaseException:
                self.close()
                raise

    def _apply(self) -> None:
        update = self._updater.unfinished
        assert update is not None
        try:
            self._updater.apply(update, int(self._trainer.state.epoch or 0))
        finally:
            if self._updater.unfinished is None:
                self._outside.after_update(update.report.skipped)
                self._logs.after_update(update.report, update.sums.drops)
                self._checkpoint.save()

    def _unscale(self) -> None:
        scaler, parts = self._host.scaler(None), self._parts
        if scaler and not parts.scale.has_unscaled(parts.stepper.optimizers):
            parts.scale.current()  # which starts a scaler that has scaled no loss
            scaler.unscale_(parts.stepper.optimizers[0])


def _mean_loss(result: Any) -> torch.Tensor:
    return (result[0] if isinstance(result, tuple) else result).mean()  # type: ignore[no-any-return]
