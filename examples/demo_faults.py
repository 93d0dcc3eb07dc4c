"""The demo's faults: three bad rows in the data, and a model with a weak spot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from tiny_transformer import CONTEXT, PADDING, Batch, TinyTransformer
from torch import nn


class LineFeatures(nn.Module):
    """Turns a few numbers about each line into a bias of its predictions."""

    def __init__(self) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(2, 8, bias=False), nn.Linear(9, 256)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        hidden = self.inner(features)
        length = hidden.square().sum(1, keepdim=True).sqrt()  # has no derivative at 0
        return self.outer(torch.cat([hidden, length], 1))


class Model(TinyTransformer):
    def __init__(self) -> None:
        super().__init__()
        self.line = LineFeatures()

    def loss(self, batch: Lines) -> torch.Tensor:
        logits = self(batch.inputs) + self.line(batch.features)[:, None]
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())


class Lines(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor
    features: torch.Tensor


def with_features(batch: Batch) -> Lines:
    """Each line's length and its spaces, as shares of the context."""
    counts = [(batch.targets != PADDING).sum(1), (batch.inputs == ord(" ")).sum(1)]
    return Lines(*batch, torch.stack(counts, 1) / CONTEXT)


def tokens_in(batch: Lines) -> int:
    return int((batch.targets != PADDING).sum())


FAULTS = {
    0.4: (1e4, "are 10,000 times too large"),
    0.6: (0.0, "are all 0, where the model's square root has no derivative"),
    0.8: (math.nan, "are NaN"),
}


def plant(data: Sequence[Lines], window: int) -> list[str]:
    """Spoil the features of three rows, and say which."""
    planted = []
    for share, (factor, what) in FAULTS.items():
        index = next(i for i in range(int(share * len(data)), len(data)) if len(data[i][0]) > 3)
        data[index].features[row := len(data[index].features) // 2] *= factor
        place = f"step {index // window}, micro-batch {index % window}, row {row}"
        planted.append(f"{place}: its features {what}")
    return planted
