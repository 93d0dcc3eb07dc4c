"""gradgate.megengine.clip_grad_norm beside MegEngine's own and the floor, on GPT-2's shapes."""

from __future__ import annotations

import math

import megengine as mge
import numpy as np
from harness import GPT2, header, in_turn, machine, row, times

import gradgate.megengine
from gradgate._kernels.choice import default_threads


def main() -> None:
    machine(f"MegEngine {mge.__version__}", f"{default_threads()} threads")
    random = np.random.default_rng(0)
    parameters = [mge.Parameter(random.standard_normal(shape, np.float32)) for shape in GPT2]
    true = math.sqrt(sum(np.square(p.numpy(), dtype=np.float64).sum() for p in parameters))
    half = mge.Tensor(0.5)

    def restore() -> None:
        for parameter in parameters:
            parameter.grad = parameter * half
        mge._full_sync()

    def floor() -> None:
        """One read, and one product into new buffers: no tensor's memory may be written."""
        for parameter in parameters:
            parameter.grad.sum()
            parameter.grad *= half

    contenders = {
        "ours": lambda: gradgate.megengine.clip_grad_norm(parameters, true / 4),
        "theirs": lambda: mge.optimizer.clip_grad_norm(parameters, true / 4),
        "floor": floor,
        "within": lambda: gradgate.megengine.clip_grad_norm(parameters, true),
    }
    finished = {name: lambda f=f: (f(), mge._full_sync()) for name, f in contenders.items()}
    ms = in_turn(finished, restore, seconds=0, least=3)

    print("Times in ms. MegEngine's clip does the same work whether the limit is reached or not.")
    header("Limit reached", "gradgate", "MegEngine", "Engine's sum and product", "Speed-up")
    row("yes", ms["ours"], ms["theirs"], ms["floor"], times(ms["theirs"] / ms["ours"]))
    row("no", ms["within"], ms["theirs"], "", times(ms["theirs"] / ms["within"]))


if __name__ == "__main__":
    main()
