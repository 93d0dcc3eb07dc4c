"""Small vectors as tensors on a device."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as torch_namespace

from gradgate._space import Array, Space

# Device types that are known to compute in float64. The others get float32 throughout.
HAS_FLOAT64 = {"cpu", "cuda", "meta"}


class TorchSpace(Space):
    def array(self, values: Any, dtype: Any = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        if not isinstance(values, torch.Tensor):
            values = torch.tensor(values, dtype=dtype, device="cpu")
        # A copy to the host must be waited for; one to a device is ordered by its stream.
        return values.to(self.device, dtype, non_blocking=self.device.type != "cpu")

    def constant(self, values: tuple[Any, ...], dtype: Any = None) -> Array:
        if torch.compiler.is_compiling():
            return self.array(values, dtype)
        return _constant(self, values, dtype)

    def fetch(self, arrays: Sequence[Array]) -> list[Any]:
        if not arrays:
            return []
        flat = torch.cat([self.array(array).reshape(-1) for array in arrays]).tolist()
        pieces = np.split(
            np.array(flat), np.cumsum([array.numel() for array in arrays[:-1]], dtype=int)
        )
        return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]

    def quiet(self) -> AbstractContextManager[Any]:
        return torch.no_grad()


@lru_cache(maxsize=256)
def _constant(space: TorchSpace, values: tuple[Any, ...], dtype: Any) -> Array:
    with torch.inference_mode(False):
        return space.array(values, dtype)


def space_on(device: torch.device) -> TorchSpace:
    dtype = torch.float64 if device.type in HAS_FLOAT64 else torch.float32
    return TorchSpace(torch_namespace, dtype, device)


def as_tensor(values: Array) -> torch.Tensor:
    """An array of any space as a tensor, where it is."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.asarray(values))
