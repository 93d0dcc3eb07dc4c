"""The C++ back end, for dense tensors in CPU memory."""

from __future__ import annotations

import numpy as np
import torch

from gradgate._core.arrays import NUMPY, Array
from gradgate._core.norms import Norms
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._kernels.native import openmp, views
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._rows import Rows, SkipFlag


class NativeSteps:
    """Takes the rows whose tensors are real, of one dtype, and dense in the same order.

    Any others are listed in ``rejected``.
    """

    backend = NUMPY
    takes_numpy = begun = True

    def __init__(self, formula: Formula, rows: Rows, isa: str) -> None:
        from gradgate._kernels import _native

        self._count = len(rows.weights)
        self._formula = getattr(_native, type(formula).__name__)(*formula)
        self._steps = _native.Steps(
            views(rows.weights),
            views(rows.grads),
            [views(column) for column in rows.moments],
            views(rows.compensations),
            views(rows.counts),
            PLAIN,
            isa,
            torch.get_num_threads(),
            openmp(),
        )
        self.rejected = self._steps.rejected

    def measure(self, factors: Array) -> tuple[Norms, Norms]:
        scales, ratios = np.empty((2, 2, self._count))
        self._steps.measure(self._formula, self._vector(factors), scales.ravel(), ratios.ravel())
        return Norms(NUMPY.xp, scales[0], ratios[0]), Norms(NUMPY.xp, scales[1], ratios[1])

    def step(self, factors: Array, rates: Array, skip: SkipFlag | None) -> None:
        if skip is None or not skip.flag:
            self._steps.step(self._formula, self._vector(factors), self._vector(rates))

    def _vector(self, values: Array) -> Array:
        return np.full(self._count, values)
