"""The gradient noise scale (McCandlish and others, arXiv 1812.06162), for unequal micro-batches.

For k micro-batches with mean gradients gᵢ and weights wᵢ, of total weight W and window norm N, the
variance of one unit of weight is estimated by S = (Σ wᵢ‖gᵢ‖² − W·N²) / (k − 1), and the squared
norm of the true gradient by G² = N² − S / W. Both are unbiased but noisy, so each is smoothed
before one is divided by the other.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gradgate._core.schema import NUMBER

_SMOOTHING = 0.95
SCHEMA = {"variance": NUMBER, "signal": NUMBER}


@dataclass
class NoiseScale:
    """Two moving averages. They start from 0 together, so their ratio needs no correction."""

    variance: float = 0.0
    signal: float = 0.0

    def state(self) -> dict[str, Any]:
        """The key that a state dict has, once there is something to keep."""
        saved = {"variance": self.variance, "signal": self.signal}
        return {"noise": saved} if any(saved.values()) else {}

    def load(self, state: Mapping[str, Any]) -> None:
        saved = state.get("noise", {"variance": 0.0, "signal": 0.0})
        self.variance, self.signal = saved["variance"], saved["signal"]

    def add(self, batches: float, weight: float, weighted_squares: float, norm: float) -> bool:
        """A window, with k, W, Σ wᵢ‖gᵢ‖² and N. Says whether it could be used."""
        if batches < 2 or not math.isfinite(weighted_squares + norm * norm):
            return False
        variance = (weighted_squares - weight * norm * norm) / (batches - 1)
        signal = norm * norm - variance / weight
        self.variance += (1 - _SMOOTHING) * (variance - self.variance)
        self.signal += (1 - _SMOOTHING) * (signal - self.signal)
        return True

    @property
    def value(self) -> float | None:
        """None while the signal is lost in the noise."""
        return max(self.variance, 0.0) / self.signal if self.signal > 0 else None
