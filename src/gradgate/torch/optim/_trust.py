"""LAMB's trust ratios."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gradgate._core.arrays import NUMPY, Array
from gradgate._core.norms import Norms
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.dtensors import whole_norms
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch.optim._formulas import trust_ratio
from gradgate.torch.optim._fused import FusedSteps
from gradgate.torch.optim._plan import StepPart, moved


def trust_ratios(
    parameters: Sequence[Tensor], parts: Sequence[tuple[StepPart, Array]]
) -> list[Array | None]:
    """For each part, given with its factors: its ratios, or None if its step will find them.

    The directions are worked out here and again in the step, so that they need no memory.
    """
    sharded = bool(layout.rounds(parameters))
    left_to_step = [
        not sharded and isinstance(part.steps, FusedSteps) and part.steps.adapt_in_step()
        for part, _ in parts
    ]
    if all(left_to_step) and not sharded:
        return [None] * len(parts)
    pairs = list(zip(parts, left_to_step, strict=True))
    ratios = _measured(parameters, [item for item, left in pairs if not left])
    return [
        None if left else moved(part.share(ratios), part.steps.backend) for (part, _), left in pairs
    ]


def _measured(parameters: Sequence[Tensor], parts: Sequence[tuple[StepPart, Array]]) -> Array:
    """A ratio for each parameter, from the norms of the whole tensors."""
    device = next((p.device for p in parameters if not p.is_cpu), None)
    on_the_cpu = parts[0][0].steps.backend if parts else NUMPY
    backend = on_the_cpu if device is None else backend_on(device)
    xp, shape = backend.xp, (len(parameters),)
    local = [Norms(xp, backend.full(shape, 0.0), backend.full(shape, 1.0)) for _ in range(2)]
    for part, factors in parts:
        places = backend.constant(tuple(part.indices), xp.int64)
        for all_norms, measured in zip(local, part.steps.measure(factors), strict=True):
            all_norms.scale[places] = moved(measured.scale, backend)
            all_norms.ratio[places] = moved(measured.ratio, backend)
    with backend.quiet():
        return trust_ratio(*(whole_norms(parameters, norms) for norms in local))
