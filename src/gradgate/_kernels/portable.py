"""The kernels in a framework's own operators, for any device and layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.interface import WHOLE, Axes
from gradgate._core.norms import Axis, Norms


def blocks(tensor: Any, max_elements: int) -> Iterator[Any]:
    """Views of at most ``max_elements`` that cover ``tensor``. They depend only on its shape."""
    size = math.prod(tensor.shape)
    if size <= max_elements:
        yield tensor
    elif rows := max_elements // (size // tensor.shape[0]):
        for start in range(0, tensor.shape[0], rows):
            yield tensor[start : start + rows]
    else:
        for row in range(tensor.shape[0]):
            yield from blocks(tensor[row], max_elements)


class PortableKernels:
    """Kernels over array API tensors that are all on one device, and neither empty nor 0-d.

    Arithmetic is in the backend's dtype and goes block by block, which bounds the size of
    temporaries. A framework overrides the private hooks where it differs from the standard, and any
    kernel for which it has something faster.
    """

    block: int = 1 << 16
    """Elements per block. A float64 temporary of this size takes 512 KiB."""

    def __init__(self, tensors: Sequence[Any], backend: ArrayBackend) -> None:
        self.tensors = list(tensors)
        self.backend = backend
        self.xp = backend.xp

    def __len__(self) -> int:
        return len(self.tensors)

    def measure(self, ord: float) -> Norms:
        return Norms.stack(self.xp, [self._measure_tensor(t, ord) for t in self.tensors])

    def scale(self, factors: Array) -> None:
        for index, tensor in enumerate(self.tensors):
            for block in self._real_blocks(tensor):
                self._store(block, self._widen(block) * entry(factors, index))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        xp, found = self.xp, []
        for index, tensor in enumerate(self.tensors):
            ends = [end(block) for block in self._real_blocks(tensor) for end in (xp.min, xp.max)]
            extremes = self._widen(xp.stack(ends))
            outside = (extremes < entry(lower, index)) | (extremes > entry(upper, index))
            found.append(xp.any(outside))
        return xp.stack(found)

    def clamp(self, lower: Array, upper: Array) -> None:
        for index, tensor in enumerate(self.tensors):
            low, high = entry(lower, index), entry(upper, index)
            for block in self._real_blocks(tensor):
                wide = self._widen(block)
                self._store(
                    block, self.xp.where(wide < low, low, self.xp.where(wide > high, high, wide))
                )

    def count_units(self, axes: Axes) -> int:
        return sum(rows.shape[0] for rows in self._unit_rows(axes))

    def measure_units(self, axes: Axes) -> Norms:
        parts = [Norms(self.xp, self.backend.full((0,), 0.0), self.backend.full((0,), 1.0))]
        for rows in self._unit_rows(axes):
            if rows.shape[0] == 1:
                parts.append(Norms.stack(self.xp, [self._measure_tensor(rows, 2)]))
            else:
                parts.append(self._measure_block(rows, 2, tuple(range(1, rows.ndim))))
        return Norms.concat(self.xp, parts)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        start = 0
        for rows in self._unit_rows(axes):
            unit_factors = factors[start : start + rows.shape[0]]
            start += rows.shape[0]
            for block in self._real_blocks(rows) if rows.shape[0] == 1 else self._reals(rows):
                broadcast_factors = self.xp.reshape(unit_factors, (-1,) + (1,) * (block.ndim - 1))
                self._store(block, self._widen(block) * broadcast_factors)
        return self.xp.any(factors != 1)

    def _measure_tensor(self, tensor: Any, ord: float) -> Norms:
        parts = [self._measure_block(block, ord) for block in blocks(tensor, self.block)]
        return parts[0] if len(parts) == 1 else Norms.stack(self.xp, parts).joint(ord)

    def _measure_block(self, block: Any, ord: float, axis: Axis = None) -> Norms:
        magnitudes = [self.xp.abs(self._widen(part)) for part in self._reals(block)]
        if len(magnitudes) == 1:
            return Norms.of(self.xp, magnitudes[0], ord, axis)
        # A complex modulus is the 2-norm of two parts, so it needs the same guard against overflow.
        return Norms.of(self.xp, self.xp.stack(magnitudes), 2, 0).joint(ord, axis)

    def _unit_rows(self, axes: Axes) -> Iterator[Any]:
        """Views with one unit per row. Each has as many rows as fit a block, and at least one."""
        for tensor, axis in zip(self.tensors, axes, strict=True):
            if axis is None:
                continue
            units = tensor[None] if axis == WHOLE else self.xp.moveaxis(tensor, axis, 0)[..., None]
            step = max(1, self.block // math.prod(units.shape[1:]))
            for start in range(0, units.shape[0], step):
                yield units[start : start + step]

    def _real_blocks(self, tensor: Any) -> Iterator[Any]:
        for block in blocks(tensor, self.block):
            yield from self._reals(block)

    def _reals(self, block: Any) -> tuple[Any, ...]:
        """Views of the real and the imaginary part, or the block itself if it is real."""
        is_complex = "complex" in str(block.dtype)
        return (self.xp.real(block), self.xp.imag(block)) if is_complex else (block,)

    def _widen(self, block: Any) -> Array:
        return self.xp.astype(block, self.backend.dtype, copy=False)

    def _store(self, block: Any, values: Array) -> None:
        block[...] = values


def entry(values: Array, index: int) -> Array:
    """One tensor's entry of an argument that is a vector, or the same for all."""
    return values[index] if getattr(values, "ndim", 0) else values
