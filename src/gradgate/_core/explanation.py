"""Why a batch went wrong."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Cause: TypeAlias = Literal[
    "input", "weights", "diverged", "step", "empty", "forward", "backward", "spike", "transient"
]
OF_THE_WEIGHTS = ("weights", "diverged", "step")
"""The causes for which no batch is to blame."""


@dataclass(frozen=True)
class Explanation:
    """What running a bad batch again has shown. ``str()`` says it in a few sentences.

    ``gradgate.torch.explain`` returns one, and ``explain=True`` puts one in a report.

    Examples:
        >>> import torch
        >>> from gradgate.torch import explain
        >>> model = torch.nn.Linear(1, 1)
        >>> print(explain(model, lambda x: model(x).mean(), torch.tensor([[1.0], [torch.nan]])))
        Row 1 holds NaN in `batch`.
    """

    cause: Cause
    """``"input"`` or ``"weights"`` if these held NaN or inf; ``"diverged"`` if the weights have
    grown until ordinary batches fail; ``"step"`` if the optimizer wrote NaN or inf; ``"empty"`` for
    a mean of nothing; ``"forward"`` or ``"backward"`` if an operator made it; ``"spike"``; or
    ``"transient"`` if it did not happen again."""
    batch: int | None = None
    """The micro-batch's position in its window, or None if no one of them is to blame."""
    rank: int | None = None
    """Whose window that is."""
    rows: tuple[int, ...] | None = None
    """The rows that are to blame, in order, or None if none can be singled out."""
    inputs: Any = field(default=None, repr=False, compare=False)
    """The batch, cut to those rows. It stays on the rank that had it."""
    module: str | None = None
    """The innermost module's name: ``""`` for the model itself, and None outside it."""
    operator: str | None = None
    """PyTorch's name for the operator, such as ``"sqrt"``."""
    where: str | None = None
    """The ``file:line`` that called it."""
    _text: str = field(default="", repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """All fields but ``inputs``, as for ``json.dumps``.

        Returns:
            A new dict of numbers, strings and lists.

        Examples:
            >>> Explanation("input", batch=2, rows=(3,)).as_dict()["rows"]
            [3]
        """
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
