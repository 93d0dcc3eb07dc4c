"""What 3% of bad micro-batches do to a run of the demo's model."""

from __future__ import annotations

import math
import random
import sys
from pathlib import Path

import torch

from gradgate.torch import Gate

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from tiny_transformer import (
    Batch,
    TinyTransformer,
    held_out_loss,
    mean_loss,
    read_text,
    uneven_batches,
)

WINDOW, WINDOWS, BAD_SHARE = 32, 40, 0.03


def run(data: list[tuple[Batch, float]], way: str) -> tuple[torch.nn.Module, int, int]:
    """The trained model, its updates, and its forward passes."""
    torch.manual_seed(0)
    model, passes = TinyTransformer(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)

    def loss_of(item: tuple[Batch, float]) -> torch.Tensor:
        passes.append(1)
        return mean_loss(model, item[0]) * item[1]

    if way != "by hand":
        gate = Gate(model, optimizer, clip=1.0, accumulate=WINDOW, on_nonfinite=way)
        list(gate.train(data, loss_of, weight=lambda item: item[0].tokens))
        return model, gate.updates, len(passes)
    for index, item in enumerate(data, start=1):
        (loss_of(item) / WINDOW).backward()
        if index % WINDOW == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model, WINDOWS, len(passes)


def main() -> None:
    (lines, held_out), draw = read_text(), random.Random(0)
    clean = [(batch, 1.0) for batch in uneven_batches(lines, WINDOW * WINDOWS)]
    spoiled = [(batch, math.nan if draw.random() < BAD_SHARE else 1.0) for batch, _ in clean]
    print(f"\n{sum(math.isnan(fault) for _, fault in spoiled)} of {len(clean)} batches are bad.")
    print("\n| Run | Updates | Forward passes | Held-out loss |\n|---|---|---|---|")
    runs = {"no bad batches": (clean, "skip"), "by hand": (spoiled, "by hand")}
    runs |= {f'`on_nonfinite="{way}"`': (spoiled, way) for way in ("skip", "drop")}
    for name, arguments in runs.items():
        model, updates, passes = run(*arguments)
        print(
            f"| {name} | {updates} | {passes:,} | {held_out_loss(model, held_out):.3f} |",
            flush=True,
        )
