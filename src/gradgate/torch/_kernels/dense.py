"""The usual case on an accelerator: plain, dense gradients of at most 32 bits on one device.

Their norms and a common factor take a fixed number of multi-tensor operators. The plan follows from
the dtypes alone, so it is cached, and holds no tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from gradgate._core.arrays import Array
from gradgate._core.interface import Axes
from gradgate._core.norms import Norms
from gradgate._kernels.mixed import KernelPart, MixedKernels, PartKernels, grouped
from gradgate.torch._kernels import foreach, portable
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.memory import Tensors, dense_addresses, ranges_disjoint
from gradgate.torch._kernels.norms import PlainNorms
from gradgate.torch._kernels.stacked import StackedKernels

_DTYPE, _BYTES = attrgetter("dtype"), attrgetter("nbytes")


class _Grouping(NamedTuple):
    """How a list of tensors falls into groups of one dtype."""

    groups: list[tuple[int, ...]]
    places: list[int]
    """Each tensor's place in the groups end to end, or the one after those if it is absent."""


@lru_cache(maxsize=64)
def _plan(dtypes: tuple[torch.dtype | None, ...]) -> _Grouping | None:
    groups = grouped(range(len(dtypes)), dtypes.__getitem__)
    if not all(dtype is None or portable.is_narrow(dtype) for dtype in groups):
        return None
    absent = groups.pop(None, ())
    places = {index: place for place, index in enumerate(sum(groups.values(), ()))}
    places.update(dict.fromkeys(absent, len(places)))
    return _Grouping(list(groups.values()), [places[index] for index in range(len(dtypes))])


class DenseKernels:
    """Multi-tensor operators for a norm and a common factor; ``StackedKernels`` for the rest."""

    def __init__(
        self,
        tensors: Sequence[Any],
        plan: _Grouping,
        addresses: tuple[int, ...],
        sizes: tuple[int, ...],
    ) -> None:
        self._plan, self._addresses, self._sizes = plan, addresses, sizes
        self._uniform = len(plan.groups[0]) == len(tensors)
        self._groups = [
            list(tensors if self._uniform else map(tensors.__getitem__, group))
            for group in plan.groups
        ]
        self.backend = backend_on(self._groups[0][0].device)

    @classmethod
    def of(cls, tensors: Tensors) -> DenseKernels | None:
        """The kernels, if they can take all of ``tensors``."""
        present = [tensor for tensor in tensors if tensor is not None]
        if not present or (device := present[0].device).type not in portable.CONVERTS_ON_LOAD:
            return None
        if backend_on(device).dtype != torch.float64 or not (addresses := dense_addresses(present)):
            return None
        sizes = tuple(map(_BYTES, present))
        if len(present) == len(tensors) and 0 not in sizes:
            dtypes = tuple(map(_DTYPE, present))
        else:
            dtypes = tuple([t.dtype if t is not None and t.numel() else None for t in tensors])
        plan = _plan(dtypes)
        return cls(tensors, plan, tuple(addresses), sizes) if plan and plan.groups else None

    def for_alike(self) -> Callable[[Tensors], DenseKernels]:
        """Makes the kernels of tensors that are known to differ from these only in address."""
        plan, sizes = self._plan, self._sizes

        def make(tensors: Tensors) -> DenseKernels:
            addresses = tuple(map(torch.Tensor.data_ptr, [t for t in tensors if t is not None]))
            return DenseKernels(tensors, plan, addresses, sizes)

        return make

    def __len__(self) -> int:
        return len(self._plan.places)

    def disjoint(self) -> bool:
        if self.backend.device.type == "meta":  # which has no addresses
            return len(set(map(id, chain(*self._groups)))) == sum(map(len, self._groups))
        return ranges_disjoint(self._addresses, self._sizes)

    def measure(self, ord: float) -> Norms:
        if ord not in foreach.ORDERS:
            return self.by_dtype.measure(ord)
        norms: list[torch.Tensor] = []
        for group in self._groups:
            norms += foreach.norms(group, ord)
        if not self._uniform:
            norms.append(self.backend.full((), 0.0))
            norms = list(map(norms.__getitem__, self._plan.places))
        return PlainNorms(torch.stack(norms))

    def scale(self, factors: Array) -> None:
        if factors.ndim:
            self.by_dtype.scale(factors)
            return
        for group in self._groups:
            foreach.multiply(group, factors)

    def scale_by_floats(self, factors: float | list[float]) -> None:
        for indices, group in zip(self._plan.groups, self._groups, strict=True):
            foreach.multiply_by_floats(group, _entries(factors, indices), not group[0].is_cpu)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return self.by_dtype.exceeds(lower, upper)

    def clamp(self, lower: Array, upper: Array) -> None:
        if isinstance(lower, float):
            self.clamp_to_floats(lower, upper)
        else:
            self.by_dtype.clamp(lower, upper)

    def clamp_to_floats(self, lower: float | list[float], upper: float | list[float]) -> None:
        for indices, group in zip(self._plan.groups, self._groups, strict=True):
            foreach.clamp_to_floats(group, _entries(lower, indices), _entries(upper, indices))

    def count_units(self, axes: Axes) -> int:
        return self.by_dtype.count_units(axes)

    def measure_units(self, axes: Axes) -> Norms:
        return self.by_dtype.measure_units(axes)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        return self.by_dtype.scale_units(axes, factors)

    @cached_property
    def by_dtype(self) -> PartKernels:
        kernels = [StackedKernels(group, dense=True) for group in self._groups]
        if self._uniform:
            return kernels[0]
        return MixedKernels(
            len(self), list(map(KernelPart, self._plan.groups, kernels)), self.backend
        )


def _entries(values: float | list[float], indices: Sequence[int]) -> float | list[float]:
    return values if isinstance(values, float) else list(map(values.__getitem__, indices))
