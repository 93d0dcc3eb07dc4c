"""The options of ``recover=``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradgate._core import checks
from gradgate._core.frozen import Frozen


class Recover(Frozen):
    """For ``recover=``: how a run whose weights have gone bad goes back to earlier ones.

    ``recover=True`` stands for ``Recover()``.

    Args:
        every: The updates between two snapshots. None is 25, or a hundredth of the run so far if
            that is more.
        lr_factor: What each recovery multiplies the learning rate by, above 0 and at most 1.
        tries: After so many recoveries with no new trusted snapshot, the next raises
            ``TooManySkipsError``.
        also: Further things to take back, such as an EMA of the weights. Each has a ``state_dict``
            and a ``load_state_dict``.

    Raises:
        TypeError: If an item of ``also`` lacks those methods.
        ValueError: If a number is out of its range.

    Examples:
        >>> import gradgate
        >>> gradgate.Recover(every=100, lr_factor=0.5).tries
        5
    """

    every: int | None
    lr_factor: float
    tries: int
    also: tuple[Any, ...]

    def __init__(
        self,
        every: int | None = None,
        lr_factor: float = 0.3,
        tries: int = 5,
        also: Sequence[Any] = (),
    ) -> None:
        if not 0 < (factor := checks.number("lr_factor", lr_factor)) <= 1:
            raise ValueError(f"lr_factor must be above 0 and at most 1, not {factor}.")
        items = (also,) if hasattr(also, "state_dict") else tuple(also)
        for item in items:
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise TypeError(
                    f"also= has a {type(item).__name__}, which cannot be taken back. Pass things "
                    "that have state_dict() and load_state_dict(), such as modules."
                )
        vars(self).update(
            every=None if every is None else checks.integer("every", every, 1),
            lr_factor=factor,
            tries=checks.integer("tries", tries, 1),
            also=items,
        )

    def __repr__(self) -> str:
        also = f", also=({', '.join(type(item).__name__ for item in self.also)})" * bool(self.also)
        return f"Recover(every={self.every}, lr_factor={self.lr_factor}, tries={self.tries}{also})"
