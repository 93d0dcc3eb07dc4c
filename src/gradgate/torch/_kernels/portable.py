"""The portable kernels for PyTorch: its multi-tensor operators, wherever those are exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradgate._core.arrays import Array
from gradgate._core.norms import Norms
from gradgate._kernels.portable import PortableKernels, blocks, entry
from gradgate.torch._kernels.arrays import backend_on

# Device types whose kernels convert dtypes as they load. The CPU's make a converted copy first.
CONVERTS_ON_LOAD = {"cuda", "meta"}

# In elements. PyTorch gives a block of the CPU's size to one thread, so the thread count cannot
# change a sum's order. An accelerator's blocks are large enough to hide the launches.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 15, 1 << 23


class TorchPortable(PortableKernels):
    """Tensors of one dtype on one device. ``dense`` says that none has gaps in its memory."""

    def __init__(self, tensors: Sequence[torch.Tensor], dense: bool) -> None:
        device, self._dtype = tensors[0].device, tensors[0].dtype
        super().__init__([t if t.ndim else t[None] for t in tensors], backend_on(device))
        self._direct = dense and device.type in CONVERTS_ON_LOAD and not self._dtype.is_complex
        self.block = _CPU_BLOCK if device.type == "cpu" else _DEVICE_BLOCK

    def measure(self, ord: float) -> Norms:
        # No sum or square of float32 numbers overflows or underflows in float64.
        narrow = self._dtype.is_floating_point and self._dtype != torch.float64
        if not (narrow and self.backend.dtype == torch.float64 and ord in (1, 2, math.inf)):
            return super().measure(ord)
        if self._direct:
            norms = _norms(self.tensors, ord)
        else:
            cut = [list(blocks(tensor, self.block)) for tensor in self.tensors]
            each = iter(_norms([block for pieces in cut for block in pieces], ord))
            parts = [[next(each) for _ in pieces] for pieces in cut]
            norms = [
                pieces[0] if len(pieces) == 1 else _norms([torch.stack(pieces)], ord)[0]
                for pieces in parts
            ]
        scale = torch.stack(norms)
        return Norms(self.xp, scale, torch.ones_like(scale))

    def scale(self, factors: Array) -> None:
        if not self._direct:
            super().scale(factors)
        elif factors.ndim == 0 and self._dtype.itemsize >= 4:
            torch._foreach_mul_(self.tensors, factors.to(self._dtype))
        else:
            # A factor with an axis takes part in type promotion. A 0-d one would be rounded to the
            # gradients' 16 bits, where it may well be 0.
            torch._foreach_mul_(self.tensors, factors.expand(len(self)).split(1))

    def clamp(self, lower: Array, upper: Array) -> None:
        if self._dtype.is_complex:
            super().clamp(lower, upper)
        elif isinstance(lower, float):
            # PyTorch refuses a bound that overflows the dtype, so round them first.
            low, high = (_representable(bound, self._dtype) for bound in (lower, upper))
            torch._foreach_clamp_min_(self.tensors, low)
            torch._foreach_clamp_max_(self.tensors, high)
        else:
            lower, upper = lower.to(self._dtype), upper.to(self._dtype)
            for index, tensor in enumerate(self.tensors):
                tensor.clamp_(entry(lower, index), entry(upper, index))

    def _widen(self, block: Any) -> Array:
        return block.to(self.backend.dtype)

    def _store(self, block: Any, values: Array) -> None:
        block.copy_(values)


def _norms(tensors: list[torch.Tensor], ord: float) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, ord, dtype=torch.float64))


def _representable(bound: float, dtype: torch.dtype) -> float:
    return bound if abs(bound) <= torch.finfo(dtype).max else math.copysign(math.inf, bound)
