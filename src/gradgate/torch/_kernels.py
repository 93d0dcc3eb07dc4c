"""The right kernels for each of a list of tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import to_dlpack

from gradgate._kernels.choice import choice
from gradgate._kernels.mixed import Mixed, Part, Piece, grouped
from gradgate._kernels.native import Native
from gradgate._space import HOST, Array, Space
from gradgate.torch._portable import TorchPortable
from gradgate.torch._space import space_on
from gradgate.torch._sparse import Sparse

Tensors: TypeAlias = Sequence[torch.Tensor | None]

PLAIN = (torch.Tensor, torch.nn.Parameter)
_HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


@cache
def openmp() -> int:
    """The address of ``GOMP_parallel`` in the OpenMP runtime that PyTorch uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


class TorchNative(Native):
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        super().__init__(views(tensors), PLAIN, threads=torch.get_num_threads(), openmp=openmp())

    def _wrote(self, which: Array | None) -> None:
        # Autograd must learn of the write, or it would differentiate through stale values.
        written = self._tensors if which is None else compress(self._tensors, which.tolist())
        torch.autograd.graph.increment_version([t for t in written if t is not None])


def views(tensors: Any) -> Any:
    """A list of tensors, or None, as the native code takes it."""
    return tensors if _HAS_EXCHANGE_API or tensors is None else list(map(_capsule, tensors))


def _capsule(tensor: torch.Tensor | None) -> Any:
    """The slower way to a tensor's memory, for a PyTorch without DLPack's exchange API."""
    if tensor is None:
        return None
    usable = type(tensor) in PLAIN and tensor.is_cpu and tensor.layout == torch.strided
    return to_dlpack(tensor.detach()) if usable else NotImplemented


def kernels_for(tensors: Tensors) -> Piece:
    """Native or Triton kernels for the tensors that those take, and portable ones for the rest."""
    if torch.compiler.is_compiling():
        return _traced_kernels(tensors)
    chosen, fast = choice(), None
    if chosen.path == "triton":
        from gradgate.torch._triton.kernels import TritonKernels

        fast = TritonKernels.of
        if (kernels := fast(tensors)) is not None:
            return kernels
    first = _first(tensors)
    if chosen.native and (first is None or first.is_cpu):
        native = TorchNative(tensors)
        if not (rest := native.table.rejected):
            return native
        # The native kernels cannot take their factors from an accelerator.
        if all(tensor.is_cpu for tensor in _sizeable(tensors, rest).values()):
            taken = tuple(sorted(set(range(len(tensors))).difference(rest)))
            part = Part(taken, TorchNative([tensors[i] for i in taken]))
            return _joined(tensors, [part, *_parts(tensors, rest, fast)])
    return _joined(tensors, _parts(tensors, range(len(tensors)), fast))


def portable_kernels(tensors: Tensors) -> Piece:
    return _joined(tensors, _parts(tensors, range(len(tensors)), None))


def _traced_kernels(tensors: Tensors) -> Piece:
    from gradgate.torch._traced import Traced

    left = _sizeable(tensors, range(len(tensors)))
    groups = grouped(left, lambda i: left[i].device).values()
    return _joined(tensors, [Part(own, Traced([left[i] for i in own])) for own in groups])


def _parts(
    tensors: Tensors, indices: Iterable[int], fast: Callable[[Tensors], Piece | None] | None
) -> list[Part]:
    left, parts = _sizeable(tensors, indices), []
    for (_, _, dense, sparse), members in grouped(left, lambda i: _kind(left[i], i)).items():
        own = [left[i] for i in members]
        kernels = Sparse(own[0], kernels_for) if sparse else fast(own) if fast else None
        parts.append(Part(members, TorchPortable(own, dense) if kernels is None else kernels))
    return parts


def _joined(tensors: Tensors, parts: Sequence[Part]) -> Piece:
    if len(parts) == 1 and len(parts[0].indices) == len(tensors):
        return parts[0].kernels
    return Mixed(len(tensors), parts, _home(parts, _first(tensors)))


def _first(tensors: Tensors) -> torch.Tensor | None:
    for tensor in tensors:
        if tensor is not None:
            return tensor
    return None


def _sizeable(tensors: Tensors, indices: Iterable[int]) -> dict[int, torch.Tensor]:
    chosen = [(index, tensors[index]) for index in indices]
    return {index: tensor for index, tensor in chosen if tensor is not None and tensor.numel()}


def _kind(tensor: torch.Tensor, index: int) -> tuple[Any, ...]:
    """Tensors of one kind share their kernels. Each sparse one has its own."""
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"Tensor {index} has dtype {dtype}. Convert it to a float dtype.")
    if tensor.layout != torch.strided:
        return tensor.device, dtype, False, 1 + index
    return tensor.device, dtype, is_dense(tensor), 0


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory has no gaps and no repeats, in some order of its axes."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _home(parts: Sequence[Part], first: torch.Tensor | None) -> Space:
    """Where the parts' norms meet: on an accelerator if there is one."""
    spaces = [part.kernels.space for part in parts]
    for space in spaces:
        if space is not HOST and space.device.type != "cpu":
            return space
    if spaces:
        return spaces[0]
    return space_on(torch.device("cpu") if first is None else first.device)
