"""The gradients of tensors outside the model, which the Trainer neither clears nor averages."""

from __future__ import annotations

from typing import Any

import torch

from gradgate._core.errors import listing, warn
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._gradients.sampling import is_sampled

_REMEDY = "Make these tensors parameters of the model."


class OutsideGradients:
    """Clears them between windows. In a run that is only watched, it does so only after a skip."""

    def __init__(self, parameters: ParameterSet, accelerator: Any, has_rules: bool) -> None:
        self._parameters, self._accelerator, self._has_rules = parameters, accelerator, has_rules
        self._clears = has_rules
        self._windows = 0
        self._warned_of_sums = self._warned_of_ranks = False

    def before_window(self) -> None:
        """No sooner, as callbacks may read the gradients after the step, or clear them."""
        if self._clears:
            self._clear()
        elif not self._warned_of_sums and is_sampled(self._windows):
            left = [name for name, p in self._tensors().items() if _size(p.grad) != 0]
            if left:
                self._warned_of_sums = True
                warn(
                    f"The Trainer clears only its model's gradients, so those of {listing(left)} "
                    f"add up from one update to the next. {_REMEDY} Or give GateCallback clip=, "
                    "with which it clears them."
                )

    def compare_ranks(self) -> None:
        """A collective, in the sampled windows of a run that has such tensors."""
        alone = self._accelerator.num_processes == 1
        if alone or self._warned_of_ranks or not is_sampled(self._windows):
            return
        if not (tensors := self._tensors()):
            return
        size = torch.tensor([sum(_size(p.grad) for p in tensors.values())], dtype=torch.float32)
        sizes = self._accelerator.gather(size.to(self._accelerator.device))
        if sizes.min() < 0.999 * sizes.max():
            self._warned_of_ranks = True
            warn(
                "The Trainer averages only its model's gradients, so those of "
                f"{listing(list(tensors))} differ between the ranks. The ranks may then clip or "
                f"skip differently, and their models drift apart. {_REMEDY}"
            )

    def after_update(self, skipped: bool) -> None:
        self._windows += 1
        # A NaN that stayed would skip every later update.
        self._clears = self._has_rules or skipped

    def close(self) -> None:
        if self._clears:
            self._clear()

    def _clear(self) -> None:
        for tensor in self._tensors().values():
            tensor.grad = None

    def _tensors(self) -> dict[str, torch.Tensor]:
        if not (names := set(self._parameters.outside.values())):
            return {}
        return {name: p for name, p in self._parameters.by_name().items() if name in names}


def _size(grad: torch.Tensor | None) -> float:
    """0 for a subclass such as ``DTensor``, of which a rank may hold only a part."""
    return float(grad.detach().abs().float().sum()) if type(grad) is torch.Tensor else 0.0
