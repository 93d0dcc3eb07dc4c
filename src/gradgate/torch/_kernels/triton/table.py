"""Where the tensors are, and which chunk of which one each program of a launch takes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from gradgate._kernels.mixed import grouped
from gradgate.torch._kernels.arrays import backend_on

DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}

# Triton's interpreter follows addresses in CPU memory, so it can serve only CPU tensors.
_INTERPRETED = triton.knobs.runtime.interpret
DEVICE_TYPE = "cpu" if _INTERPRETED else "cuda"

# Not tuned on a GPU. A chunk is long enough that looking it up costs little beside reading it, and
# short enough that ten million elements keep every multiprocessor busy.
CHUNK = 1 << 15
THREADS = 256


class _Words(tuple[int, ...]):
    """A long tuple that is hashed only once."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class Plan(NamedTuple):
    """The chunks of a list of tensors, those of one kind together. It holds no address."""

    words: _Words
    """Each tensor's size, then each tensor's first chunk, then each chunk's tensor."""
    launches: dict[Any, range]
    """The chunks of each kind."""
    chunks: int


@lru_cache(maxsize=64)
def _plan(sizes: tuple[int, ...], kinds: tuple[Hashable, ...]) -> Plan:
    firsts, launches = [0] * len(sizes), {}
    owners: list[int] = []
    for kind, indices in grouped(np.flatnonzero(sizes).tolist(), kinds.__getitem__).items():
        start = len(owners)
        for index in indices:
            firsts[index] = len(owners)
            owners += [index] * -(-sizes[index] // CHUNK)
        launches[kind] = range(start, len(owners))
    return Plan(_Words([*sizes, *firsts, *owners]), launches, len(owners))


class Table:
    """Dense tensors on one device, as kernels find them. Tensors of one kind share a launch.

    ``addresses`` has one column after another, each with an entry for every tensor: a step has
    columns for the weights, the gradients and the moments. The device keeps the tables that it has
    seen, by their content, so one is uploaded only when a tensor has moved to a new place.
    """

    def __init__(
        self,
        device: torch.device,
        sizes: Sequence[int],
        kinds: Sequence[Hashable],
        addresses: Sequence[int],
    ) -> None:
        self.backend = backend_on(device)
        self.count = len(sizes)
        self.plan = _plan(tuple(sizes), tuple(kinds))
        self._addresses = _Words(addresses)

    def words(self) -> torch.Tensor:
        return self.backend.constant(self.plan.words, torch.int64)  # type: ignore[no-any-return]

    def partials(self, columns: int) -> torch.Tensor:
        """Room for some results of each chunk."""
        shape = max(1, self.plan.chunks), columns
        return torch.empty(shape, dtype=torch.float64, device=self.backend.device)

    def run(self, kernel: Any, kind: Hashable, *arguments: Any, **constants: Any) -> None:
        """Run one program for each chunk of this kind."""
        chunks = self.plan.launches[kind]
        table = self.words(), self.backend.constant(self._addresses, torch.int64)
        where = *table, self.count, chunks.start
        launch(kernel, self.backend.device, len(chunks), *where, *arguments, **constants)


def launch(
    kernel: Any,
    device: torch.device,
    programs: int,
    *arguments: Any,
    threads: int = THREADS,
    **constants: Any,
) -> None:
    """Launch on ``device``'s current stream. Left alone, Triton would take the current device's."""
    with _current(device):
        kernel[(programs,)](*arguments, **constants, num_warps=threads // _warp_size(device))


@cache
def _warp_size(device: torch.device) -> int:
    """Of ``device``, which must be the current one."""
    return 32 if _INTERPRETED else triton.runtime.driver.active.get_current_target().warp_size


def _current(device: torch.device) -> AbstractContextManager[Any]:
    # The interpreter computes with NumPy, which warns of what a GPU does in silence.
    return torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
