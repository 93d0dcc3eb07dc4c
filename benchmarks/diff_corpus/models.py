"""Small models, each with its data and its loss."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ROWS, WORDS, LENGTH, WIDTH, IGNORED = 96, 50, 12, 32, -100


class LanguageModel(nn.Module):
    """Two layers, with its head tied to its embedding."""

    def __init__(self, dropout: float = 0.0, sparse: bool = False) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, sparse=sparse)
        nn.init.normal_(self.embed.weight, std=0.1)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout, **options) for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        if not sparse:
            self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], dtype=hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


def build(kind: str, dropout: float = 0.0) -> nn.Module:
    if kind in ("text", "ragged", "sparse"):
        return LanguageModel(dropout, sparse=kind == "sparse")
    if kind in ("images", "batch norm"):
        norm = nn.BatchNorm2d(8) if kind == "batch norm" else nn.GroupNorm(2, 8)
        first = [nn.Conv2d(3, 8, 3), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)]
        return nn.Sequential(*first, nn.ReLU(), nn.Flatten(), nn.Linear(72, 4))
    hidden = [nn.Linear(16, 64), nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, 63), nn.ReLU()]
    return nn.Sequential(
        *hidden, nn.Dropout(dropout), nn.Linear(63, 1 if kind == "regression" else 4)
    )


def data(kind: str) -> tuple[Tensor, Tensor]:
    if kind in ("text", "ragged", "sparse"):
        tokens = torch.randint(1, WORDS, (ROWS, LENGTH + 1))
        if kind == "ragged":
            tokens[torch.arange(LENGTH + 1) >= torch.randint(4, LENGTH + 2, (ROWS, 1))] = 0
        return tokens[:, :-1], tokens[:, 1:].masked_fill(tokens[:, 1:] == 0, IGNORED)
    inputs = torch.randn(ROWS, *((3, 12, 12) if kind in ("images", "batch norm") else (16,)))
    if kind == "some labels":
        return inputs, torch.randint(4, (ROWS,)).masked_fill(torch.arange(ROWS) % 32 < 2, IGNORED)
    return inputs, torch.randn(ROWS, 1) if kind == "regression" else torch.randint(4, (ROWS,))


def loss_of(kind: str, outputs: Tensor, labels: Tensor) -> Tensor:
    outputs = outputs.float()
    if kind == "regression":
        return (outputs - labels).square().mean()
    if kind == "contrastive":
        return F.cross_entropy(outputs[:, :2] @ outputs[:, 2:].T, torch.arange(len(outputs)))
    if kind == "dice":
        hits = outputs.sigmoid() * F.one_hot(labels, 4)
        return 1 - 2 * hits.sum() / (outputs.sigmoid().sum() + len(labels))
    return F.cross_entropy(outputs.flatten(0, -2), labels.flatten())
