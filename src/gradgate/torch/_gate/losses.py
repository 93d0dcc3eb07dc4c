"""Checking the losses, weights and options that the user gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradgate._core import checks
from gradgate._core.errors import listing
from gradgate.torch._gate.weighting import Weights
from gradgate.torch._gradients.dtensors import whole
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes.graphs import checked_loss

_METRICS = "Metrics must be a dict of their own: return (loss, metrics)."


def loss_value(loss: torch.Tensor, is_needed: bool = True) -> float | torch.Tensor:
    """A number if reading it costs nothing, and else a copy on its device."""
    loss = whole(loss)  # even if it is not needed here, as this may be a collective
    if not is_needed:
        return 0.0
    if loss.is_cpu:
        return loss.item()
    return loss.detach().reshape(()).to(backend_on(loss.device).dtype, copy=True)


def checked_weight(weight: Any) -> float:
    if weight is None:
        return 1.0
    if isinstance(weight, torch.Tensor):
        if weight.numel() != 1:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}. Pass one number, such as mask.sum()."
            )
        weight = whole(weight).item()
    size = float(weight) if type(weight) is int else checks.number("weight", weight)
    if not 0 <= size < math.inf:
        raise ValueError(
            f"weight must be finite and 0 or more, not {size}. It is the number of things that the "
            "loss is a mean of."
        )
    return size


def check_options(options: Mapping[str, Any]) -> None:
    """An error from the backward pass itself would cost the window, so these come before it."""
    for name, value in options.items():
        if name not in ("inputs", "retain_graph", "create_graph"):
            raise TypeError(
                f"backward() has no option {name!r}. It takes weight, metrics, inputs, "
                "retain_graph and create_graph."
            )
        if isinstance(value, list | tuple) and not value:
            raise ValueError(f"{name}= is empty. Pass the parameters to get gradients, or None.")


def weigh(batch: Any, weight: Callable[[Any], Any] | None) -> Weights:
    if weight is None:
        return {None: 1.0}
    value = weight(batch)
    values = value if isinstance(value, Mapping) else {None: value}
    if not values or any(each is None for each in values.values()):
        raise TypeError(
            f"weight(batch) returned {value!r}. Return the number of things that the loss is a "
            "mean of, or with several losses a dict of such numbers."
        )
    return {key: checked_weight(each) for key, each in values.items()}


def check_same_keys(weights: Sequence[Weights]) -> None:
    for each in weights:
        if each.keys() != weights[0].keys():
            raise ValueError(
                f"weight returned {_described(weights[0])} for one batch and {_described(each)} "
                "for another. Return the same keys for all, with 0 where a loss has nothing to "
                "count."
            )


def checked_losses(
    value: Any, weights: Weights, weighted: bool, wrapped: bool, needs_graph: bool = True
) -> dict[Any, Any]:
    """What ``loss_of`` returned, by the name of each loss."""
    losses = dict(value) if isinstance(value, Mapping) else {None: value}
    if not losses:
        raise ValueError("loss_of returned an empty dict. Return a loss, or a dict of losses.")
    if weighted and losses.keys() != weights.keys():
        raise ValueError(
            f"loss_of returned {_described(losses)}, but weight returned {_described(weights)}. "
            "Return one loss and one weight, or two dicts with the same keys."
        )
    for key, loss in losses.items():
        try:
            checked_loss(loss, needs_graph=False)
        except (TypeError, ValueError) as error:
            what = "the wrong thing" if key is None else f"the wrong thing under {key!r}"
            hint = f" {_METRICS}" * (key is not None or isinstance(loss, tuple))
            raise type(error)(f"loss_of returned {what}. {error}{hint}") from None
    # One term may be constant for a batch, as a router's loss is where no layer routes.
    counted = [
        loss for key, loss in losses.items() if wrapped or weights[key if weighted else None]
    ]
    if needs_graph and counted and not any(loss.requires_grad for loss in counted):
        checked_loss(counted[0], needs_graph=True)
    return losses


def _described(values: Mapping[Any, Any]) -> str:
    return "a single value" if None in values else f"the keys {listing(list(values), 10)}"
