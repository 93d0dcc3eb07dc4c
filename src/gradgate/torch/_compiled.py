"""What a Clipper needs only under ``torch.compile``.

It is imported while the compiler traces, since its decorators import the compiler, which is slow.
"""

from __future__ import annotations

from typing import Any

import torch

from gradgate._core.engine import Outcome
from gradgate._core.report import Report


@torch.compiler.assume_constant_result
def prepare_once(engine: Any, first: Any, further: Any, outside: Any, device: Any) -> None:
    """The compiler runs this once, and does not trace it."""
    engine.prepare(first, further, outside, device)


class TracedOutcome(Outcome):
    """The outcome of a decision that the compiler traced."""

    def report(self) -> Report:
        return _UntracedReport(lambda: self.fetch_record())


class _UntracedReport(Report):
    """A report whose read breaks the graph. A traced read would be compiled for each value."""

    __slots__ = ()

    _record = torch.compiler.disable(Report._record)
