"""How the findings and the page write numbers and names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gradgate._core.errors import listing

MAX_SENTENCES = 5
"""Findings of one kind."""

_LONGEST_NAME, _LONGEST_TEXT = 160, 1000
_REASONS = {
    "nonfinite": "NaN or inf",
    "spike": "a spike",
    "empty": "a window of weight 0",
    "failed": "a failed backward pass",
    "diverged": "a recovery",
}


class RunFinding(NamedTuple):
    """A plain sentence that the records support."""

    level: Literal["problem", "warning", "note"]
    text: str
    update: int | None = None
    """Where to look."""
    tensor: tuple[Literal["norms", "ratios"], str] | None = None
    """For a finding on tensors: the heat map that shows it, and the first of them."""


def percent(share: float) -> str:
    """Format a fraction, without rounding it to 0% or 100% unless it is exactly that."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}" if 0 < min(share, 1 - share) < 0.01 else f"{share:.0%}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number:,} {noun}{plural * (number != 1)}"


def shown(name: str, longest: int = _LONGEST_NAME) -> str:
    """Shorten a name from the log, and escape characters that are not printable."""
    if len(name) > longest:
        name = f"{name[: longest // 2]}...{name[-longest // 2 :]}"
    return name if name.isprintable() else repr(name)[1:-1]


def shown_text(text: str) -> str:
    return shown(" ".join(text.split()), _LONGEST_TEXT)


def some_names(names: Sequence[str]) -> str:
    return listing([shown(name) for name in names], 3)


def why(reason: str) -> str:
    return _REASONS.get(reason) or shown(reason)
