"""What the optimizers compute.

Each step is ``weights −= rate × direction``. The rate is the learning rate, for LAMB times a trust
ratio. A formula gives the direction, and advances the moments: the buffers of the weights' shape
that it keeps. The methods here are the definition, which the portable back end runs as it stands.
A compiled back end has a kernel for each formula, and takes the fields as its arguments.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradgate._core.arrays import Array
from gradgate._core.norms import Norms


class Momentum(NamedTuple):
    """SGD. Sutskever et al., "On the importance of initialization and momentum", 2013."""

    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool

    @property
    def moments(self) -> tuple[str, ...]:
        """Their keys in the optimizer's state."""
        return ("momentum_buffer",) if self.momentum else ()

    @property
    def counts(self) -> bool:
        """Whether the formula needs each parameter's number of steps."""
        return bool(self.momentum and self.dampening)

    def coefficients(self, taken: Tensor) -> list[Tensor]:
        """What depends on the number of steps taken before this one. The first is not dampened."""
        return [torch.full_like(taken, 1 - self.dampening).masked_fill_(taken == 0, 1)]

    def direction(
        self, w: Tensor, g: Tensor, moments: Sequence[Tensor], coefficients: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The direction and the new moments. No argument is written to."""
        if self.weight_decay:
            g = g + self.weight_decay * w
        if not self.momentum:
            return g, []
        buffer = (self.momentum * moments[0]).add_(coefficients[0] * g if self.counts else g)
        return (self.momentum * buffer).add_(g) if self.nesterov else buffer, [buffer]


class Adaptive(NamedTuple):
    """Adam, AdamW and LAMB: m̂ / (√v̂ + eps), with the decay added to the gradient or to that."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    amsgrad: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    @property
    def counts(self) -> bool:
        return True

    def coefficients(self, taken: Tensor) -> list[Tensor]:
        return [
            1 / _bias_correction(self.beta1, taken + 1),
            1 / _bias_correction(self.beta2, taken + 1).sqrt(),
        ]

    def direction(
        self, w: Tensor, g: Tensor, moments: Sequence[Tensor], coefficients: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        if self.weight_decay and not self.decoupled:
            g = g + self.weight_decay * w
        mean = (g - moments[0]).mul_(1 - self.beta1).add_(moments[0])
        new = [mean, ((1 - self.beta2) * g).mul_(g).add_(self.beta2 * moments[1])]
        if self.amsgrad:
            new.append(torch.maximum(moments[2], new[1]))
        unbias1, unbias2 = coefficients
        direction = (unbias1 * mean).div_(new[-1].sqrt().mul_(unbias2).add_(self.eps))
        if self.weight_decay and self.decoupled:
            # A weight of −inf, as in a mask, must not become NaN.
            direction += self.weight_decay * w.nan_to_num(0, 0, 0)
        return direction, new


Formula: TypeAlias = Momentum | Adaptive


def trust_ratio(weights: Norms, directions: Norms) -> Array:
    """LAMB's ‖weights‖ / ‖direction‖, or 1 if either is 0 or not finite."""
    ratios = weights.scale / directions.scale * (weights.ratio / directions.ratio)
    usable = (weights.scale > 0) & (directions.scale > 0) & weights.finite & directions.finite
    return weights.xp.where(usable, ratios, 1.0)


def _bias_correction(beta: float, steps: Tensor) -> Tensor:
    """1 − beta^steps, without the cancellation that float32 would suffer."""
    return -torch.expm1(steps * (math.log(beta) if beta else -math.inf))
