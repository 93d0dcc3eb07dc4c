"""From what ``clip=`` is given to a tuple of rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from inspect import isabstract
from itertools import chain
from typing import Any, TypeAlias

from gradgate._core import checks
from gradgate._core.containers import hint_for, plain
from gradgate._core.rule import Rule
from gradgate._core.text import Grammar
from gradgate._rules.adagc import AdaGC
from gradgate._rules.agc import AGC
from gradgate._rules.auto_clip import AutoClip
from gradgate._rules.global_norm import GlobalNorm
from gradgate._rules.skip_spikes import SkipSpikes
from gradgate._rules.tensor_norm import TensorNorm
from gradgate._rules.value import Value
from gradgate._rules.zclip import ZClip

Clip: TypeAlias = Rule | float | str | Sequence[Rule | float | str] | None
"""What ``clip=`` takes."""

_GRAMMAR = Grammar(
    option="clip",
    classes=(GlobalNorm, TensorNorm, Value, AGC, AutoClip, ZClip, AdaGC, SkipSpikes),
    noun="rules",
    example='"1.0", or "SkipSpikes(), ZClip(z=2, exclude=\'*.bias\')".',
)


def _grammar() -> Grammar:
    """With every rule of the user's that has been imported. Of two with one name, the later."""
    found = list(Rule.__subclasses__())
    for kind in found:
        found += kind.__subclasses__()
    ours = {kind.__name__ for kind in _GRAMMAR.classes}
    others = [kind for kind in found if kind.__name__ not in ours and not isabstract(kind)]
    return replace(_GRAMMAR, classes=(*_GRAMMAR.classes, *others))


def as_rules(clip: Any) -> tuple[Rule, ...]:
    if clip is None:
        return ()
    clip = plain(clip)
    rules: list[Rule] = []
    for item in map(plain, clip) if isinstance(clip, (list, tuple)) else [clip]:
        if isinstance(item, str):
            rules += chain.from_iterable(_grammar().parse_list(item, as_rules))
        else:
            rules.append(_as_rule(item))
    return tuple(rules)


def _as_rule(item: Any) -> Rule:
    if isinstance(item, Rule):
        if item._is_users:  # whose own __post_init__ may not have called it
            Rule.__post_init__(item)
        return item
    try:
        max_norm = checks.limit("clip", item)
    except TypeError:
        raise TypeError(
            "clip takes a positive number, a rule such as gradgate.GlobalNorm(1.0), a list of "
            f"rules, any of these as text, or None for no clipping; not {item!r}.{hint_for(item)}"
        ) from None
    if max_norm == 0:
        raise ValueError(
            "clip=0 is ambiguous, as other tools read it as 'off'. Pass None for no clipping, or "
            "gradgate.GlobalNorm(0) to zero the gradients."
        )
    return GlobalNorm(max_norm)
