"""Collecting an optimizer's gradients, with most checks left out while nothing has changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradgate._core.interface import Gradients
from gradgate._kernels.choice import choice
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.collect import collect, gradients_of
from gradgate.torch._kernels.dense import DenseKernels
from gradgate.torch.optim._batches import fingerprint


class Collector:
    """Remembers the plan for dense gradients on an accelerator. It keeps no tensor."""

    def __init__(self) -> None:
        self._key: tuple[Any, ...] = ()
        self._kernels_for: Callable[[list[Any]], DenseKernels] | None = None

    def collect(
        self, parameters: Sequence[Tensor], grads: list[Any]
    ) -> tuple[Gradients, list[Any] | None]:
        """As ``collect``. If the plan has held, also the fingerprint that showed it."""
        chosen = choice()
        if not parameters or (parameters[0].is_cpu and chosen.native):  # those look for themselves
            return collect(parameters, grads), None
        present = [grad is not None for grad in grads]
        weights, found = parameters, grads
        if not all(present):
            weights = [p for p, has_one in zip(parameters, present, strict=True) if has_one]
            found = [grad for grad in grads if grad is not None]
        key = (seen := fingerprint(weights, found)), present, chosen, layout.running()
        if self._kernels_for and key == self._key and not any(map(Tensor.is_neg, found)):
            kernels = self._kernels_for(grads)
            if kernels.disjoint():
                return gradients_of(parameters, grads, kernels), seen

        given, gradients = list(grads), collect(parameters, grads)
        self._key, self._kernels_for = key, None
        as_given = seen is not None and all(map(operator.is_, given, grads))
        if as_given and isinstance(gradients.kernels, DenseKernels):
            self._kernels_for = gradients.kernels.for_alike()
        return gradients, None
