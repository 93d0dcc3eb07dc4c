"""gradgate.torch.clip_grad_norm_ beside PyTorch's, torch.compile and the memory floor."""

from __future__ import annotations

import argparse
import math
import resource
import tracemalloc
from collections.abc import Callable

import torch
from harness import ADAPTERS, GPT2, TINY, Shapes, figure, header, in_turn, machine, row, times

import gradgate.torch

CASES = {
    "GPT-2, float32": (GPT2, torch.float32),
    "GPT-2, bfloat16": (GPT2, torch.bfloat16),
    "400 × (8, 768)": (ADAPTERS, torch.float32),
    "2,000 × 64": (TINY, torch.float32),
}


def make_parameters(
    shapes: Shapes, dtype: torch.dtype
) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """Parameters with gradients, and a function that puts the gradients back as they were."""
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    grads, sources = [p.grad for p in parameters], [p.detach() for p in parameters]
    return parameters, lambda: torch._foreach_copy_(grads, sources)


def plain_formula(grads: list[torch.Tensor], limit: float) -> torch.Tensor:
    norm = torch.stack([grad.float().square().sum() for grad in grads]).sum().sqrt()
    factor = (limit / (norm + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(factor)
    return norm


def compare(name: str, shapes: Shapes, dtype: torch.dtype, compiled: bool) -> None:
    parameters, restore = make_parameters(shapes, dtype)
    grads = [parameter.grad for parameter in parameters]
    true = math.sqrt(math.fsum(grad.double().square().sum().item() for grad in grads))
    # The floor is the same number of bytes as one float32 tensor, whose sum is bound by memory.
    flat = torch.ones(sum(grad.nbytes for grad in grads) // 4)
    formula = torch.compile(plain_formula)
    for reached in (False, True):
        limit = torch.tensor(true / 2 if reached else true * 2)
        clips = {
            "ours": lambda c=float(limit): gradgate.torch.clip_grad_norm_(parameters, c),
            "foreach": lambda c=float(limit): torch.nn.utils.clip_grad_norm_(
                parameters, c, foreach=True
            ),
            "loop": lambda c=float(limit): torch.nn.utils.clip_grad_norm_(
                parameters, c, foreach=False
            ),
        }
        if compiled:
            clips["compiled"] = lambda c=limit: formula(grads, c)
        floor = (lambda: (flat.sum(), flat.mul_(-1))) if reached else flat.sum
        ms = in_turn({**clips, "floor": floor}, restore)
        cells = {}
        for key, clip in clips.items():
            restore()
            cells[key] = f"{figure(ms[key])} ({abs(clip().item() / true - 1):.0e})"
        best = min("foreach", "loop", key=ms.__getitem__)
        row(
            name,
            "yes" if reached else "no",
            cells["ours"],
            cells[best],
            cells.get("compiled", "not run"),
            ms["floor"],
            times(ms[best] / ms["ours"]),
            f"{ms['ours'] / ms['floor']:.2f}",
        )


def extra_memory() -> None:
    """Runs first, while the process's peak is still that of the parameters and gradients."""
    parameters, _ = make_parameters(GPT2, torch.float32)
    gradgate.torch.clip_grad_norm_(parameters[:2], math.inf)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tracemalloc.start()
    gradgate.torch.clip_grad_norm_(parameters, 1.0)
    extra = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    extra += 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    share = extra / sum(parameter.nbytes for parameter in parameters)
    print(f"Extra memory on GPT-2's shapes: {extra / 1024:.0f} KiB, {share:.3%} of the gradients")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    machine(f"torch {torch.__version__}", f"{torch.get_num_threads()} threads")
    extra_memory()
    print("Times in ms, with the relative error of the norm in brackets.")
    header(
        "Gradients",
        "Limit reached",
        "gradgate",
        "PyTorch",
        "`torch.compile`",
        "Floor",
        "Speed-up",
        "Time / floor",
    )
    for name, (shapes, dtype) in CASES.items():
        # Compiling takes minutes for hundreds of tensors.
        compare(name, shapes, dtype, compiled=shapes is GPT2 and not arguments.no_compile)


if __name__ == "__main__":
    main()
