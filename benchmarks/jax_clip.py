"""gradgate.jax beside optax under jit: in a training step, the clip alone, and compiling it."""

from __future__ import annotations

import argparse
import ctypes
import math
import platform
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

VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT = 4096, 256, 4, 4, 64
MAX_NORM = 0.1  # below this model's gradient norm, so that every step is clipped


def reuse_freed_memory() -> None:
    """Have glibc keep freed memory, as the allocator of an accelerator does.

    XLA on the CPU allocates a call's temporaries anew each time. With glibc's defaults that can
    cost more than the clip, for either contender, depending on the size of its temporaries. Call
    this before JAX starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # the M_ constants of malloc.h
        for option, value in {trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def transformer() -> dict[str, Any]:
    """The parameters of a small GPT: 4.2 million, in 52 leaves."""
    random = np.random.default_rng(0)

    def matrix(*shape: int) -> jax.Array:
        return jnp.asarray(0.02 * random.standard_normal(shape, np.float32))

    def dense(inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {"kernel": matrix(inputs, outputs), "bias": jnp.zeros(outputs)}

    def norm() -> dict[str, jax.Array]:
        return {"scale": jnp.ones(WIDTH), "bias": jnp.zeros(WIDTH)}

    blocks = [
        {
            "norm1": norm(),
            "qkv": dense(WIDTH, 3 * WIDTH),
            "out": dense(WIDTH, WIDTH),
            "norm2": norm(),
            "up": dense(WIDTH, 4 * WIDTH),
            "down": dense(4 * WIDTH, WIDTH),
        }
        for _ in range(LAYERS)
    ]
    embeddings = {"tokens": matrix(VOCABULARY, WIDTH), "positions": matrix(CONTEXT, WIDTH)}
    return {**embeddings, "blocks": blocks, "norm": norm()}


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    def dense(layer: Any, x: jax.Array) -> jax.Array:
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer: Any, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * layer["scale"] + layer["bias"]

    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    for block in params["blocks"]:
        qkv = dense(block["qkv"], norm(block["norm1"], x)).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += dense(block["out"], attended.reshape(x.shape))
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["norm2"], x))))
    logits = norm(params["norm"], x) @ params["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def optimizers() -> dict[str, Any]:
    adamw = optax.adamw(1e-4)
    chain = optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw)
    return {
        "clip": optax.chain(gradgate.jax.clip(MAX_NORM), adamw),
        "chain": chain,
        "gate": gradgate.jax.gate(adamw, clip=MAX_NORM),
        "apply_if_finite": optax.apply_if_finite(chain, max_consecutive_errors=10),
    }


class Trainer:
    """Each call takes one step on a new batch, with the parameters and the state donated."""

    def __init__(self, optimizer: Any, sequences: int) -> None:
        def step(params: Any, state: Any, tokens: jax.Array) -> Any:
            updates, state = optimizer.update(jax.grad(loss)(params, tokens), state, params)
            return optax.apply_updates(params, updates), state

        self.random, self.shape = np.random.default_rng(0), (sequences, CONTEXT + 1)
        self.params = transformer()
        self.state = optimizer.init(self.params)
        jitted = jax.jit(step, donate_argnums=(0, 1))
        self.step = jitted.lower(self.params, self.state, self.batch()).compile()

    def batch(self) -> Any:
        return self.random.integers(VOCABULARY, size=self.shape, dtype=np.int32)

    def __call__(self) -> None:
        result = self.step(self.params, self.state, self.batch())
        self.params, self.state = jax.block_until_ready(result)


def training() -> None:
    """One sequence to a step, so that the forward and backward pass hide little of the clip."""
    trainers = {key: Trainer(optimizer, 1) for key, optimizer in optimizers().items()}
    ms = in_turn(trainers, seconds=10)
    assert all(gradgate.jax.report(trainers[key].state).clipped for key in ("clip", "gate"))
    header(f"Training step, {CONTEXT} tokens", "gradgate, ms", "optax, ms", "time over optax's")
    for name, (ours, theirs) in {
        "`clip` beside `clip_by_global_norm`": ("clip", "chain"),
        "`gate` beside `clip_by_global_norm`": ("gate", "chain"),
        "`gate` beside the same in `apply_if_finite`": ("gate", "apply_if_finite"),
    }.items():
        row(name, ms[ours], ms[theirs], times(ms[ours] / ms[theirs]))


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
        ms = in_turn(contenders, restore, seconds=4)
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
    parts = {"train": training, "run": running, "compile": compiling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument(
        "--default-malloc", action="store_true", help="leave glibc's allocator as a user has it"
    )
    arguments = parser.parse_args()
    if not arguments.default_malloc:
        reuse_freed_memory()
    machine(f"JAX {jax.__version__}", f"optax {optax.__version__}")
    for key, part in parts.items():
        if arguments.only in (None, key):
            part()
