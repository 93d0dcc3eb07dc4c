"""gradgate's optimizers, with the limit reached, beside PyTorch's fused ones and timm's LAMB."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import resource
import statistics
import sys
import time
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import ADAPTERS, GPT2, Shapes, header, in_turn, machine, row, times

from gradgate.torch import optim

CASES = {"GPT-2, float32": GPT2, "400 × (8, 768)": ADAPTERS}
KINDS = {
    "AdamW": ("AdamW", {}),
    "SGD, momentum": ("SGD", {"momentum": 0.9}),
    "SGD": ("SGD", {}),
    "LAMB": ("Lamb", {}),
}
LIMIT = 1.0


def timm_lamb() -> type[torch.optim.Optimizer]:
    """From its own file, since importing the whole of timm needs torchvision."""
    package = sys.modules["timm_optim"] = types.ModuleType("timm_optim")
    package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
    return importlib.import_module("timm_optim.lamb").Lamb


def make_parameters(shapes: Shapes) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """Parameters with gradients, and a function that writes those anew, as backward does."""
    torch.manual_seed(0)
    noise = torch.randn(max(torch.Size(shape).numel() for shape in shapes))
    sources = [noise[: torch.Size(shape).numel()].view(shape) for shape in shapes]
    parameters = [torch.nn.Parameter(source.flip(0)) for source in sources]
    for parameter, source in zip(parameters, sources, strict=True):
        parameter.grad = source.clone()
    return parameters, partial(torch._foreach_copy_, [p.grad for p in parameters], sources)


def clip_and_step(parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(parameters, LIMIT, foreach=True)
    optimizer.step()


def floor(elements: int, moments: int) -> Callable[[], object]:
    """A step's traffic on flat tensors: two reads of the gradient, and the rest rewritten."""
    gradient, rewritten = torch.ones(elements), torch.ones(1 + moments, elements)
    return lambda: (gradient.sum(), rewritten[0].add_(gradient), rewritten[1:].neg_())


def compare(case: str, name: str, seconds: float) -> None:
    parameters, restore = make_parameters(CASES[case])
    kind, options = KINDS[name]
    ours = getattr(optim, kind)(parameters, clip=LIMIT, **options)
    if kind == "Lamb":
        clipping = timm_lamb()(parameters, max_grad_norm=LIMIT, foreach=True)
        alone = timm_lamb()(parameters, max_grad_norm=None, foreach=True)
        alone.state, clipped = clipping.state, clipping.step
    else:
        alone = getattr(torch.optim, kind)(parameters, fused=True, **options)
        clipped = partial(clip_and_step, parameters, alone)
    moments = bool(options) if kind == "SGD" else 2
    least = floor(sum(p.numel() for p in parameters), moments)
    contenders = {"ours": ours.step, "clipped": clipped, "alone": alone.step, "floor": least}
    ms = in_turn(contenders, restore, seconds, least=3)
    assert ours.report.clipped
    row(case, name, *ms.values(), *(times(ms[key] / ms["ours"]) for key in ("clipped", "alone")))


def extra_memory() -> None:
    """Runs first, while the process's peak is still that of the tensors made here."""
    parameters, _ = make_parameters(GPT2)
    optim.Lamb(parameters[-2:], clip=LIMIT).step()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    lamb = optim.Lamb(parameters, clip=LIMIT)
    lamb.step()
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    state = sum(tensor.nbytes for own in lamb.state.values() for tensor in own.values())
    print(f"LAMB's memory beyond its state, on GPT-2's shapes: {(grown - state) / 1024:.0f} KiB")


def whole_step(window: int, seconds: float) -> None:
    """As in examples/finetune.py: an update follows ``window`` batches of one row of 64 tokens."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    parameters = list(model.train().parameters())
    batches = torch.randint(model.config.vocab_size, (window, 1, 64))
    ours = optim.AdamW(parameters, lr=5e-5, clip=LIMIT)
    updates = {"gradgate's AdamW": ours.step}
    for name, fused in (("PyTorch's clip + fused AdamW", True), ("+ default AdamW", None)):
        theirs = torch.optim.AdamW(parameters, lr=5e-5, fused=fused)
        updates[name] = partial(clip_and_step, parameters, theirs)
    passes = []

    def forward_and_backward() -> None:
        start = time.perf_counter()
        model.zero_grad()
        for tokens in batches:
            (model(tokens, labels=tokens).loss / window).backward()
        passes.append(1000 * (time.perf_counter() - start))

    # The passes are the same work for all, and their noise would hide the difference: pool them.
    ms = in_turn(updates, forward_and_backward, seconds, least=3)
    assert ours.report.clipped
    shared = statistics.median(passes)
    header(f"distilgpt2, window {window}", "Update, ms", "Whole step, ms", "gradgate's speed-up")
    for name, update in ms.items():
        gain = (shared + update) / (shared + ms["gradgate's AdamW"])
        row(name, update, shared + update, times(gain))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole-step", action="store_true", help="time distilgpt2's steps instead")
    parser.add_argument("--window", type=int, default=4, help="batches in a whole step")
    parser.add_argument(
        "--only", nargs="+", choices=KINDS, default=KINDS, help="optimizers to time"
    )
    parser.add_argument("--seconds", type=float, help="for each row, or for the whole steps")
    arguments = parser.parse_args()
    machine(f"torch {torch.__version__}", f"{torch.get_num_threads()} threads")
    if arguments.whole_step:
        whole_step(arguments.window, arguments.seconds or 30)
        return
    extra_memory()
    print("Times in ms. The peer is PyTorch's fused optimizer, or timm's foreach LAMB.")
    columns = ("gradgate", "Peer with clip", "Peer alone", "Same traffic, flat")
    header("Parameters", "Optimizer", *columns, "Speed-up, with clip", "Speed-up, alone")
    for name in arguments.only:
        for case in CASES:
            compare(case, name, arguments.seconds or 2)


if __name__ == "__main__":
    main()
