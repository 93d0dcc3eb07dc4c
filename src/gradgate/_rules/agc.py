import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradgate._core import checks
from gradgate._core.interface import WHOLE, WeightKernels
from gradgate._core.pending import RuleScope
from gradgate._core.rule import Rule


@dataclass(frozen=True, repr=False)
class AGC(Rule):
    """Limit the gradient of each output unit in proportion to that unit's weights.

    A unit is one index along ``unit_axis``. A vector or a scalar is one unit. For a unit with the
    weights w and the gradient g::

        g ← g × min(1, ratio × max(‖w‖, eps) / ‖g‖)

    A unit whose weights hold NaN or inf gets the least limit, ``ratio × eps``.

    Args:
        ratio: The greatest ratio of a unit's gradient norm to its weight norm.
        eps: The least weight norm, so that weights of zero can still learn.
        unit_axis: The axis of a layer's outputs. By default it is the framework's own: the last in
            JAX outside Equinox's modules, 1 for a matrix in Paddle, and otherwise 0.
        only: A glob pattern of names, or a list. The rule keeps to the tensors that match.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``ratio`` or ``eps`` is negative or NaN. At the first update, if a tensor has
            no axis ``unit_axis``.

    Examples:
        >>> import numpy as np
        >>> from gradgate import AGC
        >>> from gradgate.numpy import Clipper
        >>> gradient, weight = np.array([[3.0, 4.0], [0, 0.1]]), np.array([[0, 10.0], [0, 10.0]])
        >>> Clipper(AGC(0.1))(gradient, params=weight).clipped
        True
        >>> gradient.round(6).tolist()
        [[0.6, 0.8], [0.0, 0.1]]

    References:
        Brock, De, Smith and Simonyan, "High-performance large-scale image recognition without
        normalization", 2021, arXiv:2102.06171.
    """

    ratio: float = 0.01
    eps: float = 1e-3
    unit_axis: int | None = None

    _needs_weights = True
    _writes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(ratio=checks.limit("ratio", self.ratio), eps=checks.number("eps", self.eps))
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and 0 or more, not {self.eps}.")
        if self.unit_axis is not None:
            self._set(unit_axis=checks.integer("unit_axis", self.unit_axis))

    def _check(self, scope: RuleScope, names: Sequence[str], weights: WeightKernels) -> None:
        if self.unit_axis is None:
            return
        for index, ndim in enumerate(weights.ndims):
            if ndim > 1 and scope.includes(index) and not -ndim <= self.unit_axis < ndim:
                raise ValueError(
                    f"unit_axis={self.unit_axis} is out of range for {names[index]!r}, which has "
                    f"{ndim} axes. Choose another axis, or leave the tensor out with exclude=."
                )

    def _write(self, scope: RuleScope) -> None:
        if self.ratio == math.inf:
            return
        weights = scope.weights
        axes = [
            self._axis(weights, index) if scope.includes(index) else None
            for index in range(len(weights.ndims))
        ]
        weight_norms = weights.kernels.measure_units(axes)
        # Non-finite weights get the smallest limit, so that NaN does not spread to their gradient.
        above_eps = weight_norms.finite & (weight_norms.value > self.eps)
        limits = weight_norms.xp.where(
            above_eps, weight_norms.times(self.ratio).value, self.ratio * self.eps
        )
        scope.limit_units(axes, scope.backend.array(limits))

    def _axis(self, weights: WeightKernels, index: int) -> int:
        ndim = weights.ndims[index]
        axis = weights.output_axes[index] if self.unit_axis is None else self.unit_axis
        return axis % ndim if ndim > 1 else WHOLE
