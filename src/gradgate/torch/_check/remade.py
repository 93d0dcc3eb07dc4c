"""Layers that a forward pass makes anew each time, so that no optimizer can hold them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_LEAST_PASSES = 4
_LEAST_ELEMENTS = 8
_UNRELATED = 0.5
"""The greatest cosine of two random starts. A fixed filter and a copy of the model have about 1."""


class RemadeLayers:
    """Looks at the parameters that each pass is the first to reach."""

    def __init__(self) -> None:
        self._shapes: list[list[int]] = []
        self._sample = torch.empty(0)
        self._passes = 0

    @property
    def shapes(self) -> list[list[int]]:
        """The shapes of the remade weights and biases, if the last passes all had them."""
        return self._shapes if self._passes >= _LEAST_PASSES else []

    def add(self, samples: Sequence[tuple[list[int], torch.Tensor]]) -> None:
        """Takes the shape and a sample of each new parameter that the step left alone."""
        shapes = [shape for shape, _ in samples]
        if not (any(len(each) > 1 for each in shapes) and any(len(each) == 1 for each in shapes)):
            self._shapes, self._passes = [], 0
            return
        sample = torch.cat([each.cpu().real.float() for _, each in samples])
        is_new = shapes == self._shapes and len(sample) >= _LEAST_ELEMENTS
        is_new = is_new and bool(torch.cosine_similarity(sample, self._sample, 0) < _UNRELATED)
        self._shapes, self._sample, self._passes = shapes, sample, self._passes + 1 if is_new else 1
