from dataclasses import dataclass

import numpy as np

from gradgate._core import checks
from gradgate._core.arrays import Array, ArrayBackend, divide
from gradgate._core.norms import Norms
from gradgate._core.rule import Rule, State
from gradgate._core.seen import Seen
from gradgate._rules.history import increment_up_to, is_informative, shift_in, update_if_informative

# A floor on the standard deviation, as a fraction of the mean. Without one, the slightest rise
# after a run of equal norms would count as a spike.
_MIN_RELATIVE_DEVIATION = 0.01

_MAX_BURST = 8


@dataclass(frozen=True, repr=False)
class SkipSpikes(Rule):
    """Skip an update whose joint norm lies far above the recent mean. It clips nothing.

    With N the joint 2-norm, and μ and σ the mean and deviation of its last ``history`` values::

        skip if N > μ + sigma × max(σ, μ / 100)

    A skipped norm is remembered as the threshold that it crossed, so one spike hides no later one.
    After 8 skips in a row (or ``history``, if that is less), a further high norm is taken for a new
    level: its update is applied, and it replaces the newer half of the remembered norms. Wherever
    it stands in a list, this rule sees the gradients before any other has changed them.

    Args:
        sigma: How many deviations above the mean make a spike.
        history: How many norms are kept.
        warmup: How many updates pass before any is skipped.
        only: A glob pattern of names, or a list. The rule keeps to the tensors that match.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``sigma`` is negative, ``history`` is below 2, or ``warmup`` is below 1.

    Examples:
        >>> import numpy as np
        >>> from gradgate import SkipSpikes
        >>> from gradgate.numpy import Clipper
        >>> clipper = Clipper(SkipSpikes(warmup=3))
        >>> [clipper(np.array([norm])).reason for norm in (1.0, 1.2, 0.9, 50.0, 1.1)]
        [None, None, None, 'spike', None]

    References:
        OLMo-core's ``SkipStepOptimizer`` makes the same test of the norm, and of the loss too.
    """

    sigma: float = 6.0
    history: int = 128
    warmup: int = 64

    _skips = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            sigma=checks.limit("sigma", self.sigma),
            history=checks.integer("history", self.history, 2),
            warmup=checks.integer("warmup", self.warmup, 1),
        )

    def start(self) -> State:
        # Unused entries of "recent" are 0, and those of skipped updates are negative. Checkpoints
        # of JAX and of Paddle's graphs fix the state's shape, so it has no counter of skips.
        return {"count": 0.0, "recent": np.zeros(self.history)}

    def skip(self, seen: Seen, state: State) -> tuple[Array, State]:
        backend, norm = seen._scope.backend, seen.norm
        xp, threshold = backend.xp, self._threshold(backend, state)
        is_high = (state["count"] >= self.warmup) & (norm > threshold)
        burst = state["recent"][max(0, self.history - _MAX_BURST) :]
        lasts = is_high & ~xp.any(burst >= 0) & is_informative(norm)
        spike = is_high & ~lasts
        remembered = xp.where(spike, -threshold, norm)
        count = increment_up_to(xp, state["count"], max(self.warmup, self.history))
        # With half of the norms at each level, σ is half the rise. That leaves room for the new
        # level's own noise, and a spike of four times that level is still skipped.
        doubled_ages = backend.constant(tuple(range(2 * self.history - 2, -1, -2)))
        used = xp.where(count < self.history, count, float(self.history))
        is_replaced = doubled_ages < xp.where(lasts, used, 0.0)
        recent = xp.where(is_replaced, norm, shift_in(xp, state["recent"], remembered))
        new = {"count": count, "recent": recent}
        return spike, update_if_informative(xp, xp.abs(remembered), new, state)

    def _threshold(self, backend: ArrayBackend, state: State) -> Array:
        xp = backend.xp
        recent = xp.abs(state["recent"])
        used = xp.where(state["count"] < self.history, state["count"], float(self.history))
        mean = xp.sum(divide(xp, recent, used))
        gaps = xp.where(recent > 0, xp.abs(recent - mean), 0.0)
        deviation = Norms.of(xp, divide(xp, gaps, xp.sqrt(used)), 2).value
        floor = _MIN_RELATIVE_DEVIATION * mean
        return mean + self.sigma * xp.where(deviation > floor, deviation, floor)
