"""Kernels for Paddle tensors, and the choice between them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import paddle

from gradgate._core.arrays import Array
from gradgate._core.factors import split_for_float32
from gradgate._core.interface import Axes, units_of
from gradgate._core.norms import Axis, Norms
from gradgate._kernels.choice import choice
from gradgate._kernels.mixed import KernelPart, MixedKernels, PartKernels
from gradgate._kernels.native import NativeKernels
from gradgate._kernels.portable import PortableKernels, entry
from gradgate.paddle._arrays import Operand, current_backend

# Blocks are larger than NumPy's because each one costs several operator launches. A float64
# temporary of this size takes 64 MiB.
_BLOCK_ELEMENTS = 1 << 23


class PaddleKernels(PortableKernels):
    """The portable kernels, for any device and for graphs.

    A slice of a tensor is not a view on every device, so a write computes the whole new tensor. In
    dynamic mode it is copied into the old one; in a graph it takes the old one's place.
    """

    def __init__(self, tensors: Sequence[Operand]) -> None:
        super().__init__(tensors, current_backend())
        self.block = _BLOCK_ELEMENTS if paddle.in_dynamic_mode() else sys.maxsize

    def scale(self, factors: Array) -> None:
        # float32 tensors are multiplied as they are, without a float64 copy.
        first, second = (self.xp.astype(f, "float32") for f in split_for_float32(self.xp, factors))
        for index, tensor in enumerate(self.tensors):
            if tensor.dtype != "float32":
                self._rewrite(tensor, partial(Operand.__mul__, other=entry(factors, index)))
            elif paddle.in_dynamic_mode():
                tensor.tensor.multiply_(entry(first, index).tensor)
                tensor.tensor.multiply_(entry(second, index).tensor)
            else:
                tensor.tensor = (tensor * entry(first, index) * entry(second, index)).tensor

    def exceeds(self, lower: Array, upper: Array) -> Array:
        found = []
        for index, tensor in enumerate(self.tensors):
            low, high = entry(lower, index), entry(upper, index)
            blocks = map(self._widen, self._real_blocks(tensor))
            outside = [self.xp.any((block < low) | (block > high)) for block in blocks]
            found.append(self.xp.any(self.xp.stack(outside)))
        return self.xp.stack(found)

    def clamp(self, lower: Array, upper: Array) -> None:
        def clamped(wide: Array, low: Array, high: Array) -> Array:
            return self.xp.where(wide < low, low, self.xp.where(wide > high, high, wide))

        for i, tensor in enumerate(self.tensors):
            self._rewrite(tensor, partial(clamped, low=entry(lower, i), high=entry(upper, i)))

    def count_units(self, axes: Axes) -> int:
        return sum(count for _, _, count in self._units(axes))

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        start = 0
        for tensor, axis, count in self._units(axes):
            shape = tuple(count if other == axis else 1 for other in range(tensor.ndim))
            unit_factors = self.xp.reshape(factors[start : start + count], shape)
            self._rewrite(tensor, partial(Operand.__mul__, other=unit_factors))
            start += count
        return self.xp.any(factors != 1)

    def _units(self, axes: Axes) -> Iterator[tuple[Operand, int, int]]:
        for tensor, axis in zip(self.tensors, axes, strict=True):
            if axis is not None:
                yield tensor, axis, units_of(tensor.shape, axis)

    def _measure_block(self, block: Any, ord: float, axis: Axis = None) -> Norms:
        wide_enough = self.backend.dtype == "float64" and block.dtype.endswith(
            ("float16", "float32")
        )
        if ord != 2 or not wide_enough:
            return super()._measure_block(block, ord, axis)
        # No sum or square of float32 numbers overflows or underflows in float64.
        wide = self._widen(block)
        scale = self.xp.sqrt(self.xp.sum(wide * wide, axis))
        return Norms(self.xp, scale, self.backend.full(scale.shape, 1.0))

    def _rewrite(self, tensor: Operand, change: Callable[[Array], Array]) -> None:
        parts = [self.xp.astype(change(self._widen(p)), p.dtype) for p in self._reals(tensor)]
        new = parts[0].tensor if len(parts) == 1 else paddle.complex(*(p.tensor for p in parts))
        if paddle.in_dynamic_mode():
            paddle.assign(new, tensor.tensor)
        else:
            tensor.tensor = new


class SparseRowKernels(MixedKernels):
    """Kernels for one sparse gradient: the ``values`` of distinct ``rows``, out of ``height``."""

    def __init__(self, values: PartKernels, rows: Sequence[int], height: int) -> None:
        super().__init__(1, [KernelPart((0,), values)], values.backend)
        self._rows, self._height = tuple(rows), height

    def count_units(self, axes: Axes) -> int:
        return self._height if axes[0] == 0 else super().count_units(axes)

    def measure_units(self, axes: Axes) -> Norms:
        stored = super().measure_units(axes)
        if axes[0] != 0:
            return stored
        positions = {row: 1 + place for place, row in enumerate(self._rows)}
        order = self.backend.array(
            [positions.get(row, 0) for row in range(self._height)], self.xp.int64
        )
        absent = Norms(self.xp, self.backend.full((1,), 0.0), self.backend.full((1,), 1.0))
        both = Norms.concat(self.xp, [absent, stored])
        return Norms(self.xp, self.xp.take(both.scale, order), self.xp.take(both.ratio, order))

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        if axes[0] == 0:
            factors = self.xp.take(factors, self.backend.array(self._rows, self.xp.int64))
        return super().scale_units(axes, factors)


def kernels_for(operands: Sequence[Operand | None]) -> PartKernels:
    """Native kernels if all are on the CPU and without gaps, else Paddle's operators."""
    present = {index: operand for index, operand in enumerate(operands) if operand is not None}
    tensors = [operand.tensor for operand in present.values()]
    if (
        paddle.in_dynamic_mode()
        and choice().native
        and all(t.place.is_cpu_place() for t in tensors)
    ):
        listed = [None if operand is None else operand.tensor for operand in operands]
        native = NativeKernels(listed, tuple({type(tensor) for tensor in tensors}))
        if not native.table.rejected:
            return native
    nonempty = {index: operand for index, operand in present.items() if 0 not in operand.shape}
    kernels = PaddleKernels(list(nonempty.values()))
    if nonempty and len(nonempty) == len(operands):
        return kernels
    return MixedKernels(
        len(operands), [KernelPart(tuple(nonempty), kernels)] if nonempty else [], kernels.backend
    )
