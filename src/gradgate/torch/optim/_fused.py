"""The back end on PyTorch's fused optimizers, which is the default on an accelerator.

The fused operators skip on the device where ``found_inf`` is 1, and every write to a weight or a
moment goes through one. They would write a divided gradient back, so they get a scaled copy in its
place. That moves as many bytes as a clip in place does.

LAMB and Kahan's summation need the direction itself. The operator then steps a copy of the weights,
at a rate that leaves a multiple of the direction there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.factors import FLOAT32_MIN_NORMAL
from gradgate._core.norms import Norms
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.eager import eager_kernels
from gradgate.torch._kernels.memory import PLAIN, is_dense
from gradgate.torch.optim._formulas import Adaptive, Formula, Momentum, trust_ratio
from gradgate.torch.optim._rows import Rows, SkipFlag, alike
from gradgate.torch.optim._scratch import Scratch

# Device types with fused optimizers, and those of them whose kernels do not obey ``found_inf``.
HAS_FUSED = {"cuda", "meta", "mps", "xpu"}
CANNOT_SKIP = {"mps"}

# All temporaries of a step together. It leaves room below 256 MB for the allocator's rounding.
SCRATCH_BYTES = 240 << 20

# In ``weights + gain × direction`` with this gain, the weights are lost in the rounding.
_LARGE_GAIN = 2.0**40
_FLOAT32_MAX = torch.finfo(torch.float32).max
_PLAIN_SGD = Momentum(0.0, 0.0, 0.0, nesterov=False)


def is_fusable(
    formula: Formula, row: Sequence[Tensor], count: Tensor | None, adapts: bool, may_skip: bool
) -> bool:
    """For the shaped tensors of one row. ``may_skip`` says that the device decides on the skip."""
    weights = row[0]
    device, dtype = weights.device.type, weights.dtype
    if device not in HAS_FUSED or not dtype.is_floating_point:
        return False
    if device in CANNOT_SKIP and (may_skip or dtype != torch.float32):
        return False
    if count is not None and (count.device, count.dtype) != (weights.device, torch.float32):
        return False
    kahan = len(row) > 2 + len(formula.moments)
    if dtype == torch.float16 and (adapts or kahan or _is_dampened(formula)):
        return False  # what these keep in temporaries does not fit float16's range
    return (
        all(type(t) in PLAIN and t.dtype == dtype and t.layout == torch.strided for t in row)
        and is_dense(weights)
        and alike([[tensor] for tensor in row])
    )


def bucket_bytes(rows: Rows, adapts: bool) -> int:
    """The most weights for which the temporaries fit: gradients, directions, and two moments."""
    return SCRATCH_BYTES // (4 if adapts else 1 if rows.compensations is None else 2)


class FusedSteps:
    """Fusable rows of one dtype on one device, that share no weights and fit ``limit`` bytes.

    A single row may be larger, and goes through in pieces.
    """

    takes_numpy = True

    def __init__(self, formula: Formula, rows: Rows, limit: int) -> None:
        self.backend: ArrayBackend = backend_on(rows.weights[0].device)
        self.begun = False
        self._formula, self._counts = formula, list(rows.counts or ())
        self._pieces = _pieces(rows, limit)
        self._adapts = False

    def adapt_in_step(self) -> bool:
        """Have ``step`` find and apply the trust ratios, which saves ``measure``, if it can."""
        self._adapts = len(self._pieces) == 1
        return self._adapts

    def measure(self, factors: Array) -> tuple[Norms, Norms]:
        counts = list(torch._foreach_add(self._counts, 1))
        by_piece = [self._measure(piece, factors, counts) for piece in self._pieces]
        if len(by_piece) == 1:
            return by_piece[0]
        xp = self.backend.xp
        weights, directions = (
            Norms.stack(xp, [Norms.concat(xp, norms).joint(2)])
            for norms in zip(*by_piece, strict=True)
        )
        return weights, directions

    def step(self, factors: Array, rates: Array, skip: SkipFlag | None) -> None:
        undampened = None
        if _is_dampened(self._formula):  # each row's count says whether this is its first step
            (undampened,) = self._formula.coefficients(
                self.backend.array(torch.stack(self._counts))
            )
        for piece in self._pieces:
            self._step(piece, factors, rates, skip, undampened)

    def _step(
        self,
        rows: Rows,
        factors: Array,
        rates: Array,
        skip: SkipFlag | None,
        undampened: Tensor | None,
    ) -> None:
        formula, divisor = self._formula, None
        found_inf = None if skip is None else skip.found_inf
        if undampened is not None:
            grads = self._dampened(rows, factors, undampened)
            formula = formula._replace(dampening=0.0, weight_decay=0.0)  # type: ignore[call-arg]
        elif rows.weights[0].dtype == torch.float16 and not _is_one(factors):
            grads, divisor = self._with_divisor(rows.grads, self.backend.array(factors))
        else:
            grads = self._scaled(rows.grads, factors)
        rows = rows._replace(grads=grads)
        per_row = self._adapts or rates.ndim
        if not per_row and rows.compensations is None:
            self._begin(skip)
            _fused(formula, rows, rates, found_inf, divisor)
            return

        scratch = Scratch(rows.weights)
        self._begin(skip)
        rates = rates if isinstance(rates, Tensor) else rates.tolist()
        gain = _directions(formula, rows, scratch, found_inf)
        if self._adapts:
            rates = rates * trust_ratio(*self._norms(rows, scratch, gain))
        if per_row:
            scratch.scale(rates / gain)
        targets = rows.compensations or rows.weights
        _subtract(targets, scratch.tensors, 1.0 if per_row else rates / gain, found_inf)
        if rows.compensations is not None:
            _carry_over(rows.weights, targets, scratch, found_inf)

    def _begin(self, skip: SkipFlag | None) -> None:
        """The first write, once the temporaries are there: the counts rise."""
        if self.begun:
            return
        rise = skip.rise if skip and self._counts else None
        self.begun = True
        if rise is not None:
            torch._foreach_add_(self._counts, rise, alpha=1)  # alpha picks the tensor's overload
        elif self._counts:
            torch._foreach_add_(self._counts, 1)

    def _measure(self, rows: Rows, factors: Array, counts: list[Tensor]) -> tuple[Norms, Norms]:
        moments = [Scratch.copy_of(column).tensors for column in rows.moments]
        trial = Rows(rows.weights, self._scaled(rows.grads, factors), moments, None, counts)
        scratch = Scratch(rows.weights)
        return self._norms(rows, scratch, _directions(self._formula, trial, scratch, None))

    def _norms(self, rows: Rows, directions: Scratch, gain: float) -> tuple[Norms, Norms]:
        of_weights, gained = (
            eager_kernels(tensors).measure(2) for tensors in (rows.weights, directions.tensors)
        )
        return of_weights, gained.times(1 / gain)

    def _scaled(self, grads: Sequence[Tensor], factors: Array) -> Sequence[Tensor]:
        """``factors × grads``: a copy, unless the factors are known to be 1."""
        if isinstance(factors, Tensor):
            if not factors.ndim:  # in any other dtype, it would cost a launch for each tensor
                return torch._foreach_mul(list(grads), factors.to(grads[0].dtype))
        elif _is_one(factors):
            return grads
        elif _fit_float32(factors):
            return torch._foreach_mul(list(grads), factors.tolist())
        scratch = Scratch.copy_of(grads)
        scratch.scale(self.backend.array(factors))
        return scratch.tensors

    def _with_divisor(
        self, grads: Sequence[Tensor], factors: Tensor
    ) -> tuple[Sequence[Tensor], Tensor]:
        """A copy and what the operator divides it by, as true gradients may underflow float16."""
        scratch = Scratch.copy_of(grads)
        if factors.ndim:
            greatest = factors.abs().max().clamp_min(FLOAT32_MIN_NORMAL)
            scratch.scale(factors / greatest)
            factors = greatest
        return scratch.tensors, factors.reciprocal().float()

    def _dampened(self, rows: Rows, factors: Array, shares: Tensor) -> Sequence[Tensor]:
        """What SGD adds to its buffer: each row's share of the true gradient with its decay."""
        scratch, factors = Scratch.copy_of(rows.grads), self.backend.array(factors)
        if decay := self._formula.weight_decay:
            scratch.scale(factors)
            torch._foreach_add_(scratch.tensors, list(rows.weights), alpha=decay)
        scratch.scale(shares if decay else shares * factors)
        return scratch.tensors


def _fused(
    formula: Formula,
    rows: Rows,
    rate: Array | float,
    found_inf: Tensor | None,
    divisor: Tensor | None = None,
) -> None:
    """PyTorch's operator for the formula. The counts must include this step."""
    options: dict[str, Any] = {
        "lr": rate.float() if isinstance(rate, Tensor) else float(rate),
        "weight_decay": formula.weight_decay,
        "maximize": False,
        "grad_scale": divisor,
        "found_inf": found_inf,
    }
    columns: list[Any] = [rows.weights, rows.grads, *rows.moments]
    operator: Callable[..., None]
    if isinstance(formula, Adaptive):
        beta1, beta2, eps, _, decoupled, amsgrad = formula
        operator = torch._fused_adamw_ if decoupled else torch._fused_adam_
        columns += [rows.counts] if amsgrad else [[], rows.counts]
        options |= {"beta1": beta1, "beta2": beta2, "eps": eps, "amsgrad": amsgrad}
    else:
        operator = torch._fused_sgd_
        columns += [] if formula.momentum else [[]]
        options |= {"momentum": formula.momentum, "nesterov": formula.nesterov}
        options |= {"dampening": 0.0, "is_first_step": False}
    try:
        operator(*columns, **options)
    except NotImplementedError:
        if not rows.weights[0].is_meta:  # which lacks some of them, and has nothing to compute
            raise


def _subtract(
    targets: Sequence[Any], values: Sequence[Any], rate: Array | float, found_inf: Tensor | None
) -> None:
    """``targets −= rate × values``, unless the step is skipped."""
    _fused(_PLAIN_SGD, Rows(targets, values, [], None, None), rate, found_inf)


def _directions(formula: Formula, rows: Rows, scratch: Scratch, found_inf: Tensor | None) -> float:
    """Advance the moments, and leave ``gain × direction`` in ``scratch``. Returns the gain."""
    gain = 1.0
    if not formula.weight_decay:
        scratch.flat.zero_()
    else:
        scratch.load(rows.weights)
        scratch.zero_nonfinite()  # a weight of −inf, as in a mask, must not become NaN
        gain = _LARGE_GAIN  # the operator reads the weights for their decay
        if isinstance(formula, Adaptive) and formula.decoupled:  # the weights are the decay's term
            gain = min(1 / formula.weight_decay, _LARGE_GAIN)
            formula = formula._replace(weight_decay=0.0)
    _fused(formula, rows._replace(weights=scratch.tensors), -gain, found_inf)
    return gain


def _carry_over(
    weights: Sequence[Tensor], owed: Sequence[Any], scratch: Scratch, found_inf: Tensor | None
) -> None:
    """Add to the weights what they can hold of ``owed``, and leave the rest there."""
    scratch.load(weights)
    _subtract(weights, owed, -1.0, found_inf)
    torch._foreach_sub_(scratch.tensors, list(weights))
    scratch.zero_nonfinite()
    _subtract(owed, scratch.tensors, -1.0, found_inf)


def _pieces(rows: Rows, limit: int) -> list[Rows]:
    first = rows.weights[0]
    if len(rows.weights) > 1 or first.nbytes <= limit:
        return [rows]
    size, step = first.numel(), limit // first.itemsize

    def piece(start: int) -> Rows:
        return rows.viewed(lambda t: t.as_strided((size,), (1,))[start:][:step] if t.ndim else t)

    return list(map(piece, range(0, size, step)))


def _is_dampened(formula: Formula) -> bool:
    return isinstance(formula, Momentum) and formula.counts


def _is_one(factors: Array) -> bool:
    return not isinstance(factors, Tensor) and bool((factors == 1).all())


def _fit_float32(factors: Array) -> bool:
    sizes = np.abs(factors)
    return bool(((sizes >= FLOAT32_MIN_NORMAL) & (sizes <= _FLOAT32_MAX)).all())
