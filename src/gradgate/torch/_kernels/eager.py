"""The choice of kernels outside a compiled graph."""

from __future__ import annotations

from gradgate._kernels.choice import choice
from gradgate._kernels.mixed import KernelPart, PartKernels
from gradgate.torch._kernels.dense import DenseKernels
from gradgate.torch._kernels.grouping import first_present, joined, nonempty, portable_parts
from gradgate.torch._kernels.memory import Tensors
from gradgate.torch._kernels.native import TorchNative


def eager_kernels(tensors: Tensors) -> PartKernels:
    """The fastest kernels for the tensors that those take, and portable ones for the rest."""
    chosen, fast = choice(), None
    if chosen.path == "triton":
        from gradgate.torch._kernels.triton.kernels import TritonKernels

        fast = TritonKernels.of
        if (kernels := fast(tensors)) is not None:
            return kernels
    first = first_present(tensors)
    if chosen.native and (first is None or first.is_cpu):
        native = TorchNative(tensors, chosen.isa)
        if not (rest := native.table.rejected):
            return native
        # The native kernels cannot take their factors from an accelerator.
        if all(tensor.is_cpu for tensor in nonempty(tensors, rest).values()):
            taken = tuple(sorted(set(range(len(tensors))).difference(rest)))
            part = KernelPart(taken, TorchNative([tensors[i] for i in taken]))
            return joined(tensors, [part, *portable_parts(tensors, rest, eager_kernels, fast)])
    if fast is None and (dense := DenseKernels.of(tensors)) is not None:
        return dense
    return joined(tensors, portable_parts(tensors, range(len(tensors)), eager_kernels, fast))
