"""From what ``clip=`` is given to a tuple of rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from gradgate._core import checks
from gradgate._core.rule import Rule
from gradgate._rules.global_norm import GlobalNorm

Clip: TypeAlias = Rule | float | Sequence[Rule | float] | None
"""What ``clip=`` takes."""


def as_rules(clip: Any) -> tuple[Rule, ...]:
    if clip is None:
        return ()
    return tuple(map(_as_rule, clip if isinstance(clip, (list, tuple)) else [clip]))


def _as_rule(item: Any) -> Rule:
    if isinstance(item, Rule):
        return item
    try:
        max_norm = checks.limit("clip", item)
    except TypeError:
        raise TypeError(
            "clip takes a positive number, a rule such as gradgate.GlobalNorm(1.0), a list of "
            f"rules, or None for no clipping; not {item!r}."
        ) from None
    if max_norm == 0:
        raise ValueError(
            "clip=0 is ambiguous, as other tools read it as 'off'. Pass None for no clipping, or "
            "gradgate.GlobalNorm(0) to zero the gradients."
        )
    return GlobalNorm(max_norm)
