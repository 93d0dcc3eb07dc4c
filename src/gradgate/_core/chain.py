"""One decision: a list of rules run over measured gradients. Nothing here keeps state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from gradgate._core import checks
from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients, RuleScope
from gradgate._core.rule import Rule, State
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


class Decision(NamedTuple):
    """What the rules made of the gradients, as arrays that may still be on a device."""

    norm: Array
    norm_after: Array
    clipped: Array
    skipped: Array
    tensor_norms: Array
    nonfinite: Array

    def fields(self, names: Sequence[str], present: Sequence[bool]) -> dict[str, Any]:
        """The fields of a ``Report``, from a decision that has been fetched to the host."""
        bad = self.nonfinite.nonzero()[0]
        rows = zip(names, self.tensor_norms.tolist(), present, strict=True)
        return {
            "norm": float(self.norm),
            "norm_after": float(self.norm_after),
            "clipped": bool(self.clipped),
            "skipped": bool(self.skipped),
            "reason": ("nonfinite" if len(bad) else "spike") if self.skipped else None,
            "tensor_norms": {name: norm for name, norm, there in rows if there},
            "nonfinite": tuple(names[index] for index in bad if present[index]),
        }


class RuleChain:
    """Rules, bound to the names of the tensors that they will see."""

    def __init__(self, rules: Sequence[Rule], names: Names) -> None:
        self.rules = rules
        self.names = names
        self._chosen = [names.select(rule.only, rule.exclude or ()) for rule in rules]

    def narrow(self, masks: Sequence[tuple[bool, ...]]) -> None:
        """Keep each rule to the tensors of its mask, besides what its patterns say."""
        self._chosen = [
            mask if chosen is None else tuple(map(min, mask, chosen))
            for mask, chosen in zip(masks, self._chosen, strict=True)
        ]

    def start(self, backend: ArrayBackend) -> list[State]:
        return [rule._start(backend, len(self.names.first)) for rule in self.rules]

    def run(
        self, states: Sequence[State], pending: PendingGradients
    ) -> tuple[list[State], Decision]:
        """Decide. The last factors stay pending in ``pending``, to be written or handed on."""
        xp = pending.xp
        scopes = [RuleScope(pending, chosen) for chosen in self._chosen]
        steps = list(enumerate(zip(self.rules, scopes, strict=True)))
        for _, (rule, scope) in steps:
            if rule._needs_weights:
                pending.weights = pending.weights or pending.gradients.weights()
                rule._check(scope, self.names.first, pending.weights)

        new = list(states)
        for i, (rule, scope) in steps:
            if rule._skips:
                new[i], veto = rule._veto(states[i], scope)
                pending.skip = pending.skip | veto
        for i, (rule, scope) in steps:
            if not rule._skips:
                new[i] = rule._apply(states[i], scope)
        pending.settle()

        # A skip leaves no trace in a rule's state, but for a rule's memory of the spike it refused.
        for i, (rule, _) in steps:
            hold = xp.any(pending.nonfinite) if rule._skips else pending.skip
            new[i] = {key: xp.where(hold, states[i][key], value) for key, value in new[i].items()}

        norm = pending.raw.joint(2).value
        clipped = pending.clipped & ~pending.skip
        after = xp.where(clipped, pending.norms(2).joint(2).value, norm) if self.rules else norm
        return new, Decision(
            norm, after, clipped, pending.skip, pending.raw.value, pending.nonfinite
        )
