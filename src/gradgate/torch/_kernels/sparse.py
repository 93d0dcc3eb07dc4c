"""Kernels for a sparse gradient, by way of its dense values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from gradgate._core.arrays import Array
from gradgate._core.interface import Axes, units_of
from gradgate._core.norms import Norms
from gradgate._kernels.mixed import PartKernels


class SparseKernels:
    """One sparse tensor. ``dense`` makes the kernels for a list of dense ones."""

    def __init__(
        self, tensor: torch.Tensor, dense: Callable[[Sequence[torch.Tensor]], PartKernels]
    ) -> None:
        self._tensor = tensor
        self._dense = dense
        self.backend = dense([tensor._values() if tensor.is_sparse else tensor.values()]).backend

    def __len__(self) -> int:
        return 1

    def measure(self, ord: float) -> Norms:
        return self._dense([self._summed().values()]).measure(ord)

    def scale(self, factors: Array) -> None:
        if not _all(factors == 1):
            self._rewrite(lambda values: values.scale(factors))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return self._dense([self._summed().values()]).exceeds(lower, upper)

    def clamp(self, lower: Array, upper: Array) -> None:
        if not _all((lower == -torch.inf) & (upper == torch.inf)):
            self._rewrite(lambda values: values.clamp(lower, upper))

    def count_units(self, axes: Axes) -> int:
        (axis,) = axes
        return units_of(self._tensor.shape, axis)

    def measure_units(self, axes: Axes) -> Norms:
        # Whoever measures units reads the dense weights too, so this costs no more than that.
        return self._dense([self._summed().to_dense()]).measure_units(axes)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        if not _all(factors == 1):
            whole = self._summed().to_dense()
            self._dense([whole]).scale_units(axes, factors)
            self._tensor.copy_(whole.sparse_mask(self._summed()).to(self._tensor.dtype))
        return self.backend.xp.any(factors != 1)

    def _summed(self) -> torch.Tensor:
        tensor = self._tensor
        return summed(tensor) if tensor.is_sparse and not tensor.is_coalesced() else tensor

    def _rewrite(self, change: Callable[[PartKernels], None]) -> None:
        # In a copy, because autograd gives two embeddings that are added the very same values.
        copy = self._summed().clone()
        change(self._dense([copy.values()]))
        self._tensor.copy_(copy.to(self._tensor.dtype))


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """A sparse tensor with its duplicate entries added up, in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).coalesce()


def _all(flags: Array) -> bool:
    """Summing sparse entries waits for the device anyway, so this may too."""
    return bool(flags if isinstance(flags, bool) else flags.all())
