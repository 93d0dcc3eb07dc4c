from dataclasses import dataclass

from gradgate._core import checks
from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.rule import Rule, State
from gradgate._core.seen import Seen
from gradgate._rules.history import clamp_max, increment_up_to, is_informative


@dataclass(frozen=True, repr=False)
class AdaGC(Rule):
    """Limit each tensor's norm to a little over its own running mean.

    With n the 2-norm of the tensor g, and γ its usual norm::

        g ← g × min(1, ratio × γ / n)
        γ ← beta γ + (1 − beta) × clipped n

    A zero or absent gradient leaves γ alone.

    Args:
        ratio: How far above γ a norm may lie.
        beta: The share of γ that an update keeps, from 0 to 1.
        warmup: For this many updates the joint norm is limited to ``max_norm`` instead, and γ is
            the least clipped n so far.
        max_norm: The limit during the warm-up, and for a tensor that has no γ yet.
        only: A glob pattern of names, or a list. The rule keeps to the tensors that match.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``beta`` is out of its range, or another argument is negative.

    Examples:
        >>> import numpy as np
        >>> from gradgate import AdaGC
        >>> from gradgate.numpy import Clipper
        >>> clipper = Clipper(AdaGC(warmup=1))
        >>> _ = clipper([np.array([0.01]), np.array([0.8])])
        >>> gradients = [np.array([0.5]), np.array([0.8])]
        >>> _ = clipper(gradients)
        >>> gradients
        [array([0.0104]), array([0.8])]

    References:
        Wang and others, "AdaGC: improving training stability for large language model pretraining",
        2025, arXiv:2502.11034.
    """

    ratio: float = 1.04
    beta: float = 0.99
    warmup: int = 100
    max_norm: float = 1.0

    _per_tensor = ("usual",)  # the key under which checkpoints store γ

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            ratio=checks.limit("ratio", self.ratio),
            beta=checks.between("beta", self.beta, 0, 1),
            warmup=checks.integer("warmup", self.warmup, 0),
            max_norm=checks.limit("max_norm", self.max_norm),
        )

    def _start(self, backend: ArrayBackend, tensors: int) -> State:
        return {"count": backend.full((), 0.0), "usual": backend.full((tensors,), 0.0)}

    def factor(self, seen: Seen, state: State) -> tuple[Array, State]:
        scope = seen._scope
        xp, norms, gamma = scope.backend.xp, scope.norms(), state["usual"]
        in_warmup, has_gamma = state["count"] < self.warmup, gamma > 0
        tensor_factors = norms.factor_to(xp.where(has_gamma, self.ratio * gamma, self.max_norm))
        factors = xp.where(in_warmup, norms.joint(2).factor_to(self.max_norm), tensor_factors)

        clipped = norms.times(factors).value
        running = gamma + (1 - self.beta) * (clipped - gamma)
        new_gamma = xp.where(
            has_gamma, xp.where(in_warmup, clamp_max(xp, gamma, clipped), running), clipped
        )
        return factors, {
            "count": increment_up_to(xp, state["count"], self.warmup),
            "usual": xp.where(is_informative(clipped), new_gamma, gamma),
        }
