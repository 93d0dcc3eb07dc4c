"""The norm of what one backward pass gives each parameter, before that is added to ``.grad``."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from gradgate._core.norms import Norms
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._kernels.fetched import fetch_single_norms


class GradientNorms:
    """Measures without waiting for the device, and keeps no gradient."""

    def __init__(self) -> None:
        self._measured: list[tuple[torch.Tensor, Norms]] = []
        self.is_whole = True
        """False if a gradient came in parts, whose norms do not make that of their sum."""

    @contextmanager
    def watching(self, parameters: Iterable[torch.Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter in parameters:
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_hook(partial(self.measure, parameter)))
            yield
        # Reentrant checkpointing runs a backward pass of its own for each use of a parameter.
        self.is_whole &= len({id(p) for p, _ in self._measured}) == len(self._measured)

    def measure(self, parameter: torch.Tensor, grad: torch.Tensor | None) -> None:
        if grad is not None:
            part = local(grad := grad.detach())
            self.is_whole &= part is grad
            kernels = kernels_for([part.coalesce() if part.is_sparse else part])
            with kernels.backend.quiet():
                self._measured.append((parameter, kernels.measure(2)))

    def each(self) -> list[tuple[torch.Tensor, float]]:
        """In the order in which the pass reached them. A norm is finite if the elements are."""
        values = fetch_single_norms([norms for _, norms in self._measured])
        return [(p, value) for (p, _), value in zip(self._measured, values, strict=True)]

    def total(self) -> float:
        norms = [norm for _, norm in self.each()]
        return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
