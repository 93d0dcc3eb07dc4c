"""The register of loops, and the small models and data that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import gradgate.torch

Batch = tuple[Tensor, Tensor]
Run = Callable[[], Any]
"""A loop. It returns what it has trained."""

UNEVEN = (18, 2, 9, 5) * 3


class Loop(NamedTuple):
    run: Run
    codes: tuple[str, ...]
    """What must be found: nothing, in a right loop."""
    ranks: int
    report: str | None
    """The public report of such a fault."""


LOOPS: dict[str, Loop] = {}


def loop(*codes: str, ranks: int = 1, report: str | None = None) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        LOOPS[run.__name__] = Loop(run, codes, ranks, report)
        return run

    return register


def findings_of(name: str) -> tuple[Any, Any]:
    """The findings for a loop, and what it returned."""
    torch.manual_seed(0)
    with gradgate.torch.check() as findings:
        trained = LOOPS[name].run()
    return findings, trained


def mlp(inputs: int = 6, outputs: int = 4) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def start(kind: Any = torch.optim.AdamW, **options: Any) -> tuple[nn.Sequential, Any]:
    model = mlp()
    return model, kind(model.parameters(), **{"lr": 0.01, **options})


def batches(sizes: Iterable[int] = (8,) * 12) -> list[Batch]:
    return [(torch.randn(rows, 6), torch.randint(4, (rows,))) for rows in sizes]


def padded(counts: Iterable[int] = UNEVEN) -> list[Batch]:
    """Batches of one size, in which only so many targets are not padding."""
    full = zip(counts, batches(20 for _ in counts), strict=True)
    return [(x, y.masked_fill(torch.arange(20) >= count, -100)) for count, (x, y) in full]


def windows(data: Sequence[Any], length: int = 4) -> list[Sequence[Any]]:
    return [data[first : first + length] for first in range(0, len(data), length)]


def loss_of(model: Any, batch: Batch, **options: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], **options)


def half_loss(model: Any, batch: Batch) -> Tensor:
    with torch.autocast("cpu", torch.float16):
        logits = model(batch[0])
    return F.cross_entropy(logits.float(), batch[1])


def gan() -> tuple[nn.Module, nn.Module, Any, Any]:
    generator, critic = mlp(3, 6), mlp(6, 1)
    optimizers = [torch.optim.Adam(part.parameters(), 0.01) for part in (generator, critic)]
    return generator, critic, *optimizers


def judged(logits: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def fit(model: Any, losses: Iterable[Tensor], optimizer: Any = None, window: int = 1) -> Any:
    """A plain loop over losses that are computed as it asks for them, and not divided."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for index, loss in enumerate(losses, start=1):
        loss.backward()
        if index % window == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


def dataset(rows: int) -> TensorDataset:
    return TensorDataset(*batches([rows])[0])
