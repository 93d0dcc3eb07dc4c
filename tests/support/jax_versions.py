"""What the tests use of JAX that has moved since 0.6."""

import jax
import jax.experimental

set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh


def enable_x64():
    return (getattr(jax, "enable_x64", None) or jax.experimental.enable_x64)(True)
