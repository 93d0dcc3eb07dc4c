"""What ``loss_of`` returns, and whether a pass that was run again has given the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

_ON_CPU, _ON_ACCELERATOR = 1e-5, 1e-3
"""Relative tolerances. An accelerator adds in no fixed order, and often rounds that to 16 bits."""


def without_metrics(value: Any) -> tuple[Any, Any]:
    """The loss or the dict of losses, and the metrics or None."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping | None)
    return value if is_pair else (value, None)


def are_same_losses(
    earlier: Sequence[float | torch.Tensor], now: Sequence[float | torch.Tensor]
) -> bool:
    """A loss near 0 is judged by the size of the largest. For tensors on a device this waits."""
    on_device = any(isinstance(loss, torch.Tensor) and not loss.is_cpu for loss in earlier)
    first, second = list(map(float, earlier)), list(map(float, now))
    limit = (_ON_ACCELERATOR if on_device else _ON_CPU) * max(map(abs, first), default=0.0)
    return all(abs(a - b) <= limit for a, b in zip(first, second, strict=True))
