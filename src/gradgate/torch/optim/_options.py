"""Reading and checking a parameter group's options."""

from __future__ import annotations

from typing import Any, TypeAlias

from torch import Tensor

from gradgate._core import checks

Group: TypeAlias = dict[str, Any]


def check_common(group: Group) -> None:
    """Refuse bad values of the options that every optimizer has."""
    if isinstance(lr := group["lr"], Tensor) and lr.numel() != 1:
        raise ValueError(f"lr has shape {tuple(lr.shape)}. A tensor must have one element.")
    if not isinstance(lr, Tensor) or lr.is_cpu:
        at_least_zero("lr", lr)
    at_least_zero("weight_decay", group["weight_decay"])
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True is not supported, since this step is hidden from autograd. "
            "Use PyTorch's optimizer, after a gradgate.torch.Clipper."
        )


def at_least_zero(name: str, value: Any) -> None:
    if (number := checks.number(name, plain(value))) < 0:
        raise ValueError(f"{name} must be 0 or more, not {number}.")


def plain(value: Any) -> Any:
    """An option as a Python value. Any of them may be a tensor."""
    return value.item() if isinstance(value, Tensor) else value
