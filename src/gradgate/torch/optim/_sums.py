"""An optimizer's gradients as they stand, for when no gate has decided on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.names import Names
from gradgate._core.pending import Unscale
from gradgate._core.record import Record
from gradgate._core.report import Report
from gradgate._kernels.native import NativeKernels
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gradients.collect import grads_of
from gradgate.torch._replay import ReplayedReport
from gradgate.torch.optim._collector import Collector
from gradgate.torch.optim._plan import moved


class OptimizerSums(Sums):
    """``scale`` and ``found_inf`` are what a ``GradScaler`` leaves on an optimizer for its step.

    ``check`` gets gradients that may not all be dense, and may refuse them. ``captured`` says that
    the step is being recorded into a CUDA graph.
    """

    waits = False
    seen: list[Any] | None
    """The fingerprint of the weights and gradients, if collecting them took one."""

    def __init__(
        self,
        names: Names,
        parameters: Sequence[torch.Tensor],
        collector: Collector,
        scale: torch.Tensor | None,
        found_inf: torch.Tensor | None,
        check: Callable[[Sequence[torch.Tensor | None]], None],
        captured: bool,
    ) -> None:
        super().__init__(names, parameters, grads_of(parameters))
        self._scale, self._found_inf, self._captured = scale, found_inf, captured
        self._overflowed: Array | None = None
        with torch.no_grad():
            self.gradients, self.seen = collector.collect(parameters, self.grads)
        if self.seen is None and not isinstance(self.gradients.kernels, NativeKernels):
            check(self.grads)

    def unscale(self, backend: ArrayBackend) -> Unscale | None:
        if self._scale is None and self._found_inf is None:
            return None
        greatest = tuple(1.0 if g is None else torch.finfo(g.dtype).max for g in self.grads)
        limits = backend.constant(greatest)
        self._overflowed = _number(self._found_inf, 0.0, backend) != 0
        return Unscale(1 / _number(self._scale, 1.0, backend), limits, limits, self._overflowed)

    def report(self, outcome: Outcome) -> Report:
        found_by_scaler = [] if self._overflowed is None else [self._overflowed]

        def fetch() -> Record:
            fetched, overflowed = outcome.fetch(*found_by_scaler)
            return fetched.record(overflowed=any(overflowed))

        return ReplayedReport(fetch) if self._captured else Report(fetch)


def _number(value: torch.Tensor | None, absent: float, backend: ArrayBackend) -> Array:
    if not isinstance(value, torch.Tensor):  # with no gradients, a scaler's sum of flags is 0
        return backend.full((), absent)
    return moved(value.reshape(()), backend)
