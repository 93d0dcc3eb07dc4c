"""Where a window's gradients add up: in ``.grad``, or in wider buffers beside it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from gradgate._errors import warn
from gradgate._flow import Unscale
from gradgate._interface import Gradients
from gradgate._space import Space
from gradgate.torch._aliases import distinct_kernels
from gradgate.torch._gate.optimizers import Optimizers
from gradgate.torch._gate.replicas import Replicas
from gradgate.torch._gradients import collect
from gradgate.torch._sharding import pack, unpack
from gradgate.torch._space import into


class Sums:
    def __init__(self, model: torch.nn.Module, optimizers: Optimizers, dtype: Any) -> None:
        if dtype not in (None, torch.float32, torch.float64):
            raise TypeError(
                f"accumulate_dtype must be torch.float32, torch.float64 or None, not {dtype!r}."
            )
        self._model, self._optimizers, self._dtype = model, optimizers, dtype
        self._buffers: dict[torch.Tensor, torch.Tensor] = {}
        self._stale: set[torch.Tensor] = set()
        self._watched: tuple[torch.Tensor, torch.Tensor | None, int] | None = None
        self._aliased: bool | None = None
        """Whether gradients have been seen to share memory; None until a window has had any."""
        self.widens = any(map(self._widened, optimizers.parameters))
        self.in_place = True
        """Whether each parameter's ``.grad`` was itself among the gradients last collected."""

    def clear(self) -> None:
        for parameter in self._optimizers.parameters:
            if parameter.grad is not None:
                parameter.grad = None
        self._buffers, self._watched = {}, None
        if self._stale:
            self._stale.difference_update(self._optimizers.parameters)

    def absorb(self) -> None:
        """Take in what a backward pass has left."""
        if self._dtype is not None:
            with torch.no_grad():
                for parameter in self._optimizers.parameters:
                    if parameter.grad is not None and self._widened(parameter):
                        self._add(parameter)
        if self._aliased is not False:
            # Autograd can give two parameters one buffer, and would add the next batch to it twice.
            # That comes of the graph's shape, so after one window look only if it has been seen.
            parameters = self._optimizers.parameters
            before = [parameter.grad for parameter in parameters]
            with torch.no_grad():
                distinct_kernels(list(before), parameters)
            if any(p.grad is not g for p, g in zip(parameters, before, strict=True)):
                self._aliased = True

    def scale(self, factor: float) -> None:
        if factor != 1:
            kernels = distinct_kernels(self._current())
            with torch.no_grad(), kernels.space.quiet():
                kernels.scale(kernels.space.array(factor))

    def watch(self) -> None:
        """Remember one gradient. Whatever spoils a window between its batches touches them all."""
        parameters = self._optimizers.parameters
        parameter = next((p for p in parameters if p.grad is not None), parameters[0])
        grad = parameter.grad
        self._watched = parameter, grad, 0 if grad is None else grad._version

    def check_untouched(self) -> None:
        if self._watched is None:
            return
        (parameter, grad, version), self._watched = self._watched, None
        if parameter.grad is not grad or (grad is not None and grad._version != version):
            warn(
                "The gradients changed between two micro-batches of a window, so the update will "
                "not be their mean. Remove zero_grad() and any clipping from the loop, and keep "
                "other losses away from these parameters with backward(..., inputs=...)."
            )

    def collect(self, replicas: Replicas) -> Gradients:
        """The window's gradients, averaged over the ranks."""
        parameters = self._optimizers.parameters
        # One that joined an optimizer in mid-window, with earlier windows' gradients, sits it out.
        for parameter in self._stale.intersection(parameters) if self._stale else ():
            parameter.grad = None
            self._buffers.pop(parameter, None)
        self.absorb()
        sums = replicas.average(parameters, self._current(), self._summing_dtype)
        for parameter, total in zip(parameters, sums, strict=True):
            self._keep(parameter, total)
        grads = list(sums)
        gradients = collect(parameters, grads, self._model)
        if any(new is not old for new, old in zip(grads, sums, strict=True)):
            self._aliased = True
            for parameter, new in zip(parameters, grads, strict=True):
                self._keep(parameter, new)
        elif self._aliased is None and any(total is not None for total in sums):
            self._aliased = False
        self.in_place = all(p.grad is g for p, g in zip(parameters, grads, strict=True))
        return gradients

    def unscale(self, factor: torch.Tensor, space: Space) -> Unscale:
        parameters = self._optimizers.parameters
        final = tuple(_most(parameter.dtype) for parameter in parameters)
        stored = tuple(_most(self._summing_dtype(p)) for p in parameters) if self._dtype else final
        return Unscale(into(space, factor), space.constant(stored), space.constant(final))

    def deliver(self) -> None:
        """Put the buffers into ``.grad``, where optimizers and hooks look."""
        while self._buffers:
            parameter, buffer = self._buffers.popitem()
            parameter.grad = buffer.to(parameter.dtype)
        self._stale = {other for other in self._optimizers.others if other.grad is not None}

    def state(self) -> dict[str, Any]:
        pairs = zip(self._optimizers.names.first, self._current(), strict=True)
        return {name: pack(total) for name, total in pairs if total is not None}

    def restored(self, state: Mapping[str, Any]) -> dict[torch.Tensor, torch.Tensor]:
        named = dict(zip(self._optimizers.names.first, self._optimizers.parameters, strict=True))
        return {
            named[name]: unpack(packed, named[name], self._summing_dtype(named[name]))
            for name, packed in state.items()
        }

    def replace(self, sums: Mapping[torch.Tensor, torch.Tensor]) -> None:
        self.clear()
        for parameter, total in sums.items():
            self._keep(parameter, total)

    def _current(self) -> list[torch.Tensor | None]:
        if not self._buffers:
            return [parameter.grad for parameter in self._optimizers.parameters]
        return [self._buffers.get(p, p.grad) for p in self._optimizers.parameters]

    def _keep(self, parameter: torch.Tensor, total: torch.Tensor | None) -> None:
        if total is None or total is parameter.grad:
            return
        if self._widened(parameter):
            self._buffers[parameter] = total
        else:
            parameter.grad = total

    def _add(self, parameter: torch.Tensor) -> None:
        grad, parameter.grad = parameter.grad, None
        assert grad is not None
        buffer = self._buffers.get(parameter)
        if buffer is None:
            self._buffers[parameter] = grad.to(self._dtype)
        elif buffer.is_sparse or grad.is_sparse:
            dense_first = sorted([buffer, grad.to(self._dtype)], key=lambda t: t.is_sparse)
            self._buffers[parameter] = torch.add(*dense_first)
        else:
            buffer.add_(grad)

    def _widened(self, parameter: torch.Tensor) -> bool:
        dtype = parameter.dtype
        return bool(
            self._dtype and dtype.is_floating_point and dtype.itemsize < self._dtype.itemsize
        )

    def _summing_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return self._dtype if self._widened(parameter) else parameter.dtype


@cache
def _most(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point or dtype.is_complex else torch.inf
