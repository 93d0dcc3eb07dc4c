"""The right kernels for each of a list of tensors."""

from __future__ import annotations

import torch

from gradgate._kernels.mixed import KernelPart, PartKernels, grouped
from gradgate.torch._kernels.eager import eager_kernels
from gradgate.torch._kernels.grouping import joined, nonempty
from gradgate.torch._kernels.memory import Tensors


def kernels_for(tensors: Tensors) -> PartKernels:
    """Custom operators while ``torch.compile`` traces, and otherwise the kernels themselves."""
    return _traced_kernels(tensors) if torch.compiler.is_compiling() else eager_kernels(tensors)


def _traced_kernels(tensors: Tensors) -> PartKernels:
    from gradgate.torch._kernels.traced import TracedKernels

    present = nonempty(tensors, range(len(tensors)))
    groups = grouped(present, lambda i: present[i].device).values()
    return joined(
        tensors,
        [KernelPart(members, TracedKernels([present[i] for i in members])) for members in groups],
    )
