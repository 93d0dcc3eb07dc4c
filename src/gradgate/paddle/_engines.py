"""Running rules once for each parameter group, and inside a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.static.nn.control_flow import Assert
from paddle.static.pir_io import set_var

from gradgate._core.arrays import NUMPY
from gradgate._core.chain import RuleChain, Ruling
from gradgate._core.engine import Outcome, RuleEngine
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients
from gradgate._core.report import Report, report_of
from gradgate._core.rule import Rule
from gradgate.paddle._arrays import Operand, current_backend, split
from gradgate.paddle._gradients import Collected, Pairs

Masks = tuple[tuple[bool, ...], ...]


class GroupRuleEngine(RuleEngine):
    """Each group has its own copy of the rules and their state. All make one decision together."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__(rules)
        self.given_rules = self.rules
        self._per_group = sum(map(bool, self._states))
        self._groups: Masks = ()

    def arrange(self, groups: Masks) -> None:
        """Say which tensors are in each group. No groups is as one that has them all."""
        wanted = self.given_rules * max(1, len(groups))
        if groups == self._groups and len(wanted) == len(self.rules):
            return
        if self._per_group and self.step and len(wanted) < len(self.rules):
            raise ValueError(
                f"This Clipper holds the state of {len(self.rules) // len(self.given_rules)} "
                f"parameter groups, but now sees {max(1, len(groups))}. Give the optimizer the "
                "groups that it had, and each optimizer a Clipper of its own."
            )
        self._repeat(max(1, len(groups)))
        self._groups = groups

    def bind(self, names: Names) -> RuleChain:
        before, chain = self._chain, super().bind(names)
        if chain is not before and self._groups:
            chain.narrow([mask for mask in self._groups for _ in self.given_rules])
        return chain

    def load(self, state: Mapping[str, Any], *, other_rules: bool = False) -> None:
        """For a new engine only: one that raises is of no further use."""
        if self._per_group:
            self._repeat(max(1, len(state["rules"]) // self._per_group))
        super().load(state, other_rules=other_rules)

    def _repeat(self, copies: int) -> None:
        self.rules, self._chain = self.given_rules * copies, None
        fresh = [rule._start(self._backend, len(self._names)) for rule in self.rules]
        self._states = [*self._states, *fresh[len(self._states) :]][: len(self.rules)]

    def numbers(self, names: tuple[str, ...]) -> list[Any]:
        """The step and each array of the state, laid out for ``names``, on the host."""
        self._move(names, NUMPY)
        return [np.float64(self.step), *(a for state in self._states for a in state.values())]

    def take_numbers(self, numbers: Sequence[Any]) -> None:
        """Undo ``numbers``."""
        self.step, self._states = int(numbers[0]), self.as_states(numbers[1:])

    def as_states(self, arrays: Sequence[Any]) -> list[dict[str, Any]]:
        remaining = iter(arrays)
        return [{key: next(remaining) for key in state} for state in self._states]


class GraphDecision:
    """One decision, as operators in the graph that is being built.

    The step, the rules' state and the last decision are one persistable vector, which the startup
    program fills and the current scope holds.
    """

    def __init__(
        self, engine: GroupRuleEngine, names: Names, collected: Collected, overflowed: Any
    ) -> None:
        """``overflowed`` is the loss scaler's flag, or False if there is no scaler."""
        self._names, self._present = names.first, collected.gradients.present
        backend, chain = current_backend(), engine.bind(names)
        self._dtype = backend.dtype
        numbers = engine.numbers(names.first)
        self._shapes = [number.shape for number in numbers]
        self._shapes += [()] * 4 + [(len(names.first),)] * 2
        self._variable = paddle.utils.unique_name.generate("gradgate_clipper")
        start = self._vector(numbers)
        held = paddle.pir.core.create_persistable_value(
            backend.dtype,
            list(start.shape),
            self._variable,
            initializer=paddle.nn.initializer.Assign(start),
        )

        step, *arrays = split(backend.xp, Operand(held), self._shapes[: len(numbers)])
        pending = PendingGradients(collected.gradients)
        pending.step, scaled = step, overflowed is not False
        if scaled:
            overflow = backend.xp.any(Operand(overflowed))
            overflow.tensor.stop_gradient = True  # or Paddle refuses to broadcast it
            pending.skip = pending.skip | overflow
        states, decision = chain.run(engine.as_states(arrays), pending)
        arrays = [array for state in states for array in state.values()]
        paddle.assign(backend.join([step + 1, *arrays, *decision]).tensor, held)
        # Read back from the vector, so that a run which is stopped has stored its decision first.
        nonfinite = Operand(held)[len(start) - len(names.first) :]
        one = _stop_if_any(backend.xp.where(overflow, 0.0, nonfinite) if scaled else nonfinite)
        pending.scale(one)
        pending.write()
        self.results: Pairs = [
            (p, g if p.need_clip else g * paddle.cast(one.tensor, g.dtype))
            if hasattr(p, "need_clip")
            else (p, g)
            for p, g in collected.results()
        ]
        if scaled:  # only some optimizers skip, so the others get zeros, as from a dynamic scale
            self.results = [
                (p, paddle.where(overflow.tensor, paddle.zeros_like(g), g)) for p, g in self.results
            ]

    def report(self) -> Report | None:
        """That of the last run, if there has been one."""
        arrays = self._read()
        if arrays is None:
            return None
        decision = Ruling(*arrays[-len(Ruling._fields) :])
        if decision.norm < 0:
            return None
        outcome = Outcome(int(arrays[0]) - 1, NUMPY, self._names, self._present, decision)
        return overflow_report(outcome) if decision.skipped else outcome.report()

    def save_to(self, engine: GroupRuleEngine) -> None:
        if (arrays := self._read()) is not None:
            engine.take_numbers(arrays[: -len(Ruling._fields)])

    def load_from(self, engine: GroupRuleEngine) -> None:
        if self._tensor() is None:
            raise RuntimeError(
                "The startup program has not run in this scope, and would overwrite the state. "
                "Load after running it, or before minimize()."
            )
        engine.arrange(())
        set_var(self._variable, self._vector(engine.numbers(self._names)))

    def _vector(self, numbers: Sequence[Any]) -> Any:
        """The numbers, and then a decision whose negative norm says that it has not been made."""
        undecided = [np.full(shape, -1.0) for shape in self._shapes[len(numbers) :]]
        return np.concatenate([np.ravel(a) for a in (*numbers, *undecided)]).astype(self._dtype)

    def _tensor(self) -> Any:
        variable = paddle.static.global_scope().find_var(self._variable)
        return None if variable is None else variable.get_tensor()

    def _read(self) -> list[Any] | None:
        tensor = self._tensor()
        return None if tensor is None else split(np, np.array(tensor, np.float64), self._shapes)


def overflow_report(outcome: Outcome) -> Report:
    """Where the scaler has left nothing but zeros or finite numbers, the norms are not known."""
    record = outcome.fetch()[0].record(overflowed=True)
    if not record.nonfinite:
        record.norm = record.norm_after = math.nan
        record.tensor_norms = dict.fromkeys(record.tensor_norms, math.nan)
    return report_of(record)


def _stop_if_any(flags: Operand) -> Operand:
    """1, or the end of the run. The executor orders operators by what they read, hence a value."""
    fine = (~current_backend().xp.any(flags != 0)).tensor

    def one() -> Any:
        return paddle.full([], 1.0, flags.dtype)

    def stop() -> Any:
        Assert(fine)
        return one()

    return Operand(paddle.static.nn.cond(fine, one, stop))
