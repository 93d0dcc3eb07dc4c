"""The weight of a micro-batch for which the user gives none: what its loss is a mean of."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

import torch

from gradgate.torch._distributed.status import checksum
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes.counts import form_of, reduction_of, unfolded
from gradgate.torch._passes.rows import guess_rows

ALIKE, ZERO, _BY_ROWS, _UNREAD = range(1, 5)
"""Forms that are no checksum. The form 0 is that of a window in which nothing has weight yet.

A loss of the form ``ZERO`` counts as a batch where batches count alike, and elsewhere as nothing.
"""


class Basis(Enum):
    """What a window's weights are. The values are the words for it in ``repr`` and in the log."""

    GIVEN = "given"
    LOSS = "loss"
    ROWS = "rows"
    BATCHES = "equal"


class Count(NamedTuple):
    size: float
    """An estimate, if there is a ``ratio``."""
    basis: Basis
    form: int
    """Equal for losses whose counts can be compared."""
    ratio: torch.Tensor | None = None
    """The true count over ``size``, where reading that would wait for a device."""

    def exact(self) -> Count:
        """This may wait."""
        if self.ratio is None:
            return self
        return self._replace(size=round(self.size * self.ratio.item(), 6), ratio=None)


class Counter:
    def __init__(self, parameters: ParameterSet) -> None:
        self._parameters = parameters
        self._listed: list[torch.Tensor] = []
        self._places: dict[torch.Tensor, int] = {}

    def count(self, loss: torch.Tensor, batch: Any, usual: float | None, is_alone: bool) -> Count:
        """``batch`` is None where the gate cannot see it. A pass that ``is_alone`` has no peers.

        ``usual`` is the mean weight of the last window's micro-batches.
        """
        reduction = reduction_of(loss)
        if reduction is None and batch is not None and (rows := guess_rows(batch)) is not None:
            return Count(float(rows), Basis.ROWS, _BY_ROWS)
        if reduction is not None and reduction.divisor is None and not reduction.is_zero:
            reduction = unfolded(reduction)
        if reduction is None or (divisor := reduction.divisor) is None:
            return Count(1.0, Basis.BATCHES, ZERO if reduction and reduction.is_zero else ALIKE)
        form = _UNREAD if is_alone else self._checksum(*form_of(reduction))
        if not isinstance(divisor, torch.Tensor):
            return Count(float(divisor), Basis.LOSS, form)
        most = reduction.elements if reduction.elements > 1 else usual or 1  # or they do not show
        size = float(min(usual or most, most))
        return Count(size, Basis.LOSS, form, divisor.to(backend_on(divisor.device).dtype) / size)

    def _checksum(self, operator: str, head: torch.Tensor | None) -> int:
        """The same in every process. Under FSDP the graph has other tensors than the optimizer."""
        if self._listed is not (tensors := self._parameters.tensors):
            self._listed, self._places = tensors, {p: index for index, p in enumerate(tensors)}
        place = self._places.get(head) if isinstance(head, torch.nn.Parameter) else -1
        shape = head.shape if place is None and head is not None else ()
        return max(checksum(f"{operator} {place} {shape}"), _UNREAD + 1)
