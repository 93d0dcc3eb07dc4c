"""The Triton back end, for dense tensors of 16 or 32 bits on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Norms
from gradgate.torch._kernels.triton import steps
from gradgate.torch._kernels.triton.kernels import addresses_of, apart, join_chunks
from gradgate.torch._kernels.triton.table import DTYPES, THREADS, Table, launch
from gradgate.torch.optim._formulas import Adaptive, Formula
from gradgate.torch.optim._rows import Rows, SkipFlag, alike

# Each thread takes 16 bytes of a 16-bit column. In larger programs, six columns spill registers.
_STEP_THREADS = 128
BLOCK = 8 * _STEP_THREADS

_DTYPE = attrgetter("dtype")


class TritonSteps:
    """Rows on one device that share no weights. A step is one launch for each dtype."""

    takes_numpy, begun = False, True

    def __init__(self, formula: Formula, rows: Rows, table: Table, counts: Sequence[int]) -> None:
        self.backend: ArrayBackend = table.backend
        self._formula = formula
        self._kahan = rows.compensations is not None
        self._table = table
        self._counts = tuple(counts)

    @classmethod
    def of(cls, formula: Formula, rows: Rows) -> TritonSteps | None:
        """The back end, if it can take all rows: those whose tensors are laid out alike."""
        weights, grads, *state = columns = rows.shaped()
        counts = rows.counts or []
        if (addresses := addresses_of([*chain(*columns), *counts])) is None:
            return None
        dtypes, grad_dtypes = list(map(_DTYPE, weights)), list(map(_DTYPE, grads))
        if not (
            {*dtypes, *grad_dtypes}.issubset(DTYPES)
            and all(list(map(_DTYPE, column)) == dtypes for column in state)
            and set(map(_DTYPE, counts)) <= {torch.float32}
            and alike(columns)
            and apart(weights, addresses[: len(weights)])
        ):
            return None
        end = len(columns) * len(weights)
        sizes, kinds = list(map(Tensor.numel, weights)), list(zip(dtypes, grad_dtypes, strict=True))
        table = Table(weights[0].device, sizes, kinds, addresses[:end])
        return cls(formula, rows, table, addresses[end:])

    def measure(self, factors: Array) -> tuple[Norms, Norms]:
        partials = self._table.partials(2)
        self._run(factors, None, self._flag(False), self._coefficients(self._flag(True)), partials)
        weights, directions = (join_chunks(self._table, column, "squares") for column in partials.T)
        ones = torch.ones_like(weights)
        return Norms(self.backend.xp, weights, ones), Norms(self.backend.xp, directions, ones)

    def step(self, factors: Array, rates: Array, skip: SkipFlag | None) -> None:
        flag = self._flag(False) if skip is None else skip.flag
        self._run(factors, self._vector(rates), flag, self._coefficients(flag), None)

    def _coefficients(self, skip: Tensor) -> list[Tensor]:
        """The formula's coefficients for each row. The counts then rise, unless ``hold``."""
        if not self._counts:
            return []
        count, device = len(self._counts), self.backend.device
        taken = torch.empty(count, dtype=torch.float64, device=device)
        arguments = self.backend.constant(self._counts, torch.int64), count, taken, skip
        launch(steps.count_steps, device, -(-count // THREADS), *arguments, BLOCK=THREADS)
        return self._formula.coefficients(taken)

    def _run(
        self,
        factors: Tensor,
        rates: Tensor | None,
        skip: Tensor,
        coefficients: Sequence[Tensor],
        partials: Tensor | None,
    ) -> None:
        first, second, *_ = *coefficients, None, None
        arguments = self._vector(factors), rates, first, second, skip, partials
        for kind in self._table.plan.launches:
            self._table.run(
                steps.step,
                kind,
                *arguments,
                **_options(self._formula),
                KAHAN=self._kahan,
                DTYPE=DTYPES[kind[0]],
                GRAD_DTYPE=DTYPES[kind[1]],
                BLOCK=BLOCK,
                threads=_STEP_THREADS,
                # The compiler could fuse otherwise for aligned tensors than for the others.
                enable_fp_fusion=False,
            )

    def _vector(self, values: Tensor) -> Tensor:
        return values.expand(self._table.count).contiguous()

    def _flag(self, value: bool) -> Array:
        return self.backend.constant((value,), torch.bool)


def _options(formula: Formula) -> dict[str, Any]:
    """The formula as the arguments of ``steps.step``."""
    if isinstance(formula, Adaptive):
        numbers = formula.beta2, 1 - formula.beta2, formula.eps, 1 - formula.beta1
        nesterov, decay = False, "decoupled" if formula.decoupled else "coupled"
    else:
        numbers, nesterov, decay = (formula.momentum, 0.0, 0.0, 0.0), formula.nesterov, "coupled"
    return {
        **dict(zip(("beta2", "one_minus_beta2", "eps", "one_minus_beta1"), numbers, strict=True)),
        "decay": formula.weight_decay,
        "MOMENTS": len(formula.moments),
        "NESTEROV": nesterov,
        "DECAY": decay if formula.weight_decay else "none",
    }
