"""How the clip's time grows with the number of tensors, and with a busy process on its cores."""

from __future__ import annotations

import subprocess
import sys

import torch
from harness import GPT2, Shapes, header, in_turn, machine, row, times
from torch_clip import make_parameters

import gradgate.torch


def clip_times(shapes: Shapes, seconds: float) -> dict[str, float]:
    parameters, restore = make_parameters(shapes, torch.float32)
    contenders = {
        "gradgate": lambda: gradgate.torch.clip_grad_norm_(parameters, 1.0),
        "PyTorch": lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True),
    }
    return in_turn(contenders, restore, seconds, least=3)


def main() -> None:
    machine(f"torch {torch.__version__}", f"{torch.get_num_threads()} threads")
    header("Tensors of 64", "gradgate, µs a tensor", "PyTorch, µs a tensor")
    for count in (2000, 20_000, 200_000):
        row(f"{count:,}", *(1000 * ms / count for ms in clip_times([(64,)] * count, 1).values()))

    alone = clip_times(GPT2, 3)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            crowded = clip_times(GPT2, 6)
        finally:
            spinner.kill()
    header("GPT-2's shapes", "Alone, ms", "Beside a busy process, ms", "Slower by")
    for name in alone:
        row(name, alone[name], crowded[name], times(crowded[name] / alone[name]))


if __name__ == "__main__":
    main()
