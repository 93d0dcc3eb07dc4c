"""Fine-tune distilgpt2 on uneven batches, after checking a window against one large batch.

Needs `transformers`, and downloads the model (350 MB) on its first run.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradgate.torch import Gate

WINDOW = 4


def loss_of(model: Any, tokenizer: Any, texts: Sequence[str]) -> torch.Tensor:
    batch = tokenizer(
        list(texts), padding=True, truncation=True, max_length=64, return_tensors="pt"
    )
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return model(**batch, labels=labels).loss


def gradient_of(model: torch.nn.Module) -> list[torch.Tensor]:
    return [parameter.grad.clone() for parameter in model.parameters()]


def distance(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    """The norm of the difference, relative to that of ``theirs``."""
    pairs = zip(ours, theirs, strict=True)
    difference = sum((a - b).double().square().sum() for a, b in pairs)
    return float(difference / sum(b.double().square().sum() for b in theirs)) ** 0.5


def compare_with_the_large_batch(
    model: Any, tokenizer: Any, window: Sequence[Sequence[str]]
) -> None:
    model = copy.deepcopy(model).eval()  # with dropout, no two passes would agree
    loss_of(model, tokenizer, [text for texts in window for text in texts]).backward()
    large = gradient_of(model)

    model.zero_grad()
    for texts in window:
        (loss_of(model, tokenizer, texts) / len(window)).backward()
    print(f"The usual recipe is off the large batch by {distance(gradient_of(model), large):.1e}")

    optimizer, used = torch.optim.SGD(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: used.extend(gradient_of(model)))
    gate = Gate(model, optimizer, accumulate=len(window))
    for texts in window:
        gate.backward(loss_of(model, tokenizer, texts))
        gate.step()
    print(f"Gate's update is off the large batch by {distance(used, large):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--updates", type=int, default=20)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    texts = [text for text in paragraphs if len(text.split()) > 2]
    loader = [texts[2 * i : 2 * i + 2] for i in range(arguments.updates * WINDOW)]  # padded pairs
    compare_with_the_large_batch(model, tokenizer, loader[:WINDOW])

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    gate = Gate(model, optimizer, clip=1.0, accumulate=WINDOW)
    for texts in gate.epoch(loader):
        gate.backward(loss_of(model, tokenizer, texts))
        if report := gate.step():
            print(report)


if __name__ == "__main__":
    main()
