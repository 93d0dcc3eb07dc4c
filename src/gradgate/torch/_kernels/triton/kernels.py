"""The Triton kernels behind the kernel interface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch

from gradgate._core.arrays import Array
from gradgate._core.interface import Axes
from gradgate._core.norms import Norms
from gradgate._kernels.mixed import PartKernels
from gradgate.torch._kernels.grouping import portable_kernels
from gradgate.torch._kernels.memory import Tensors, dense_addresses, ranges_disjoint
from gradgate.torch._kernels.norms import PlainNorms
from gradgate.torch._kernels.triton import passes
from gradgate.torch._kernels.triton.table import DEVICE_TYPE, DTYPES, THREADS, Table, launch

BLOCK = 16 * THREADS  # elements: each thread takes two 16-byte loads of a 16-bit tensor
_TERMS = {1: "sizes", 2: "squares", math.inf: "peak"}


def addresses_of(tensors: Sequence[torch.Tensor]) -> list[int] | None:
    """Where the tensors are, or None unless all are plain, dense and on one device of Triton's."""
    if tensors[0].device.type != DEVICE_TYPE or (addresses := dense_addresses(tensors)) is None:
        return None
    if 0 in addresses and any(t.numel() and not t.data_ptr() for t in tensors):
        return None
    return addresses


def apart(tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> bool:
    """Whether no two of these dense tensors share memory."""
    return ranges_disjoint(tuple(addresses), tuple(map(attrgetter("nbytes"), tensors)))


def join_chunks(table: Table, partials: torch.Tensor, term: str) -> torch.Tensor:
    """Each tensor's result, from those of its chunks."""
    device = table.backend.device
    results = torch.empty(table.count, dtype=torch.float64, device=device)
    arguments = table.words(), table.count, partials, partials.stride(0), results
    launch(passes.reduce_tensors, device, table.count, *arguments, TERM=term, BLOCK=THREADS)
    return results


class TritonKernels:
    """Dense tensors of 16 or 32 bits on one device. Each pass is one launch for each dtype.

    Units, and norms of orders other than 1, 2 and inf, are left to the portable kernels.
    """

    def __init__(
        self,
        tensors: Tensors,
        present: list[torch.Tensor],
        dtypes: list[torch.dtype],
        addresses: list[int],
    ) -> None:
        self._tensors, self._present = list(tensors), present
        columns: Sequence[list[Any]] = list(map(torch.Tensor.numel, present)), dtypes, addresses
        if len(present) < len(tensors):
            columns = [_with_gaps(column, tensors) for column in columns]
        self._addresses = addresses
        self._table = Table(present[0].device, *columns)
        self.backend = self._table.backend

    @classmethod
    def of(cls, tensors: Tensors) -> TritonKernels | None:
        """The kernels, if they can take all of ``tensors``."""
        present = [tensor for tensor in tensors if tensor is not None]
        if not present or (addresses := addresses_of(present)) is None:
            return None
        dtypes = list(map(attrgetter("dtype"), present))
        if not set(dtypes).issubset(DTYPES):
            return None
        return cls(tensors, present, dtypes, addresses)

    def __len__(self) -> int:
        return len(self._tensors)

    def disjoint(self) -> bool:
        return apart(self._present, self._addresses)

    def measure(self, ord: float) -> Norms:
        if ord not in _TERMS:
            return self._portable.measure(ord)
        return PlainNorms(self._reduce(_TERMS[ord]))

    def scale(self, factors: Array) -> None:
        self._write(passes.scale, *self._entries(factors))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return self._reduce("outside", *self._entries(lower, upper)) > 0

    def clamp(self, lower: Array, upper: Array) -> None:
        self._write(passes.clamp, *self._entries(lower, upper))

    def count_units(self, axes: Axes) -> int:
        return self._portable.count_units(axes)

    def measure_units(self, axes: Axes) -> Norms:
        return self._portable.measure_units(axes)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        return self._portable.scale_units(axes, factors)

    @cached_property
    def _portable(self) -> PartKernels:
        return portable_kernels(self._tensors)

    def _reduce(self, term: str, *bounds: Any) -> torch.Tensor:
        partials = self._table.partials(1)
        self._run(passes.reduce_chunks, partials, *bounds or (None, None, 0), TERM=term)
        return join_chunks(self._table, partials, term)

    def _write(self, kernel: Any, *arguments: Any) -> None:
        self._run(kernel, *arguments)
        # Only the device knows whether anything changed, so autograd must take it that all did.
        torch.autograd.graph.increment_version(self._present)

    def _run(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        for dtype in self._table.plan.launches:
            self._table.run(
                kernel, dtype, *arguments, **constants, DTYPE=DTYPES[dtype], BLOCK=BLOCK
            )

    def _entries(self, *arguments: Array) -> tuple[Any, ...]:
        """Arguments as float64 tensors, and their stride: 0 if they are the same for all."""
        backend = self.backend
        tensors = [
            backend.full((), a) if isinstance(a, float) else backend.array(a) for a in arguments
        ]
        if all(values.numel() == 1 for values in tensors):
            return *tensors, 0
        return *(values.expand(len(self)).contiguous() for values in tensors), 1


def _with_gaps(column: list[Any], tensors: Tensors) -> list[Any]:
    """A column with a 0 for each absent tensor."""
    entries = iter(column)
    return [0 if tensor is None else next(entries) for tensor in tensors]
