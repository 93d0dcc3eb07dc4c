"""A run with clean data and too high a learning rate: once as it is, and once with recover=True."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from tiny_transformer import TinyTransformer, held_out_loss, mean_loss, read_text, uneven_batches

import gradgate
from gradgate.torch import Gate

UPDATES, WARM_UP, RATE = 240, 160, 6.0


def train(lines: Sequence[bytes], recover: bool) -> tuple[TinyTransformer, list[gradgate.Report]]:
    """Returns the reports of the skips. Without ``recover`` it stops at the first."""
    torch.manual_seed(0)
    model = TinyTransformer(width=32)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / WARM_UP))
    skips = []
    with Gate(model, optimizer, scheduler=scheduler, explain=True, recover=recover) as gate:
        for report in gate.train(uneven_batches(lines, UPDATES), partial(mean_loss, model)):
            skips += [report] if report.skipped else []
            if skips and not recover:
                break
    return model, skips


def show(lines: Sequence[bytes], held_out: Sequence[bytes]) -> None:
    print(f"A smaller model gets clean data, under SGD with a rate that rises to {RATE:g}.")
    model, skips = train(lines, recover=False)
    for report in skips:
        print(f"  Step {report.step} was skipped. {report.explanation}")
    print(f"  Its held-out loss is {held_out_loss(model, held_out):.3g}. With recover=True:")
    model, skips = train(lines, recover=True)
    for report in skips:
        if report.recovered is not None:
            print(f"  Step {report.step} went back to the weights of step {report.recovered}.")
    print(f"  Its held-out loss is {held_out_loss(model, held_out):.3g}.")


if __name__ == "__main__":
    show(*read_text())
