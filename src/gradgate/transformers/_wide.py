"""Adding up a long window of 16-bit gradients in float32."""

from __future__ import annotations

from typing import Any

import torch

from gradgate.torch._gate.gradient_sums import LONG_WINDOW
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._private_ranks import fsdp2_gathered, is_flat_shard
from gradgate.transformers._private import flat_parameters


class WideSums:
    """Holds the sums until the window's last pass, which finds them in ``.grad`` again."""

    def __init__(self, parameters: ParameterSet, trainer: Any) -> None:
        self._parameters, self._flat = parameters, flat_parameters(trainer)
        self._flat_sums: dict[torch.Tensor, torch.Tensor] = {}
        self._sums: dict[torch.Tensor, tuple[torch.Tensor, torch.dtype]] = {}

    def take(self, length: int) -> None:
        """After a backward pass, in a window of ``length`` micro-batches."""
        if length <= LONG_WINDOW:
            return
        # Until it reduces them, FSDP2 adds up the gradients in its whole parameters.
        for parameter in [*self._parameters.tensors, *fsdp2_gathered(self._parameters.model)]:
            grad = parameter.grad
            if grad is None or grad.dtype.itemsize != 2 or is_flat_shard(parameter):
                continue
            if (held := self._sums.get(parameter)) is None:
                self._sums[parameter] = grad.detach().float(), grad.dtype
            else:
                self._sums[parameter] = _added(held[0], grad.detach()), grad.dtype
            parameter.grad = None
        for flat in self._flat:  # FSDP1 keeps views of these gradients, so they stay in place
            if (grad := flat.grad) is not None and grad.dtype.itemsize == 2:
                total = self._flat_sums.get(flat)
                self._flat_sums[flat] = grad.float() if total is None else total.add_(grad)
                grad.zero_()

    def put_back(self) -> None:
        while self._flat_sums:
            flat, total = self._flat_sums.popitem()
            if flat.grad is not None:
                flat.grad.copy_(total.add_(flat.grad))
        while self._sums:
            parameter, (total, dtype) = self._sums.popitem()
            if parameter.grad is not None:
                total = _added(total, parameter.grad)
            parameter.grad = total.to(dtype)


def _added(total: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    if total.is_sparse:
        return grad.float() + total
    return total.add_(grad.float() if grad.is_sparse else grad)
