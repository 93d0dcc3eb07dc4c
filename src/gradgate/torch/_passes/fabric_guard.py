"""Under mixed precision, Fabric's modules raise in any backward pass but Fabric's own."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

WRAPPERS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
FLAG = "_in_fabric_backward"


@contextmanager
def as_fabrics_own() -> Iterator[None]:
    """Around backward passes of ours. It does nothing unless Fabric has been imported."""
    with ExitStack() as stack:
        for module in map(sys.modules.get, WRAPPERS):
            if hasattr(module, FLAG):
                stack.callback(setattr, module, FLAG, getattr(module, FLAG))
                setattr(module, FLAG, True)
        yield
