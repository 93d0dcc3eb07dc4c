"""Whether a loss that has risen and stays up is the weights' doing.

A loss also rises in good health: in a GAN, in reinforcement learning, at a change of data. The
weights have then been learning what it takes now, so the way back to earlier ones leads uphill.
Where the steps are too long, it leads downhill. The gradient tells which, with no further pass.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from gradgate._core.loss_course import LossCourse
from gradgate.torch._distributed import tensor_sums
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gradients.dtensors import local

_LEAST_BLAME, _MOST_BLAME = 0.75, 2.0
"""What going back would gain to first order, over the rise. On a parabola it is 2."""
_CLEAR_FALL, _FAR_ABOVE = 0.15, 0.5
"""A rise counts if the loss had fallen by this share of the first, or is now so far above that."""
_DISTRUST = 200
"""After its nth healthy rise, a loss is believed again once it has been calm for n times this."""
_RESTART = 1.5
"""A rate that is so many times its lowest since its peak is being restarted."""


class RiseJudge:
    def __init__(self, healthy_rises: int = 0, distrust: int = 0) -> None:
        self.healthy_rises, self.distrust = healthy_rises, distrust
        self._blame: list[float] = []
        self._rate = self._highest_rate = self._lowest_rate = 0.0

    def note(self, course: LossCourse, rate: float) -> None:
        """For each window."""
        if rate > self._highest_rate:
            self._highest_rate = self._lowest_rate = rate
        self._rate, self._lowest_rate = rate, min(self._lowest_rate, rate)
        if not course.high:
            self._blame, self.distrust = [], max(self.distrust - 1, 0)

    @property
    def is_restarting(self) -> bool:
        """Whether the rate has come back up, and no further than it was before."""
        return self._rate > _RESTART * self._lowest_rate

    def believes(self, course: LossCourse) -> bool:
        return not self.distrust or course.has_exploded

    def add_slope(self, course: LossCourse, slope: float) -> None:
        if (rise := course.last - min(course.best, course.first)) > 0:
            self._blame.append(max(-_MOST_BLAME, min(slope / rise, _MOST_BLAME)))

    def convicts(self, course: LossCourse, is_restart: bool) -> bool:
        """Once the loss stays up."""
        blame, self._blame = statistics.fmean(self._blame or [0.0]), []
        first, size = course.first, abs(course.first)
        if is_restart and course.present < first:
            return False
        can_tell = (
            course.best < first - _CLEAR_FALL * size or course.present > first + _FAR_ABOVE * size
        )
        if can_tell and self.believes(course) and blame >= _LEAST_BLAME:
            return True
        self.healthy_rises += 1
        self.distrust = self.healthy_rises * _DISTRUST
        return False


def slope_along(
    distances: Iterable[torch.Tensor | None], sums: Sums, norm: float, groups: Sequence[Any]
) -> float:
    """The gradient's product with the distances. It may have been scaled since it had ``norm``."""
    rows = np.zeros((2, len(sums.grads)))
    with torch.no_grad():
        for index, (grad, distance) in enumerate(zip(sums.grads, distances, strict=True)):
            if grad is not None and distance is not None and distance.numel():
                grad = local(grad).to_dense().to(torch.promote_types(grad.dtype, torch.float32))
                size = grad.abs().max().clamp(min=1e-30)  # or the squares might overflow
                unit = grad / size
                dot, length = (unit.conj() * distance).sum().real, unit.norm()
                dot, length, size = torch.stack([dot.to(size), length, size]).tolist()
                rows[:, index] = dot * size, (length * size) * (length * size)
    dot, square = tensor_sums.summed(rows, sums.parameters, groups).sum(1).tolist()
    slope: float = dot / math.sqrt(square) * norm if square > 0 else 0.0
    return math.inf if math.isnan(slope) else slope
