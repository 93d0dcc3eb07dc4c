"""Which rule a saved state came from.

A state is saved under one string, its label: the rule's class, its patterns if it has any, and its
``repr`` if another rule has the same class and patterns. These are not keys of their own, because
``torch.distributed.checkpoint`` refuses an older checkpoint that lacks a key.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradgate._core.rule import Rule


def scope_of(rule: Rule) -> str:
    """The class and the patterns, such as ``ZClip(only=['head.*'])``."""
    options = {"only": rule.only, "exclude": rule.exclude}
    patterns = ", ".join(f"{key}={sorted(value)}" for key, value in options.items() if value)
    return type(rule).__name__ + (f"({patterns})" if patterns else "")


def label_of(rule: Rule, among: Sequence[Rule]) -> str:
    scope = scope_of(rule)
    has_twin = any(other != rule and scope_of(other) == scope for other in among)
    return f"{scope}: {rule!r}" if has_twin else scope


def match(rules: Sequence[Rule], labels: Sequence[str]) -> dict[int, int]:
    """For the index of each rule that has a saved state, the index of that state's label."""
    tests: tuple[Callable[[Rule, str], bool], ...] = (_is_same, _has_same_scope)
    if all(label.isidentifier() for label in labels):  # releases up to 0.2.0 saved only the class
        tests = (_has_same_class,)
    found: dict[int, int] = {}
    for fits in tests:
        for i, rule in enumerate(rules):
            for j, label in enumerate(labels):
                if i not in found and j not in found.values() and fits(rule, label):
                    found[i] = j
    return found


def _is_same(rule: Rule, label: str) -> bool:
    return label == f"{scope_of(rule)}: {rule!r}"


def _has_same_scope(rule: Rule, label: str) -> bool:
    return f"{label}: ".startswith(f"{scope_of(rule)}: ")


def _has_same_class(rule: Rule, label: str) -> bool:
    return label == type(rule).__name__
