"""Norms that need no guard against overflow, and so take a launch or two where others take ten."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
import torch
from array_api_compat import torch as torch_namespace

from gradgate._core.arrays import NUMPY, Array
from gradgate._core.norms import Axis, Norms
from gradgate.torch._kernels.foreach import ORDERS


class PlainNorms(Norms):
    """Norms of numbers of at most 32 bits, in a float64 tensor. Their squares fit it too."""

    def __init__(self, values: torch.Tensor) -> None:
        self.xp, self.scale = torch_namespace, values
        self._ratio: Array = None
        self._joint: dict[float, PlainNorms] = {}

    @property
    def ratio(self) -> Array:
        if self._ratio is None:
            self._ratio = torch.ones_like(self.scale)
        return self._ratio

    @property
    def value(self) -> Array:
        return self.scale

    @property
    def finite(self) -> Array:
        return self.scale < math.inf

    @property
    def any_nonfinite(self) -> Array:
        return ~self.joint(2).finite  # which the rules will want anyway

    def factor_to(self, limit: Array, eps: float = 0.0) -> Array:
        if not (isinstance(limit, float) and 0 < limit < math.inf):  # 0 / 0 and inf / inf are 1
            return super().factor_to(limit, eps)
        # ``limit / tensor`` goes by the reciprocal, and can give just under 1 for a norm of limit.
        return torch.div(limit, self.scale + eps if eps else self.scale).clamp_max_(1.0)

    def joint(self, ord: float, axis: Axis = None) -> Norms:
        if axis is not None or ord not in ORDERS or not self.scale.numel():
            return super().joint(ord, axis)
        if ord not in self._joint:
            self._joint[ord] = PlainNorms(torch.linalg.vector_norm(self.scale, ord))
        return self._joint[ord]


class FetchedNorms(Norms):
    """``PlainNorms`` that have been fetched."""

    def __init__(self, values: Array, total: Array = None) -> None:
        super().__init__(NUMPY.xp, values, _ones(len(values)))
        total = np.sqrt(values.dot(values)) if total is None else total
        self._total = Norms(NUMPY.xp, total, np.float64(1))

    @property
    def value(self) -> Array:
        return self.scale

    def times(self, factors: Array) -> Norms:
        if np.ndim(factors) or not math.isfinite(total := self._total.scale * factors):
            return super().times(factors)
        return FetchedNorms(self.scale * factors, total)

    @property
    def any_nonfinite(self) -> Array:
        return ~self._total.finite

    def joint(self, ord: float, axis: Axis = None) -> Norms:
        return self._total if ord == 2 and axis is None else super().joint(ord, axis)


@lru_cache(maxsize=16)
def _ones(length: int) -> Array:
    return np.broadcast_to(1.0, length)  # which cannot be written
