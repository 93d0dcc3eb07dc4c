"""Which rule a saved state came from.

A state is saved under one string, its label: the rule's class, and its patterns if it has any. The
patterns have no keys of their own, because ``torch.distributed.checkpoint`` refuses an older
checkpoint that lacks a key.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradgate._core.rule import Rule


def label_of(rule: Rule) -> str:
    """Such as ``ZClip(only=['head.*'])``."""
    options = {"only": rule.only, "exclude": rule.exclude}
    patterns = ", ".join(f"{key}={sorted(value)}" for key, value in options.items() if value)
    return type(rule).__name__ + (f"({patterns})" if patterns else "")


def match(rules: Sequence[Rule], labels: Sequence[str]) -> dict[int, int]:
    """For the index of each rule that has a saved state, the index of that state's label.

    Rules with one label go by order, as each has learnt from what the one before it left.
    """
    by_class = all(map(str.isidentifier, labels))  # releases up to 0.2.0 saved no patterns
    unused: list[str | None] = list(labels)
    found = {}
    for index, rule in enumerate(rules):
        if (label := type(rule).__name__ if by_class else label_of(rule)) in unused:
            found[index] = unused.index(label)
            unused[found[index]] = None
    return found
