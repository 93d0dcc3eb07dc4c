"""What the optimizers cost on CUDA, beside PyTorch's clip and fused step: counted with no GPU.

Operators are counted, launches and bytes are modelled, and only Python's time is measured.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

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

    def ours(kind: str, **given: Any) -> Callable[[], None]:
        # The default also samples 16-bit weights in a few steps, and all steps here must be alike.
        return getattr(optim, kind)(parameters, rounding="nearest", **options, **given).step

    calls: Calls = {
        f"PyTorch's clip and fused {name}": pytorchs(parameters, kind, **options),
        f"`{kind}(clip=1.0)`": ours(kind, clip=1.0),
    }
    if kind == "AdamW":
        calls["`AdamW(clip=TensorNorm(0.5))`"] = ours(kind, clip=TensorNorm(0.5))
        calls["`Lamb(clip=1.0)`"] = ours("Lamb", clip=1.0)
        if parameters[0].itemsize == 2:
            calls["`AdamW(clip=1.0, kahan=True)`"] = ours(kind, clip=1.0, kahan=True)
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
