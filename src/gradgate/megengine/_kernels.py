"""Kernels for MegEngine, whose tensors' memory must never be written.

Two tensors can share a buffer, equal constants do, and ``numpy()`` is cached. So every write makes
a new buffer with the engine's operators, and only the reading is left to the native kernels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import megengine.functional as F
import numpy as np
from megengine import Tensor
from megengine.utils.dlpack import to_dlpack

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.factors import split_for_float32
from gradgate._core.interface import WHOLE, Axes
from gradgate._core.norms import Norms
from gradgate._kernels.choice import choice
from gradgate._kernels.mixed import KernelPart, MixedKernels, PartKernels, grouped
from gradgate._kernels.native import NativeKernels
from gradgate._kernels.portable import PortableKernels, entry
from gradgate.megengine import _private, _xp

CPU_TYPES = {"cpu", "multithread"}


class DeviceBackend(ArrayBackend):
    """Small vectors as tensors on a device, in float32: MegEngine has no float64."""

    def array(self, values: Any, dtype: Any = None) -> Array:
        return _xp.asarray(values, dtype=self.dtype if dtype is None else dtype, device=self.device)

    def fetch(self, arrays: Sequence[Array]) -> list[Any]:
        return [np.asarray(array.numpy()) for array in arrays]


def backend_of(tensor: Tensor) -> DeviceBackend:
    return DeviceBackend(_xp, np.float32, tensor.device.logical_name)


class MegEngineKernels(PortableKernels):
    """Kernels for tensors on one device, in MegEngine's operators. None synchronizes with it."""

    block = 1 << 23  # 32 MiB of float32; large, because each block costs several operator launches

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors, backend_of(tensors[0]))

    def clamp(self, lower: Array, upper: Array) -> None:
        for index, tensor in enumerate(self.tensors):
            wide = self._widen(tensor)
            # F.clip turns NaN into a bound and F.where -0 into 0, so NaN is put back as 0 / 0.
            not_nan = (wide == wide).astype(np.float32).reshape(wide.shape)
            clamped = F.clip(wide, entry(lower, index), entry(upper, index))
            self._store(tensor, clamped * (not_nan / not_nan))

    def count_units(self, axes: Axes) -> int:
        return sum(math.prod(shape) for _, shape, _ in _units(self.tensors, axes))

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        for tensor, shape, unit_slice in _units(self.tensors, axes):
            _multiply(tensor, factors[unit_slice].reshape(shape))
        return _xp.any(factors != 1)

    def _unit_rows(self, axes: Axes) -> Iterator[Any]:
        for tensor, axis in zip(self.tensors, axes, strict=True):
            if axis == WHOLE:
                yield tensor.reshape(1, -1)
            elif axis is not None:
                order = (axis, *(other for other in range(tensor.ndim) if other != axis))
                yield _contiguous(tensor).transpose(order).reshape(tensor.shape[axis], -1)

    def _real_blocks(self, tensor: Any) -> Iterator[Any]:
        yield tensor  # slices are copies in MegEngine, so only a whole tensor can be replaced

    def _widen(self, block: Any) -> Array:
        return block.detach().astype(np.float32)

    def _store(self, block: Any, values: Array) -> None:
        _private.replace(block, values)


class CpuKernels:
    """Kernels for CPU tensors. Norms and factors are NumPy float64, and so cheap to branch on.

    Only the tensors that change are replaced.
    """

    backend = NUMPY

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._cached_reader: PartKernels | None = None

    @property
    def _reader(self) -> PartKernels:
        """Read-only kernels over the tensors' current buffers, which they keep alive."""
        if self._cached_reader is None:
            self._cached_reader = _native_kernels(self._tensors) or _device_kernels(
                self._tensors, NUMPY
            )
        return self._cached_reader

    def __len__(self) -> int:
        return len(self._tensors)

    def measure(self, ord: float) -> Norms:
        return self._reader.measure(ord)

    def scale(self, factors: Array) -> None:
        for index, tensor in enumerate(self._tensors):
            self._scale(tensor, np.asarray(entry(factors, index)))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return self._reader.exceeds(lower, upper)

    def clamp(self, lower: Array, upper: Array) -> None:
        for index, tensor in enumerate(self._tensors):
            low, high = float(entry(lower, index)), float(entry(upper, index))
            if (low, high) != (-math.inf, math.inf):
                self._cached_reader = None
                # The rules clamp only finite tensors, so F.clip has no NaN to lose here.
                _private.replace(tensor, F.clip(tensor.astype(np.float32), low, high))

    def count_units(self, axes: Axes) -> int:
        return self._reader.count_units(axes)

    def measure_units(self, axes: Axes) -> Norms:
        return self._reader.measure_units(axes)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        for tensor, shape, unit_slice in _units(self._tensors, axes):
            self._scale(tensor, factors[unit_slice].reshape(shape))
        return (factors != 1).any()

    def _scale(self, tensor: Tensor, factors: Array) -> None:
        if (factors == 1).all():
            return
        # Drop the reader first, so that each old buffer is freed as soon as it is replaced.
        self._cached_reader = None
        first, second = split_for_float32(NUMPY.xp, factors)
        _multiply(tensor, backend_of(tensor).array(first))
        if (second != 1).any():
            _multiply(tensor, backend_of(tensor).array(second))


def _multiply(tensor: Tensor, factors: Tensor) -> None:
    # On the CPU, MegEngine reads the wrong elements when it multiplies a broadcast tensor by
    # factors along another axis.
    values = _contiguous(tensor) if factors.ndim else tensor
    _private.replace(tensor, values.astype(np.float32) * factors)


def _contiguous(tensor: Tensor) -> Tensor:
    """The tensor in row-major memory, which a broadcast or NHWC tensor is not."""
    return tensor.reshape(-1).reshape(tensor.shape) if tensor.ndim > 1 else tensor


def _units(
    tensors: Sequence[Tensor], axes: Axes
) -> Iterator[tuple[Tensor, tuple[int, ...], slice]]:
    """For each tensor with units: the tensor, the shape for its factors, and their slice."""
    start = 0
    for tensor, axis in zip(tensors, axes, strict=True):
        if axis is not None:
            shape = tuple(n if index == axis else 1 for index, n in enumerate(tensor.shape))
            yield tensor, shape, slice(start, start + math.prod(shape))
            start += math.prod(shape)


def kernels_for(tensors: Sequence[Tensor | None]) -> PartKernels:
    """Kernels that keep norms and factors in NumPy for CPU tensors, and else on the device."""
    present = {i: t for i, t in enumerate(tensors) if t is not None and 0 not in t.shape}
    # A trace records only MegEngine's operators, and would freeze NumPy's results as constants.
    traced = _private.is_tracing()
    parts, backend = [], NUMPY
    for on_cpu, indices in grouped(present, lambda i: not traced and _on_cpu(present[i])).items():
        group = [present[i] for i in indices]
        if on_cpu:
            parts.append(KernelPart(indices, CpuKernels(group)))
        else:
            backend = backend_of(group[0])
            parts.append(KernelPart(indices, _device_kernels(group, backend)))
    return _combine(len(tensors), parts, backend)


def _native_kernels(tensors: Sequence[Tensor]) -> NativeKernels | None:
    if not choice().native:
        return None
    native = NativeKernels([to_dlpack(_contiguous(tensor)) for tensor in tensors])
    _private.wait()
    return None if native.table.rejected else native


def _device_kernels(tensors: Sequence[Tensor], backend: ArrayBackend) -> PartKernels:
    by_device = grouped(range(len(tensors)), lambda i: tensors[i].device.logical_name)
    parts = [
        KernelPart(indices, MegEngineKernels([tensors[i] for i in indices]))
        for indices in by_device.values()
    ]
    return _combine(len(tensors), parts, backend)


def _combine(count: int, parts: Sequence[KernelPart], backend: ArrayBackend) -> PartKernels:
    whole = (
        len(parts) == 1 and len(parts[0].indices) == count and parts[0].kernels.backend == backend
    )
    return parts[0].kernels if whole else MixedKernels(count, parts, backend)


def _on_cpu(tensor: Tensor) -> bool:
    return tensor.device.physical_locator[0] in CPU_TYPES
