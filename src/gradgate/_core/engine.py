"""Rules together with their state, from one decision to the next."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradgate._core import schema
from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.chain import RuleChain, Ruling
from gradgate._core.errors import warn
from gradgate._core.labels import label_of, match
from gradgate._core.names import Names
from gradgate._core.pending import Measurements, PendingGradients
from gradgate._core.record import Record
from gradgate._core.report import Report
from gradgate._core.rule import Rule, State
from gradgate._core.schema import INTEGER, NUMBER


class Outcome(NamedTuple):
    """One decision, with all that is needed to report it. It holds no gradient."""

    step: int | Array
    backend: ArrayBackend
    names: tuple[str, ...]
    present: Sequence[bool] | Array
    decision: Ruling | Measurements
    """Findings, where working out the decision is left until it is fetched."""
    refusals: Sequence[tuple[Array, str]] = ()

    def fetch(self, *others: Array) -> tuple[Outcome, list[Any]]:
        """This outcome and the values of ``others`` in NumPy, in one wait for the device."""
        counted = [] if isinstance(self.step, int) else [self.step]
        decision = self._worked_out()
        flags = [flag for flag, _ in self.refusals]
        arrays, present = [*decision, *others, *flags, *counted], self.present
        if isinstance(present, Sequence):
            values = self.backend.fetch(arrays)
        else:
            *values, present = self.backend.fetch([*arrays, present])
        step = int(values.pop()) if counted else self.step
        for _, message in reversed(self.refusals):
            if values.pop():
                raise ValueError(message)
        decision, rest = Ruling(*values[: len(decision)]), values[len(decision) :]
        return Outcome(step, NUMPY, self.names, present, decision), rest

    def record(self, *, weight: float | None = None, **causes: bool) -> Record:
        """For an outcome that has been fetched."""
        decision = self._worked_out()
        return decision.record(self.step, self.names, self.present, weight=weight, **causes)

    def fetch_record(self) -> Record:
        return self.fetch()[0].record()

    def report(self) -> Report:
        """A report that waits for the device only when it is read."""
        return Report(lambda: self.fetch_record())

    def _worked_out(self) -> Ruling:
        if isinstance(self.decision, Ruling):
            return self.decision
        with self.backend.quiet():
            return Ruling.of(self.decision, self.backend)


STATE_SCHEMA = {
    "step": INTEGER,
    "rules": [{"rule": str, "state": schema.Values(NUMBER | list | tuple)}],
    "names": [str],
}
"""What ``RuleEngine.state`` returns. Every format that holds the rules' state has these keys."""


class RuleEngine:
    """Runs rules, and keeps their state where the gradients' norms are."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        self.step = 0
        self._chain: RuleChain | None = None
        # The state is laid out for these names, in this backend.
        self._names: tuple[str, ...] = ()
        self._backend = NUMPY
        self._states = [rule._start(NUMPY, 0) for rule in self.rules]

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle by way of ``state``, as a backend holds a module."""
        return type(self), (self.rules,), self.state()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load(state)

    def bind(self, names: Names) -> RuleChain:
        """Match the rules' patterns against ``names``; raises if one matches nothing."""
        if self._chain is None or self._chain.names != names:
            self._chain = RuleChain(self.rules, names)
        return self._chain

    def decide(self, names: Names, pending: PendingGradients) -> Outcome:
        """Run the rules. The caller writes the factors that they leave, or hands them on."""
        chain, backend = self.bind(names), pending.backend
        states, pending.step = self._enter(names.first, backend), self._next_step()
        states = chain.apply(states, pending)
        findings = pending.findings()
        decision = findings if backend.can_defer() else Ruling.of(findings, backend)
        step = self._leave(states)
        return Outcome(
            step, backend, names.first, pending.gradients.present, decision, pending.refusals
        )

    def snapshot(self) -> tuple[Any, ...]:
        """What ``restore`` needs to take a decision back. It copies and reads nothing."""
        return self.step, self._names, self._backend, self._states

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.step, self._names, self._backend, self._states = snapshot

    def _enter(self, names: tuple[str, ...], backend: ArrayBackend) -> list[State]:
        """The state before a decision, as arrays of ``backend``."""
        self._move(names, backend)
        return self._states

    def _next_step(self) -> int | Array:
        return self.step

    def _leave(self, states: list[State]) -> int | Array:
        """Keep the state after a decision, and return that decision's step."""
        self._states, self.step = states, self.step + 1
        return self.step - 1

    def _move(self, names: tuple[str, ...], backend: ArrayBackend) -> None:
        if names == self._names and backend == self._backend:
            return
        self._states = [
            _laid_out(rule, saved, self._names, names, backend)
            for rule, saved in zip(self.rules, self._saved(), strict=True)
        ]
        self._names, self._backend = names, backend

    def _saved(self) -> list[dict[str, Any]]:
        """Each rule's state, as Python numbers and lists of them."""
        fetch = self._backend.fetch
        return [
            {key: value.tolist() for key, value in zip(s, fetch(list(s.values())), strict=True)}
            for s in self._states
        ]

    def state(self) -> dict[str, Any]:
        """The step and the state of the rules that have one. Fit for JSON, and for any device."""
        rules = [
            {"rule": label_of(rule), "state": saved}
            for rule, saved in zip(self.rules, self._saved(), strict=True)
            if saved
        ]
        names = list(self._names) if any(rule._per_tensor for rule in self.rules) else []
        return {"step": self.step, "rules": rules, "names": names}

    def load(self, state: Mapping[str, Any], *, other_rules: bool = False) -> None:
        """Take over what ``state`` returned, or raise and change nothing.

        Each state goes to the rule that it came from, in whatever order the rules now stand. With
        ``other_rules``, rules may have been added or removed since, which gets a warning.
        """
        schema.check(state, STATE_SCHEMA)
        stateful = [i for i, rule_state in enumerate(self._states) if rule_state]
        ours = [label_of(self.rules[i]) for i in stateful]
        theirs = [entry["rule"] for entry in state["rules"]]
        found = match([self.rules[i] for i in stateful], theirs)
        added = [label for i, label in enumerate(ours) if i not in found]
        gone = [label for j, label in enumerate(theirs) if j not in found.values()]
        if (added or gone) and not other_rules:
            raise ValueError(
                f"The state dict holds the state of the rules {theirs}, but the rules with a state "
                f"here are {ours}. Give clip= the rules of the saved run."
            )
        names = tuple(state["names"])
        states = [rule._start(NUMPY, len(names)) for rule in self.rules]
        for i, j in found.items():
            rule, saved = self.rules[stateful[i]], state["rules"][j]["state"]
            states[stateful[i]] = _laid_out(rule, saved, names, names, NUMPY)
        if added or gone:
            changes = [f"{label} is new, and starts afresh" for label in added]
            changes += [f"{label} is gone, and its state is dropped" for label in gone]
            warn(f"The rules are not those of the saved run: {'; '.join(changes)}.")
        self.step, self._names, self._backend, self._states = (
            int(state["step"]),
            names,
            NUMPY,
            states,
        )

    def replace_rules(self, rules: Sequence[Rule]) -> None:
        """A rule that stays keeps its state, also if only its limits have changed."""
        old = list(zip(self.rules, self._states, strict=True))
        states = [rule._start(self._backend, len(self._names)) for rule in rules]
        new = list(range(len(rules)))
        for same in (operator.eq, _fits):
            for i in list(new):
                if (
                    j := next((j for j, (o, _) in enumerate(old) if same(o, rules[i])), None)
                ) is not None:
                    states[i] = old.pop(j)[1]
                    new.remove(i)
        self.rules, self._states, self._chain = tuple(rules), states, None


def _fits(old: Rule, new: Rule) -> bool:
    """Whether the state of one rule means the same for the other."""

    def form(rule: Rule) -> tuple[Any, ...]:
        shapes = {key: value.shape for key, value in rule._start(NUMPY, 0).items()}
        return type(rule), rule.only, rule.exclude, shapes

    return form(old) == form(new)


def _laid_out(
    rule: Rule,
    saved: Mapping[str, Any],
    old: Sequence[str],
    new: Sequence[str],
    backend: ArrayBackend,
) -> State:
    """A rule's saved state in ``backend``. A tensor that is new since then starts afresh."""
    state = {}
    for key, fresh in rule._start(NUMPY, len(new)).items():
        shape = (len(old),) if key in rule._per_tensor else fresh.shape
        if key not in saved or np.shape(saved[key]) != shape:
            raise ValueError(
                f"The saved {key!r} does not fit {rule!r}. Give the rule the arguments that it had "
                "in the saved run."
            )
        values = saved[key]
        if key in rule._per_tensor:
            known = dict(zip(old, values, strict=True))
            values = [known.get(*pair) for pair in zip(new, fresh.tolist(), strict=True)]
        state[key] = backend.array(values)
    return state
