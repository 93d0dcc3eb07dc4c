"""Sorting tensors into groups that can share kernels, and joining the groups again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradgate._core.arrays import NUMPY, ArrayBackend
from gradgate._kernels.mixed import KernelPart, MixedKernels, PartKernels, grouped
from gradgate.torch._kernels import portable
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.memory import Tensors, is_dense
from gradgate.torch._kernels.portable import TorchPortable
from gradgate.torch._kernels.sparse import SparseKernels
from gradgate.torch._kernels.stacked import StackedKernels
from gradgate.torch._kernels.subclasses import WrapperKernels, is_wrapper


def portable_kernels(tensors: Tensors) -> PartKernels:
    return joined(tensors, portable_parts(tensors, range(len(tensors)), portable_kernels))


def portable_parts(
    tensors: Tensors,
    indices: Iterable[int],
    for_values: Callable[[Tensors], PartKernels],
    fast: Callable[[Tensors], PartKernels | None] | None = None,
) -> list[KernelPart]:
    """One part for each kind of tensor. ``for_values`` serves the values of a sparse one."""
    present, parts = nonempty(tensors, indices), []
    for (_, _, dense, sparse, _), members in grouped(
        present, lambda i: _kind(present[i], i)
    ).items():
        group = [present[i] for i in members]
        kernels = SparseKernels(group[0], for_values) if sparse else fast(group) if fast else None
        parts.append(KernelPart(members, _portable(group, dense) if kernels is None else kernels))
    return parts


def _portable(tensors: list[torch.Tensor], dense: bool) -> TorchPortable:
    first = tensors[0]
    if is_wrapper(first):
        return WrapperKernels(tensors, dense=False)
    accelerator = not first.is_cpu or "cpu" in portable.CONVERTS_ON_LOAD
    return (StackedKernels if accelerator and not first.is_complex() else TorchPortable)(
        tensors, dense
    )


def joined(tensors: Tensors, parts: Sequence[KernelPart]) -> PartKernels:
    if len(parts) == 1 and len(parts[0].indices) == len(tensors):
        return parts[0].kernels
    return MixedKernels(len(tensors), parts, _common_backend(parts, first_present(tensors)))


def first_present(tensors: Tensors) -> torch.Tensor | None:
    for tensor in tensors:
        if tensor is not None:
            return tensor
    return None


def nonempty(tensors: Tensors, indices: Iterable[int]) -> dict[int, torch.Tensor]:
    chosen = [(index, tensors[index]) for index in indices]
    return {index: tensor for index, tensor in chosen if tensor is not None and tensor.numel()}


def _kind(tensor: torch.Tensor, index: int) -> tuple[Any, ...]:
    """Tensors of one kind share their kernels. Each sparse one has its own."""
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"Tensor {index} has dtype {dtype}. Convert it to a float dtype.")
    if tensor.layout != torch.strided:
        return tensor.device, dtype, False, 1 + index, None
    return tensor.device, dtype, is_dense(tensor), 0, type(tensor) if is_wrapper(tensor) else None


def _common_backend(parts: Sequence[KernelPart], first: torch.Tensor | None) -> ArrayBackend:
    """The backend in which the parts' norms are joined: an accelerator's, if there is one."""
    backends = [part.kernels.backend for part in parts]
    for backend in backends:
        if backend is not NUMPY and backend.device.type != "cpu":
            return backend
    if backends:
        return backends[0]
    return backend_on(torch.device("cpu") if first is None else first.device)
