"""The hooks and interceptions that feed a watcher. None changes what the call does."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradgate._launch.startup import AfterImport
from gradgate.torch import _dropins
from gradgate.torch._gate.stepper import OptimizerStepper
from gradgate.torch._gate.update import Update
from gradgate.torch._gate.updater import Updater
from gradgate.torch._gate.window_sums import WindowSums
from gradgate.torch._watch import private
from gradgate.torch._watch.events import SeenDecision
from gradgate.torch._watch.intercept import intercepted
from gradgate.torch._watch.watcher import Watcher


class Hooks:
    """``guard(function, ...)`` runs the watcher's code, and gives None if that fails.

    ``aside`` does so for what is not training itself. ``may_stop(optimizer)`` is called before each
    step, and with None after a step or a pass. It may raise.
    """

    def __init__(
        self,
        watcher: Watcher,
        guard: Callable[..., Any],
        aside: Callable[..., Any],
        may_stop: Callable[[Any], None],
    ) -> None:
        self._watcher, self._guard, self._aside, self._may_stop = watcher, guard, aside, may_stop
        self._in_backward = self._in_clip = self._in_gate_step = self._in_mode = False
        self._stack = ExitStack()
        self._uncompiled: list[Any] = []
        self._has_compiler = self._has_accelerate = False
        self._updater: Updater | None = None

    def install(self, stack: ExitStack) -> None:
        self._stack, scaler = stack, torch.amp.GradScaler
        # The compiler is slow to import. Any optimizer imports it, but a loader's worker need not.
        stack.callback(AfterImport("torch._dynamo", self._with_compiler).close)
        for function, around in (
            (torch.autograd.backward, self._backward),
            (scaler.scale, self._scale),
            (scaler.unscale_, self._unscale),
            (scaler.step, self._scaler_step),
            (torch.utils.swap_tensors, self._swap),
            (torch.optim.Optimizer.__init__, self._make_optimizer),
            (torch.nn.Module.train, self._set_mode),
            (torch.nn.parallel.DistributedDataParallel.forward, self._wrapper),
            (private.NEXT_BATCH, self._next_batch),
            (private.NEXT_INDICES, self._next_indices),
            (Updater.decide, self._decide),
            (Updater.apply, self._apply),
        ):
            self._intercept(function, around)
        for module in (torch.nn.utils, _dropins):
            for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
                self._intercept(getattr(module, name), self._clip)
        self._intercept(OptimizerStepper.step, self._gate_step)

    def _intercept(self, function: Any, around: Any) -> None:
        self._uncompiled += self._stack.enter_context(intercepted(function, around))
        if self._has_compiler:
            private.never_compile(*self._uncompiled)

    def _with_compiler(self) -> None:
        def install() -> None:
            eager, enter = torch.compiler.disable, self._stack.enter_context
            self._guard, self._aside = eager(self._guard), eager(self._aside)
            self._may_stop, self._has_compiler = eager(self._may_stop), True
            private.never_compile(*self._uncompiled)
            enter(register_optimizer_step_pre_hook(eager(self._before_step)))
            enter(register_optimizer_step_post_hook(eager(self._after_step)))

        self._aside(install)

    def _with_accelerate(self) -> None:
        """Called at the first pass: Accelerate may be half imported when the watch starts."""
        self._has_accelerate = True
        accelerator = sys.modules["accelerate.accelerator"].Accelerator
        self._intercept(accelerator.clip_grad_norm_, self._accelerate_clip)

    def _backward(self, original: Any, tensors: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._has_compiler:  # an optimizer that was unpickled has not imported it
            import_module("torch._dynamo")
        if not self._has_accelerate and "accelerate.accelerator" in sys.modules:
            self._aside(self._with_accelerate)
        if isinstance(tensors, Iterator):
            tensors = tuple(tensors)
        listed = tensors if isinstance(tensors, list | tuple) else [tensors]
        roots = [root for root in listed if torch.is_tensor(root)]
        if self._in_backward:
            self._guard(self._watcher.add_leaves, roots)
            return original(tensors, seeds, *args, **kwargs)
        reader, failed = self._guard(self._watcher.begin_backward, roots, seeds, self._guard), True
        self._in_backward = True
        try:
            if not self._watcher.steps and self._watcher.by_hand.updates:
                self._may_stop(None)
            result = original(tensors, seeds, *args, **kwargs)
            failed = False
            return result
        finally:
            self._in_backward = False
            self._guard(self._watcher.end_backward, reader, failed)

    def _accelerate_clip(
        self, original: Any, owner: Any, given: Any, limit: Any, *rest: Any
    ) -> Any:
        """Accelerate does not call PyTorch's clip for an empty list."""
        given = list(given) if isinstance(given, Iterator) else given
        result = original(owner, given, limit, *rest)
        if isinstance(given, list) and not given:
            clip = self._guard(self._watcher.begin_clip, given, limit)
            self._guard(self._watcher.end_clip, clip, given, 0.0)
        return result

    def _clip(self, original: Any, given: Any, limit: Any, *rest: Any) -> Any:
        if self._in_clip or self._in_backward:
            return original(given, limit, *rest)
        if isinstance(given, Iterator):  # it can be read only once
            parameters = list(given)
            given = (parameter for parameter in parameters)
        else:
            parameters = self._guard(_listed, given)
        clip = self._guard(self._watcher.begin_clip, parameters, limit)
        self._in_clip = True
        try:
            result = original(given, limit, *rest)
        finally:
            self._in_clip = False
        norm = rest[0] if original.__name__.endswith("with_norm_") else result
        self._guard(self._watcher.end_clip, clip, parameters, norm)
        return result

    def _scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self._guard(self._watcher.mark_scaled, scaler, scaled)
        return scaled

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> None:
        if not scaler.is_enabled() or self._in_gate_step:
            return original(scaler, optimizer)  # type: ignore[no-any-return]
        self._guard(self._watcher.begin_change)
        original(scaler, optimizer)
        self._guard(self._watcher.end_unscale, optimizer)

    def _scaler_step(
        self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        steps = self._watcher.steps
        result = original(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled() and self._watcher.steps == steps and not self._in_gate_step:
            self._guard(self._watcher.skip_step, optimizer)
        return result

    def _swap(self, original: Any, *tensors: Any) -> Any:
        """``Module.to`` may swap tensors, and refuses any to which a slot refers weakly."""
        self._watcher.ledger.forget(tensors)
        return original(*tensors)

    def _make_optimizer(self, original: Any, optimizer: Any, *args: Any) -> None:
        original(optimizer, *args)
        self._aside(self._watcher.note_optimizer, optimizer)

    def _set_mode(self, original: Any, module: Any, mode: Any) -> Any:
        if self._in_mode:
            return original(module, mode)
        self._aside(self._watcher.notify, "before_mode", module, mode)
        self._in_mode = True
        try:
            return original(module, mode)
        finally:
            self._in_mode = False

    def _wrapper(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._aside(self._watcher.notify, "before_wrapper", (args, kwargs))
        return original(wrapper, *args, **kwargs)

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        batch = original(iterator)
        self._aside(self._watcher.note_batch, iterator, batch)
        return batch

    def _next_indices(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        self._aside(self._watcher.note_indices, iterator, indices)
        return indices

    def _decide(self, original: Any, updater: Updater, sums: Any, *args: Any) -> Any:
        if updater._parts is not None:  # or else it is an optimizer's, within its step
            self._guard(self._watcher.begin_decision, sums)
        return original(updater, sums, *args)

    def _apply(self, original: Any, updater: Updater, *args: Any) -> Any:
        if updater._parts is None:
            return original(updater, *args)
        self._updater = updater
        try:
            report = original(updater, *args)
        finally:
            self._updater = None
        self._may_stop(None)  # only now is the update whole, with its scheduler and its log
        return report

    def _gate_step(self, original: Any, stepper: OptimizerStepper, update: Update) -> None:
        optimizers, watcher = stepper.optimizers, self._watcher
        for optimizer in optimizers:
            self._may_stop(optimizer)
        decision = self._guard(_decision_of, self._updater, update)
        self._guard(watcher.begin_gate_step, optimizers, decision)
        self._in_gate_step = True
        try:
            original(stepper, update)
        finally:
            self._in_gate_step = False
        self._guard(watcher.end_gate_step, optimizers, decision)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._in_gate_step:
            return None
        self._may_stop(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        is_closure = callable(closure) and not isinstance(closure, torch.nn.Module)
        self._guard(self._watcher.begin_step, optimizer, is_closure)
        if not is_closure:
            return None

        @wraps(closure, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._guard(self._watcher.take_gradients, optimizer)
            return loss

        private.never_compile(watched)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._in_gate_step:
            self._guard(self._watcher.end_step, optimizer)
            self._may_stop(None)


def _decision_of(updater: Updater, update: Update) -> SeenDecision:
    sums, report, weights = update.sums, update.report, None
    rounds = update.rounder is not None and update.rounder.mode != "nearest"
    if isinstance(sums, WindowSums) and updater._parts is not None:
        unit = updater._parts.ranks.size / (report.weight or math.inf)
        weights = [weight * unit for weight in sums.window.weights]
    measured, named = report.tensor_norms, zip(sums.names.first, sums.parameters, strict=True)
    norms = {id(p): measured[name] for name, p in named if name in measured}
    return SeenDecision(report, updater.engine.rules, sums.batches, weights, rounds, norms)


def _listed(given: Any) -> list[torch.Tensor]:
    if isinstance(given, torch.nn.Module):
        return list(given.parameters())
    return [given] if torch.is_tensor(given) else [p for p in given if torch.is_tensor(p)]
