"""Tables in which a wrong answer is bold."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Answer = Sequence[float] | str | None
"""Numbers, "raises", or None where a tool has no way to say the case."""


def attempt(tool: Callable[..., Answer], *arguments: Any) -> Answer:
    try:
        return tool(*arguments)
    except (RuntimeError, ValueError, NotImplementedError, AssertionError):
        return "raises"


def header(title: str, right: str, tools: Sequence[str]) -> None:
    print(f"\n| {title} | {right} | {' | '.join(tools)} |\n{'|---' * (len(tools) + 2)}|")


def row(case: str, right: Answer, answers: Mapping[str, Answer], rtol: float = 1e-5) -> None:
    cells = [_cell(answer, right, rtol) for answer in answers.values()]
    print(f"| {case} | {_shown(right)} | {' | '.join(cells)} |", flush=True)


def _cell(answer: Answer, right: Answer, rtol: float) -> str:
    if answer is None:
        return "–"
    if isinstance(answer, str) or isinstance(right, str):
        same = answer == right
    else:
        same = len(answer) == len(right) and np.allclose(answer, right, rtol, atol=0)
    return "right" if same else f"**{_shown(answer)}**"


def _shown(answer: Answer) -> str:
    return answer if isinstance(answer, str) else ", ".join(f"{x:.5g}" for x in answer) or "none"
