from dataclasses import dataclass

from gradgate._core import checks
from gradgate._core.pending import RuleScope
from gradgate._core.rule import Rule, State


@dataclass(frozen=True, repr=False)
class GlobalNorm(Rule):
    """Multiply all gradients by ``max_norm / N`` where their joint norm N is above ``max_norm``.

    The direction is kept, and there is no epsilon. ``ord`` is any number above 0, or ``inf``.
    Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks", 2013.
    """

    max_norm: float
    ord: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            max_norm=checks.limit("max_norm", self.max_norm), ord=checks.order("ord", self.ord)
        )

    def _apply(self, state: State, scope: RuleScope) -> State:
        scope.scale(scope.joint(self.ord).factor_to(self.max_norm))
        return state
