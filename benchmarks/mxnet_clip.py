"""gradgate.mxnet.clip_grad_global_norm beside Gluon's clip and the floor, on GPT-2's shapes."""

from __future__ import annotations

import math

import mxnet as mx
import numpy as np
from harness import GPT2, header, in_turn, machine, row, times

import gradgate.mxnet
from gradgate._kernels.choice import default_threads
from gradgate.numpy import Clipper


def main() -> None:
    machine(f"MXNet {mx.__version__}", f"{default_threads()} threads")
    random = np.random.default_rng(0)
    parameters, squares = [], 0.0
    for shape in GPT2:
        values = random.standard_normal(shape, np.float32)
        squares += np.square(values, dtype=np.float64).sum()
        parameters.append(mx.gluon.Parameter("weight", shape=shape))
        parameters[-1].initialize(mx.init.Zero())
        parameters[-1].set_data(mx.nd.array(values))
    grads = [parameter.grad() for parameter in parameters]
    flat = np.ones(sum(grad.size for grad in grads), np.float32)

    def restore() -> None:
        for parameter in parameters:
            parameter.data().copyto(parameter.grad())
        mx.nd.waitall()

    def floor(reached: bool) -> None:
        """The native kernels on one flat array: what is left with no framework in the way."""
        Clipper(math.sqrt(flat.size) * float(flat[0]) * 0.99 if reached else None)(flat)

    print("Times in ms.")
    header("Limit reached", "gradgate", "Gluon", "One flat array", "Speed-up", "Time / flat")
    for reached in (True, False):
        limit = math.sqrt(squares) * (0.5 if reached else 2)
        contenders = {
            "ours": lambda c=limit: gradgate.mxnet.clip_grad_global_norm(parameters, c),
            "theirs": lambda c=limit: mx.gluon.utils.clip_global_norm(grads, c),
            "floor": lambda reached=reached: floor(reached),
        }
        finished = {name: lambda f=f: (f(), mx.nd.waitall()) for name, f in contenders.items()}
        ms = in_turn(finished, restore, seconds=4)
        ratios = times(ms["theirs"] / ms["ours"]), f"{ms['ours'] / ms['floor']:.2f}"
        row("yes" if reached else "no", ms["ours"], ms["theirs"], ms["floor"], *ratios)


if __name__ == "__main__":
    main()
