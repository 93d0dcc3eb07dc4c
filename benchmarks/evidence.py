"""The demo's model, trained with no clip, a fixed limit and each rule, at two learning rates."""

from __future__ import annotations

import argparse
import math
import platform
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from harness import header, machine, row

import gradgate
from gradgate.torch import Gate

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from tiny_transformer import TinyTransformer, held_out_loss, mean_loss, read_text, uneven_batches

UPDATES = 250
SEEDS = (0, 1, 2)
# The demo's rate, and ten times that, at which a run with no clip ends far worse.
RATES = {"safe": 3e-3, "unstable": 3e-2}
# Every rule has its defaults. None was tuned for this model.
CLIPS = {
    "None": None,
    "1.0": 1.0,
    "AGC()": gradgate.AGC(),
    "AutoClip()": gradgate.AutoClip(),
    "ZClip()": gradgate.ZClip(),
    "AdaGC()": gradgate.AdaGC(),
    "SkipSpikes()": gradgate.SkipSpikes(),
}


class Result(NamedTuple):
    loss: float
    clipped: int
    skipped: int


def train(clip: str, rate: float, seed: int, updates: int) -> Result:
    """The seed fixes the first weights and the batches, so all clips get the same ones."""
    lines, held_out = read_text()
    torch.manual_seed(seed)
    model = TinyTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    gate = Gate(model, optimizer, clip=CLIPS[clip])
    clipped = 0
    try:
        for batch in uneven_batches(lines, updates, seed):
            gate.backward(mean_loss(model, batch))
            clipped += gate.step().clipped
    except gradgate.TooManySkipsError:
        return Result(math.nan, clipped, gate.skips)
    return Result(held_out_loss(model, held_out), clipped, gate.skips)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", choices=RATES, default=RATES)
    parser.add_argument("--clips", nargs="+", choices=CLIPS, default=CLIPS)
    parser.add_argument("--updates", type=int, default=UPDATES)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    machine("1 thread", f"torch {torch.__version__}", f"Python {platform.python_version()}")
    header("learning rate", "`clip=`", "held-out loss", "by seed", "clipped", "skipped")
    for rate in arguments.rates:
        for clip in arguments.clips:
            results = [train(clip, RATES[rate], seed, arguments.updates) for seed in SEEDS]
            losses, clipped, skipped = zip(*results, strict=True)
            total = len(SEEDS) * arguments.updates
            row(
                f"{RATES[rate]:g} ({rate})",
                f"`{clip}`",
                f"{statistics.fmean(losses):.3f}",
                ", ".join(f"{loss:.3f}" for loss in losses),
                f"{sum(clipped) / total:.0%}",
                f"{sum(skipped) / total:.1%}",
            )


if __name__ == "__main__":
    main()
