"""gradgate.jax.clip beside optax.clip_by_global_norm under jit: time to run, and to compile."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import GPT2, Shapes, header, in_turn, machine, row, times

import gradgate.jax

CLIPS = {"ours": gradgate.jax.clip, "optax": optax.clip_by_global_norm}
LEAVES = {
    "1,000 of GPT-2's shapes": [GPT2[2 + i % 12] for i in range(1000)],
}


def running() -> None:
    random = np.random.default_rng(0)
    source = [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in GPT2]
    norm = math.sqrt(sum(leaf.size for leaf in source))
    refill = jax.jit(
        lambda old, new: [leaf + 0 * a[(0,) * a.ndim] for a, leaf in zip(old, new, strict=True)],
        donate_argnums=0,
    )
    held = [[jnp.copy(leaf) for leaf in source]]

    def restore() -> None:
        held[0] = jax.block_until_ready(refill(held[0], source))

    def contender(make: Callable[[float], Any], limit: float) -> Callable[[], None]:
        transformation = make(limit)
        update, state = (
            jax.jit(transformation.update, donate_argnums=0),
            transformation.init(source),
        )

        def run() -> None:
            held[0], _ = jax.block_until_ready(update(held[0], state))

        return run

    read = jax.jit(lambda leaves: sum(jnp.sum(leaf) for leaf in leaves))
    header(
        "GPT-2, float32, donated", "gradgate, ms", "optax, ms", "one read, ms", "time over optax's"
    )
    for name, limit in {"limit not reached": norm * 2, "limit reached": norm / 2}.items():
        contenders = {key: contender(make, limit) for key, make in CLIPS.items()}
        contenders["read"] = lambda: read(held[0]).block_until_ready()
        ms = in_turn(contenders, restore, seconds=5)
        row(name, ms["ours"], ms["optax"], ms["read"], times(ms["ours"] / ms["optax"]))


def compile_seconds(make: Callable[[float], Any], shapes: Shapes) -> float:
    """Tracing, lowering and compiling together, with nothing cached."""
    transformation = make(1.0)
    leaves = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    state = jax.eval_shape(transformation.init, leaves)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(transformation.update).lower(leaves, state).compile()
    return time.perf_counter() - start


def compiling() -> None:
    header("Compiling", "gradgate, s", "optax, s", "time over optax's")
    for name, shapes in LEAVES.items():
        seconds = {key: compile_seconds(make, shapes) for key, make in CLIPS.items()}
        row(name, seconds["ours"], seconds["optax"], times(seconds["ours"] / seconds["optax"]))


if __name__ == "__main__":
    parts = {"run": running, "compile": compiling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    machine(f"JAX {jax.__version__}", f"optax {optax.__version__}")
    for key, part in parts.items():
        if only in (None, key):
            part()
