from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

import torch

from gradgate._clipper import BaseClipper
from gradgate._core.arrays import NUMPY
from gradgate._core.engine import Outcome
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients
from gradgate._core.report import Report
from gradgate._rules.clip import Clip
from gradgate.torch._gradients.collect import collect, grads_of, named_parameters
from gradgate.torch._gradients.stages import Pipeline
from gradgate.torch._kernels.arrays import is_capturing
from gradgate.torch._kernels.fetched import decide_from_norms, fetched
from gradgate.torch._replay import ReplayableRuleEngine

Parameters: TypeAlias = (
    torch.nn.Module
    | torch.Tensor
    | Iterable[torch.Tensor]
    | Iterable[tuple[str, torch.Tensor]]
    | Mapping[str, torch.Tensor]
)


class Clipper(BaseClipper):
    """Applies rules to the gradients of PyTorch parameters, for a loop that steps by itself.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, any of them as text, or None to
            only measure and check.
        on_nonfinite: Whether NaN or inf is an error, or only a skip in the report. Either way all
            gradients are left as found. With ``"skip"`` a call never waits for the device, until
            its report is read.
        pipeline_group: The ranks of a pipeline. Each passes its own stage, and the rules see all.
        tied: The weights that several stages hold, with their gradients already summed: for each,
            its name, or its names on the different stages.

    Raises:
        ValueError: If ``clip`` is 0, negative, or text that cannot be read. Also for ``tied``
            without ``pipeline_group``.

    Examples:
        >>> import torch
        >>> from gradgate.torch import Clipper
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> Clipper(1.0)(model)
        Report(step=0, norm=5, norm_after=1, clipped=True, skipped=False)
        >>> model.weight.grad
        tensor([[0.6000, 0.8000]])
    """

    _engine_type = ReplayableRuleEngine
    _engine: ReplayableRuleEngine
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
        """Clip the gradients, in place.

        Args:
            parameters: A module, parameters, (name, parameter) pairs or a dict of them.

        Returns:
            The report. Step the optimizer only if it is not ``skipped``.

        Raises:
            NonFiniteGradientError: If a gradient holds NaN or inf, under ``on_nonfinite="raise"``.
            ValueError: If a rule's pattern matches no name.

        Examples:
            >>> list(Clipper(1.0)(model.named_parameters()).tensor_norms)
            ['weight']
        """
        with torch.no_grad():  # as a decorator, it stops the compiler at a Clipper made in a trace
            names, listed = named_parameters(parameters)
            gradients = collect(listed, grads_of(listed), parameters)
            if self._pipeline is not None:
                names, gradients = self._pipeline.join(names, listed, gradients)
            if self._waits_first(gradients):
                norms = gradients.kernels.measure(2)
                gradients, _ = fetched(gradients, norms, rules=self._engine.rules)
            report, finite = self._apply(names, gradients)
        return self._checked(report, finite)  # last, so that a compiled graph has all the rest

    def _run_rules(self, names: Names, pending: PendingGradients) -> Outcome:
        if not torch.compiler.is_compiling():
            return self._engine.decide(names, pending)
        from gradgate.torch._compiled import decide_in_trace

        return decide_in_trace(self._engine, names, pending)

    def _waits_first(self, gradients: Gradients) -> bool:
        """A call that may raise must wait. If it does so first, the rules can run in NumPy."""
        backend, engine = gradients.kernels.backend, self._engine
        if self._on_nonfinite != "raise" or backend is NUMPY or torch.compiler.is_compiling():
            return False
        # A graph reads the rules' state from tensors, so once it is there it stays there.
        return decide_from_norms(engine.rules) and not (
            engine.in_tensors or is_capturing(backend.device)
        )
