"""What `gradgate check` adds to an update of examples/finetune.py, on distilgpt2."""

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

import torch
from harness import header, machine, row
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradgate
from gradgate.torch import Gate
from gradgate.torch._check.session import Session

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from finetune import WINDOW, loss_and_tokens

MODEL = "distilbert/distilgpt2"
UPDATES = 3
"""In each turn. The first is not timed: the checker looks up its names there."""


def compare(update: Callable[[], None], rounds: int, log: Path) -> list[float]:
    """The median ms of an update: alone, checked, and checked with a log. They take turns."""
    times: list[list[float]] = [[], [], []]
    for _ in range(rounds):
        with gradgate.Log(log, "w") as file:
            for own, watcher in zip(times, (nullcontext(), Session(), Session(file)), strict=True):
                with watcher as findings:
                    update()
                    for _ in range(UPDATES - 1):
                        start = time.perf_counter()
                        update()
                        own.append(time.perf_counter() - start)
                assert findings is None or (findings.updates, findings) == (UPDATES, []), findings
    return [1000 * statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    window = [[text] for text in paragraphs if len(text.split()) > 2][:WINDOW]

    def by_hand() -> None:
        for texts in window:
            loss, tokens = loss_and_tokens(model, tokenizer, texts)
            (loss * tokens / total).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def gated() -> None:
        for texts in window:
            loss, tokens = loss_and_tokens(model, tokenizer, texts)
            gate.backward(loss, weight=tokens)
            gate.step()

    def show(name: str, update: Callable[[], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            alone, *checked = compare(update, rounds, Path(folder) / "run.jsonl")
        row(name, alone, *(f"{each / alone - 1:+.1%}" for each in checked))

    total = sum(loss_and_tokens(model, tokenizer, texts)[1] for texts in window)
    machine(f"{torch.get_num_threads()} threads", f"torch {torch.__version__}")
    header("An update of distilgpt2", "Alone, ms", "Checked", "Checked, with `--log`")
    show("written by hand", by_hand)
    with Gate(model, optimizer, clip=1.0, accumulate=WINDOW) as gate:
        show("through a gate, as in the example", gated)


if __name__ == "__main__":
    main()
