"""Tests that need four devices. test_jax_clip.py runs them in a process of their own."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradgate.numpy
from gradgate import AGC, AdaGC, GlobalNorm, Value
from gradgate.jax import clip, gate, report
from support.jax_versions import set_mesh, shard_map
from support.reference import assert_elements, assert_same_bits, close

AXES = ("x", "y")
SHAPES = {"both": (4, 6), "copy": (3, 2), "flat": (8,), "last": (3, 8), "rows": (4, 3)}
SPECS = {"both": P("x", "y"), "copy": P(), "flat": P("y"), "last": P(None, AXES), "rows": P("x")}
RULES = [Value(-1, 1.5), AGC(0.8, unit_axis=-1), GlobalNorm(20, 1), AdaGC(warmup=0, max_norm=1.2)]


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), AXES, axis_types=(kind, kind))


def draw(seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def spread(tree, mesh):
    return {k: jax.device_put(leaf, NamedSharding(mesh, SPECS[k])) for k, leaf in tree.items()}


def check(rules, grads, params, updates, state, sign=1):
    expected = {name: grad.astype(float) for name, grad in grads.items()}
    wanted, seen = gradgate.numpy.Clipper(rules)(expected, params=params), report(state)
    assert seen.tensor_norms == close(dict(wanted.tensor_norms))
    assert (seen.norm, seen.norm_after) == close((wanted.norm, wanted.norm_after))
    assert_elements([sign * np.asarray(u) for u in updates.values()], expected.values(), "float32")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_under_jit(kind):
    mesh, optimizer = mesh_of(kind), gate(optax.sgd(1.0), clip=RULES, accumulate=2)
    with set_mesh(mesh):
        grads, params = spread(draw(0), mesh), spread(draw(1), mesh)
        updates, state = jax.jit(optimizer.update)(
            grads, optimizer.init(params), params, flush=True
        )
    check(RULES, draw(0), draw(1), updates, state, -1)
    for name, grad in grads.items():
        for tree in (updates, state.sums):
            assert tree[name].sharding.shard_shape(grad.shape) == grad.sharding.shard_shape(
                grad.shape
            )


def mapped(transformation, **options):
    specs = {"in_specs": (SPECS, P(), SPECS), "out_specs": (SPECS, P())}
    update = jax.jit(shard_map(transformation.update, mesh=mesh_of(), **specs, **options))
    return lambda grads: update(grads, transformation.init(grads), draw(1))


def test_shard_map_counts_each_element_once_and_all_devices_agree():
    update = mapped(clip(1.0, axis_name=AXES))
    for size in (1, 1e30, 1e-30):
        grads = {name: grad * np.float32(size) for name, grad in draw(0).items()}
        updates, state = update(grads)
        check(1.0, grads, None, updates, state)
        norms = [np.asarray(shard.data) for shard in state.last.norm.addressable_shards]
        assert_same_bits(norms, [norms[0]] * 4)
    grads["both"][3, 5] = math.nan
    updates, state = update(grads)
    assert report(state).nonfinite == ("both",)
    assert not any(np.any(leaf) for leaf in updates.values())


@pytest.mark.parametrize("check_vma", [True, False])
def test_every_rule_under_shard_map(check_vma):
    update = mapped(clip(RULES, axis_name=AXES, specs=SPECS), check_vma=check_vma)
    check(RULES, draw(0), draw(1), *update(draw(0)))


def test_agc_under_shard_map_asks_for_the_specs():
    with pytest.raises(ValueError, match="which dimension of 'both' is sharded"):
        mapped(clip(AGC(), axis_name=AXES))(draw(0))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gate_under_shard_map_skips_on_all_devices_and_recovers(accumulate):
    optimizer = gate(optax.sgd(1.0, 0.9), clip=1.0, accumulate=accumulate, axis_name=AXES)
    state = optimizer.init(draw(1))
    specs = optax.tree_map_params(
        optimizer, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: P()
    )
    update = jax.jit(
        shard_map(
            lambda grads, state: optimizer.update(grads, state, weight=jax.lax.psum(1.0, AXES)),
            mesh=mesh_of(),
            in_specs=(SPECS, specs),
            out_specs=(SPECS, specs),
        )
    )
    spoilt = draw(0)
    spoilt["rows"][3, 0] = math.inf
    for _ in range(accumulate):
        updates, state = update(spoilt, state)
    assert report(state).nonfinite == ("rows",)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves((updates, state.inner)))
    for _ in range(accumulate):
        updates, state = update(draw(0), state)
    check(1.0, draw(0), None, updates, state, -1)
    assert report(state).weight == 4 * accumulate


def test_a_weight_that_differs_between_devices_is_refused():
    optimizer = gate(optax.sgd(1.0), axis_name="x")

    def update(grads):
        return optimizer.update(grads, optimizer.init(grads), weight=grads[0])[0]

    with pytest.raises(ValueError, match=r"Pass jax\.lax\.psum of it"):
        shard_map(update, mesh=mesh_of(), in_specs=P("x"), out_specs=P("x"))(jnp.ones(2))


def test_a_derivative_under_shard_map_is_that_on_one_device():
    grads = {**draw(0), "flat": np.zeros(8, np.float32)}

    def derivative(update):
        return jax.jit(jax.grad(lambda grads: jnp.sum(update(grads)[0]["both"])))(grads)

    whole = clip(1.0)
    wanted = derivative(lambda grads: whole.update(grads, whole.init(grads)))
    for name, got in derivative(mapped(clip(1.0, axis_name=AXES))).items():
        np.testing.assert_allclose(got, wanted[name], atol=1e-7, equal_nan=False)
