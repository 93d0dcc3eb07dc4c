"""The gradients of tensors outside the model, which the Trainer neither clears nor averages."""

from __future__ import annotations

from typing import Any

import torch

from gradgate._core.errors import listing
from gradgate.torch._distributed.status import checksum
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._kernels.memory import PLAIN


class OutsideGradients:
    """Clears them between windows, and averages them over the ranks as DDP does the model's."""

    def __init__(self, parameters: ParameterSet, accelerator: Any) -> None:
        self._parameters, self._accelerator = parameters, accelerator
        if accelerator.num_processes > 1:
            self._check_replicas()

    def clear(self) -> None:
        """Call it before a window, as callbacks may read the gradients after the step."""
        for tensor in self._tensors().values():
            tensor.grad = None

    def average(self) -> None:
        """Call it before the gradients are unscaled, so that all ranks see the same overflow."""
        accelerator = self._accelerator
        if accelerator.num_processes == 1 or not (tensors := list(self._replicated().values())):
            return
        # For each gradient: 0 if it is absent, 1 if it is dense, or else 1 + its sparse axes.
        layouts = [0 if p.grad is None else 1 + p.grad.sparse_dim() for p in tensors]
        gathered = accelerator.gather(torch.tensor([layouts], device=accelerator.device))
        if set(layouts) != {1}:  # only then does it wait for the device
            layouts = [1 if 1 in each else max(each) for each in gathered.T.tolist()]
        for tensor, layout in zip(tensors, layouts, strict=True):
            if layout:
                grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
                mean = accelerator.reduce(grad.to(accelerator.device), "mean").to(tensor.device)
                tensor.grad = mean if layout == 1 else mean.to_sparse(layout - 1)

    def _check_replicas(self) -> None:
        """Every rank takes part, as one may have such tensors where another has none."""
        tensors, accelerator = self._replicated(), self._accelerator
        sizes = [(p.shape, f"{float(p.detach().abs().sum()):.5e}") for p in tensors.values()]
        ours = torch.tensor([checksum(str(sizes))], device=accelerator.device)
        if len(set(accelerator.gather(ours).tolist())) > 1:
            raise ValueError(
                f"The trained tensors outside the model ({listing(list(tensors))} on this rank) "
                "differ between the ranks, so the ranks would clip and skip differently. Create "
                "them after transformers.set_seed(), or make them parameters of the model."
            )

    def _replicated(self) -> dict[str, torch.Tensor]:
        """A subclass such as ``DTensor`` is spread over the ranks by its own library."""
        return {name: p for name, p in self._tensors().items() if type(p) in PLAIN}

    def _tensors(self) -> dict[str, torch.Tensor]:
        if not (names := set(self._parameters.outside.values())):
            return {}
        return {name: p for name, p in self._parameters.by_name().items() if name in names}
