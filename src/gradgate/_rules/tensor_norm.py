from dataclasses import dataclass

from gradgate._core import checks
from gradgate._core.arrays import Array
from gradgate._core.rule import Rule, State
from gradgate._core.seen import Seen


@dataclass(frozen=True, repr=False)
class TensorNorm(Rule):
    """Limit the norm of each gradient by itself.

    This is ``GlobalNorm``'s formula for one tensor at a time, as in Keras's ``clipnorm``. With n
    the p-norm of the tensor g::

        g ← g × min(1, max_norm / n)

    Args:
        max_norm: The limit. 0 zeroes the gradients, and ``inf`` never clips.
        ord: The order p of the norm: any number above 0, or ``inf``.
        only: A glob pattern of names, or a list. The rule keeps to the tensors that match.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``max_norm`` is negative or NaN, or ``ord`` is not above 0.

    Examples:
        >>> import numpy as np
        >>> from gradgate import TensorNorm
        >>> from gradgate.numpy import Clipper
        >>> gradients = [np.array([3.0, 4.0]), np.array([0.5])]
        >>> Clipper(TensorNorm(1))(gradients).clipped
        True
        >>> gradients
        [array([0.6, 0.8]), array([0.5])]

    References:
        Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks",
        2013, arXiv:1211.5063.
    """

    max_norm: float
    ord: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            max_norm=checks.limit("max_norm", self.max_norm), ord=checks.order("ord", self.ord)
        )

    def factor(self, seen: Seen, state: State) -> tuple[Array, State]:
        return seen._scope.norms(self.ord).factor_to(self.max_norm), state
