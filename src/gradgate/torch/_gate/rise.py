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
_LEAST_BLAME_IF_STEADY = 0.5
"""For a loss that has gone ``_DISTRUST`` updates and more with no healthy rise."""
_CLEAR_FALL, _FAR_ABOVE = 0.15, 0.5
"""A rise counts if the loss had fallen by this share of the first, or is now so far above that."""
_DISTRUST = 200
"""After its nth healthy rise, a loss is believed again once it has been calm for n times this."""
_RESTART = 1.5
"""A rate that is so many times its lowest since its peak is being restarted."""
_EDIT_SHOWS_WITHIN, _HEALING = 5, 0.9
"""In updates; and the share of its first height below which a rise is healing."""


class RiseJudge:
    def __init__(self, healthy_rises: int = 0, distrust: int = 0) -> None:
        self.healthy_rises, self.distrust = healthy_rises, distrust
        self._blame: list[float] = []
        self._height: float | None = None
        """Of the present rise, when it began."""
        self._rate = self._highest_rate = self._lowest_rate = 0.0
        self._edited_at, self._was_edited = -math.inf, False
        self._has_gone_back = self._going_back_helped = False

    def note(self, step: int, course: LossCourse, rate: float, is_edited: bool) -> None:
        """For each window. Weights that are edited in every step, as by a clamp, do not count."""
        if rate > self._highest_rate:
            self._highest_rate = self._lowest_rate = rate
        self._rate, self._lowest_rate = rate, min(self._lowest_rate, rate)
        if is_edited and not self._was_edited:
            self._edited_at = step
        if self._has_gone_back:
            self._going_back_helped = not course.high
        self._was_edited, self._has_gone_back = is_edited, False
        if not course.high:
            self._blame, self._height, self.distrust = [], None, max(self.distrust - 1, 0)
        elif self._height is None:
            self._height = course.last - course.best

    def note_recovery(self) -> None:
        self._has_gone_back, self._going_back_helped = True, False
        self._blame, self._height = [], None

    def note_trust(self) -> None:
        """The run has stayed well since its last recovery."""
        self._going_back_helped = False

    def believes(self, course: LossCourse) -> bool:
        return not self.distrust or course.has_exploded

    def add_slope(self, course: LossCourse, slope: float) -> None:
        if (rise := course.last - min(course.best, course.first)) > 0:
            self._blame.append(max(-_MOST_BLAME, min(slope / rise, _MOST_BLAME)))

    def is_excused(self, course: LossCourse) -> bool:
        """By a rate that is being restarted, or by an edit of the weights that is healing."""
        is_restart = self._rate > _RESTART * self._lowest_rate and course.present < course.first
        follows_edit = abs(course.since - self._edited_at) <= _EDIT_SHOWS_WITHIN
        is_healing = course.present - course.best < _HEALING * (self._height or 0.0)
        return is_restart or (follows_edit and is_healing and not course.has_exploded)

    def convicts(self, course: LossCourse) -> bool:
        """Once the loss stays up. Dead units have no gradient, but going back has shown enough."""
        first, size = course.first, abs(course.first)
        has_fallen = course.best < first - _CLEAR_FALL * size
        can_tell = self.believes(course) and (
            has_fallen or course.present > first + _FAR_ABOVE * size
        )
        is_steady = not self.healthy_rises and course.since >= _DISTRUST
        least = _LEAST_BLAME_IF_STEADY if is_steady else _LEAST_BLAME
        if self._going_back_helped or (can_tell and statistics.fmean(self._blame or [0]) >= least):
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
