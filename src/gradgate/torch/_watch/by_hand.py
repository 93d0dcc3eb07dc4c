"""Updates that no ``torch.optim.Optimizer`` makes, as in Keras or with ``p -= lr * p.grad``."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradgate.torch._gradients.sampling import sample
from gradgate.torch._guards.coverage import held_by_any_optimizer
from gradgate.torch._watch.program import has_values

_ELEMENTS = 16
_STEPLESS_PASSES = 1024
"""After this many passes with no step, each further pass counts as an update."""


class UpdatesByHand:
    """Until an optimizer steps, it looks whether the weights move from one pass to the next."""

    def __init__(self) -> None:
        self.updates = self._passes = 0
        self._samples: dict[tuple[int, int], torch.Tensor] = {}
        self._has_optimizer = False

    def before_pass(self, leaves: Sequence[torch.Tensor]) -> bool:
        """Says whether there has been such an update since the last pass through these leaves."""
        self._passes += 1
        has_updated = self._passes > _STEPLESS_PASSES or self._have_moved(leaves)
        self.updates += has_updated
        return has_updated

    def _have_moved(self, leaves: Sequence[torch.Tensor]) -> bool:
        leaves = [] if self._has_optimizer else list(filter(has_values, leaves))
        if not leaves or (now := sample(leaves, _ELEMENTS)) is None:
            return False
        key, now = (id(leaves[0]), len(leaves)), now.cpu()
        before, self._samples[key] = self._samples.get(key), now
        if before is None or before.shape != now.shape:
            return False
        if torch.allclose(before.to(now), now, 0, 0, equal_nan=True):
            return False
        # If the program has an optimizer, the change is an inner loop, an attack or a clamp.
        self._has_optimizer = not self.updates and bool(held_by_any_optimizer())
        return not self._has_optimizer
