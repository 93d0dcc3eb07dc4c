"""One decision: a list of rules run over measured gradients. Nothing here keeps state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.names import Names
from gradgate._core.pending import Measurements, PendingGradients, RuleScope
from gradgate._core.record import Record, skip_reason
from gradgate._core.rule import Rule, State
from gradgate._core.seen import Seen, ask


class Ruling(NamedTuple):
    """What the rules made of the gradients, as arrays that may still be on a device."""

    norm: Array
    norm_after: Array
    clipped: Array
    skipped: Array
    tensor_norms: Array
    nonfinite: Array

    @classmethod
    def of(cls, findings: Measurements, backend: ArrayBackend) -> Ruling:
        raw, stored, factors, requested, changed, overflowing, skip = findings
        xp, norm = backend.xp, raw.joint(2).value
        clipped, after = backend.full((), False, xp.bool), norm
        if requested or changed:
            for flag in [*changed, *[xp.any(asked != 1) for asked in requested]]:
                clipped = clipped | flag
            clipped = clipped & ~skip
            final = stored if factors is None else stored.times(factors)
            after = xp.where(clipped, final.joint(2).value, norm)
        nonfinite = ~raw.finite if overflowing is None else ~raw.finite | overflowing
        return cls(norm, after, clipped, skip, raw.value, nonfinite)

    def record(
        self,
        step: int,
        names: Sequence[str],
        present: Sequence[bool],
        *,
        weight: float | None = None,
        **causes: bool,
    ) -> Record:
        """The record of a decision that has been fetched, with the reason for a skip."""
        rows = zip(names, self.tensor_norms.tolist(), strict=True)
        record = Record(
            step=step,
            norm=float(self.norm),
            norm_after=float(self.norm_after),
            clipped=bool(self.clipped),
            skipped=bool(self.skipped),
            tensor_norms=dict(compress(rows, present)),
            nonfinite=tuple(compress(names, map(min, self.nonfinite.tolist(), present)))
            if self.skipped or not math.isfinite(self.norm)
            else (),
            weight=weight,
        )
        record.reason = skip_reason(record, **causes)
        return record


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

    def run(self, states: Sequence[State], pending: PendingGradients) -> tuple[list[State], Ruling]:
        """The rules' new states, and the decision."""
        return self.apply(states, pending), Ruling.of(pending.findings(), pending.backend)

    def apply(self, states: Sequence[State], pending: PendingGradients) -> list[State]:
        """Run the rules. The last factors stay pending, to be written or handed on."""
        xp = pending.xp
        scopes = [RuleScope(pending, chosen) for chosen in self._chosen]
        steps = list(enumerate(zip(self.rules, scopes, strict=True)))
        for _, (rule, scope) in steps:
            if rule._needs_weights:
                pending.weights = pending.weights or pending.gradients.weights()
                rule._check(scope, self.names.first, pending.weights)

        judged = list(states)
        for i, (rule, scope) in steps:
            if rule._skips:
                veto, judged[i] = self._ask(rule, "skip", scope, states[i])
                pending.skip = pending.skip | veto
        new = list(judged)
        for i, (rule, scope) in steps:
            if rule._writes:
                rule._write(scope)
            elif rule._scales:
                factors, new[i] = self._ask(rule, "factor", scope, judged[i])
                scope.scale(factors)
        pending.settle_skip()

        # A skip leaves no trace in a rule's state, but for a rule's memory of the spike it refused.
        for i, (rule, _) in steps:
            if new[i] and rule._scales:
                new[i] = _chosen(xp, pending.skip, judged[i], new[i])
            if new[i] and rule._skips:
                new[i] = _chosen(xp, pending.any_nonfinite, states[i], new[i])
        return new

    def _ask(self, rule: Rule, method: str, scope: RuleScope, state: State) -> tuple[Array, State]:
        seen = Seen(scope, self.names.first)
        if rule._is_users:
            return ask(rule, method, seen, state)
        return rule.skip(seen, state) if method == "skip" else rule.factor(seen, state)


def _chosen(xp: Any, flag: Array, first: State, second: State) -> State:
    return {key: xp.where(flag, first[key], value) for key, value in second.items()}
