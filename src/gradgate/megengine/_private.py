"""Every private name of MegEngine's that this package uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import megengine

from gradgate._core.support import MEGENGINE


def check() -> None:
    MEGENGINE.require(megengine, "_full_sync")
    MEGENGINE.require(megengine.Tensor, "_reset")
    MEGENGINE.require(megengine.core, "_trace_option")
    MEGENGINE.require(megengine.core._trace_option, "set_symbolic_shape")
    MEGENGINE.require(megengine.jit.tracing, "is_tracing")


def is_tracing() -> bool:
    return bool(megengine.jit.tracing.is_tracing())


def wait() -> None:
    """Wait for MegEngine's queued operators, which exporting a tensor by DLPack does not do."""
    megengine._full_sync()


def replace(tensor: megengine.Tensor, values: megengine.Tensor) -> None:
    """Point the tensor at other memory, which is what "in place" means in MegEngine."""
    tensor._reset(values.astype(tensor.dtype))


@contextmanager
def plain_shapes() -> Iterator[None]:
    """Make ``shape`` a tuple under ``jit.trace`` too. That is safe, as parameters keep theirs."""
    set_symbolic_shape = megengine.core._trace_option.set_symbolic_shape
    before = set_symbolic_shape(False)
    try:
        yield
    finally:
        set_symbolic_shape(before)
