"""gradgate.paddle's clips beside Paddle's own and the memory floor, on GPT-2's shapes."""

from __future__ import annotations

import math

import numpy as np
import paddle
from harness import GPT2, header, in_turn, machine, row, times

import gradgate.numpy
import gradgate.paddle


def main() -> None:
    machine(f"Paddle {paddle.__version__}")
    random = np.random.default_rng(0)
    parameters = [paddle.to_tensor(random.standard_normal(s, np.float32)) for s in GPT2]
    pairs = [(parameter, parameter.clone()) for parameter in parameters]
    count = sum(map(math.prod, GPT2))
    norm = math.sqrt(count)
    # The floor is the native kernels' read and write of as many numbers, in one array.
    flat, one_array = np.ones(count, np.float32), gradgate.numpy.Clipper(norm / 2)

    def restore() -> None:
        flat[:] = 1
        for parameter, grad in pairs:
            paddle.assign(parameter, grad)

    cases = {
        "global norm, limit reached": ("ClipGradByGlobalNorm", norm / 2),
        "global norm, not reached": ("ClipGradByGlobalNorm", norm * 2),
        "norm of each": ("ClipGradByNorm", 1.0),
        "value": ("ClipGradByValue", 1.0),
    }
    header("GPT-2, float32", "gradgate, ms", "Paddle, ms", "one flat array, ms", "speed-up")
    for case, (name, limit) in cases.items():
        ours, theirs = (getattr(module, name)(limit) for module in (gradgate.paddle, paddle.nn))
        contenders = {
            "ours": lambda clip=ours: clip(pairs),
            "theirs": lambda clip=theirs: clip(pairs),
            "floor": lambda: one_array(flat),
        }
        ms = in_turn(contenders, restore, seconds=3, least=5)
        row(case, ms["ours"], ms["theirs"], ms["floor"], times(ms["theirs"] / ms["ours"]))


if __name__ == "__main__":
    main()
