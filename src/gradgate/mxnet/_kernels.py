"""Kernels for Gluon's gradients: dense or row-sparse, with a copy on each context."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import mxnet as mx
from mxnet.ndarray import NDArray

from gradgate._core.arrays import NUMPY, Array
from gradgate._core.interface import WHOLE, Axes, units_of
from gradgate._core.norms import Norms
from gradgate._kernels.choice import choice
from gradgate._kernels.mixed import KernelPart, MixedKernels, PartKernels, grouped
from gradgate._kernels.native import NativeKernels
from gradgate._kernels.portable import PortableKernels
from gradgate.mxnet._arrays import backend_on

Copies: TypeAlias = Sequence[NDArray]
"""One tensor, as an ``mx.nd`` array on each of its contexts. An absent one has none."""


def kernels_for(tensors: Sequence[Copies]) -> PartKernels:
    """Kernels that measure each tensor once, and write all of its copies."""

    def kind(index: int) -> tuple[Any, ...]:
        """Dense tensors on the same contexts share a group. Each sparse one gets its own."""
        copies = tensors[index]
        return tuple(copy.context for copy in copies), copies[0].stype != "default" and 1 + index

    parts = []
    present = [index for index, copies in enumerate(tensors) if copies and 0 not in copies[0].shape]
    for (_, sparse), indices in grouped(present, kind).items():
        by_context = zip(*(tensors[index] for index in indices), strict=True)
        per_context = [
            RowSparseKernels(arrays[0]) if sparse else _dense(arrays) for arrays in by_context
        ]
        parts.append(
            KernelPart(
                indices, per_context[0] if len(per_context) == 1 else ReplicatedKernels(per_context)
            )
        )
    if len(parts) == 1 and len(parts[0].indices) == len(tensors):
        return parts[0].kernels
    backends = (part.kernels.backend for part in parts)
    return MixedKernels(
        len(tensors), parts, next((backend for backend in backends if backend is not NUMPY), NUMPY)
    )


def _dense(arrays: Sequence[NDArray]) -> PartKernels:
    """Kernels for dense arrays on one context."""
    if choice().native and arrays[0].context.device_type.startswith("cpu"):
        native = NativeKernels([_capsule(array) for array in arrays])
        if not native.table.rejected:
            return native
    return MXNetKernels(arrays)


def _capsule(array: NDArray) -> Any:
    """Export the array by DLPack, after all queued operators that use it have finished."""
    try:
        return array.to_dlpack_for_write()
    except mx.MXNetError as error:
        if "DNN" not in str(error):
            raise
        # Inference leaves weights in oneDNN's layout, which cannot be exported. The native kernels
        # reject this value, and MXNet's operators are used instead.
        return NotImplemented


class MXNetKernels(PortableKernels):
    """Kernels for dense arrays on one context, in MXNet's operators. None waits for the engine."""

    block = 1 << 23  # 64 MiB of float64; large, because each block costs several operator launches

    def __init__(self, arrays: Sequence[NDArray]) -> None:
        # Flat, because only the slices of an array's first axis are views.
        self._shapes = [array.shape for array in arrays]
        flat = [array.reshape((-1,)).as_np_ndarray() for array in arrays]
        super().__init__(flat, backend_on(arrays[0].context))

    def count_units(self, axes: Axes) -> int:
        return sum(view.shape[1] for view in self._views_3d(axes))

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        start = 0
        for view in self._views_3d(axes):
            unit_factors = factors[start : start + view.shape[1]]
            self._store(view, self._widen(view) * unit_factors.reshape(1, -1, 1))
            start += view.shape[1]
        return self.xp.any(factors != 1)

    def _unit_rows(self, axes: Axes) -> Iterator[Any]:
        return (view.swapaxes(0, 1) for view in self._views_3d(axes))

    def _views_3d(self, axes: Axes) -> Iterator[Array]:
        """Views of three axes, with the units along the middle one."""
        for flat, shape, axis in zip(self.tensors, self._shapes, axes, strict=True):
            if axis is not None:
                lead = (1, 1) if axis == WHOLE else (math.prod(shape[:axis]), shape[axis])
                yield flat.as_nd_ndarray().reshape((*lead, -1)).as_np_ndarray()

    def _store(self, block: Any, values: Array) -> None:
        values.astype(block.dtype, copy=False).copyto(block)


class RowSparseKernels:
    """Kernels for one row-sparse array, which work on a dense copy of its stored rows."""

    def __init__(self, array: NDArray) -> None:
        self._array = array
        self._load()

    def _load(self) -> None:
        self._rows = self._array.data
        # If no rows are stored, the kernels get a single zero that is never written back.
        placeholder = mx.nd.zeros((1,), ctx=self._array.context)
        self._kernels = _dense([self._rows if self._rows.size else placeholder])
        self.backend = self._kernels.backend

    def __len__(self) -> int:
        return 1

    def measure(self, ord: float) -> Norms:
        return self._kernels.measure(ord)

    def scale(self, factors: Array) -> None:
        self._kernels.scale(factors)
        self._save(self._rows)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        found = self._kernels.exceeds(lower, upper)
        return found if self._rows.size else self.backend.full((1,), False, self.backend.xp.bool)

    def clamp(self, lower: Array, upper: Array) -> None:
        self._kernels.clamp(lower, upper)
        self._save(self._rows)

    def count_units(self, axes: Axes) -> int:
        (axis,) = axes
        return units_of(self._array.shape, axis)

    def measure_units(self, axes: Axes) -> Norms:
        # AGC also reads the dense weights, so a dense copy adds only a cost of the same order.
        return _dense([self._array.tostype("default")]).measure_units(axes)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        whole = self._array.tostype("default")
        changed = _dense([whole]).scale_units(axes, factors)
        if self._rows.size:
            self._save(whole.take(self._array.indices))
            self._load()
        return changed

    def _save(self, rows: NDArray) -> None:
        if rows.size:
            array = self._array
            layout = {"shape": array.shape, "ctx": array.context, "dtype": array.dtype}
            mx.nd.sparse.row_sparse_array((rows, array.indices), **layout).copyto(array)


class ReplicatedKernels:
    """The same tensors on several contexts. The first context's are read, and all are written."""

    def __init__(self, per_context: Sequence[PartKernels]) -> None:
        self._per_context = per_context
        self.backend = per_context[0].backend

    def __len__(self) -> int:
        return len(self._per_context[0])

    def measure(self, ord: float) -> Norms:
        return self._per_context[0].measure(ord)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return self._per_context[0].exceeds(lower, upper)

    def count_units(self, axes: Axes) -> int:
        return self._per_context[0].count_units(axes)

    def measure_units(self, axes: Axes) -> Norms:
        return self._per_context[0].measure_units(axes)

    def scale(self, factors: Array) -> None:
        for kernels in self._per_context:
            kernels.scale(kernels.backend.array(factors))

    def clamp(self, lower: Array, upper: Array) -> None:
        for kernels in self._per_context:
            kernels.clamp(kernels.backend.array(lower), kernels.backend.array(upper))

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        for kernels in self._per_context:
            kernels.scale_units(axes, kernels.backend.array(factors))
        return self.backend.xp.any(factors != 1)
