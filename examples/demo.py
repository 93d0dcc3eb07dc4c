"""Train a small transformer twice on the same faulty batches: by hand, and through a Gate.

Last comes a run that diverges by itself, is explained, and is saved.
"""

from __future__ import annotations

import argparse
import logging
import math
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import demo_divergence
import torch
from demo_faults import Lines, Model, plant, tokens_in, with_features
from tiny_transformer import as_batch, read_text, uneven_batches
from tqdm import tqdm

import gradgate
from gradgate.torch import Gate

WINDOW = 4
LIMIT = 1.0


def start() -> tuple[Model, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = Model()
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)


def by_hand(data: Sequence[Lines]) -> tuple[Model, list[float]]:
    model, optimizer = start()
    norms = []
    for index, batch in enumerate(tqdm(data, "by hand", unit="batch", disable=None)):
        (model.loss(batch) / WINDOW).backward()
        if (index + 1) % WINDOW == 0:
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
            optimizer.step()
            optimizer.zero_grad()
    return model, norms


def through_a_gate(data: Sequence[Lines], log: Path) -> tuple[Model, list[gradgate.Report]]:
    model, optimizer = start()
    with (
        gradgate.Log(log, "w") as fresh_log,
        Gate(
            model,
            optimizer,
            clip=[gradgate.SkipSpikes(warmup=min(64, len(data) // WINDOW // 3)), LIMIT],
            accumulate=WINDOW,
            on_nonfinite="drop",
            explain=True,
            health=5,
            log_tensors_every=5,
            log=fresh_log,
        ) as gate,
    ):
        batches = tqdm(data, "with Gate", unit="batch", disable=None)
        return model, list(gate.train(batches, model.loss, weight=tokens_in))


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
    data = list(map(with_features, uneven_batches(lines, count)))
    print(f"{count} batches of uneven length, {WINDOW} to an update. Three rows are spoiled:")
    print(*(f"  {fault}" for fault in plant(data, WINDOW)), sep="\n")

    log, page = arguments.out / "demo.jsonl", arguments.out / "report.html"
    arguments.out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("gradgate").setLevel(logging.ERROR)  # its warnings are shown at the end
    plain, norms = by_hand(data)
    gated, reports = through_a_gate(data, log)

    def held_out_loss(model: Model) -> float:
        return model.loss(with_features(as_batch(held_out))).item()

    print(f"\nUntrained, the held-out loss is {held_out_loss(start()[0]):.3f}.")
    print(f"{'':<10} held-out loss  median norm  largest norm  clipped  skipped")
    summarise("by hand", held_out_loss(plain), norms, sum(n > LIMIT for n in norms), 0)
    clipped, skipped = sum(r.clipped for r in reports), sum(r.skipped for r in reports)
    summarise("with Gate", held_out_loss(gated), [r.norm for r in reports], clipped, skipped)
    ruined = sum(not parameter.isfinite().all() for parameter in plain.parameters())
    print(f"By hand, {ruined} tensors of weights hold NaN, and nothing said so. The gate says:")
    for report in reports:
        if report.skipped or report.dropped:
            action = "was skipped" if report.skipped else "dropped a micro-batch"
            print(f"  Step {report.step} {action}. {report.explanation}")
    print(flush=True)
    subprocess.run([sys.executable, "-m", "gradgate", "report", log, "-o", page], check=True)
    print()
    demo_divergence.show(*read_text())


if __name__ == "__main__":
    torch.set_num_threads(1)  # these models are so small that threads mostly wait for each other
    main()
