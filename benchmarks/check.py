"""What `gradgate check` adds to an update, in loops with a loader, a clip and a scheduler."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from harness import header, machine, row
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradgate
from gradgate.torch import Gate
from gradgate.torch._check.log import StepLog
from gradgate.torch._check.session import Block

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from tiny_transformer import Batch, TinyTransformer, mean_loss

MODEL = "distilbert/distilgpt2"
WINDOW = 4


def compare(update: Callable[[], None], updates: int, options: Any, log: Path) -> list[float]:
    """The median ms of an update: alone, checked, and checked with a log. They take turns.

    Each turn makes so many updates. The first is not timed: the checker looks up its names there.
    """
    clock = time.process_time if options.cpu_time else time.perf_counter
    times: list[list[float]] = [[], [], []]
    for _ in range(options.rounds):
        with gradgate.Log(log, "w") as file:
            watchers = nullcontext(), Block(), Block(lambda file=file: StepLog(file))
            for own, watcher in zip(times, watchers, strict=True):
                with watcher as findings:
                    update()
                    start = clock()
                    for _ in range(updates - 1):
                        update()
                    own.append((clock() - start) / (updates - 1))
                if findings is not None:
                    assert (findings.updates, findings, findings.unchecked) == (updates, [], {})
    return [1000 * statistics.median(own) for own in times]


def show(name: str, model: Any, window: Any, loss_of: Any, updates: int, options: Any) -> None:
    """`loss_of` gives a batch's mean loss, and its count of targets."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    loader = DataLoader(window, batch_size=None)
    total = sum(loss_of(batch)[1] for batch in loader)

    def by_hand() -> None:
        for batch in loader:
            loss, count = loss_of(batch)
            (loss * count / total).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    def gated() -> None:
        for batch in loader:
            loss, count = loss_of(batch)
            gate.backward(loss, weight=count)
            gate.step()

    def measure(how: str, update: Callable[[], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            alone, *checked = compare(update, updates, options, Path(folder) / "run.jsonl")
        row(f"{name}, {how}", alone, *(f"{each / alone - 1:+.1%}" for each in checked))

    measure("written by hand", by_hand)
    with Gate(model, optimizer, clip=1.0, accumulate=len(window), scheduler=scheduler) as gate:
        measure("through a gate", gated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    options = parser.parse_args()
    machine(f"{torch.get_num_threads()} threads", f"torch {torch.__version__}")
    header("The update", "Alone, ms", "Checked", "Checked, with `--log`")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    window = [[text] for text in paragraphs if len(text.split()) > 2][:WINDOW]

    def loss_and_tokens(texts: list[str]) -> tuple[torch.Tensor, int]:
        tokens = tokenizer(texts, truncation=True, max_length=64, return_tensors="pt").input_ids
        return model(tokens, labels=tokens).loss, tokens[:, 1:].numel()

    show("distilgpt2", model, window, loss_and_tokens, 3, options)

    tiny, rows = (
        TinyTransformer(),
        [Batch(*pair) for pair in torch.randint(256, (WINDOW, 2, 8, 64))],
    )
    show("the tiny transformer", tiny, rows, lambda b: (mean_loss(tiny, b), b.tokens), 11, options)


if __name__ == "__main__":
    main()
