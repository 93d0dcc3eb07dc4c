"""Kernels for a tensor subclass that wraps other tensors and has no memory of its own."""

from __future__ import annotations

import torch

from gradgate._core.arrays import Array
from gradgate._core.interface import Axes
from gradgate._core.norms import Norms
from gradgate.torch._kernels.portable import TorchPortable


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class WrapperKernels(TorchPortable):
    """A wrapper's operators return wrappers. These kernels answer in plain tensors."""

    def measure(self, ord: float) -> Norms:
        return self._plain_norms(super().measure(ord))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return _plain(super().exceeds(lower, upper))

    def measure_units(self, axes: Axes) -> Norms:
        return self._plain_norms(super().measure_units(axes))

    def _plain_norms(self, norms: Norms) -> Norms:
        return Norms(self.xp, _plain(norms.scale), _plain(norms.ratio))


def _plain(values: torch.Tensor) -> torch.Tensor:
    plain = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    plain.copy_(values)  # which may return a wrapper
    return plain
