"""Every private name of MegEngine's that this package uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import megengine
from megengine.core._trace_option import set_symbolic_shape
from megengine.jit.tracing import is_tracing

__all__ = ["is_tracing", "plain_shapes", "replace", "wait"]


def wait() -> None:
    """Wait for MegEngine's queued operators, which exporting a tensor by DLPack does not do."""
    megengine._full_sync()


def replace(tensor: megengine.Tensor, values: megengine.Tensor) -> None:
    """Point the tensor at other memory, which is what "in place" means in MegEngine."""
    tensor._reset(values.astype(tensor.dtype))


@contextmanager
def plain_shapes() -> Iterator[None]:
    """Make ``shape`` a tuple under ``jit.trace`` too. That is safe, as parameters keep theirs."""
    before = set_symbolic_shape(False)
    try:
        yield
    finally:
        set_symbolic_shape(before)
