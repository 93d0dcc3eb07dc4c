"""A ``GradScaler``, driven through its public methods without letting it touch the gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from gradgate._core.errors import listing, warn
from gradgate._core.report import Report
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._private import check_scaler, has_unscaled

_SMALLEST_FLOAT16 = torch.finfo(torch.float16).smallest_normal


class LossScale:
    """Gives each window its scale, and afterwards lets the scale grow or back off."""

    def __init__(self, scaler: Any, parameters: ParameterSet) -> None:
        self._warned = False
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler or None, not {scaler!r}.")
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._parameters = parameters
        if self._scaler is not None:
            check_scaler(scaler)
        self.check_dtypes()

    def has_unscaled(self, optimizers: Sequence[Any]) -> bool:
        scaler = self._scaler
        return scaler is not None and any(has_unscaled(scaler, item) for item in optimizers)

    def check_dtypes(self) -> None:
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

    def update(self, report: Report) -> None:
        """Show the scaler one gradient, inf or 0, in place of the real ones."""
        if self._scaler is None:
            return
        stand_in = self.current()  # which starts a scaler that was loaded
        assert stand_in is not None
        # No scale can mend a loss that is not finite, as the scale comes in after the forward pass.
        bad_data = report.reason == "nonfinite" and (
            report.loss is None or not math.isfinite(report.loss)
        )
        if bad_data or report.reason in ("empty", "failed", "diverged"):
            self.hold()
            return
        stand_in.grad = torch.full_like(
            stand_in, torch.inf if report.reason == "nonfinite" else 0.0
        )
        optimizer: Any = SimpleNamespace(param_groups=[{"params": [stand_in]}])
        self._scaler.unscale_(optimizer)
        self._scaler.update()
        self._check_for_underflow(report)

    def go_back_to(self, scale: float | None) -> None:
        """A run that diverges drives the scale down, and it would take long to grow again."""
        if scale is not None and self._scaler is not None:
            self._scaler.update(torch.full_like(self.current(), scale))  # type: ignore[arg-type]

    def hold(self) -> None:
        """Keep the scale, and have the scaler forget any gradients that a host had it unscale."""
        if self._scaler is not None and self.has_unscaled(self._parameters.optimizers):
            self._scaler.update(self.current())

    def _check_for_underflow(self, report: Report) -> None:
        scale = report.loss_scale
        if self._warned or report.skipped or scale is None or scale > 1:
            return
        elements = sum(p.numel() for p in self._parameters.tensors if p.requires_grad)
        if report.norm * scale < _SMALLEST_FLOAT16 * math.sqrt(elements):
            self._warned = True
            warn(
                f"The loss scale has fallen to {scale:g}, so low that gradients underflow to 0 in "
                f"float16: step {report.step} had a norm of {report.norm:.3g}. Look for NaN that "
                "arises in the backward pass, which is taken for an overflow; or use bfloat16."
            )
