"""The verify stage: whether the gradients are still those that the gate left."""

from __future__ import annotations

import torch

from gradgate._core.errors import warn
from gradgate.torch._update.parameters import ParameterSet
from gradgate.torch._update.update import Observer, Update


class GradientMonitor(Observer):
    """Watches the first and the last gradient between two micro-batches."""

    def __init__(self, parameters: ParameterSet, warns: bool) -> None:
        self._parameters, self._warns = parameters, warns
        self._seen: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def remember(self) -> None:
        having = [p for p in self._parameters.tensors if p.grad is not None] if self._warns else []
        self._seen = [
            (p, g, g._version) for p in having[:1] + having[-1:] if (g := p.grad) is not None
        ]

    def after_batch(self, loss: torch.Tensor, weight: float) -> None:
        self.remember()

    def after_update(self, update: Update) -> None:
        self._seen = []

    def before_batch(self, opens: bool) -> None:
        if not opens:
            self.check()

    def check(self) -> None:
        seen, self._seen = self._seen, []
        if any(p.grad is not grad or grad._version != version for p, grad, version in seen):
            warn(
                "The gradients changed between two micro-batches of a window, so the update will "
                "not be their mean. Remove zero_grad() and any clipping from the loop, and keep "
                "other losses away from these parameters with backward(..., inputs=...)."
            )
