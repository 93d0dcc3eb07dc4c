"""The demo's model and data: a small byte-level transformer, and paragraphs of real text."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn

CONTEXT = 64
PADDING = -100


class TinyTransformer(nn.Module):
    def __init__(self, width: int = 96, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.position = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        length = inputs.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.embedding(inputs) + self.position.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor

    @property
    def tokens(self) -> int:
        return int((self.targets != PADDING).sum())


def mean_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    """The mean cross-entropy of the batch's tokens, in nats."""
    return nn.functional.cross_entropy(model(batch.inputs).flatten(0, 1), batch.targets.flatten())


def read_text(path: Path | None = None) -> tuple[list[bytes], list[bytes]]:
    """Lines to train on and lines held out, of a file or of Python's own reference."""
    text = path.read_bytes() if path else "\n\n".join(topics.values()).encode()
    paragraphs = dict.fromkeys(b" ".join(part.split()) for part in re.split(rb"\n\s*\n", text))
    pieces = (p[i : i + CONTEXT + 1] for p in paragraphs for i in range(0, len(p), CONTEXT))
    lines = [piece for piece in pieces if len(piece) > 1]
    if len(lines) < 20:
        raise ValueError(f"{path} has too little text to train on. Give it 2 kB or more.")
    held_out = lines[::20][:256]
    return [line for index, line in enumerate(lines) if index % 20], held_out


def as_batch(lines: Sequence[bytes]) -> Batch:
    rows = [torch.tensor(list(line)) for line in lines]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)
    return Batch(padded[:, :-1].clamp(min=0), padded[:, 1:])


def uneven_batches(lines: Sequence[bytes], count: int, seed: int = 0) -> Iterator[Batch]:
    """Batches of 1 to 16 lines, so that their token counts differ widely."""
    draw = random.Random(seed)
    for _ in range(count):
        yield as_batch(draw.choices(lines, k=draw.randint(1, 16)))


@torch.no_grad()
def held_out_loss(model: nn.Module, lines: Sequence[bytes]) -> float:
    return mean_loss(model, as_batch(lines)).item()
