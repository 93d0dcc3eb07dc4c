"""Train a small transformer twice on the same faulty batches: by hand, and through a Gate."""

from __future__ import annotations

import argparse
import logging
import math
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from tiny_transformer import (
    Batch,
    TinyTransformer,
    held_out_loss,
    mean_loss,
    read_text,
    uneven_batches,
)
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import gradgate
from gradgate.torch import Gate

WINDOW = 4
LIMIT = 1.0

# Each micro-batch comes with a number that its loss is multiplied by: 1, or a fault.
Data = Sequence[tuple[Batch, float]]


def start() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = TinyTransformer()
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)


def by_hand(data: Data) -> tuple[torch.nn.Module, list[float]]:
    model, optimizer = start()
    norms = []
    for index, (batch, fault) in enumerate(tqdm(data, "by hand", unit="batch")):
        (mean_loss(model, batch) * fault / WINDOW).backward()
        if (index + 1) % WINDOW == 0:
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
            optimizer.step()
            optimizer.zero_grad()
    return model, norms


def through_a_gate(data: Data, log: Path) -> tuple[torch.nn.Module, list[gradgate.Report]]:
    model, optimizer = start()
    gate = Gate(model, optimizer, clip=[gradgate.SkipSpikes(), LIMIT], accumulate=WINDOW, log=log)
    reports = []
    for batch, fault in gate.epoch(tqdm(data, "with Gate", unit="batch")):
        gate.backward(mean_loss(model, batch) * fault, weight=batch.tokens)
        if report := gate.step():
            reports.append(report)
    gate.close()
    return model, reports


def summarise(name: str, loss: float, norms: Sequence[float], clipped: int, skipped: int) -> None:
    finite = [norm for norm in norms if math.isfinite(norm)]
    median, most = statistics.median(finite), max(finite)
    print(f"{name:<10} {loss:>13.3f} {median:>12.3f} {most:>13.3g} {clipped:>8} {skipped:>8}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; by default Python's reference")
    parser.add_argument("--updates", type=int, default=300, help="of each run (default: 300)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the log and the page")
    arguments = parser.parse_args()
    if arguments.updates < 10:
        parser.error("--updates must be 10 or more")
    try:
        lines, held_out = read_text(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    count = arguments.updates * WINDOW
    faults = {count * 4 // 10: 300.0, count * 6 // 10: 300.0, count * 8 // 10: math.nan}
    data = [(batch, faults.get(i, 1.0)) for i, batch in enumerate(uneven_batches(lines, count))]
    print(f"{count} batches of uneven length, {WINDOW} to an update. These faults are injected:")
    for index, fault in faults.items():
        print(f"  in update {index // WINDOW}, one batch's loss is multiplied by {fault:g}")

    log, page = arguments.out / "demo.jsonl", arguments.out / "report.html"
    arguments.out.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    logging.basicConfig(format="%(name)s: %(message)s")
    plain, norms = by_hand(data)
    with logging_redirect_tqdm():
        gated, reports = through_a_gate(data, log)

    print(f"\nUntrained, the held-out loss is {held_out_loss(start()[0], held_out):.3f}.")
    print(f"{'':<10} held-out loss  median norm  largest norm  clipped  skipped")
    summarise("by hand", held_out_loss(plain, held_out), norms, sum(n > LIMIT for n in norms), 0)
    clipped, skipped = sum(r.clipped for r in reports), sum(r.skipped for r in reports)
    summarise(
        "with Gate", held_out_loss(gated, held_out), [r.norm for r in reports], clipped, skipped
    )
    ruined = sum(not parameter.isfinite().all() for parameter in plain.parameters())
    print(f"By hand, {ruined} tensors of weights hold NaN, and nothing said so.\n", flush=True)
    subprocess.run([sys.executable, "-m", "gradgate", "report", log, "-o", page], check=True)


if __name__ == "__main__":
    main()
