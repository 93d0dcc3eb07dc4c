"""The micro-batches of one update: their weights and losses, and the factor that they add up to."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradgate._core import checks
from gradgate._core.engine import Outcome
from gradgate._core.report import Report
from gradgate.torch._gradients.dtensors import whole
from gradgate.torch._kernels.arrays import backend_on, to_backend
from gradgate.torch._update.reduce import Replicas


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

    length: int
    expected: int
    """The length, or what is left of the epoch if that is less."""
    weighted: bool
    scale: torch.Tensor | None
    """The loss scale when the window opened, which holds for all of it."""
    divisor: float = 0.0
    weights: list[float] = field(default_factory=list)
    losses: list[float | torch.Tensor] = field(default_factory=list)
    awaits_step: bool = False
    due: bool = False

    def admit(self, weighted: bool) -> None:
        if len(self.weights) >= self.length:
            raise RuntimeError(
                f"The window of {self.length} is full. Call step() after each backward(), also "
                "after loading a state that was saved between the two, and add up the losses of "
                "one batch before passing them."
            )
        if weighted != self.weighted:
            raise ValueError(
                "This window has micro-batches both with and without weight=. Give it to all of "
                "them, or to none."
            )

    def weigh(self, weight: float, usual: float | None, fixed: bool) -> float:
        """Settle the divisor for this weight. Returns the factor that the sums so far then need.

        Ranks add their gradients together, so among them it is ``fixed`` by what all of them know.
        """
        before = self.divisor
        if not before:
            fits = fixed or (self.expected > 1 and weight >= (usual or 0) / 64)
            self.divisor = self.expected * (usual if usual and fits and self.weighted else weight)
        if not fixed and weight > 2 * self.divisor:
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
        self.due = last or len(self.weights) >= self.length

    def state(self) -> dict[str, Any]:
        return {
            **vars(self),
            "scale": None if self.scale is None else self.scale.item(),
            "weights": list(self.weights),
            "losses": [float(loss) for loss in self.losses],
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any], device: torch.device) -> Window:
        window = cls(**{name: state[name] for name in cls.__dataclass_fields__})
        window.weights, window.losses = list(window.weights), list(window.losses)
        if state["scale"] is not None:
            window.scale = torch.tensor(state["scale"], dtype=torch.float32, device=device)
        return window


class Totals:
    """A window summed over the data-parallel ranks, on the device."""

    def __init__(self, window: Window, replicas: Replicas) -> None:
        backend = backend_on(replicas.device)
        self._scale = None if window.scale is None else backend.array(window.scale)
        if all(isinstance(loss, float) for loss in window.losses):
            self._losses = backend.array(window.losses)
        else:
            self._losses = torch.stack([backend.array(loss).reshape(()) for loss in window.losses])
        batches, counted = len(window.weights), window.divisor > 0
        own = [
            math.fsum(window.weights),
            window.divisor,
            counted,
            batches,
            batches * window.weighted,
        ]
        loss = (self._losses * backend.array(window.weights)).sum()
        self._sums = replicas.sum(torch.cat([loss[None], backend.array(own)]))
        self.usual_weight: float | None = None

        # The ranks' gradients are averaged. Those with any weight all used the same divisor.
        _, weight, divisors, having, everywhere, weighted = self._sums
        factor = divisors / having * replicas.size / weight
        if self._scale is not None:
            factor = factor / self._scale
        # A factor beyond float32 (a collapsed scale) counts as the overflow that it would cause.
        usable = factor <= torch.finfo(torch.float32).max
        usable &= (weighted == 0) | (weighted == everywhere)
        self.factor = torch.where(usable, factor, math.inf)

    def report(self, outcome: Outcome) -> Report:
        extras = [self._sums, self._losses] + ([] if self._scale is None else [self._scale])
        fields, (sums, losses, *scale) = outcome.fetch(
            *(to_backend(outcome.backend, x) for x in extras)
        )
        loss, weight, _, _, batches, weighted = sums.tolist()
        if 0 < weighted < batches:
            raise ValueError(
                "Some ranks gave weight= in this window and others did not, so it has no mean and "
                "was dropped. Give weight= on all ranks, or on none."
            )
        self.usual_weight = weight / batches if weighted else None
        fields["weight"] = weight
        fields["loss"] = loss / weight if weight else None
        fields["loss_scale"] = float(scale[0]) if scale else None
        fields["nonfinite_batches"] = tuple(np.flatnonzero(~np.isfinite(losses)).tolist())
        if not weight:  # the factor was inf, which is what made the rules skip
            fields.update(reason="empty", norm=0.0, norm_after=0.0, nonfinite=(), tensor_norms={})
        return Report(fields.copy)
