"""An engine whose decisions can be replayed with no Python: by compiled code, or a CUDA graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.engine import Outcome, RuleEngine
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients
from gradgate._core.record import Record
from gradgate._core.report import Report
from gradgate._core.rule import Rule, State
from gradgate.torch._kernels.arrays import as_tensor, backend_on, hold_for_graph, is_capturing


class ReplayableRuleEngine(RuleEngine):
    """Keeps the step and the rules' state in tensors, which it updates in place.

    While only the native kernels have run, there are no tensors and it is a plain ``RuleEngine``.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__(rules)
        self.made_in_trace = torch.compiler.is_compiling()
        self._count: torch.Tensor | None = None
        """The step. While this is a tensor, ``step`` is out of date."""
        self._kept: list[State] = []
        """The memory of ``_states``, with one more axis: compiled code loses a write to a 0-d
        float64 tensor on the CPU."""

    def decide(self, names: Names, pending: PendingGradients) -> Outcome:
        outcome = super().decide(names, pending)
        return _CapturedOutcome(*outcome) if _capturing(pending.backend) else outcome

    @property
    def in_tensors(self) -> bool:
        return self._count is not None

    def prepare(self, first: Any, further: Any, outside: Any, device: torch.device) -> None:
        """Do what only a first call does.

        So the first call has the same graph as the later ones, and is the only one to compile.
        """
        self.bind(Names(first, further, outside))
        self._keep_in_tensors(first, backend_on(device))

    def state(self) -> dict[str, Any]:
        if self._count is not None:
            self.step = int(self._count)
        return super().state()

    def load(self, state: Mapping[str, Any], *, other_rules: bool = False) -> None:
        """Load into the tensors that are there, whose addresses a graph may hold."""
        names, backend = self._names, self._backend
        super().load(state, other_rules=other_rules)
        if self._count is None:
            return
        if self._names and set(self._names) != set(names):
            self._count = None  # the state of other tensors has no place in these
            return
        self._move(names, backend)
        self._overwrite(self._states)
        self._states = self._views()
        self._count.fill_(self.step)

    def _enter(self, names: tuple[str, ...], backend: ArrayBackend) -> list[State]:
        if self._count is None and (backend is NUMPY or torch.compiler.is_compiling()):
            return super()._enter(names, backend)
        if torch.compiler.is_compiling():
            return self._views()
        if backend is NUMPY:
            self._keep_in_tensors(names, backend_on(torch.device("cpu")))
            return [{key: value.numpy() for key, value in state.items()} for state in self._states]
        self._keep_in_tensors(names, backend)
        if _capturing(backend):
            hold_for_graph(self._count, self._kept)
        return self._states

    def _next_step(self) -> int | Array:
        return self.step if self._count is None else self._count

    def _leave(self, states: list[State]) -> int | Array:
        if self._count is None:
            return super()._leave(states)
        self._overwrite(states)
        step = self._count.clone()
        self._count.add_(1)
        return step

    def _keep_in_tensors(self, names: tuple[str, ...], backend: ArrayBackend) -> None:
        """Have the state in tensors of ``backend``, laid out for ``names``."""
        if self._count is not None and backend == self._backend:
            if not any(rule._per_tensor for rule in self.rules):
                self._names = names
            if names == self._names:
                return
        if _capturing(backend):
            raise RuntimeError(
                "This Clipper has yet to set up its state for these parameters, and a CUDA graph "
                "would do that again on every replay. Call it once before the capture."
            )
        with torch.inference_mode(False):
            self._move(names, backend)
            self._kept = [
                {key: state[key][None].clone() for key in state} for state in self._states
            ]
            self._states = self._views()
            count = self.step if self._count is None else self._count
            self._count = backend.array(count, torch.int64)

    def _views(self) -> list[State]:
        return [{key: tensor[0] for key, tensor in kept.items()} for kept in self._kept]

    def _overwrite(self, states: list[State]) -> None:
        for kept, new in zip(self._kept, states, strict=True):
            for key, tensor in kept.items():
                tensor.copy_(as_tensor(new[key]))


ReplayableRunner = ReplayableRuleEngine  # as pickles of gradgate 0.1 name it


def _capturing(backend: ArrayBackend) -> bool:
    return (
        backend is not NUMPY and not torch.compiler.is_compiling() and is_capturing(backend.device)
    )


class _CapturedOutcome(Outcome):
    """The outcome of a call in a CUDA graph, which has no values until a replay."""

    def report(self) -> Report:
        return ReplayedReport(lambda: self.fetch_record())


class ReplayedReport(Report):
    """The report of a call in a CUDA graph. Like the graph's tensors, it follows each replay."""

    __slots__ = ()

    def _record(self) -> Record:
        assert self._fetch is not None
        return Report(self._fetch)._record()
