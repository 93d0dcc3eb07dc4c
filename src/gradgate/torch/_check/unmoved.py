"""Whether the updates of 16-bit weights are too small to change them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradgate.torch._gradients.sampling import spread_view
from gradgate.torch._rounding.steps import mends_itself

LOOK_EVERY, PERIOD = 8, 40
_ELEMENTS = 32
_STUCK_SHARE = 0.9
_WARM_UP = 1.5
"""A learning rate that has grown by more than this between the looks is still warming up."""


def watch(optimizers: Sequence[Any], grads: Mapping[int, torch.Tensor | None]) -> list[Watched]:
    """Watch the 16-bit parameters that nothing compensates. ``grads`` is by their ``id``."""
    by_device: dict[torch.device, list[tuple[torch.Tensor, Any, torch.Tensor]]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for p in group["params"]:
                grad = grads.get(id(p))
                if p.dtype.itemsize != 2 or grad is None or not _rate(group):
                    continue
                views = spread_view(p, _ELEMENTS), spread_view(grad, _ELEMENTS)
                if views[0] is None or views[1] is None or mends_itself(optimizer, group, p):
                    continue
                if len(views[0]) == len(views[1]):
                    by_device.setdefault(p.device, []).append((p, group, views[1]))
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

    def look(self) -> None:
        now = self._weights()
        if now.shape == self._first.shape and now.device == self._first.device:
            self._unmoved &= now == self._first

    def flags(self) -> torch.Tensor:
        return torch.cat([self._had_gradient, self._unmoved])

    def stuck(self, flags: Any) -> list[torch.Tensor]:
        starts = np.cumsum([0, *self._sizes[:-1]])
        active, unmoved = np.add.reduceat(np.reshape(flags, (2, -1)).astype(int), starts, axis=1)
        steady = set(map(id, self.steady(_WARM_UP)))
        return [
            p
            for p, had_gradient, still in zip(self._parameters, active, unmoved, strict=True)
            if had_gradient and still >= _STUCK_SHARE * had_gradient and id(p) in steady
        ]

    def steady(self, growth: float) -> list[torch.Tensor]:
        """Those that still train, at a rate that has grown by no more than this factor."""
        rows = zip(self._parameters, self._groups, self._rates, strict=True)
        return [
            p for p, group, rate in rows if p.requires_grad and 0 < _rate(group) <= growth * rate
        ]

    def _weights(self) -> torch.Tensor:
        views = (spread_view(parameter, _ELEMENTS) for parameter in self._parameters)
        return torch.cat([view for view in views if view is not None] or [self._first[:0]])


def _rate(group: Any) -> float:
    """A group's learning rate. One that is on a device, or absent, counts as steady."""
    rate = group.get("lr")
    return 1.0 if rate is None or (torch.is_tensor(rate) and not rate.is_cpu) else float(rate)
