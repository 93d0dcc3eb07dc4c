"""Why a batch went wrong."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Cause: TypeAlias = Literal["input", "weights", "forward", "backward", "spike", "transient"]


@dataclass(frozen=True)
class Explanation:
    """What running a bad batch again has shown. ``str()`` says it in plain sentences."""

    cause: Cause
    """``"input"``, ``"weights"``, ``"forward"``, ``"backward"``, ``"spike"``, or ``"transient"``
    if it did not happen again."""
    batch: int | None = None
    """The micro-batch's position in its window, or None if no one of them is to blame."""
    rank: int | None = None
    """Whose window that is."""
    rows: tuple[int, ...] | None = None
    """The rows that are to blame, in order, or None if none can be singled out."""
    inputs: Any = field(default=None, repr=False, compare=False)
    """The batch, cut to those rows. It stays on the rank that had it."""
    module: str | None = None
    """The name of the innermost module, or None if the fault is outside the model."""
    operator: str | None = None
    """PyTorch's name for the operator, such as ``"sqrt"``."""
    where: str | None = None
    """The ``file:line`` that called it."""
    _text: str = field(default="", repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """All fields but ``inputs``, in a new dict of numbers, strings and lists."""
        return {
            "cause": self.cause,
            "batch": self.batch,
            "rank": self.rank,
            "rows": None if self.rows is None else list(self.rows),
            "module": self.module,
            "operator": self.operator,
            "where": self.where,
        }

    def __str__(self) -> str:
        return self._text
