"""A linear model trained through a gate: uneven micro-batches, adaptive clipping, a NaN batch."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradgate
import gradgate.jax

WINDOW = 4
optimizer = gradgate.jax.gate(
    optax.adam(0.1), clip=[gradgate.SkipSpikes(warmup=20), gradgate.ZClip()], accumulate=WINDOW
)


def loss_of(params: Any, x: jax.Array, y: jax.Array, mask: jax.Array) -> jax.Array:
    errors = (x @ params["kernel"] + params["bias"] - y) ** 2
    return jnp.sum(errors * mask) / jnp.sum(mask)


@partial(jax.jit, donate_argnums=(0, 1))
def train(params: Any, state: Any, x: jax.Array, y: jax.Array, mask: jax.Array) -> tuple[Any, ...]:
    loss, grads = jax.value_and_grad(loss_of)(params, x, y, mask)
    updates, state = optimizer.update(grads, state, params, weight=jnp.sum(mask))
    return optax.apply_updates(params, updates), state, loss


def main() -> None:
    random = np.random.default_rng(0)
    truth = random.standard_normal(5, np.float32)
    params = {"kernel": jnp.zeros(5), "bias": jnp.zeros(())}
    state = optimizer.init(params)
    for batch in range(100 * WINDOW):
        x, mask = random.standard_normal((16, 5), np.float32), np.arange(16) <= random.integers(16)
        y = x @ truth + (np.nan if batch == 21 else 1)
        params, state, loss = train(params, state, x, y, mask)
        if batch % WINDOW == WINDOW - 1:
            report = gradgate.jax.report(state)
            if report.nonfinite:
                print(f"skipped step {report.step}: NaN or inf in {report.nonfinite}")
            elif report.step % 20 == 0:
                print(report)
    print(f"final loss {loss:.6f}")


if __name__ == "__main__":
    main()
