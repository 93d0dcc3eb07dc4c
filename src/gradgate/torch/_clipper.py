from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

from gradgate._clipper import BaseClipper
from gradgate._report import Report
from gradgate.torch._gradients import collect, grads_of, named_parameters

Parameters: TypeAlias = (
    torch.nn.Module
    | torch.Tensor
    | Iterable[torch.Tensor]
    | Iterable[tuple[str, torch.Tensor]]
    | Mapping[str, torch.Tensor]
)


class Clipper(BaseClipper):
    """Applies ``clip`` to the gradients of parameters, in place.

    ``on_nonfinite`` is ``"raise"`` or ``"skip"``; either way NaN or inf leaves all gradients as
    found. With ``"skip"`` a call never waits for the device, until its report is read.
    """

    @torch.no_grad()
    def __call__(self, parameters: Parameters) -> Report:
        """Clip a module, parameters, (name, parameter) pairs or a dict of them."""
        names, own = named_parameters(parameters)
        return self._clip(names, collect(own, grads_of(own)))
