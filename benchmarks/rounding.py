"""What `rounding=` gains on bfloat16 weights, and what it costs.

`python benchmarks/rounding.py [gain] [small] [cost]`. The first and the last load distilgpt2.
"""

from __future__ import annotations

import logging
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from harness import header, in_turn, machine, row, times
from torch import nn
from torch.profiler import ProfilerActivity, profile

from gradgate.torch import Gate, optim

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "tests")]
import tiny_transformer as tiny  # noqa: E402
from support import counts, gate_counts  # noqa: E402

BF16, RATE, UPDATES, WARM_UP = torch.bfloat16, 2e-5, 100, 10
Make = Callable[[nn.Module], Any]


def distilgpt2(dtype: torch.dtype) -> Any:
    """All runs start from the same weights: those that bfloat16 can hold."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=BF16).to(dtype)


def rows_of_tokens() -> torch.Tensor:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=10**6)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split())).input_ids)
    rows = tokens[: len(tokens) // 48 * 48].view(-1, 48).unique(dim=0)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def fine_tune(
    model: nn.Module, make: Make, loss: Callable[[Any], Any], batches: Sequence[Any], rounding: Any
) -> None:
    optimizers = made if isinstance(made := make(model), list) else [made]
    warm_up = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda n: min(1, n / WARM_UP))
    schedulers = list(map(warm_up, optimizers))
    gate = Gate(model, optimizers, clip=1.0, scheduler=schedulers, rounding=rounding)
    list(gate.train(batches, loss))


def show_gains(name: str, before: float, losses: dict[str, float]) -> None:
    for run, loss in losses.items():
        share = (before - loss) / (before - losses["float32"])
        row(name, run, f"{before:.3f}", f"{loss:.3f}", f"{share:.0%}")


def gain() -> None:
    @torch.no_grad()
    def held_out(model: Any) -> float:
        return model.float()(rows[:32], labels=rows[:32]).loss.item()

    def stock(model: nn.Module) -> Any:
        return torch.optim.AdamW(model.parameters(), RATE)

    def kahan(model: nn.Module) -> Any:
        return optim.AdamW(model.parameters(), RATE, kahan=True)

    rows, losses = rows_of_tokens(), {}
    for run, (dtype, make, rounding) in {
        "float32": (torch.float32, stock, "auto"),
        'bfloat16, `"nearest"`': (BF16, stock, "nearest"),
        "bfloat16, the default": (BF16, stock, "auto"),
        'bfloat16, `kahan=True`, `"nearest"`': (BF16, kahan, "nearest"),
    }.items():
        model, batches = distilgpt2(dtype), rows[32:].split(2)[:UPDATES]
        fine_tune(model, make, lambda b, m=model: m(b, labels=b).loss, batches, rounding)
        losses[run] = held_out(model)
    show_gains("distilgpt2, AdamW", held_out(distilgpt2(torch.float32)), losses)


def small() -> None:
    def muon(model: nn.Module) -> Any:
        matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
        others = [p for p in model.parameters() if all(p is not each for each in matrices)]
        return [torch.optim.Muon(matrices, 1e-4), torch.optim.AdamW(others, RATE)]

    def adafactor(model: nn.Module) -> Any:
        return torch.optim.Adafactor(model.parameters(), 5e-4)

    def start(dtype: torch.dtype) -> nn.Module:
        torch.manual_seed(0)
        return tiny.TinyTransformer(width=48).to(BF16).to(dtype)

    def loss(model: nn.Module, batch: tiny.Batch) -> torch.Tensor:
        return tiny.mean_loss(lambda inputs: model(inputs).float(), batch)

    lines, held_out = tiny.read_text()
    batches = [tiny.as_batch(random.Random(seed).choices(lines, k=8)) for seed in range(300)]
    for name, make in {"the demo's, Muon": muon, "the demo's, Adafactor": adafactor}.items():
        losses = {}
        for run, dtype, rounding in (
            ("float32", torch.float32, "auto"),
            ('bfloat16, `"nearest"`', BF16, "nearest"),
            ("bfloat16, the default", BF16, "auto"),
        ):
            model = start(dtype)
            fine_tune(model, make, partial(loss, model), batches, rounding)
            losses[run] = tiny.held_out_loss(model.float(), held_out)
        show_gains(name, tiny.held_out_loss(start(torch.float32), held_out), losses)


def extra_megabytes(work: Callable[[], object]) -> tuple[float, float]:
    """The most that is allocated during ``work``, and what is left of that afterwards."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    held = torch.tensor([0, *changes]).cumsum(0) / 1e6
    return held.max().item(), max(held[-1].item(), 0.0)


def cost() -> None:
    def contender(rounding: Any) -> tuple[Callable[[], None], Callable[[], object]]:
        model = distilgpt2(BF16)
        gate = Gate(model, torch.optim.AdamW(model.parameters(), RATE), rounding=rounding)
        return lambda: gate.backward(model(batch, labels=batch).loss), gate.step

    def counted(rounding: Any) -> Any:
        return gate_counts.of_gate(counts.SHAPES["GPT-2"], BF16, None, rounding=rounding).count()

    batch, modes = rows_of_tokens()[:8], ("nearest", "stochastic")
    passes, steps = zip(*map(contender, modes), strict=True)
    work = {
        (mode, i): f
        for mode, *fs in zip(modes, passes, steps, strict=True)
        for i, f in enumerate(fs)
    }
    took = in_turn(work, seconds=30)
    header(
        "`rounding`",
        "Step, ms",
        "Over the plain",
        "Of an update",
        "Extra MB",
        "Left",
        "Launches",
        "GB",
    )
    for mode, backward, step in zip(modes, passes, steps, strict=True):
        backward()
        ms, count = took[mode, 1], counted(mode)
        shares = times(ms / took["nearest", 1]), f"{ms / (ms + took[mode, 0]):.0%}"
        row(
            f'`"{mode}"`',
            ms,
            *shares,
            *extra_megabytes(step),
            str(count.launches),
            count.bytes / 1e9,
        )


if __name__ == "__main__":
    logging.getLogger("gradgate").setLevel(logging.ERROR)
    machine(f"torch {torch.__version__}", f"{torch.get_num_threads()} threads")
    parts = sys.argv[1:] or ["gain", "small", "cost"]
    if {"gain", "small"} & set(parts):
        header("Model", "Weights", "Loss before", "After", "Of float32's gain")
    for part in parts:
        {"gain": gain, "small": small, "cost": cost}[part]()
