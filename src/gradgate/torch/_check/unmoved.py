"""Whether the updates of 16-bit weights are too small to change them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gradgate.torch._gradients.sampling import spread_view
from gradgate.torch._rounding.steps import mends_itself

LOOK_EVERY, PERIOD = 8, 40
_ELEMENTS = 32
_STUCK_SHARE = 0.9


def watch(optimizer: Any) -> list[Watched]:
    """Watch the 16-bit parameters that have a gradient, and that nothing compensates."""
    by_device: dict[torch.device, list[tuple[torch.Tensor, Any, torch.Tensor]]] = {}
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p.dtype.itemsize != 2 or p.grad is None or not _rate(group):
                continue
            weights, grad = spread_view(p, _ELEMENTS), spread_view(p.grad, _ELEMENTS)
            if weights is None or grad is None or mends_itself(optimizer, group, p):
                continue
            if len(weights) == len(grad):
                by_device.setdefault(p.device, []).append((p, group, grad))
    return [Watched(rows) for rows in by_device.values()]


class Watched:
    """Samples of some parameters on one device, end to end."""

    def __init__(self, rows: list[tuple[torch.Tensor, Any, torch.Tensor]]) -> None:
        self._parameters, self._groups = [row[0] for row in rows], [row[1] for row in rows]
        self._rates = list(map(_rate, self._groups))
        self._sizes = [len(row[2]) for row in rows]
        self._had_gradient = torch.cat([row[2] for row in rows]) != 0
        self._first = self._weights()
        self._unmoved = self._had_gradient.clone()

    def look(self) -> list[tuple[torch.Tensor, bool]]:
        """Each parameter that still trains, at a rate that has not risen, and if it is stuck."""
        now = self._weights()
        if now.shape == self._first.shape and now.device == self._first.device:
            self._unmoved &= now == self._first
        flags = torch.stack([self._had_gradient, self._unmoved]).cpu().numpy().astype(int)
        active, unmoved = np.add.reduceat(flags, np.cumsum([0, *self._sizes[:-1]]), axis=1)
        are_stuck = ((active > 0) & (unmoved >= _STUCK_SHARE * active)).tolist()
        rows = zip(self._parameters, self._groups, self._rates, are_stuck, strict=True)
        return [
            (p, is_stuck)
            for p, group, rate, is_stuck in rows
            if p.requires_grad and 0 < _rate(group) <= rate
        ]

    def _weights(self) -> torch.Tensor:
        views = (spread_view(parameter, _ELEMENTS) for parameter in self._parameters)
        return torch.cat([view for view in views if view is not None] or [self._first[:0]])


def _rate(group: Any) -> float:
    """A group's learning rate. One that is on a device, or absent, counts as steady."""
    rate = group.get("lr")
    return 1.0 if rate is None or (torch.is_tensor(rate) and not rate.is_cpu) else float(rate)
