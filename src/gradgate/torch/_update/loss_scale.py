"""A ``GradScaler``, driven through its public methods without letting it touch the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from gradgate._core.errors import listing
from gradgate._core.names import Names


class LossScale:
    def __init__(self, scaler: Any) -> None:
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler or None, not {scaler!r}.")
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._device = torch.device("cpu")

    def check(self, names: Names, parameters: Sequence[torch.Tensor]) -> None:
        if self._scaler is None:
            return
        self._device = parameters[0].device
        pairs = zip(names.first, parameters, strict=True)
        if halves := [name for name, p in pairs if p.dtype == torch.float16 and p.requires_grad]:
            raise ValueError(
                f"{listing(halves)}: float16 parameters cannot be trained with a scaler, as "
                "unscaling would round their small gradients to 0 again. Keep them in float32 and "
                "use torch.autocast, or use bfloat16, or drop the scaler."
            )

    def current(self, device: torch.device) -> torch.Tensor | None:
        if self._scaler is None:
            return None
        return self._scaler.scale(torch.ones((), dtype=torch.float32, device=device))

    def update(self, overflow: bool) -> None:
        """Let the scale grow or back off, by showing the scaler one number that says which."""
        if self._scaler is None:
            return
        stand_in = self.current(self._device)  # which also starts a scaler that was only loaded
        assert stand_in is not None
        stand_in.grad = torch.full_like(stand_in, torch.inf if overflow else 0.0)
        optimizer: Any = SimpleNamespace(param_groups=[{"params": [stand_in]}])
        self._scaler.unscale_(optimizer)
        self._scaler.update()
