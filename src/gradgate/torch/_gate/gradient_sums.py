"""Where a window's gradients add up: in ``.grad``, or in wider buffers beside it."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from gradgate._core import schema
from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.errors import listing
from gradgate._core.pending import Unscale
from gradgate.torch._gradients.aliases import copy_borrowed, distinct_kernels
from gradgate.torch._gradients.dtensors import pack, unpack
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._guards.gradients import GradientMonitor
from gradgate.torch._private import declared_grad_dtype

_grad = operator.attrgetter("grad")

LONG_WINDOW = 16
"""After so many passes, 16-bit gradients add up in float32. In bfloat16, a sum of so many equal
gradients is off by up to 1%, and one of 256 stops growing."""


class GradientSums:
    """Holds the sums of a window's gradients on this rank.

    With a ``dtype``, narrower gradients have a buffer until the step. The buffers of a long window
    are this rank's own affair: they are rounded into ``.grad`` before anything is communicated.
    """

    def __init__(self, parameters: ParameterSet, dtype: Any) -> None:
        self.parameters, self._dtype = parameters, dtype
        self.monitor = GradientMonitor(parameters)
        self._buffers: dict[torch.Tensor, torch.Tensor] = {}
        self._stale: set[torch.Tensor] = set()
        """Parameters outside the optimizers whose ``.grad`` is not this window's sum. One that is
        added to an optimizer in mid-window is left out of that window's update."""
        self._without_gradient: list[torch.Tensor] = []
        self._listed: list[torch.Tensor] | None = None
        self._known = parameters.tensors, parameters.others
        self._read_dtypes()
        self.widens = any(map(self._widened, parameters.tensors))

    def clear(self) -> None:
        for parameter in self.parameters.tensors:
            if parameter.grad is not None:
                parameter.grad = None
        self._buffers = {}
        self.monitor.remember_cleared()

    def start(self) -> None:
        """Begin a window with no sums, or begin the same window again."""
        self.clear()
        self._stale, self._listed = self._others_with_gradients(), None
        self._known = self.parameters.tensors, self.parameters.others
        if self._dtypes_of is not self.parameters.tensors or self._dtypes != self._current_dtypes():
            self._read_dtypes()

    def note_joined(self) -> None:
        """A gradient from outside the model that joins in mid-window may hold any older sums."""
        tensors, others = self._known
        if tensors is not self.parameters.tensors:
            known = set(map(id, tensors + others))
            joined = [p for p in self.parameters.tensors if id(p) not in known]
            self._stale.update(p for p in joined if p.grad is not None)
            self._known = self.parameters.tensors, self.parameters.others
            self._read_dtypes()

    def _current_dtypes(self) -> list[torch.dtype | None]:
        return list(map(declared_grad_dtype, self.parameters.tensors))

    def _read_dtypes(self) -> None:
        tensors = self._dtypes_of = self.parameters.tensors
        self._dtypes = self._current_dtypes()
        final, stored = list(map(_grad_dtype, tensors)), list(map(self.summing_dtype, tensors))
        self.has_float16, self.sums_in_float16 = torch.float16 in final, torch.float16 in stored
        self._limits = tuple(map(_max_value, stored)), tuple(map(_max_value, final))
        self._narrows = stored != final
        self._has_16_bits = any(dtype.itemsize < 4 for dtype in final)

    def separate_new_gradients(self) -> None:
        """Autograd adopts the buffer that it is given. The next pass would add twice to one that
        two parameters have, and would overwrite one that belongs to a CUDA graph."""
        if self._listed is not (tensors := self.parameters.tensors):
            self._listed = tensors
            self._without_gradient = tensors + [
                p for p in self.parameters.others if p.requires_grad
            ]
        before = self._without_gradient
        self._without_gradient = [p for p in before if p.grad is None]
        if len(before) > len(self._without_gradient):
            new = [p for p in before if p.grad is not None]
            if not self.monitor.moved_in_forward:  # the wrapper's own buffers are meant to be kept
                copy_borrowed(new)
            if len(new) > 1:
                distinct_kernels([p.grad for p in new], new)

    def absorb(self, is_long: bool = False) -> None:
        """Move what a backward pass has left into the buffers, where there are to be any."""
        if self._dtype is not None or self._buffers or (is_long and self._has_16_bits):
            with torch.no_grad():
                for p in self.parameters.tensors:
                    is_narrow = is_long and p.grad is not None and p.grad.itemsize < 4
                    if is_narrow or (
                        p.grad is not None and (self._widened(p) or p in self._buffers)
                    ):
                        self._add(p)

    def after_pass(self) -> None:
        """In a long window ``.grad`` stays until the next pass, for hooks and masks."""
        if self._dtype is not None:
            self.absorb()

    def round_long_sums(self) -> None:
        if self._buffers and self._dtype is None:
            self.absorb()
            self.deliver()

    def scale(self, factor: float) -> None:
        if factor != 1:
            self.absorb()
            kernels = distinct_kernels(self._current())
            with torch.no_grad(), kernels.backend.quiet():
                kernels.scale(kernels.backend.array(factor))
            self._stale |= self._others_with_gradients()

    def current(self) -> list[torch.Tensor | None]:
        """Each parameter's sum over the window."""
        self.note_joined()
        for parameter in self._stale.intersection(self.parameters.tensors) if self._stale else ():
            parameter.grad = None
            self._buffers.pop(parameter, None)
        self.absorb()
        self.round_long_sums()
        return self._current()

    def keep(self, sums: Sequence[torch.Tensor | None]) -> bool:
        """Take over any sums that were replaced. Says whether each is its parameter's ``.grad``."""
        parameters = self.parameters.tensors
        if all(map(operator.is_, map(_grad, parameters), sums)):
            return True
        for parameter, total in zip(parameters, sums, strict=True):
            self._keep(parameter, total)
        return all(map(operator.is_, map(_grad, parameters), sums))

    def unscale(self, factor: Array, backend: ArrayBackend) -> Unscale | None:
        """None if the sums are the mean already, as under ``train`` with no scaler."""
        if backend is NUMPY and factor == 1 and not self._narrows:
            return None
        return Unscale(factor, *map(backend.constant, self._limits))

    def deliver(self) -> None:
        """Put the buffers into ``.grad``, where optimizers and hooks look."""
        for parameter in list(self._buffers):
            parameter.grad = self._buffers[parameter].to(_grad_dtype(parameter))
            del self._buffers[parameter]

    def packed(self) -> tuple[dict[str, Any], list[str]]:
        """A copy of the sums, and the stale parameters: the model's others are not saved."""
        self.note_joined()
        if self._buffers:
            self.absorb()
            self.monitor.remember()
        stale, parameters = self._stale | self._others_with_gradients(), self.parameters
        rows = zip(parameters.names.first, parameters.tensors, self._current(), strict=True)
        return (
            {name: pack(g) for name, p, g in rows if g is not None and p not in stale},
            [name for name, p in parameters.by_name().items() if p in stale],
        )

    def unpacked(self, packed: Mapping[str, Any]) -> dict[torch.Tensor, torch.Tensor]:
        named = self.parameters.by_name()
        if unknown := [name for name in packed if name not in named]:
            raise schema.damaged(f"its window has gradients for {listing(unknown)}")
        return {
            named[name]: unpack(values, named[name], self._loaded_dtype(named[name], values))
            for name, values in packed.items()
        }

    def replace(self, sums: Mapping[torch.Tensor, torch.Tensor], stale: Sequence[str]) -> None:
        self.start()
        named = self.parameters.by_name()
        self._stale.update(named[name] for name in stale if name in named)
        for parameter, total in sums.items():
            self._keep(parameter, total)
        self.monitor.remember()

    def _loaded_dtype(self, parameter: torch.Tensor, packed: Mapping[str, Any]) -> torch.dtype:
        dtype = self.summing_dtype(parameter)
        return torch.float32 if dtype.itemsize < 4 <= packed["values"].itemsize else dtype

    def _others_with_gradients(self) -> set[torch.Tensor]:
        return {other for other in self.parameters.others if other.grad is not None}

    def _current(self) -> list[torch.Tensor | None]:
        if not self._buffers:
            return [parameter.grad for parameter in self.parameters.tensors]
        return [self._buffers.get(p, p.grad) for p in self.parameters.tensors]

    def _keep(self, parameter: torch.Tensor, total: torch.Tensor | None) -> None:
        if total is None or total is parameter.grad:
            return
        if self._widened(parameter) or total.itemsize > _grad_dtype(parameter).itemsize:
            self._buffers[parameter] = total
        else:
            parameter.grad = total

    def _add(self, parameter: torch.Tensor) -> None:
        grad, parameter.grad, self._listed = parameter.grad, None, None
        assert grad is not None
        buffer, dtype = self._buffers.get(parameter), self._dtype or torch.float32
        if buffer is None:
            self._buffers[parameter] = grad.to(dtype)
        elif buffer.is_sparse or grad.is_sparse:
            dense_first = sorted([buffer, grad.to(dtype)], key=lambda t: t.is_sparse)
            self._buffers[parameter] = torch.add(*dense_first)
        else:
            buffer.add_(grad)

    def _widened(self, parameter: torch.Tensor) -> bool:
        dtype = _grad_dtype(parameter)
        return bool(
            self._dtype and dtype.is_floating_point and dtype.itemsize < self._dtype.itemsize
        )

    def summing_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return self._dtype if self._widened(parameter) else _grad_dtype(parameter)


def _grad_dtype(parameter: torch.Tensor) -> torch.dtype:
    return declared_grad_dtype(parameter) or parameter.dtype


@cache
def _max_value(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point or dtype.is_complex else torch.inf
