"""What can spoil an open window's gradients between two of its micro-batches."""

from __future__ import annotations

import torch

from gradgate._core.errors import warn
from gradgate.torch._gradients.aliases import distinct_kernels
from gradgate.torch._update.optimizers import Optimizers


class Watch:
    """Looks only at new gradients and at two old ones, so that a micro-batch stays cheap."""

    def __init__(self, optimizers: Optimizers, warns: bool) -> None:
        self._optimizers, self._warns = optimizers, warns
        self._parameters: list[torch.Tensor] | None = None
        self._lacking: list[torch.Tensor] = []
        self._ends: list[torch.Tensor] = []
        self._seen: list[tuple[torch.Tensor, torch.Tensor | None, int]] = []

    def reset(self) -> None:
        self._parameters, self._seen = None, []

    def begin(self) -> None:
        """After a backward pass that another will add to."""
        parameters = self._optimizers.parameters
        if parameters is not self._parameters:
            self._parameters, self._ends = parameters, [parameters[0], parameters[-1]]
            self._lacking = parameters + [p for p in self._optimizers.others if p.requires_grad]
        lacking = [p for p in self._lacking if p.grad is None]
        if len(lacking) < len(self._lacking):
            fresh = [p for p in self._lacking if p.grad is not None] if lacking else self._lacking
            self._lacking = lacking
            if len(fresh) > 1:
                # Autograd can give two parameters one buffer, and would add to it twice.
                with torch.no_grad():
                    distinct_kernels([p.grad for p in fresh], fresh)
            self._ends = [_first_with_grad(parameters), _first_with_grad(parameters[::-1])]
        if self._warns:
            self._seen = [(p, p.grad, _version(p.grad)) for p in self._ends]

    def check(self) -> None:
        seen, self._seen = self._seen, []
        for parameter, grad, version in seen:
            if parameter.grad is not grad or _version(grad) != version:
                warn(
                    "The gradients changed between two micro-batches of a window, so the update "
                    "will not be their mean. Remove zero_grad() and any clipping from the loop, "
                    "and keep other losses away from these parameters with "
                    "backward(..., inputs=...)."
                )
                return


def _first_with_grad(parameters: list[torch.Tensor]) -> torch.Tensor:
    return next((p for p in parameters if p.grad is not None), parameters[0])


def _version(grad: torch.Tensor | None) -> int:
    return 0 if grad is None else grad._version
