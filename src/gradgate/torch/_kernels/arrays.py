"""Small vectors as tensors on a device."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as torch_namespace

from gradgate._core.arrays import Array, ArrayBackend

# Device types that are known to compute in float64. An XPU is asked, and the others get float32.
HAS_FLOAT64 = {"cpu", "cuda", "meta"}

# Device types whose non-blocking copy may read its CPU source after that has been freed.
COPIES_LATE = {"mps"}

_HELD_FOR_GRAPHS: list[Any] = []


class TorchBackend(ArrayBackend):
    """Keeps norms, factors and the rules' state in tensors on one device."""

    def array(self, values: Any, dtype: Any = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        if not isinstance(values, torch.Tensor):
            if torch.compiler.is_compiling():
                return torch.tensor(values, dtype=dtype, device=self.device)
            if isinstance(values, (int, float)):
                return torch.full((), values, dtype=dtype, device=self.device)  # with no copy
            return upload(torch.tensor(values, dtype=dtype, device="cpu"), self.device)
        if values.is_cpu and self.device.type != "cpu" and not torch.compiler.is_compiling():
            return upload(values.to(dtype), self.device)
        # A copy to the CPU must be waited for; one to a device is ordered by its stream.
        return values.to(self.device, dtype, non_blocking=self.device.type != "cpu")

    def full(self, shape: tuple[int, ...], value: float, dtype: Any = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def constant(self, values: tuple[Any, ...], dtype: Any = None) -> Array:
        if torch.compiler.is_compiling() or is_capturing(self.device):
            # A tensor made during a capture has no values until a replay, so it cannot be cached.
            return self.array(values, dtype)
        return _constant(self, _stream(self.device), values, dtype)

    def fetch(self, arrays: Sequence[Array]) -> list[Any]:
        if not arrays:
            return []
        vectors = [self._as_vector(array) for array in arrays]
        flat = (torch.cat(vectors) if len(vectors) > 1 else vectors[0]).tolist()
        values, ends = np.array(flat), accumulate(array.numel() for array in arrays)
        pairs = zip(arrays, ends, strict=True)
        return [values[end - array.numel() : end].reshape(array.shape) for array, end in pairs]

    def _as_vector(self, array: torch.Tensor) -> torch.Tensor:
        if array.dtype != self.dtype or array.device != self.device:
            array = self.array(array)
        return array if array.ndim == 1 else array.reshape(-1)

    def ones_where(self, flag: Array, values: Array) -> Array:
        return values.masked_fill(flag, 1.0)  # ``where`` would first launch a kernel to make the 1

    def send(self, values: Array, to: ArrayBackend) -> Array:
        return to_backend(to, values)

    def can_defer(self) -> bool:
        return not (torch.compiler.is_compiling() or is_capturing(self.device))

    def can_read(self) -> bool:
        return self.device.type == "cpu" and not torch.compiler.is_compiling()

    def quiet(self) -> AbstractContextManager[Any]:
        return torch.no_grad()


@lru_cache(maxsize=256)
def _constant(backend: TorchBackend, stream: int, values: tuple[Any, ...], dtype: Any) -> Array:
    """Each stream has its own copy. It is written, read and freed in that stream's order."""
    with torch.inference_mode(False):
        return backend.array(values, dtype)


def _stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A CPU tensor on ``device``, in the order of its current stream, with no wait if safe."""
    if device.type == "cpu" or device.type in COPIES_LATE:
        return values.to(device)
    if device.type != "cuda":
        return values.to(device, non_blocking=True)
    # For pageable memory the driver may wait for the stream. PyTorch reuses pinned memory only once
    # the copy is done.
    with torch.cuda.device(device):
        pinned = values.pin_memory()
    if is_capturing(device):
        hold_for_graph(pinned)
    return pinned.to(device, non_blocking=True)


def download(values: torch.Tensor, until_then: int) -> torch.Tensor:
    """A CPU tensor that holds ``until_then`` until the device has copied ``values`` into it."""
    device = values.device.type
    # As in ``upload``, only a copy to pinned memory is sure not to wait.
    pin = device in ("cuda", "xpu")
    host = torch.full(values.shape, until_then, dtype=values.dtype, device="cpu", pin_memory=pin)
    return host.copy_(values, non_blocking=device not in COPIES_LATE)


def is_capturing(device: torch.device | None) -> bool:
    """Whether work for ``device`` is being recorded into a CUDA graph, and not run."""
    if device is None or device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def hold_for_graph(*small: Any) -> None:
    """Keep alive what a CUDA graph reads, for ever: nothing tells us when the graph is gone."""
    _HELD_FOR_GRAPHS.extend(small)


def backend_on(device: torch.device) -> TorchBackend:
    wide = device.type in HAS_FLOAT64 or (device.type == "xpu" and _xpu_has_float64(device))
    return TorchBackend(torch_namespace, torch.float64 if wide else torch.float32, device)


def _xpu_has_float64(device: torch.device) -> bool:
    return bool(torch.xpu.get_device_properties(device).has_fp64)


def to_backend(backend: ArrayBackend, tensor: torch.Tensor) -> Array:
    """A tensor as an array of any backend."""
    return backend.array(tensor if isinstance(backend, TorchBackend) else tensor.numpy(force=True))


def as_tensor(values: Array) -> torch.Tensor:
    """An array of any backend as a tensor, where it is."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.asarray(values))
