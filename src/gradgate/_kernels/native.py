"""The C++ kernels, for dense tensors in CPU memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gradgate._core.arrays import NUMPY, Array
from gradgate._core.interface import Axes
from gradgate._core.norms import HostNorms, Norms
from gradgate._kernels.choice import choice, default_threads


@cache
def _table_type() -> Any:
    from gradgate._kernels._native import Table

    return Table


class NativeKernels:
    """Kernels over a list of None, DLPack capsules and objects of exactly the given ``types``.

    A tensor that the C++ code does not support (another device or dtype, or a layout with gaps) is
    listed in ``table.rejected`` and counts as empty. To run on the framework's OpenMP threads, pass
    the address of ``GOMP_parallel`` in its OpenMP runtime as ``openmp``.
    """

    backend = NUMPY

    def __init__(
        self,
        tensors: Sequence[Any],
        types: tuple[type, ...] = (),
        *,
        threads: int | None = None,
        openmp: int = 0,
        isa: str = "",
    ) -> None:
        self._count = len(tensors)
        threads = threads or default_threads()
        self.table = _table_type()(tensors, types, isa or choice().isa, threads, openmp)

    def __len__(self) -> int:
        return self._count

    def disjoint(self) -> bool:
        """Whether no two tensors share memory."""
        return bool(self.table.disjoint())

    def measure(self, ord: float) -> Norms:
        norms = HostNorms(np.empty(self._count), np.empty(self._count))
        self.table.measure(ord, norms.scale, norms.ratio)
        return norms

    def joint(self, ord: float) -> Norms:
        """``measure(ord).joint(ord)`` in one native call, which is faster for small tensors."""
        return Norms(NUMPY.xp, *map(np.float64, self.table.joint(ord)))

    def scale(self, factors: Array) -> None:
        if not getattr(factors, "ndim", 0):
            if (factor := float(factors)) != 1:
                self.table.scale_all(factor)
                self._wrote(None)
            return
        factors = self._vector(factors)
        if (changing := factors != 1).any():
            self.table.scale(factors)
            self._wrote(changing)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        result = np.empty(self._count, bool)
        self.table.exceeds(self._vector(lower), self._vector(upper), result)
        return result

    def clamp(self, lower: Array, upper: Array) -> None:
        lower, upper = self._vector(lower), self._vector(upper)
        self.table.clamp(lower, upper)
        self._wrote((lower > -np.inf) | (upper < np.inf))

    def count_units(self, axes: Axes) -> int:
        return int(self.table.count_units(axes))

    def measure_units(self, axes: Axes) -> Norms:
        count = self.count_units(axes)
        norms = Norms(NUMPY.xp, np.empty(count), np.empty(count))
        self.table.measure_units(axes, norms.scale, norms.ratio)
        return norms

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        if changed := (factors != 1).any():
            self.table.scale_units(axes, np.ascontiguousarray(factors))
            self._wrote(np.array([axis is not None for axis in axes]))
        return changed

    def _vector(self, values: Array) -> Array:
        vector = np.empty(self._count)
        vector[:] = values
        return vector

    def _wrote(self, which: Array | None) -> None:
        """A hook that tells a subclass which tensors were modified. None means all."""
