"""Reducing norms across devices, under ``shard_map`` or any other map with a named axis."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from importlib import import_module
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from gradgate._core.arrays import Array
from gradgate._core.interface import WHOLE
from gradgate._core.norms import Norms
from gradgate.jax._arrays import XP

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None

# JAX 0.6 has it only among its experimental functions.
_reshard = (
    jax.sharding if hasattr(jax.sharding, "reshard") else import_module("jax.experimental.shard")
).reshard


def as_names(names: AxisName) -> tuple[Any, ...]:
    return () if names is None else tuple(names) if isinstance(names, list | tuple) else (names,)


def varying_axes(array: Array) -> frozenset[Any]:
    """The axes of ``shard_map`` along which JAX knows the array to differ between devices."""
    kind: Any = jax.typeof(array)
    manual = getattr(kind, "manual_axis_type", None)
    return frozenset(kind.vma if manual is None else manual.varying)


def zeros_varying(like: Any, axes: frozenset[Any]) -> Array:
    """Zeros that differ along these axes, which in JAX 0.6 ``zeros_like`` does not keep."""
    zeros = jnp.zeros_like(like)
    missing = axes - varying_axes(zeros)
    if not missing:
        return zeros
    return lax.pvary(zeros, tuple(missing))  # type: ignore[attr-defined]


def replicated(array: Array) -> Array:
    """Replicate a small vector, so that concatenating it does not propagate its sharding."""
    sharding: Any = jax.typeof(array).sharding
    whole = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
    if any(sharding.spec):
        return _reshard(array, whole)
    automatic = set(sharding.mesh.axis_types) == {jax.sharding.AxisType.Auto}
    return lax.with_sharding_constraint(array, whole) if automatic else array


class Shards:
    """How each leaf is sharded along the named axes. With no axes, every leaf is whole."""

    def __init__(
        self, axes: tuple[Any, ...], names: Sequence[str], leaves: Sequence[Array], specs: Any
    ) -> None:
        self._axes, self._names = axes, names
        # For each leaf: the mesh axes that shard each of its dimensions, if specs are given.
        self._dimensions = None if specs is None else [list(map(as_names, s)) for s in specs]
        if self._dimensions is not None:
            self._sharded_axes = [
                {axis for mesh_axes in leaf for axis in mesh_axes} for leaf in self._dimensions
            ]
            return
        try:
            # Where JAX does not track what varies, every leaf is assumed to be sharded.
            untracked = {axis for axis in axes if axis not in varying_axes(lax.axis_index(axis))}
        except NameError as error:
            raise ValueError(
                f"axis_name has {axes}, but update() was not called under a shard_map with these "
                "axes. Sharded arrays under jit need no axis_name."
            ) from error
        self._sharded_axes = [
            untracked | (varying_axes(leaf) if axes else set()) for leaf in leaves
        ]

    def joint(self, local: Norms, ord: float, index: int | None = None) -> Norms:
        """Combine the devices' norms: those of each leaf, or of the units of leaf ``index``."""
        for axis in self._axes:
            sharded_axes = self._sharded_axes if index is None else [self._sharded_axes[index]]
            rank = lax.axis_index(axis)
            # A replicated leaf is counted once, on the first device.
            contributes = jnp.array([axis in leaf_axes for leaf_axes in sharded_axes]) | (rank == 0)
            this_device = (jnp.arange(lax.psum(1, axis)) == rank)[:, None] & contributes
            # This psum is an all-gather: each device fills one row and leaves the others 0. Adding
            # zeros is exact in any order, so all devices get bitwise identical results.
            scale, ratio = lax.psum(
                [jnp.where(this_device, part, 0) for part in (local.scale, local.ratio)], axis
            )
            local = Norms(XP, scale, ratio).joint(ord, 0)
        return local

    def any(self, flags: Array) -> Array:
        return self.joint(Norms(XP, flags * 1.0, jnp.ones(flags.shape)), 1).scale > 0

    def shard_position(self, index: int, dimension: int) -> tuple[Any, int]:
        """This device's index among the shards of a leaf's units, and the number of shards."""
        if dimension == WHOLE or not self._sharded_axes[index].intersection(self._axes):
            return 0, 1
        if self._dimensions is None:
            raise ValueError(
                f"AGC must know which dimension of {self._names[index]!r} is sharded. "
                "Pass specs=, as you pass in_specs= to shard_map."
            )
        dimension_axes = self._dimensions[index][dimension : dimension + 1]
        axes = tuple(
            axis for mesh_axes in dimension_axes for axis in mesh_axes if axis in self._axes
        )
        return (lax.axis_index(axes), lax.psum(1, axes)) if axes else (0, 1)
