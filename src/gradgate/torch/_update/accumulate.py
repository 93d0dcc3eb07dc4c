"""Where a window's gradients add up: in ``.grad``, or in wider buffers beside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from gradgate._core.arrays import ArrayBackend
from gradgate._core.interface import Gradients
from gradgate._core.pending import Unscale
from gradgate.torch._gradients.aliases import distinct_kernels
from gradgate.torch._gradients.collect import collect
from gradgate.torch._gradients.dtensors import pack, unpack
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch._update.optimizers import Optimizers
from gradgate.torch._update.reduce import Replicas


class Sums:
    def __init__(self, model: torch.nn.Module, optimizers: Optimizers, dtype: Any) -> None:
        if dtype not in (None, torch.float32, torch.float64):
            raise TypeError(
                f"accumulate_dtype must be torch.float32, torch.float64 or None, not {dtype!r}."
            )
        self._model, self._optimizers, self._dtype = model, optimizers, dtype
        self._buffers: dict[torch.Tensor, torch.Tensor] = {}
        self._stale: set[torch.Tensor] = set()
        """Parameters whose gradients are not this window's sums. If one joins, it sits it out."""
        self.widens = any(map(self._widened, optimizers.parameters))
        self.in_place = True
        """Whether each parameter's ``.grad`` was itself among the gradients last collected."""

    def clear(self) -> None:
        for parameter in self._optimizers.parameters:
            if parameter.grad is not None:
                parameter.grad = None
        self._buffers = {}

    def open(self) -> None:
        self.clear()
        self._stale = self._others_with_gradients()

    def absorb(self) -> None:
        """Take in what a backward pass has left."""
        if self._dtype is not None:
            with torch.no_grad():
                for parameter in self._optimizers.parameters:
                    if parameter.grad is not None and self._widened(parameter):
                        self._add(parameter)

    def scale(self, factor: float) -> None:
        if factor != 1:
            kernels = distinct_kernels(self._current())
            with torch.no_grad(), kernels.backend.quiet():
                kernels.scale(kernels.backend.array(factor))
            self._stale |= self._others_with_gradients()

    def collect(self, replicas: Replicas) -> Gradients:
        """The window's gradients, averaged over the ranks."""
        parameters = self._optimizers.parameters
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
            for parameter, new in zip(parameters, grads, strict=True):
                self._keep(parameter, new)
        self.in_place = all(p.grad is g for p, g in zip(parameters, grads, strict=True))
        return gradients

    def unscale(self, factor: torch.Tensor, backend: ArrayBackend) -> Unscale:
        parameters = self._optimizers.parameters
        final = tuple(_most(_grad_dtype(parameter)) for parameter in parameters)
        stored = tuple(_most(self._summing_dtype(p)) for p in parameters) if self._dtype else final
        return Unscale(
            to_backend(backend, factor), backend.constant(stored), backend.constant(final)
        )

    def deliver(self) -> None:
        """Put the buffers into ``.grad``, where optimizers and hooks look."""
        while self._buffers:
            parameter, buffer = self._buffers.popitem()
            parameter.grad = buffer.to(_grad_dtype(parameter))

    def state(self) -> dict[str, Any]:
        """The gradients of the model's other parameters are not saved, which makes them stale."""
        stale = self._stale | self._others_with_gradients()
        rows = zip(
            self._optimizers.names.first, self._optimizers.parameters, self._current(), strict=True
        )
        return {
            "gradients": {name: pack(g) for name, p, g in rows if g is not None and p not in stale},
            "stale": [name for name, p in self._optimizers.by_name().items() if p in stale],
        }

    def restored(self, state: Mapping[str, Any]) -> dict[torch.Tensor, torch.Tensor]:
        named = self._optimizers.by_name()
        return {
            named[name]: unpack(packed, named[name], self._summing_dtype(named[name]))
            for name, packed in state.items()
        }

    def replace(self, sums: Mapping[torch.Tensor, torch.Tensor], stale: Sequence[str]) -> None:
        self.open()
        named = self._optimizers.by_name()
        self._stale.update(named[name] for name in stale if name in named)
        for parameter, total in sums.items():
            self._keep(parameter, total)

    def _others_with_gradients(self) -> set[torch.Tensor]:
        return {other for other in self._optimizers.others if other.grad is not None}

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
        dtype = _grad_dtype(parameter)
        return bool(
            self._dtype and dtype.is_floating_point and dtype.itemsize < self._dtype.itemsize
        )

    def _summing_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return self._dtype if self._widened(parameter) else _grad_dtype(parameter)


def _grad_dtype(parameter: torch.Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


@cache
def _most(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point or dtype.is_complex else torch.inf
