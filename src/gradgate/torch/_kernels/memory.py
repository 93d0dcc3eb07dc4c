"""How a tensor lies in memory, and which tensors share some."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from gradgate._kernels import overlap
from gradgate._kernels.mixed import PartKernels

Tensors: TypeAlias = Sequence[torch.Tensor | None]

PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory has no gaps and no repeats, in some order of its axes."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def known_disjoint(kernels: PartKernels) -> bool:
    """Whether the kernels know that no tensors share memory. Native and Triton ones can tell."""
    return hasattr(kernels, "disjoint") and kernels.disjoint()


def sharing_memory(tensors: Tensors, kernels: PartKernels) -> list[int]:
    """The tensors that share memory with an earlier one."""
    if known_disjoint(kernels) or plainly_disjoint(tensors):
        return []
    return [j for _, j in overlap.collisions([view_of(tensor) for tensor in tensors])]


def plainly_disjoint(grads: Tensors) -> bool:
    """A quick test for the usual case: dense tensors whose address ranges do not meet."""
    stored = [grad for grad in map(_stored, grads) if has_memory(grad) and grad is not None]
    if not all(grad.is_contiguous() or is_dense(grad) for grad in stored):
        return False
    starts = np.array([grad.data_ptr() for grad in stored], np.uint64)
    return overlap.disjoint(starts, starts + np.array([grad.nbytes for grad in stored], np.uint64))


def has_memory(tensor: torch.Tensor | None) -> bool:
    """Whether the tensor has elements at an address. A lazy device's have none."""
    if tensor is None or type(tensor) not in PLAIN or tensor.layout != torch.strided:
        return False
    return tensor.device.type not in ("meta", "xla", "lazy") and tensor.numel() > 0


def _stored(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The dense tensor that holds this one's numbers."""
    return None if tensor is None else tensor._values() if tensor.is_sparse else tensor


def view_of(tensor: torch.Tensor | None) -> overlap.View | None:
    if (tensor := _stored(tensor)) is None or not has_memory(tensor):
        return None
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    return overlap.View(
        tensor.data_ptr(), tuple(tensor.shape), strides, size, tensor.dtype, tensor.device
    )
