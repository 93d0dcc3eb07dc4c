"""The micro-batches of one update: their weights, their losses and their shares."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gradgate._core import checks
from gradgate._core.windows import WindowPolicy
from gradgate.torch._gradients.dtensors import whole

_MAX_SHORTFALL = 64
"""A first weight this many times below the usual one starts a new guess. Up to there, a gradient
loses at most 6 of the 30 powers of two that float16 spans."""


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


def checked_loss(loss: Any, needs_graph: bool) -> None:
    if not isinstance(loss, torch.Tensor) or not loss.is_floating_point():
        what = loss.dtype if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(f"The loss must be a real floating-point tensor, not {what}.")
    if loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, not of shape {tuple(loss.shape)}. Pass its .mean()."
        )
    if needs_graph and not loss.requires_grad:
        raise ValueError(
            "The loss does not require grad. Compute it outside torch.no_grad(), from parameters "
            "that are not all frozen, and do not detach it. Under DDP or FSDP even a loss of "
            "weight 0 must come from the model, as the other ranks wait for its backward pass."
        )


def check_options(options: Mapping[str, Any]) -> None:
    """Beforehand, since an error from the backward pass itself costs the window."""
    for name, value in options.items():
        if name not in ("inputs", "retain_graph", "create_graph"):
            raise TypeError(
                f"backward() has no option {name!r}. It takes weight, inputs, retain_graph and "
                "create_graph."
            )
        if isinstance(value, list | tuple) and not value:
            raise ValueError(f"{name}= is empty. Pass the parameters to get gradients, or None.")


@dataclass
class Window:
    """Each micro-batch is backpropagated as ``loss × weight / divisor × scale``.

    The divisor is a guess at the window's total weight, put right at the end. A good guess keeps
    the gradients at the size that a loss scale is tuned for, and an exact one saves a write pass.
    """

    policy: WindowPolicy
    expected: int
    """The length, or what is left of the epoch if that is less."""
    weighted: bool
    scale: torch.Tensor | None
    """The loss scale when the window opened, which holds for all of it."""
    divisor: float = 0.0
    weights: list[float] = field(default_factory=list)
    losses: list[float | torch.Tensor] = field(default_factory=list)
    awaits_step: bool = False
    """Whether ``step`` has yet to be called for the last micro-batch."""
    due: bool = False
    """Whether that call makes an update."""

    def admit(self, weighted: bool) -> None:
        if self.policy.is_full(self.weights):
            raise RuntimeError(
                f"The window of {len(self.weights)} is full. Call step() after each backward(), "
                "also after loading a state that was saved between the two, and add up the "
                "losses of one batch before passing them."
            )
        if weighted != self.weighted:
            raise ValueError(
                "This window has micro-batches both with and without weight=. Give it to all of "
                "them, or to none."
            )

    def settle_divisor(self, weight: float, usual: float | None, shared: bool) -> float:
        """Settle the divisor for this weight. Returns the factor that the sums so far then need.

        Ranks add their gradients together, so theirs is ``shared`` and never changes.
        """
        before = self.divisor
        if not before:
            fits = shared or (self.expected > 1 and weight >= (usual or 0) / _MAX_SHORTFALL)
            self.divisor = self.expected * (usual if usual and fits and self.weighted else weight)
        if not shared and weight > 2 * self.divisor:
            self.divisor = self.expected * weight
        return before / self.divisor if before else 1.0

    def seed(self, loss: torch.Tensor, weight: float) -> torch.Tensor:
        """The gradient to start from, which is cheaper than one more node in the graph."""
        seed = torch.full_like(loss, weight / self.divisor)
        return seed if self.scale is None else seed.mul_(self.scale.to(loss.device))

    def add(self, loss: torch.Tensor, weight: float, last: bool) -> None:
        loss = whole(loss)
        value = 0.0 if not weight else loss.item() if loss.is_cpu else loss.detach().clone()
        self.weights.append(weight)
        self.losses.append(value)
        self.awaits_step = True
        self.due = last or self.policy.is_full(self.weights)
