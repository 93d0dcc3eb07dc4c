from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

import torch

from gradgate._clipper import BaseClipper
from gradgate._core.report import Report
from gradgate._rules.clip import Clip
from gradgate.torch._gradients.collect import collect, grads_of, named_parameters
from gradgate.torch._gradients.stages import Pipeline
from gradgate.torch._replay import ReplayableRuleEngine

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

    With ``pipeline_group``, each of its ranks passes its own stage, and the rules see all stages.
    ``tied`` lists the weights that several stages hold, with their gradients already summed: for
    each, its name, or its names on the different stages.
    """

    _engine_type = ReplayableRuleEngine
    _pipeline: Pipeline | None = None

    def __init__(
        self,
        clip: Clip,
        *,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        pipeline_group: torch.distributed.ProcessGroup | None = None,
        tied: Iterable[str | Sequence[str]] = (),
    ) -> None:
        super().__init__(clip, on_nonfinite=on_nonfinite)
        if tied and pipeline_group is None:
            raise ValueError("tied= is for pipeline stages, and needs pipeline_group=.")
        if pipeline_group is not None:
            self._pipeline = Pipeline(pipeline_group, tied)

    def __call__(self, parameters: Parameters) -> Report:
        """Clip a module, parameters, (name, parameter) pairs or a dict of them."""
        with torch.no_grad():  # as a decorator, it stops the compiler at a Clipper made in a trace
            names, own = named_parameters(parameters)
            gradients = collect(own, grads_of(own), parameters)
            if self._pipeline is not None:
                names, gradients = self._pipeline.join(names, own, gradients)
            report = self._apply(names, gradients)
        return self._checked(report)  # last, so that a compiled graph has all that comes before
