"""A held batch: its weights, the tensors in it, and the checks of what ``loss_of`` makes of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from gradgate._core.errors import listing
from gradgate.torch._gate.window import checked_weight
from gradgate.torch._kernels.memory import has_memory
from gradgate.torch._passes.graphs import checked_loss
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._passes.rows import tensors_in

Weights: TypeAlias = dict[Any, float]
"""By the name of each loss. A single loss, or the same weight for all, has the key None."""


class HeldBatch:
    """One micro-batch of a window."""

    def __init__(self, batch: Any, weight: Callable[[Any], Any] | None) -> None:
        self.batch, self.weights = batch, weigh(batch, weight)
        self.dropped = False
        self.random_state: RandomState | None = None
        """That in which it was first run."""
        self._tensors = [t for t in tensors_in(batch) if has_memory(t) and not t.is_inference()]
        self._versions = [tensor._version for tensor in self._tensors]

    def changed_tensors(self) -> list[torch.Tensor]:
        """Those that have been written to since the loader gave them."""
        return [t for t, v in zip(self._tensors, self._versions, strict=True) if t._version != v]

    def addresses(self) -> set[int]:
        return {tensor.data_ptr() for tensor in self._tensors}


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


def check_together(held: Sequence[HeldBatch]) -> None:
    for position, batch in enumerate(held):
        if batch.weights.keys() != held[0].weights.keys():
            raise ValueError(
                f"weight returned {_described(held[0].weights)} for one batch and "
                f"{_described(batch.weights)} for another. Return the same keys for all, with 0 "
                "where a loss has nothing to count."
            )
        changed = {tensor.data_ptr() for tensor in batch.changed_tensors()}
        if changed and any(changed & later.addresses() for later in held[position + 1 :]):
            raise ValueError(
                "The loader writes each batch into the memory of an earlier one, which the gate "
                "still holds. Have it give copies, or use backward() and step()."
            )


def checked_losses(value: Any, weights: Weights, weighted: bool, wrapped: bool) -> dict[Any, Any]:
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
            raise type(error)(f"loss_of returned {what}. {error}") from None
    # One term may be constant for a batch, as a router's loss is where no layer routes.
    counted = [
        loss for key, loss in losses.items() if wrapped or weights[key if weighted else None]
    ]
    if counted and not any(loss.requires_grad for loss in counted):
        checked_loss(counted[0], needs_graph=True)
    return losses


def _described(values: Mapping[Any, Any]) -> str:
    return "a single value" if None in values else f"the keys {listing(list(values), 10)}"
