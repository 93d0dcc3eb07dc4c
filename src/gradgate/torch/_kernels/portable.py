"""The portable kernels for PyTorch: its multi-tensor operators, wherever those are exact."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradgate._core.arrays import Array
from gradgate._core.norms import Norms
from gradgate._kernels.portable import PortableKernels, blocks, entry
from gradgate.torch._kernels import foreach
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.norms import PlainNorms

# Device types with multi-tensor kernels, which convert dtypes as they load. The CPU's operators
# make a converted copy first.
CONVERTS_ON_LOAD = {"cuda", "meta", "xpu"}

# In elements. PyTorch gives a block of the CPU's size to one thread, so the thread count cannot
# change a sum's order. An accelerator's blocks are large enough to hide the launches.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 15, 1 << 23


class TorchPortable(PortableKernels):
    """Tensors of one dtype on one device. ``dense`` says that none has gaps in its memory."""

    def __init__(self, tensors: Sequence[torch.Tensor], dense: bool) -> None:
        device, self._dtype = tensors[0].device, tensors[0].dtype
        super().__init__([t if t.ndim else t[None] for t in tensors], backend_on(device))
        self._dense = dense
        self._direct = dense and device.type in CONVERTS_ON_LOAD and not self._dtype.is_complex
        self._fits_float64 = self.backend.dtype == torch.float64 and is_narrow(self._dtype)
        self.block = _CPU_BLOCK if device.type == "cpu" else _DEVICE_BLOCK

    def measure(self, ord: float) -> Norms:
        if not (self._fits_float64 and ord in foreach.ORDERS):
            return super().measure(ord)
        if self._direct:
            return PlainNorms(torch.stack([*foreach.norms(self.tensors, ord)]))
        cut = [list(blocks(tensor, self.block)) for tensor in self.tensors]
        each = iter(foreach.norms([block for pieces in cut for block in pieces], ord))
        by_tensor = [[next(each) for _ in pieces] for pieces in cut]
        norms = [
            pieces[0] if len(pieces) == 1 else foreach.norms([torch.stack(pieces)], ord)[0]
            for pieces in by_tensor
        ]
        return PlainNorms(torch.stack(norms))

    def scale_by_floats(self, factors: float | list[float]) -> None:
        fast = self._direct and not self.tensors[0].is_cpu
        if self._dtype.is_complex:  # a complex product would turn inf into NaN
            for part in (torch.real, torch.imag):
                foreach.multiply_by_floats(list(map(part, self.tensors)), factors, fast)
        else:
            foreach.multiply_by_floats(self.tensors, factors, fast)

    def clamp(self, lower: Array, upper: Array) -> None:
        if self._dtype.is_complex:
            super().clamp(lower, upper)
        elif isinstance(lower, float):
            self.clamp_to_floats(lower, upper)
        else:
            lower, upper = lower.to(self._dtype), upper.to(self._dtype)
            for index, tensor in enumerate(self.tensors):
                tensor.clamp_(entry(lower, index), entry(upper, index))

    def clamp_to_floats(self, lower: float | list[float], upper: float | list[float]) -> None:
        parts = zip(*map(self._reals, self.tensors), strict=True)
        for tensors in parts if self._dtype.is_complex else [self.tensors]:
            foreach.clamp_to_floats(list(tensors), lower, upper)

    def _widen(self, block: Any) -> Array:
        return block.to(self.backend.dtype)

    def _store(self, block: Any, values: Array) -> None:
        block.copy_(values)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether the dtype is a real float of at most 32 bits."""
    return dtype.is_floating_point and dtype != torch.float64
