"""The C++ kernels over PyTorch's tensors, on PyTorch's own threads."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from itertools import compress
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from gradgate._core.arrays import Array
from gradgate._kernels.choice import choice
from gradgate._kernels.native import NativeKernels
from gradgate.torch._kernels.memory import PLAIN, Tensors

_HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


@cache
def openmp() -> int:
    """The address of ``GOMP_parallel`` in the OpenMP runtime that PyTorch uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


class TorchNative(NativeKernels):
    """The native kernels over dense CPU tensors, which tell autograd of each write."""

    def __init__(self, tensors: Tensors, isa: str = "") -> None:
        self._tensors = tensors
        super().__init__(
            views(tensors), PLAIN, threads=torch.get_num_threads(), openmp=openmp(), isa=isa
        )

    def _wrote(self, which: Array | None) -> None:
        # Autograd must learn of the write, or it would differentiate through stale values.
        written = self._tensors if which is None else compress(self._tensors, which.tolist())
        torch.autograd.graph.increment_version([t for t in written if t is not None])


def table_of_grads(parameters: Sequence[Any]) -> Any:
    """The native table of the parameters' gradients, if all are dense, distinct and on the CPU.

    It is made in one call, since for small tensors Python's loops would take longer than the pass.
    """
    if not (_HAS_EXCHANGE_API and parameters and getattr(parameters[0], "is_cpu", False)):
        return None
    if (chosen := choice()).path != "native":
        return None
    try:
        table = _native().Table(
            parameters, "grad", PLAIN, chosen.isa, torch.get_num_threads(), openmp()
        )
    except AttributeError:
        return None
    return table if not table.rejected and table.disjoint() else None


@cache
def _native() -> Any:
    return import_module("gradgate._kernels._native")


def views(tensors: Any) -> Any:
    """A list of tensors, or None, as the native code takes it."""
    return tensors if _HAS_EXCHANGE_API or tensors is None else list(map(_capsule, tensors))


def _capsule(tensor: torch.Tensor | None) -> Any:
    """The slower way to a tensor's memory, for a PyTorch without DLPack's exchange API."""
    if tensor is None:
        return None
    usable = type(tensor) in PLAIN and tensor.is_cpu and tensor.layout == torch.strided
    return to_dlpack(tensor.detach()) if usable else NotImplemented
