"""How a tensor lies in memory, and which tensors share some."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch

from gradgate._kernels import overlap
from gradgate._kernels.mixed import PartKernels

Tensors: TypeAlias = Sequence[torch.Tensor | None]

PLAIN = (torch.Tensor, torch.nn.Parameter)

# Device types whose ``data_ptr()`` is a handle of the buffer plus an offset, and not an address.
HAS_HANDLES = {"mps"}
_STORAGE_BITS = 44  # made-up addresses put storages 16 TiB apart


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory has no gaps and no repeats, in some order of its axes."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def dense_addresses(tensors: Sequence[torch.Tensor]) -> list[int] | None:
    """Where the tensors are, or None unless all are plain, dense and on one device.

    For thousands of small tensors this is most of a call's time, so each property is read by one
    loop in C.
    """
    if not set(map(type, tensors)).issubset(PLAIN):
        return None
    try:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:  # sparse, or otherwise without memory of its own
        return None
    devices = list(map(attrgetter("device"), tensors))
    if devices.count(devices[0]) < len(devices):
        return None
    if all(map(torch.Tensor.is_contiguous, tensors)) or all(map(is_dense, tensors)):
        return addresses
    return None


@lru_cache(maxsize=16)
def ranges_disjoint(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    """Cached, since an allocator tends to put each step's gradients where the last ones were."""
    starts = np.array(addresses, np.uint64)
    return overlap.disjoint(starts, starts + np.array(sizes, np.uint64))


def known_disjoint(kernels: PartKernels) -> bool:
    """Whether the kernels know that no tensors share memory. Some have the addresses at hand."""
    return hasattr(kernels, "disjoint") and kernels.disjoint()


def sharing_memory(tensors: Tensors, kernels: PartKernels) -> list[int]:
    """The tensors that share memory with an earlier one."""
    if known_disjoint(kernels) or plainly_disjoint(tensors):
        return []
    return [j for _, j in overlap.collisions(views_of(tensors))]


def plainly_disjoint(grads: Tensors) -> bool:
    """A quick test for the usual case: dense tensors whose address ranges do not meet."""
    stored = [grad for grad in map(_stored, grads) if has_memory(grad) and grad is not None]
    if not all(grad.is_contiguous() or is_dense(grad) for grad in stored):
        return False
    return ranges_disjoint(tuple(_addresses(stored)), tuple([grad.nbytes for grad in stored]))


def has_memory(tensor: torch.Tensor | None) -> bool:
    """Whether the tensor has elements at an address. A lazy device's have none."""
    if tensor is None or type(tensor) not in PLAIN or tensor.layout != torch.strided:
        return False
    return tensor.device.type not in ("meta", "xla", "lazy") and tensor.numel() > 0


def _stored(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The dense tensor that holds this one's numbers."""
    return None if tensor is None else tensor._values() if tensor.is_sparse else tensor


def views_of(tensors: Tensors) -> list[overlap.View | None]:
    """The memory of each tensor that has some. Addresses compare only within one such list."""
    stored = {i: t for i, t in enumerate(map(_stored, tensors)) if t is not None and has_memory(t)}
    views: list[overlap.View | None] = [None] * len(tensors)
    for (index, tensor), address in zip(stored.items(), _addresses(stored.values()), strict=True):
        size = tensor.element_size()
        strides = tuple(stride * size for stride in tensor.stride())
        shape = tuple(tensor.shape)
        views[index] = overlap.View(address, shape, strides, size, tensor.dtype, tensor.device)
    return views


def _addresses(tensors: Iterable[torch.Tensor]) -> list[int]:
    addresses: list[Any] = []
    storages: dict[int, int] = {}
    for tensor in tensors:
        if tensor.device.type in HAS_HANDLES:
            number = storages.setdefault(tensor.untyped_storage().data_ptr(), len(storages) + 1)
            addresses.append((number << _STORAGE_BITS) + tensor.storage_offset() * tensor.itemsize)
        else:
            addresses.append(tensor.data_ptr())
    return addresses
