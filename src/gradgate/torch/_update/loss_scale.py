"""A ``GradScaler``, driven through its public methods without letting it touch the gradients."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from gradgate._core.errors import listing
from gradgate.torch._private import check_scaler
from gradgate.torch._update.parameters import ParameterSet
from gradgate.torch._update.update import Observer, Update


class LossScale(Observer):
    """Gives each window its scale, and afterwards lets the scale grow or back off."""

    def __init__(self, scaler: Any, parameters: ParameterSet) -> None:
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler or None, not {scaler!r}.")
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._parameters = parameters
        if self._scaler is not None:
            check_scaler(scaler)
        self.verify()

    def verify(self) -> None:
        if self._scaler is None:
            return
        pairs = zip(self._parameters.names.first, self._parameters.tensors, strict=True)
        if halves := [name for name, p in pairs if p.dtype == torch.float16 and p.requires_grad]:
            raise ValueError(
                f"{listing(halves)}: float16 parameters cannot be trained with a scaler, as "
                "unscaling would round their small gradients to 0 again. Keep them in float32 and "
                "use torch.autocast, or use bfloat16, or drop the scaler."
            )

    def current(self) -> torch.Tensor | None:
        if self._scaler is None:
            return None
        device = self._parameters.tensors[0].device
        return self._scaler.scale(torch.ones((), dtype=torch.float32, device=device))

    def after_update(self, update: Update) -> None:
        """Show the scaler one gradient, inf or 0, in place of the real ones."""
        if self._scaler is None or update.report.reason == "empty":
            return
        stand_in = self.current()  # which also starts a scaler that was only loaded
        assert stand_in is not None
        overflow = update.report.reason == "nonfinite"
        stand_in.grad = torch.full_like(stand_in, torch.inf if overflow else 0.0)
        optimizer: Any = SimpleNamespace(param_groups=[{"params": [stand_in]}])
        self._scaler.unscale_(optimizer)
        self._scaler.update()
