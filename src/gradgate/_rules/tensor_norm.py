from dataclasses import dataclass

from gradgate._core import checks
from gradgate._core.pending import RuleScope
from gradgate._core.rule import Rule, State


@dataclass(frozen=True, repr=False)
class TensorNorm(Rule):
    """Multiply each gradient by ``max_norm / n`` where its own norm n is above ``max_norm``."""

    max_norm: float
    ord: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            max_norm=checks.limit("max_norm", self.max_norm), ord=checks.order("ord", self.ord)
        )

    def _apply(self, state: State, scope: RuleScope) -> State:
        scope.scale(scope.norms(self.ord).factor_to(self.max_norm))
        return state
