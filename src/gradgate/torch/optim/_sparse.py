"""The back end for a sparse gradient."""

from __future__ import annotations

import torch

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Norms
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.sparse import summed
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._portable import PortableSteps
from gradgate.torch.optim._rows import Rows, SkipFlag


class SparseSteps:
    """One row. Without moments or decay only the weights that have a gradient are touched.

    With them every weight moves, and the gradient is made dense for the length of the call.
    """

    takes_numpy, begun = False, True

    def __init__(self, formula: Formula, rows: Rows) -> None:
        self.backend: ArrayBackend = backend_on(rows.weights[0].device)
        self._formula = formula
        self._rows = rows

    def measure(self, factors: Array) -> tuple[Norms, Norms]:
        return self._dense().measure(factors)

    def step(self, factors: Array, rates: Array, skip: SkipFlag | None) -> None:
        if self._formula.moments or self._formula.weight_decay:
            self._dense().step(factors, rates, skip)
            return
        grad = self._summed()
        where = tuple(grad.indices())
        weights, _, *compensations = (column[0] for column in self._rows.shaped())
        touched = [[whole[where]] for whole in (weights, *compensations)]
        rows = Rows(touched[0], [grad.values()], [], touched[1] if compensations else None, None)
        self._steps(rows).step(factors, rates, skip)
        for whole, (stepped,) in zip((weights, *compensations), touched, strict=True):
            whole[where] = stepped

    def _summed(self) -> torch.Tensor:
        return summed(self._rows.grads[0].to_sparse())

    def _dense(self) -> PortableSteps:
        return self._steps(self._rows._replace(grads=[self._summed().to_dense()]))

    def _steps(self, rows: Rows) -> PortableSteps:
        return PortableSteps(self._formula, rows.real())
