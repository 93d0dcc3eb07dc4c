"""What the tests use of JAX that has moved since 0.6."""

import jax
import jax.experimental

set_mesh = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh


def enable_x64():
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def shard_map(function, *, check_vma=True, **options):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, check_vma=check_vma, **options)
    from jax.experimental.shard_map import shard_map

    return shard_map(function, check_rep=check_vma, **options)
