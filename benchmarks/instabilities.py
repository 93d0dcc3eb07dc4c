"""Small training runs that go wrong by themselves at too high a rate. No fault is planted."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTEXT = 32


@cache
def text() -> Tensor:
    return torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))


def bytes_of_text(rows: int, generator: torch.Generator, is_held_out: bool) -> Tensor:
    source = text()[-40_000:] if is_held_out else text()[:-40_000]
    starts = torch.randint(len(source) - CONTEXT - 1, (rows, 1), generator=generator)
    return source[starts + torch.arange(CONTEXT + 1)]


class Attention(nn.Module):
    """With no norm on its queries and keys."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.qkv, self.out, self.dtype = nn.Linear(width, 3 * width), nn.Linear(width, width), dtype

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        logits = (query @ key.mT / math.sqrt(query.shape[-1])).to(self.dtype).float()
        mask = torch.full(logits.shape[-2:], -math.inf).triu(1)
        return self.out(((logits + mask).softmax(-1) @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, dtype)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, logits: torch.dtype = torch.float32, width: int = 32) -> None:
        super().__init__()
        self.embedding, self.position = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(Block(width, logits), Block(width, logits))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.blocks(self.embedding(rows[:, :-1]) + self.position.weight)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, 16), nn.Linear(48, 128)
        self.rnn = nn.RNN(16, 48, nonlinearity="relu", batch_first=True)

    def forward(self, rows: Tensor) -> Tensor:
        hidden, _ = self.rnn(self.embedding(rows[:, :16]))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:17].flatten())


@cache
def teacher() -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(8, 16, generator=generator) / 2, torch.randn(16, 12, generator=generator) / 2


def pairs(rows: int, generator: torch.Generator, is_held_out: bool) -> Tensor:
    """Eight inputs, and beside them twelve noisy outputs of a fixed network."""
    inputs, (first, second) = torch.randn(rows, 8, generator=generator), teacher()
    noise = 0.1 * torch.randn(rows, 12, generator=generator)
    return torch.cat([inputs, (inputs @ first).tanh() @ second + noise], 1)


def layers(*widths: int, kind: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    stack = [x for i in range(len(widths) - 1) for x in (nn.Linear(*widths[i : i + 2]), kind())]
    return nn.Sequential(*stack[:-1])


class Regression(nn.Module):
    def __init__(self, kind: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.layers = layers(8, 48, 48, 12, kind=kind)

    def forward(self, rows: Tensor) -> Tensor:
        return F.mse_loss(self.layers(rows[:, :8]), rows[:, 8:])


class Autoencoder(nn.Module):
    """A variational one, whose variances are exponentials."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = layers(20, 48, 48, 16), layers(8, 48, 20)

    def forward(self, rows: Tensor) -> Tensor:
        mean, log_variance = self.encoder(rows).chunk(2, 1)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return ((self.decoder(latent) - rows).square().sum(1) + divergence).mean()


def adam(parameters: Any, rate: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, rate, fused=True)


def momentum(parameters: Any, rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, rate, momentum=0.9, fused=True)


class Problem(NamedTuple):
    model: Callable[[], nn.Module]
    """Its forward pass gives the loss."""
    data: Callable[[int, torch.Generator, bool], Tensor]
    optimizer: Callable[[Any, float], torch.optim.Optimizer]
    best_rate: float
    """Of those that are 1 or 3 times a power of ten, for the first seed."""
    rows: int = 32

    def batches(self, seed: int, count: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return (self.data(self.rows, generator, False) for _ in range(count))

    def held_out_loss(self, model: nn.Module) -> float:
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(0)
            return model(self.data(256, torch.Generator().manual_seed(99), True)).item()


PROBLEMS = {
    "transformer": Problem(Transformer, bytes_of_text, adam, 0.01, rows=8),
    "transformer, float16 logits": Problem(
        lambda: Transformer(torch.float16), bytes_of_text, adam, 0.01, rows=8
    ),
    "ReLU network, momentum": Problem(Regression, pairs, momentum, 0.1),
    "autoencoder": Problem(Autoencoder, pairs, adam, 0.003),
    "recurrent network": Problem(Recurrent, bytes_of_text, momentum, 0.1, rows=16),
}
