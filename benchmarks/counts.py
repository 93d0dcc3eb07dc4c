"""What the clips cost on CUDA, beside PyTorch's: counted on the meta device, with no GPU.

Operators are counted, launches and bytes are modelled, and only Python's time is measured.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from harness import header, machine, row, times

import gradgate.torch
from gradgate import AGC, GlobalNorm, TensorNorm, Value, ZClip

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import counts

Calls = dict[str, Callable[[], object]]


def clips(parameters: list[torch.Tensor]) -> Calls:
    """PyTorch's comes first."""
    calls: Calls = {
        "PyTorch's `foreach` clip": lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0),
        "`clip_grad_norm_`": lambda: gradgate.torch.clip_grad_norm_(parameters, 1.0),
    }
    rules = {"1.0": 1.0, "ZClip()": ZClip(), "TensorNorm(0.5)": TensorNorm(0.5)}
    rules |= {"GlobalNorm(1.0, exclude=…)": GlobalNorm(1.0, exclude="1")}
    rules |= {"Value(0.5)": Value(0.5), "AGC()": AGC()}
    for name, rule in rules.items():
        for mode in ("raise", "skip"):
            clipper = gradgate.torch.Clipper(rule, on_nonfinite=mode)
            calls[f"`Clipper({name})`, {mode}"] = lambda clipper=clipper: clipper(parameters)
    return calls


def table(title: str, calls: Calls) -> None:
    """A row for each call, with its ratios to the first."""
    header(title, "Operators", "Launches", "MB moved", "Waits", "Python, ms")
    (first, peer), *_ = calls.items()
    base = counts.count(peer)
    for name, call in calls.items():
        found = counts.count(call)
        seconds = counts.python_seconds({first: peer, name: call}, rounds=31)
        row(
            name,
            str(found.operators),
            f"{found.launches} ({times(found.launches / base.launches)})",
            f"{found.bytes / 1e6:,.1f} ({times(found.bytes / base.bytes)})",
            str(found.waits),
            f"{1000 * seconds[name]:.2f} ({times(seconds[name] / seconds[first])})",
        )


def main() -> None:
    machine(f"torch {torch.__version__}", "the limit reached")
    for name, shapes in counts.SHAPES.items():
        for dtype in ("float32", "bfloat16"):
            table(f"{name}, {dtype}", clips(counts.parameters(shapes, getattr(torch, dtype))))


if __name__ == "__main__":
    main()
