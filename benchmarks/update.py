"""A whole update of a model that Python bounds, through a gate and by hand."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import count

import torch
from harness import header, in_turn, machine, row, times
from torch import nn

from gradgate.torch import Gate

UPDATES = 10
"""In one turn of each contender."""
Batch = tuple[torch.Tensor, torch.Tensor]


def small() -> nn.Module:
    return nn.Sequential(
        nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    )


def deep() -> nn.Module:
    blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(50)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(32, 10))


MODELS = {"6 small tensors": small, "202, with batch norm": deep}


def rows(batch: Batch) -> int:
    return len(batch[1])


def contenders(build: Callable[[], nn.Module], window: int) -> dict[str, Callable[[], object]]:
    """Each makes a few more updates of one long epoch. The limit is reached in all of them."""
    batches = [(torch.randn(16, 32), torch.randint(10, (16,))) for _ in range(50)] * 20_000

    def start() -> tuple[nn.Module, torch.optim.Optimizer, Callable[[Batch], torch.Tensor]]:
        torch.manual_seed(0)
        model = build()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)
        return model, optimizer, lambda b: nn.functional.cross_entropy(model(b[0]), b[1])

    def by_hand() -> Callable[[], object]:
        (model, optimizer, loss_of), loader = start(), iter(batches)

        def update() -> None:
            for _ in range(window):
                (loss_of(next(loader)) / window).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()

        return update

    def backward_and_step() -> Callable[[], object]:
        model, optimizer, loss_of = start()
        gate = Gate(model, optimizer, clip=0.01, accumulate=window)
        loader = gate.epoch(batches)

        def update() -> None:
            for _ in count():
                gate.backward(loss_of(batch := next(loader)), weight=rows(batch))
                if gate.step():
                    return

        return update

    def train(**options: object) -> Callable[[], object]:
        model, optimizer, loss_of = start()
        gate = Gate(model, optimizer, clip=0.01, accumulate=window, **options)
        return gate.train(batches, loss_of, weight=rows).__next__

    updates = {
        "by hand": by_hand(),
        "`backward` and `step`": backward_and_step(),
        "`train`": train(),
        '`train` with `"drop"` and `explain`': train(on_nonfinite="drop", explain=True),
    }
    return {name: lambda f=f: [f() for _ in range(UPDATES)] for name, f in updates.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    machine(f"torch {torch.__version__}", "1 thread")
    seconds = float(sys.argv[1]) if sys.argv[1:] else 10.0
    header("Model", "Window", "By hand, ms", *list(contenders(small, 1))[1:])
    for name, build in MODELS.items():
        for window in (1, 4):
            plain, *gated = in_turn(contenders(build, window), seconds=seconds).values()
            row(name, str(window), plain / UPDATES, *(times(each / plain) for each in gated))
