"""What a Clipper needs only under ``torch.compile``.

It is imported while the compiler traces, since its decorators import the compiler, which is slow.
"""

from __future__ import annotations

import torch

from gradgate._core.engine import Outcome
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients
from gradgate._core.report import Report
from gradgate.torch._replay import ReplayableRuleEngine

# The compiler runs it once, untraced. It is a method, as PyTorch 2.10 passes no other object.
torch.compiler.assume_constant_result(ReplayableRuleEngine.prepare)


def decide_in_trace(
    engine: ReplayableRuleEngine, names: Names, pending: PendingGradients
) -> Outcome:
    if not engine.made_in_trace:
        engine.prepare(names.first, names.further, names.outside, pending.backend.device)
    return TracedOutcome(*engine.decide(names, pending))


class TracedOutcome(Outcome):
    """The outcome of a decision that the compiler traced."""

    def report(self) -> Report:
        return _UntracedReport(lambda: self.fetch_record())


class _UntracedReport(Report):
    """A report whose read breaks the graph. A traced read would be compiled for each value."""

    __slots__ = ()

    _record = torch.compiler.disable(Report._record)
