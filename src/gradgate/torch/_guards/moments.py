"""Whether Adam's second moment is kept in float16, where it underflows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradgate._core.errors import listing, warn

_SMALLEST_FLOAT16 = 2.0**-24


def check_moments(optimizer: Any, names_of: Callable[[list[torch.Tensor]], Sequence[str]]) -> None:
    """Call once it has its state. A larger ``eps`` bounds the steps, so it counts as a choice."""
    states = getattr(optimizer, "state", {})
    narrow = [
        parameter
        for group in optimizer.param_groups
        if isinstance(eps := group.get("eps"), int | float) and eps < _SMALLEST_FLOAT16
        for parameter in group["params"]
        if parameter.dtype == torch.float16
        and isinstance(state := states.get(parameter), dict)
        and getattr(state.get("exp_avg_sq"), "dtype", None) == torch.float16
    ]
    if narrow:
        warn(
            f"{type(optimizer).__name__} keeps the second moment of {listing(names_of(narrow))} in "
            "float16, where it is 0 for gradients below about 0.005. With so small an eps, their "
            "steps are then far too large, or NaN. Keep the weights in float32 under "
            "torch.autocast, or use bfloat16."
        )
