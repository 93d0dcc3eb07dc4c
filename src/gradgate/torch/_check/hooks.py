"""The hooks and interceptions that feed a watcher. None changes what the call does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradgate.torch import _dropins
from gradgate.torch._check import private
from gradgate.torch._check.intercept import intercepted
from gradgate.torch._check.watcher import Watcher


class Hooks:
    """``guard(function, ...)`` runs the checker's own code, and gives None if that fails.

    ``may_stop(optimizer)`` is called before each step, and with None after it. It may raise.
    """

    def __init__(
        self, watcher: Watcher, guard: Callable[..., Any], may_stop: Callable[[Any], None]
    ) -> None:
        self._watcher, self._guard, self._may_stop = (
            watcher,
            torch.compiler.disable(guard),
            may_stop,
        )
        self._in_backward = self._in_clip = False

    def install(self, stack: ExitStack) -> None:
        enter, eager, scaler = stack.enter_context, torch.compiler.disable, torch.amp.GradScaler
        enter(register_optimizer_step_pre_hook(eager(self._before_step)))
        enter(register_optimizer_step_post_hook(eager(self._after_step)))
        enter(intercepted(torch.autograd.backward, self._backward))
        enter(intercepted(scaler.scale, self._scale))
        enter(intercepted(scaler.unscale_, self._unscale))
        enter(intercepted(scaler.step, self._scaler_step))
        enter(intercepted(torch.utils.swap_tensors, self._swap))
        for module in (torch.nn.utils, _dropins):
            for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
                enter(intercepted(getattr(module, name), self._clip))

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensors, Iterator):
            tensors = tuple(tensors)
        listed = tensors if isinstance(tensors, list | tuple) else [tensors]
        roots = [root for root in listed if torch.is_tensor(root)]
        if self._in_backward:
            self._guard(self._watcher.add_leaves, roots)
            return original(tensors, *args, **kwargs)
        reader, failed = self._guard(self._watcher.begin_backward, roots), True
        self._in_backward = True
        try:
            result = original(tensors, *args, **kwargs)
            failed = False
            return result
        finally:
            self._in_backward = False
            self._guard(self._watcher.end_backward, reader, failed)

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
        norm = rest[0] if result is None else result  # clip_grads_with_norm_ is handed it
        self._guard(self._watcher.end_clip, clip, parameters, norm)
        return result

    def _scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self._guard(self._watcher.mark_scaled, scaler, scaled)
        return scaled

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> None:
        if not scaler.is_enabled():
            return original(scaler, optimizer)  # type: ignore[no-any-return]
        self._guard(self._watcher.begin_change)
        original(scaler, optimizer)
        self._guard(self._watcher.end_unscale, optimizer)

    def _scaler_step(
        self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        steps = self._watcher.steps
        result = original(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled() and self._watcher.steps == steps:
            self._guard(self._watcher.skip_step, optimizer)
        return result

    def _swap(self, original: Any, *tensors: Any) -> Any:
        """``Module.to`` may swap tensors, and refuses any to which a slot refers weakly."""
        self._watcher.ledger.forget(tensors)
        return original(*tensors)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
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
        self._guard(self._watcher.end_step, optimizer)
        self._may_stop(None)


def _listed(given: Any) -> list[torch.Tensor]:
    if isinstance(given, torch.nn.Module):
        return list(given.parameters())
    return [given] if torch.is_tensor(given) else [p for p in given if torch.is_tensor(p)]
