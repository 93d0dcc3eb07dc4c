import math
from dataclasses import dataclass

from gradgate._core import checks
from gradgate._core.arrays import Array, ArrayBackend, divide
from gradgate._core.norms import Norms
from gradgate._core.rule import Rule, State
from gradgate._core.seen import Seen
from gradgate._rules.history import clamp_max, increment_up_to, update_if_informative

_EPS = 1e-6  # keeps the z-score finite when the deviation is 0


@dataclass(frozen=True, repr=False)
class ZClip(Rule):
    """Pull back a joint norm that lies far above its running mean.

    With N the joint 2-norm, μ its running mean and σ its running deviation::

        s = (N − μ) / (σ + 1e-6)
        T = μ + σ z² / s  if s > z,  else N
        g ← g × min(1, min(T, max_norm) / N)
        μ ← alpha μ + (1 − alpha) T
        σ² ← alpha σ² + (1 − alpha) (T − μ)²

    Args:
        alpha: The share of μ and σ² that an update keeps, from 0 to 1.
        z: How many deviations above the mean make an outlier.
        warmup: How many norms seed μ and σ. Those are limited by ``max_norm`` alone.
        max_norm: A fixed limit besides. ``inf`` lifts it.
        only: A glob pattern of names, or a list. The rule keeps to the tensors that match.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``alpha`` is out of its range, a limit is negative, or ``warmup`` is below 1.

    Examples:
        >>> import numpy as np
        >>> from gradgate import ZClip
        >>> from gradgate.numpy import Clipper
        >>> clipper = Clipper(ZClip(warmup=2, max_norm=float("inf")))
        >>> [round(clipper(np.array([norm])).norm_after, 3) for norm in (1.0, 3.0, 12.0)]
        [1.0, 3.0, 2.625]

    References:
        Kumar, Owen, Chowdhury and Güra, "ZClip: adaptive spike mitigation for LLM pre-training",
        2025, arXiv:2504.02507.
    """

    alpha: float = 0.97
    z: float = 2.5
    warmup: int = 25
    max_norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            alpha=checks.between("alpha", self.alpha, 0, 1),
            z=checks.limit("z", self.z),
            warmup=checks.integer("warmup", self.warmup, 1),
            max_norm=checks.limit("max_norm", self.max_norm),
        )

    def start(self) -> State:
        # Store the standard deviation, since the variance would overflow and underflow far sooner.
        return {"count": 0.0, "mean": 0.0, "deviation": 0.0}

    def factor(self, seen: Seen, state: State) -> tuple[Array, State]:
        scope = seen._scope
        xp, joint = scope.backend.xp, scope.joint()
        norm, mean, deviation = joint.value, state["mean"], state["deviation"]
        score = divide(xp, norm - mean, deviation + _EPS)
        spike = (state["count"] >= self.warmup) & (score > self.z)
        spike_target = mean + deviation * divide(xp, self.z * self.z, score)
        limit = clamp_max(xp, xp.where(spike, spike_target, math.inf), self.max_norm)
        new = self._update_statistics(scope.backend, state, xp.where(spike, spike_target, norm))
        return joint.factor_to(limit), new

    def _update_statistics(self, backend: ArrayBackend, state: State, target: Array) -> State:
        """Update the moving averages, or during warm-up the exact ones by Welford's method."""
        xp, count = backend.xp, state["count"]
        in_warmup = count < self.warmup
        rate = xp.where(in_warmup, 1 / (count + 1), 1 - self.alpha)
        gap = target - state["mean"]
        # σ² ← (1 − rate) (σ² + gap_weight × gap²), where gap is measured from the old mean.
        gap_weight = xp.where(in_warmup, rate, rate * self.alpha)
        terms = xp.stack([state["deviation"], xp.sqrt(gap_weight) * xp.abs(gap)])
        new = {
            "count": increment_up_to(xp, count, self.warmup),
            "mean": state["mean"] + rate * gap,
            "deviation": Norms.of(xp, terms, 2).times(xp.sqrt(1 - rate)).value,
        }
        return update_if_informative(xp, target, new, state)
