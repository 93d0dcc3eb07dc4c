"""The last check across ranks: that all have measured the same, and will decide alike."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradgate._core.engine import RuleEngine
from gradgate._core.errors import listing
from gradgate.torch._gradients.collectives import all_reduce_max
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._update.update import Update

_TOLERANCE = 1e-5
"""Replicas have the same bits, but unlike processors may round their norms differently."""


class Agreement:
    """One all-reduce finds the greatest and the least of each number. It adds no wait."""

    def __init__(
        self,
        update: Update,
        engine: RuleEngine,
        scale: torch.Tensor | None,
        groups: Sequence[Any],
        device: torch.device,
    ) -> None:
        backend, self._names = backend_on(device), update.names.first
        # A float32 holds a checksum of 24 bits exactly.
        rules = zlib.crc32(f"{engine.rules} {engine.step}".encode()) & 0xFFFFFF
        parts = [update.norms.value, [rules], [0.0] if scale is None else scale[None]]
        values = torch.cat([backend.array(part) for part in parts]).nan_to_num(-1.0, -1.0)
        self._extremes = update.ask(all_reduce_max(torch.cat([values, -values]), groups, device))

    def check(self) -> None:
        greatest, negated_least = np.split(self._extremes.value, 2)
        *norms, rules, scales = greatest + negated_least
        if scales:
            raise RuntimeError(
                "The ranks have different loss scales, so their gradients cannot be averaged. Make "
                "the same scaler on every rank, and load its state on all of them."
            )
        if rules:
            raise RuntimeError(
                "The ranks' gates have different rules, or have made different numbers of "
                "decisions. Give every rank the same clip=, and load the gate's state on all."
            )
        if (apart := np.flatnonzero(np.array(norms) > _TOLERANCE * abs(greatest[:-2]))).size:
            raise RuntimeError(
                f"The ranks have different gradients for {listing([self._names[i] for i in apart])}"
                " after averaging, so their replicas would drift apart. The window was dropped. "
                "Look for code that changes .grad on some ranks, and for a communication hook "
                "that does not average."
            )
