"""The kernels over immutable arrays: a write makes new ones, and XLA fuses the steps.

Without x64 there is no wider type to sum in, and XLA on the CPU reads and writes a subnormal number
as 0. It may divide by multiplying with the reciprocal, which for the greatest floats is subnormal.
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

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.interface import Axes, units_of
from gradgate._core.norms import Axis, Norms
from gradgate._kernels.mixed import grouped
from gradgate._kernels.portable import entry
from gradgate.jax._mesh import Shards, replicated


class _Namespace:
    """``jax.numpy``, where ``int64`` is the widest integer that is switched on."""

    def __getattr__(self, name: str) -> Any:
        return jax.dtypes.canonicalize_dtype(np.int64) if name == "int64" else getattr(jnp, name)


def current_backend() -> ArrayBackend:
    return ArrayBackend(_Namespace(), jax.dtypes.canonicalize_dtype(np.float64))


class Leaves:
    """Kernels over a list of arrays. ``result`` gives what has become of them."""

    def __init__(self, arrays: Sequence[Array], shards: Shards) -> None:
        self.backend = current_backend()
        self._arrays, self._shards = list(arrays), shards
        self._factors: list[Array] = []  # applied one by one, since their product may underflow

    def __len__(self) -> int:
        return len(self._arrays)

    def result(self, zero: Array | None = None) -> list[Array]:
        """The arrays as the writes have left them, or zeros if ``zero`` holds."""
        factors, self._factors = self._factors, []
        if factors or zero is not None:
            same = reduce(operator.and_, [own == 1 for own in factors], True)
            self._arrays = [
                _scaled(array, [entry(own, index) for own in factors], entry(same, index), zero)
                for index, array in enumerate(self._arrays)
            ]
        return self._arrays

    def measure(self, ord: float) -> Norms:
        arrays = self.result()
        if not arrays:
            return Norms(jnp, self.backend.full((0,), 0.0), self.backend.full((0,), 1.0))
        if ord == 2:
            return self._shards.joint(_two_norms(arrays), ord)
        each = [Norms(jnp, *_norms(array, ord, None)) for array in arrays]
        return self._shards.joint(Norms.stack(jnp, each), ord)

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
        parts = [Norms(jnp, self.backend.full((0,), 0.0), self.backend.full((0,), 1.0))]
        for index, array, axis, count in self._units(axes):
            others = tuple(other for other in range(array.ndim) if other != axis)
            local = [replicated(part).reshape(count) for part in _norms(array, 2, others)]
            position, pieces = self._shards.place(index, axis)
            if pieces > 1:
                mine = (jnp.arange(pieces) == position)[:, None]
                local = [jnp.where(mine, part, 0).ravel() for part in local]
            parts.append(self._shards.joint(Norms(jnp, *local), 2, index))
        return Norms.concat(jnp, parts)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        start = 0
        for index, array, axis, count in self._units(axes):
            position, pieces = self._shards.place(index, axis)
            own = replicated(factors[start : start + pieces * count].reshape(pieces, count))[
                position
            ]
            shape = [count if other == axis else 1 for other in range(array.ndim)]
            own = own.reshape(shape)
            self._arrays[index] = _scaled(array, [own], own == 1, None)
            start += pieces * count
        return jnp.any(factors != 1)

    def _units(self, axes: Axes) -> list[tuple[int, Array, int, int]]:
        return [
            (index, array, axis, units_of(array.shape, axis))
            for index, (array, axis) in enumerate(zip(self.result(), axes, strict=True))
            if axis is not None and array.size
        ]


def _two_norms(arrays: Sequence[Array]) -> Norms:
    """One pass of plain squares, and a rescaled one only where some sum has left the range.

    A branch for each leaf would be slow to compile. Leaves of a like size share one, so that a bias
    whose gradient is zero does not have the matrices read again.
    """
    backend = current_backend()
    info = jnp.finfo(backend.dtype)
    # With this shift no square of a normal number is lost, and no sum of 2**40 of them overflows.
    shift = 2.0 ** (info.maxexp * 11 // 16)
    groups = grouped(range(len(arrays)), lambda i: arrays[i].size.bit_length() // 4).values()
    order = np.array([index for group in groups for index in group])
    # Each square that was flushed to 0 is below the least normal number.
    least = np.array([arrays[i].size for i in order]) * float(info.tiny / info.eps**1.25)

    def sums_of(group: Sequence[int], factor: Array | None) -> Array:
        return jnp.stack([_squares(arrays[index], factor) for index in group])

    plain = jnp.concatenate([sums_of(group, None) for group in groups])
    factors = jnp.where(plain == math.inf, 1 / shift, jnp.where(plain < least, shift, 1.0))

    def again(sums: Array, factor: Array) -> tuple[Array, None]:
        wanted, parts, start = factors == factor, [], 0
        for group in groups:
            own = slice(start, start := start + len(group))
            measure = partial(sums_of, group, factor)
            parts.append(lax.cond(jnp.any(wanted[own]), measure, partial(jnp.copy, sums[own])))
        return jnp.where(wanted, jnp.concatenate(parts), sums), None

    sums, _ = lax.scan(again, plain, backend.array([1 / shift, shift]))
    back = np.argsort(order)
    return _split(jnp.sqrt(sums)[back], 1 / factors[back])


def _split(sizes: Array, unit: Array = 1.0) -> Norms:
    """``sizes × unit`` as norms, whose ``scale`` has a normal reciprocal."""
    most = 2.0 ** (jnp.finfo(sizes.dtype).maxexp - 8)
    great = (sizes * unit > most) & (sizes < math.inf)
    scale = jnp.where(great, most, sizes * unit)
    return Norms(jnp, scale, jnp.where(great, sizes * (unit / most), 1.0))


def _parts(array: Array) -> list[Array]:
    """The real and the imaginary part, or the array itself if it is real."""
    return [array.real, array.imag] if jnp.iscomplexobj(array) else [array]


def _wide(part: Array) -> Array:
    return part.astype(current_backend().dtype)


def _each_part(change: Callable[[Array], Array], array: Array) -> Array:
    parts = [change(part) for part in _parts(array)]
    return parts[0] if len(parts) == 1 else lax.complex(*parts)


# Each function below is traced once for a shape, however many leaves have it.


@jax.jit
def _squares(array: Array, factor: Array | None) -> Array:
    parts = [_wide(part) if factor is None else _wide(part) * factor for part in _parts(array)]
    sums = [jnp.sum(part * part) for part in parts]
    return sums[0] if len(sums) == 1 else sums[0] + sums[1]


@partial(jax.jit, static_argnums=(1, 2))
def _norms(array: Array, ord: float, axis: Axis) -> tuple[Any, ...]:
    parts = [_split(jnp.abs(_wide(part))) for part in _parts(array)]
    sizes = parts[0] if len(parts) == 1 else Norms.stack(jnp, parts).joint(2, 0)
    joint = sizes.joint(ord, axis)
    return joint.scale, joint.ratio


@jax.jit
def _scaled(array: Array, factors: Sequence[Array], same: Array, zero: Array | None) -> Array:
    def change(part: Array) -> Array:
        scaled = reduce(operator.mul, factors, _wide(part)).astype(part.dtype)
        kept = jnp.where(same, part, scaled)  # a product with 1 would flush subnormal numbers
        return kept if zero is None else jnp.where(zero, 0, kept)

    return _each_part(change, array)


@jax.jit
def _exceeds(array: Array, lower: Array, upper: Array) -> Array:
    outside = [jnp.any((wide < lower) | (wide > upper)) for wide in map(_wide, _parts(array))]
    return outside[0] | outside[-1]


@jax.jit
def _clamped(array: Array, lower: Array, upper: Array) -> Array:
    def change(part: Array) -> Array:
        wide = _wide(part)
        clamped = jnp.where(wide < lower, lower, jnp.where(wide > upper, upper, wide))
        return jnp.where(clamped == wide, part, clamped.astype(part.dtype))  # keeps subnormals

    return _each_part(change, array)
