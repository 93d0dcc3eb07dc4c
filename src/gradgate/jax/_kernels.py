"""The kernels for JAX's immutable arrays: a write makes new arrays, and XLA fuses the steps.

Three limits shape this code. Without x64 there is no float64 to sum in. XLA on the CPU flushes
subnormal numbers to 0. And XLA may divide by multiplying with the reciprocal, which for the largest
floats is subnormal.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradgate._core.arrays import Array
from gradgate._core.interface import Axes, units_of
from gradgate._core.norms import Axis, Norms
from gradgate._kernels.mixed import grouped
from gradgate._kernels.portable import entry
from gradgate.jax._arrays import XP, current_backend
from gradgate.jax._mesh import Shards, replicated


class JaxKernels:
    """Kernels over a list of JAX arrays. ``result`` returns the arrays with all writes applied."""

    def __init__(self, arrays: Sequence[Array], shards: Shards) -> None:
        self.backend = current_backend()
        self._arrays, self._shards = list(arrays), shards
        self._factors: list[Array] = []  # applied one by one, since their product may underflow

    def __len__(self) -> int:
        return len(self._arrays)

    def result(self, zero: Array | None = None) -> list[Array]:
        """The arrays with all writes applied, or zeros if ``zero`` is true."""
        factors, self._factors = self._factors, []
        if factors or zero is not None:
            unchanged = reduce(operator.and_, [factor == 1 for factor in factors], True)
            self._arrays = [
                _scaled(
                    array,
                    [entry(factor, index) for factor in factors],
                    entry(unchanged, index),
                    zero,
                )
                for index, array in enumerate(self._arrays)
            ]
        return self._arrays

    def measure(self, ord: float) -> Norms:
        arrays = self.result()
        if not arrays:
            return Norms(XP, self.backend.full((0,), 0.0), self.backend.full((0,), 1.0))
        if ord == 2:
            return self._shards.joint(Norms(XP, *_two_norms(arrays)), ord)
        each = [Norms(XP, *_norms(array, ord, None)) for array in arrays]
        return self._shards.joint(Norms.stack(XP, each), ord)

    def scale(self, factors: Array) -> None:
        self._factors.append(factors)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        arrays = enumerate(self.result())
        found = [_exceeds(array, entry(lower, i), entry(upper, i)) for i, array in arrays]
        return self._shards.any(jnp.stack(found)) if found else jnp.zeros(0, bool)

    def clamp(self, lower: Array, upper: Array) -> None:
        arrays = enumerate(self.result())
        self._arrays = [_clamped(array, entry(lower, i), entry(upper, i)) for i, array in arrays]

    def measure_units(self, axes: Axes) -> Norms:
        parts = [Norms(XP, self.backend.full((0,), 0.0), self.backend.full((0,), 1.0))]
        for index, array, axis, count in self._units(axes):
            others = tuple(other for other in range(array.ndim) if other != axis)
            local = [replicated(part).reshape(count) for part in _norms(array, 2, others)]
            position, shard_count = self._shards.shard_position(index, axis)
            if shard_count > 1:
                this_device = (jnp.arange(shard_count) == position)[:, None]
                local = [jnp.where(this_device, part, 0).ravel() for part in local]
            parts.append(self._shards.joint(Norms(XP, *local), 2, index))
        return Norms.concat(XP, parts)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        start = 0
        for index, array, axis, count in self._units(axes):
            position, shard_count = self._shards.shard_position(index, axis)
            unit_factors = replicated(
                factors[start : start + shard_count * count].reshape(shard_count, count)
            )[position]
            shape = [count if other == axis else 1 for other in range(array.ndim)]
            unit_factors = unit_factors.reshape(shape)
            self._arrays[index] = _scaled(array, [unit_factors], unit_factors == 1, None)
            start += shard_count * count
        return jnp.any(factors != 1)

    def _units(self, axes: Axes) -> list[tuple[int, Array, int, int]]:
        return [
            (index, array, axis, units_of(array.shape, axis))
            for index, (array, axis) in enumerate(zip(self.result(), axes, strict=True))
            if axis is not None and array.size
        ]


@jax.custom_jvp
def _two_norms(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """Each array's 2-norm: one pass of plain squares, redone with scaling if a sum is out of range.

    A ``cond`` for each leaf would be slow to compile. Leaves of similar size (within a factor of
    16) share one, so that a bias whose gradient is zero does not cause the matrices to be read
    again. A GPU waits for each ``cond``, so all are in a loop that sums in range never enter.
    """
    backend = current_backend()
    info = jnp.finfo(backend.dtype)
    # 2**88 for float32. Multiplied by it, no normal number's square underflows. Divided by it,
    # no sum of 2**40 squares overflows.
    shift = 2.0 ** (info.maxexp * 11 // 16)
    groups = grouped(range(len(arrays)), lambda i: arrays[i].size.bit_length() // 4).values()
    order = np.array([index for group in groups for index in group])
    # Flushing loses less than ``tiny`` per element. For a sum above this bound, that is a relative
    # error below eps**1.25, which is less than the rounding of the sum itself.
    underflow_bound = np.array([arrays[i].size for i in order]) * float(info.tiny / info.eps**1.25)

    def sums_of(group: Sequence[int], factor: Array | None) -> Array:
        return jnp.stack([_squares(arrays[index], factor) for index in group])

    plain = jnp.concatenate([sums_of(group, None) for group in groups])
    factors = jnp.where(
        plain == math.inf, 1 / shift, jnp.where(plain < underflow_bound, shift, 1.0)
    )

    def remeasure(state: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, pending = state
        factor = jnp.min(jnp.where(pending, factors, math.inf))
        wanted, parts, start = factors == factor, [], 0
        for group in groups:
            group_slice = slice(start, start := start + len(group))
            measure = partial(sums_of, group, factor)
            parts.append(
                lax.cond(
                    jnp.any(wanted[group_slice]), measure, partial(jnp.copy, sums[group_slice])
                )
            )
        return jnp.where(wanted, jnp.concatenate(parts), sums), pending & ~wanted

    sums, _ = lax.while_loop(lambda state: jnp.any(state[1]), remeasure, (plain, factors != 1))
    inverse_order = np.argsort(order)
    norms = _as_norms(jnp.sqrt(sums)[inverse_order], 1 / factors[inverse_order])
    return norms.scale, norms.ratio


@_two_norms.defjvp
def _two_norms_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A norm changes by the tangent's part along the array, and by 0 at an array of zeros."""
    (arrays,), (changes,) = primals, tangents
    scale, ratio = _two_norms(arrays)
    along = [
        sum(
            jnp.sum(XP.guarded_divide(_widen(part), scale[index]) * _widen(part_change))
            for part, part_change in zip(_real_parts(array), _real_parts(change), strict=True)
        )
        for index, (array, change) in enumerate(zip(arrays, changes, strict=True))
    ]
    return (scale, ratio), (jnp.stack(along) / ratio**2, jnp.zeros_like(ratio))


def _as_norms(sizes: Array, unit: Array = 1.0) -> Norms:
    """``sizes × unit`` as norms, whose ``scale`` has a normal reciprocal."""
    # 2**120 for float32. The reciprocal of a number above 2**126 would be flushed to 0.
    max_scale = 2.0 ** (jnp.finfo(sizes.dtype).maxexp - 8)
    too_large = (sizes * unit > max_scale) & (sizes < math.inf)
    scale = jnp.where(too_large, max_scale, sizes * unit)
    return Norms(XP, scale, jnp.where(too_large, sizes * (unit / max_scale), 1.0))


def _real_parts(array: Array) -> list[Array]:
    """The real and the imaginary part, or the array itself if it is real."""
    return [array.real, array.imag] if jnp.iscomplexobj(array) else [array]


def _widen(part: Array) -> Array:
    return part.astype(current_backend().dtype)


def _each_part(change: Callable[[Array], Array], array: Array) -> Array:
    parts = [change(part) for part in _real_parts(array)]
    return parts[0] if len(parts) == 1 else lax.complex(*parts)


# The functions below are jitted so that each is traced once per shape, not once per leaf.


@jax.jit
def _squares(array: Array, factor: Array | None) -> Array:
    parts = [
        _widen(part) if factor is None else _widen(part) * factor for part in _real_parts(array)
    ]
    sums = [jnp.sum(part * part) for part in parts]
    return sums[0] if len(sums) == 1 else sums[0] + sums[1]


@partial(jax.jit, static_argnums=(1, 2))
def _norms(array: Array, ord: float, axis: Axis) -> tuple[Any, ...]:
    parts = [_as_norms(jnp.abs(_widen(part))) for part in _real_parts(array)]
    sizes = parts[0] if len(parts) == 1 else Norms.stack(XP, parts).joint(2, 0)
    joint = sizes.joint(ord, axis)
    return joint.scale, joint.ratio


@jax.jit
def _scaled(array: Array, factors: Sequence[Array], unchanged: Array, zero: Array | None) -> Array:
    def change(part: Array) -> Array:
        scaled = reduce(operator.mul, factors, _widen(part)).astype(part.dtype)
        kept = jnp.where(unchanged, part, scaled)  # a product with 1 would flush subnormal numbers
        return kept if zero is None else jnp.where(zero, 0, kept)

    return _each_part(change, array)


@jax.jit
def _exceeds(array: Array, lower: Array, upper: Array) -> Array:
    outside = [jnp.any((wide < lower) | (wide > upper)) for wide in map(_widen, _real_parts(array))]
    return outside[0] | outside[-1]


@jax.jit
def _clamped(array: Array, lower: Array, upper: Array) -> Array:
    def change(part: Array) -> Array:
        wide = _widen(part)
        clamped = jnp.where(wide < lower, lower, jnp.where(wide > upper, upper, wide))
        return jnp.where(clamped == wide, part, clamped.astype(part.dtype))  # keeps subnormals

    return _each_part(change, array)
