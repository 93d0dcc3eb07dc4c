"""What the optimizers cost on CUDA, beside PyTorch's clip and fused step: counted with no GPU.

Operators are counted, launches and bytes are modelled, and only Python's time is measured.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from counts import Calls, counts, table
from harness import machine

from gradgate import TensorNorm
from gradgate.torch import optim

KINDS = {
    "AdamW": ("AdamW", {}),
    "Adam": ("Adam", {}),
    "SGD": ("SGD", {}),
    "SGD, momentum": ("SGD", {"momentum": 0.9}),
}


def pytorchs(parameters: list[torch.Tensor], kind: str, **options: float) -> Callable[[], None]:
    optimizer = getattr(torch.optim, kind)(parameters, fused=True, **options)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    return step


def steps(parameters: list[torch.Tensor], name: str) -> Calls:
    """PyTorch's comes first."""
    kind, options = KINDS[name]
    calls: Calls = {
        f"PyTorch's clip and fused {name}": pytorchs(parameters, kind, **options),
        f"`{kind}(clip=1.0)`": getattr(optim, kind)(parameters, clip=1.0, **options).step,
    }
    if kind == "AdamW":
        calls["`AdamW(clip=TensorNorm(0.5))`"] = optim.AdamW(parameters, clip=TensorNorm(0.5)).step
        calls["`Lamb(clip=1.0)`"] = optim.Lamb(parameters, clip=1.0).step
        if parameters[0].itemsize == 2:
            calls["`AdamW(clip=1.0, kahan=True)`"] = optim.AdamW(
                parameters, clip=1.0, kahan=True
            ).step
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    names = parser.parse_args().only
    machine(f"torch {torch.__version__}", "the limit reached")
    for case, shapes in counts.SHAPES.items():
        for dtype in ("float32", "bfloat16"):
            for name in names:
                parameters = counts.parameters(shapes, getattr(torch, dtype))
                table(f"{case}, {dtype}", steps(parameters, name))


if __name__ == "__main__":
    main()
