"""One call of ``Trainer.train``, with an ``Updater`` in the place of its clip and its step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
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
from gradgate.transformers._logs import TrainerLogs
from gradgate.transformers._names import named_elsewhere
from gradgate.transformers._outside import OutsideGradients
from gradgate.transformers._private import (
    LossCall,
    TrainerPatches,
    averaging_tokens,
    is_in_trainers_step,
    mean_of,
    own_limit,
)
from gradgate.transformers._sums import ClosedWindow, TrainerSums
from gradgate.transformers._window import TrainerWindow

_CORRECTED = (
    "The Trainer alone would not give this loss the gradient of one large batch, so GateCallback "
    "weighs each micro-batch by what its loss is a mean of. The loss and the norm may differ from "
    "those of earlier runs. See docs/transformers.md, under Accumulation."
)


class TrainerHost(AccelerateHost):
    """The Trainer accumulates and unscales by itself, and what is put in ``.grad`` is seen."""

    reads_gradients, takes_weight = True, False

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
            alone=not (options.health or options.explain or options.recover),
            named_elsewhere=partial(named_elsewhere, trainer, self._host.unwrap(trainer.optimizer)),
        )
        if parts.engine.rules and not options.clip:
            raise ValueError(
                "The optimizer has clip= of its own, and would skip where the Trainer cannot "
                "hold its schedule. Give the rules to GateCallback alone."
            )
        self._checkpoint = StateKeeper(trainer, parts)
        self._outside = OutsideGradients(parts.parameters, trainer.accelerator)
        parts.open_log()
        self._updater = Updater(parts.engine, parts.stepper, parts)
        self._logs = TrainerLogs(parts, trainer.args.logging_nan_inf_filter)
        self._window = TrainerWindow(trainer, parts)
        self._own_limit = own_limit(trainer)
        self._awaits_loss = self._is_in_loss = self._is_stepping = self._has_corrected = False

        self._patches = patches = TrainerPatches(trainer, callback, on_release=self.close)
        patches.apply(self._training_step, self._unscale, self._optimizer_step, self._logs.add_to)
        if self._own_limit:
            patches.intercept_clip(self._own_clip)
        if parts.skips.drops or options.health:
            patches.intercept_backward(self._window.backward)
        patches.intercept_loss(self._compute_loss)

    def before_step(self) -> Report:
        return self._decide()

    def close(self) -> None:
        if self._patches.release():
            self._host.mark_skipped(False)
            self._parts.scale.hold()  # in case an exception came between the decision and the step
            self._outside.clear()
            self._parts.close()

    def _training_step(self, training_step: partial[torch.Tensor]) -> torch.Tensor:
        names = ("model", "inputs", "num_items_in_batch")
        given = dict(zip(names, training_step.args, strict=False), **training_step.keywords)
        window = self._window
        if not window.losses:
            self._outside.clear()
        window.before_batch(given["inputs"], given.get("num_items_in_batch"))
        with replaced(self, "_awaits_loss", True):
            loss = training_step()
        window.after_batch(loss)
        self._parts.buffers.after_batch([loss_value(loss)] if loss.is_cpu else [])
        if self._trainer.accelerator.sync_gradients and (closed := self._close_window()).may_scale:
            return loss + closed.missing_loss().to(loss.dtype)  # for the Trainer's logs
        return loss

    def _close_window(self) -> ClosedWindow:
        self._parts.parameters.refresh()
        closed = self._window.close()
        self._outside.average()
        return closed

    def _compute_loss(self, compute_loss: partial[Any]) -> Any:
        """This is later than ``training_step``, in which a trainer may generate text or samples."""
        is_first, self._awaits_loss = self._awaits_loss, False
        is_explained = is_first and self._parts.explainer is not None
        is_weighed = not self._is_in_loss and torch.is_grad_enabled() and is_in_trainers_step()
        if not (is_explained or is_weighed):
            return compute_loss()
        call = LossCall.of(compute_loss)
        run = self._run_explained if is_explained else LossCall.run
        with replaced(self, "_is_in_loss", True):  # a compute_loss may call itself
            return self._window.weigh(call, run) if is_weighed else run(call)

    def _run_explained(self, call: LossCall) -> Any:
        explainer = self._parts.explainer
        assert explainer is not None
        averages = self._trainer.args.average_tokens_across_devices

        def loss_of(batch: Any) -> torch.Tensor:
            trainer = self._trainer
            with trainer.compute_loss_context_manager(), averaging_tokens(trainer, averages):
                return call.mean_loss(batch)

        one = explainer.before_pass(len(self._window.losses), call.inputs, loss_of)
        result = call.run()
        explainer.after_pass(one, mean_of(result), 1.0)
        return result

    def _own_clip(self, clip: Callable[[], Any]) -> Any:
        """Decide before the Trainer clips, which would spread one NaN to every gradient."""
        return None if self._decide().skipped else clip()

    def _decide(self) -> Report:
        """Once for each update, however often it is called."""
        parts, updater = self._parts, self._updater
        if (update := updater.unfinished) is None:
            with DeferredSignals(), torch.no_grad():
                closed = self._window.closed or self._close_window()
                self._window.start()
                parts.parameters.refresh()
                self._unscale()
                update = updater.decide(sums := TrainerSums(parts, closed, self._own_limit))
                if sums.is_corrected and not self._has_corrected:
                    self._has_corrected = True
                    if self._host.leads:
                        parts.skips.log.warn("corrected", _CORRECTED)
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
                self._logs.after_update(update.report, update.sums.drops)
                self._checkpoint.save()

    def _unscale(self) -> None:
        scaler, parts = self._host.scaler(None), self._parts
        if scaler and not parts.scale.has_unscaled(parts.stepper.optimizers):
            parts.scale.current()  # which starts a scaler that has scaled no loss
            scaler.unscale_(parts.stepper.optimizers[0])
