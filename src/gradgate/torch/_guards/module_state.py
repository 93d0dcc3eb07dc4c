"""What goes with a module's buffers, and must go back with them when a window starts again.

A cache is often a buffer beside a plain attribute that says how long it is.
"""

from __future__ import annotations

from types import NoneType
from typing import Any

import torch

from gradgate.torch._private import buffer_slots


class ModuleState:
    """Which tensors are a module's buffers, and its numbers. It copies no tensor's values."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.buffers = buffer_slots(module)
        self._attributes = dict(vars(module))
        self._was_lazy = any(map(torch.nn.parameter.is_lazy, self.buffers.values()))

    def restore(self) -> None:
        module = self._module
        if self._was_lazy:  # it stays initialized
            still_lazy = any(map(torch.nn.parameter.is_lazy, buffer_slots(module).values()))
            if hasattr(module, "reset_running_stats") and not still_lazy:
                module.reset_running_stats()  # type: ignore[operator]
            return
        for key, now in buffer_slots(module).items():
            if now is not (then := self.buffers.get(key, now)):
                setattr(module, key, then)
        for key, now in vars(module).items():
            then = self._attributes.get(key, now)
            if now is not then and _is_plain(now) and _is_plain(then):
                vars(module)[key] = then


def _is_plain(value: Any) -> bool:
    """A tensor that requires grad is left out: it may be a view of weights that FSDP has freed."""
    if isinstance(value, torch.Tensor):
        return not value.requires_grad
    return isinstance(value, int | float | tuple | NoneType)
