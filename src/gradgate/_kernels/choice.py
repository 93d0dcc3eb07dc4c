"""Which kernels run: ``GRADGATE_KERNELS``, ``GRADGATE_ISA``, and what this installation has."""

from __future__ import annotations

import os
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from gradgate._core import checks


class Choice(NamedTuple):
    """The kernel path in use, the reason for it, and the native instruction set, if any."""

    path: str
    why: str
    isa: str = ""

    @property
    def native(self) -> bool:
        """Whether dense tensors on the CPU get the native kernels."""
        return bool(self.isa)


def choice() -> Choice:
    return _choose(os.environ.get("GRADGATE_KERNELS", ""), os.environ.get("GRADGATE_ISA", ""))


@cache
def _choose(path: str, isa: str) -> Choice:
    if path:
        checks.choice("GRADGATE_KERNELS", path, "native", "portable", "triton")
    forced = f"GRADGATE_KERNELS={path}"
    if path == "portable":
        return Choice(path, forced)
    if path == "triton":
        if find_spec("triton") is None:
            raise ImportError(
                f"{forced}, but Triton is not installed. Install gradgate with its [triton] extra, "
                "or unset it."
            )
        cpu = _choose("", isa)
        return Choice(path, f"{forced}, for PyTorch on a GPU; {cpu.path} on the CPU", cpu.isa)
    try:
        from gradgate._kernels._native import instruction_sets
    except ImportError as error:
        why = f"the native kernels did not load: {error}"
        if not path:
            return Choice("portable", why)
        raise ImportError(
            f"{forced}, but {why}. Install gradgate again with GCC or Clang present, or unset it."
        ) from error
    supported = instruction_sets()
    isa = checks.choice("On this processor, GRADGATE_ISA", isa or supported[0], *supported)
    return Choice("native", forced if path else "the default for dense tensors on the CPU", isa)


def default_threads() -> int:
    """For a framework with no setting of its own: ``OMP_NUM_THREADS``, or every usable core."""
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
