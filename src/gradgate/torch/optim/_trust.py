"""LAMB's trust ratios."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gradgate._core.arrays import NUMPY, Array
from gradgate._core.norms import Norms
from gradgate.torch._gradients.dtensors import whole_norms
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch.optim._plan import Part, moved


def trust_ratios(parameters: Sequence[Tensor], parts: Sequence[tuple[Part, Array]]) -> Array:
    """‖weights‖ / ‖direction‖ for each parameter, or 1 if either is 0 or not finite.

    Parts come with their factors. The directions are worked out here and again in the step, so
    that they need no memory.
    """
    device = next((p.device for p in parameters if not p.is_cpu), None)
    backend = NUMPY if device is None else backend_on(device)
    xp, shape = backend.xp, (len(parameters),)
    local = [Norms(xp, backend.full(shape, 0.0), backend.full(shape, 1.0)) for _ in range(2)]
    for part, factors in parts:
        places = backend.constant(tuple(part.indices), xp.int64)
        for all_norms, measured in zip(local, part.steps.measure(factors), strict=True):
            all_norms.scale[places] = moved(measured.scale, backend)
            all_norms.ratio[places] = moved(measured.ratio, backend)
    with backend.quiet():
        weights, directions = (whole_norms(parameters, norms) for norms in local)
        ratios = weights.scale / directions.scale * (weights.ratio / directions.ratio)
        usable = (weights.scale > 0) & (directions.scale > 0) & weights.finite & directions.finite
        return xp.where(usable, ratios, 1.0)
