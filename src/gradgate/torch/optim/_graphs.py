"""What a step needs in order to be captured in a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gradgate._core.arrays import NUMPY
from gradgate._core.errors import listing
from gradgate._core.rule import Rule
from gradgate.torch._kernels import arrays


def is_captured(parameters: Sequence[Tensor]) -> bool:
    """Whether a step of these would be recorded into a graph, and not run."""
    return bool(parameters) and arrays.is_capturing(parameters[0].device)


def refuse_rules_with_state(rules: Sequence[Rule]) -> None:
    if names := [type(rule).__name__ for rule in rules if rule._is_users or rule._start(NUMPY, 0)]:
        raise RuntimeError(
            f"This step cannot be captured in a CUDA graph, since the state of {listing(names)} "
            "would not follow the replays. Give the rules to a gradgate.torch.Clipper with "
            "on_nonfinite='skip' and capture that, or step outside the graph."
        )


def refuse_new_state(parameter: Tensor) -> None:
    if is_captured([parameter]):
        raise RuntimeError(
            "This optimizer has yet to make its state for these parameters, and a CUDA graph would "
            "set it to zero on every replay. Take one step before the capture."
        )
