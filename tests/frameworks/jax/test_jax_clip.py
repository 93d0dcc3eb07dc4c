"""`clip` and `report` under jit, without x64."""

import json
import math
import sys
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import adaptive, reference
from support.jax_versions import enable_x64
from support.programs import ROOT, run, run_example
from support.reference import assert_elements, assert_same_bits, close

import gradgate.numpy
from gradgate import AGC, AdaGC, AutoClip, GlobalNorm, SkipSpikes, TensorNorm, Value, ZClip
from gradgate.jax import clip, gate, report

FROZEN = ROOT / "tests/frozen/jax-state-1.json"


@cache
def jitted(rules):
    transformation = clip(rules)
    return transformation.init, jax.jit(transformation.update)


def once(rules, grads, params=None):
    init, update = jitted(rules)
    updates, state = update(grads, init(grads), params)
    assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, grads)
    return wide(updates), report(state)


def wide(tree):
    leaves = map(np.asarray, jax.tree.leaves(tree))
    return [leaf.astype(complex if leaf.dtype.kind == "c" else float) for leaf in leaves]


def normal(shapes, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    parts = (1, 1j) if "complex" in dtype else (1,)
    return [jnp.asarray(sum(p * random.standard_normal(s) for p in parts), dtype) for s in shapes]


@pytest.mark.parametrize(("values", "dtype"), [([3e20, 4e20], "float32"), ([300, 400], "float16")])
def test_what_optax_wipes_is_clipped(values, dtype):
    grads = jnp.array(values, dtype)
    assert not optax.clip_by_global_norm(1.0).update(grads, None)[0].any()
    after, seen = once(1.0, grads)
    assert_elements(after, [[0.6, 0.8]], dtype)
    assert (seen.norm, seen.norm_after) == close((math.hypot(*values), 1))
    assert (seen.step, seen.clipped, seen.skipped, list(seen.tensor_norms)) == (
        0,
        True,
        False,
        ["0"],
    )


@pytest.mark.parametrize(
    "rule",
    [GlobalNorm(1), GlobalNorm(1e-30), GlobalNorm(1, 3), GlobalNorm(1, math.inf), TensorNorm(0.1)],
    ids=repr,
)
def test_nothing_overflows_or_underflows(rule):
    for values in ([3e38, 3e38, 3e38], [1e38, 2e38, 1e38], [3e-30, 4e-30, 2e-30], [0.0, 0.0, 0.0]):
        grads = [jnp.array(values[:2]), jnp.array(values[2:])]
        before, (after, seen) = wide(grads), once(rule, grads)
        scopes = [[g] if isinstance(rule, TensorNorm) else before for g in before]
        norms = [max(rule.max_norm, reference.norm(own, rule.ord)) for own in scopes]
        expected = [g * (rule.max_norm / n) for g, n in zip(before, norms, strict=True)]
        assert_elements(after, expected, "float32")
        true = reference.norm(before)
        assert seen.norm == (close(true) if true < 3.4e38 else math.inf)
        assert seen.norm_after == close(reference.norm(expected))


@given(st.lists(st.integers(-34, 35), min_size=3, max_size=3), st.integers(0, 99))
def test_leaves_of_any_magnitudes_side_by_side(exponents, seed):
    random = np.random.default_rng(seed)
    sizes = zip((3, 5000, 4), exponents, strict=True)
    grads = [np.float32(random.integers(-900, 900, n) / 100 * 10.0**e) for n, e in sizes]
    before, (after, seen) = wide(grads), once(TensorNorm(1), grads)
    norms = [reference.norm([g]) for g in before]
    assert list(seen.tensor_norms.values()) == close(norms)
    assert seen.norm == close(math.hypot(*norms))
    assert_elements(after, [g / max(1, n) for g, n in zip(before, norms, strict=True)], "float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_any_dtype_and_shape(dtype):
    grads = normal([(), (0,), (3, 0), (33,), (3, 47_001)], dtype)
    before = wide(grads)
    after, seen = once(reference.norm(before) / 3, grads)
    assert list(seen.tensor_norms.values()) == close([reference.norm([g]) for g in before])
    assert_elements(after, [g / 3 for g in before], dtype)


def test_sums_in_range_read_one_predicate_whatever_the_sizes():
    """A GPU waits for the predicate of each `cond` and `while`."""

    def predicates(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("cond", "while"):
                yield equation.primitive.name
            else:
                for value in equation.params.values():
                    if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                        yield from predicates(inner)

    leaves, clipper = [jnp.ones(16**power) for power in range(3)], clip(1.0)
    traced = jax.make_jaxpr(clipper.update)(leaves, clipper.init(leaves))
    assert list(predicates(traced.jaxpr)) == ["while"]


def test_a_long_sum_keeps_its_digits():
    _, seen = once(None, jnp.full(1 << 25, 0.1))
    assert seen.norm == close(float(np.float32(0.1)) * 2**12.5)


def test_with_x64_the_norm_has_twelve_digits():
    with enable_x64():
        for size in (1e200, 1e-200, 0.1):
            after, seen = once(GlobalNorm(1e-201), [jnp.array([3, 4]) * size])
            assert seen.norm == close(5 * size, 1e-12)
            assert_elements(after, [[6e-202, 8e-202]], "float64")


# JAX 0.6.0 warns as it folds any constant that is beyond float32, here the limit of 1e300.
@pytest.mark.filterwarnings("ignore:overflow encountered in cast::jax._src.lax.lax")
def test_gradients_within_the_limits_keep_their_bits():
    grads = [*normal([(70,)]), np.float32([-0.0, 1e-40]), np.float16([6e-8])]
    after, seen = once((1e4, TensorNorm(1e300), Value(1e6), AGC(1e4)), grads, grads)
    assert_same_bits(after, wide(grads))
    assert not seen.clipped
    assert seen.norm_after == seen.norm


def test_a_limit_of_zero_gives_zeros_and_no_nan():
    for values in ([0.0, 0.0], [3.0, 4.0]):
        assert once(GlobalNorm(0), jnp.array(values))[0][0].tolist() == [0, 0]


RULES = [
    (TensorNorm(2.1, 1, exclude="b"), Value(-0.01, 0.9, only="w"), GlobalNorm(0.3, math.inf)),
    (AutoClip(30, history=5),),
    (ZClip(0.9, 1.5, warmup=3, max_norm=9.1),),
    (AdaGC(1.1, 0.8, warmup=3, max_norm=4.1),),
    (AGC(0.3, unit_axis=1), 2.0),
]


@pytest.mark.parametrize("rules", RULES, ids=lambda rules: type(rules[0]).__name__)
def test_the_rules_do_what_they_do_on_numpy(rules):
    shapes, (init, update) = [(3,), (3, 2, 40)], jitted(rules)
    params = dict(zip("bw", normal(shapes), strict=True))
    state, numpys = init(params), gradgate.numpy.Clipper(list(rules))
    for step, size in enumerate([0.3, 0.2, 0.35, 0.25, 3.0, 0.3, math.nan, 0.1, 0.4]):
        grads = {k: g * size for k, g in zip("bw", normal(shapes, seed=step + 1), strict=True)}
        updates, state = update(grads, state, params)
        if not math.isnan(size):
            expected = dict(zip("bw", wide(grads), strict=True))
            wanted = numpys(expected, params=dict(zip("bw", wide(params), strict=True)))
            assert_elements(wide(updates), expected.values(), "float32")
            assert (report(state).step, report(state).clipped) == (step, wanted.clipped)
            assert report(state).norm_after == close(wanted.norm_after)


def test_agc_takes_the_last_axis():
    grads, params = normal([(5, 3), (4,), (0, 2)]), normal([(5, 3), (4,), (0, 2)], seed=1)
    pairs = zip(wide(grads), wide(params), strict=True)
    expected = [adaptive.agc(g, w, 0.5, 1e-3, -1) for g, w in pairs]
    assert_elements(once(AGC(0.5), grads, params)[0], expected, "float32")


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nonfinite_gradients_become_zeros_and_are_named(bad):
    grads = {"good": jnp.ones(2), "bad": jnp.ones(70_000).at[777].set(bad)}
    after, seen = once((Value(0.5), GlobalNorm(1, math.inf)), grads)
    assert not any(leaf.any() for leaf in after)
    assert (seen.nonfinite, seen.reason, seen.clipped) == (("bad",), "nonfinite", False)
    np.testing.assert_equal(seen.norm, abs(bad))


class Layer(NamedTuple):
    weight: jax.Array
    bias: jax.Array | None


def test_leaves_are_named_by_their_path_and_others_pass_through():
    three = jnp.array([3.0])
    grads = {"layers": [Layer(three, three), Layer(jnp.array([4.0]), None)], "count": jnp.int32(7)}
    after, seen = once(GlobalNorm(1, only="*.weight"), grads)
    assert seen.tensor_norms == {"layers.0.weight": 3, "layers.0.bias": 3, "layers.1.weight": 4}
    assert_elements(after, [7, [0.6], [3], [0.8]], "float32")


def test_no_leaves():
    after, seen = once((1.0, Value(1), AdaGC()), {})
    assert (after, seen.norm, seen.clipped, seen.tensor_norms) == ([], 0, False, {})


def test_it_chains_as_optaxs_own_and_needs_no_jit():
    def train(first):
        optimizer, params = optax.chain(first, optax.adamw(0.1)), normal([(4, 3), (3,)])
        state = optimizer.init(params)
        for step in range(6):
            grads = [g * step for g in normal([(4, 3), (3,)], seed=step)]
            updates, state = optimizer.update(grads, state, params)
            params = optax.apply_updates(params, updates)
        return wide(params), state

    ours, state = train(clip(6.0))
    for got, wanted in zip(ours, train(optax.clip_by_global_norm(6.0))[0], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-6)
    assert report(state).step == 5


def test_under_vmap_each_example_has_its_own_norm():
    transformation, grads = clip(1.0), jnp.array([[3e20, 4e20], [0.3, 0.4]])
    state = transformation.init(grads[0])
    updates, states = jax.jit(jax.vmap(transformation.update, (0, None)))(grads, state)
    assert_elements(wide(updates), [[[0.6, 0.8], [0.3, 0.4]]], "float32")
    with pytest.raises(ValueError, match="a stack of states"):
        report(states)


def test_a_stored_state_of_version_1_is_still_read():
    optimizer = gate(optax.sgd(1.0), clip=AdaGC(ratio=2, warmup=1, max_norm=99), accumulate=2)
    params = {"a": jnp.zeros(2), "b": jnp.zeros(1)}
    stored = json.loads(FROZEN.read_text())
    state = jax.tree.map_with_path(
        lambda path, leaf: jnp.asarray(stored.pop(jax.tree_util.keystr(path)), leaf.dtype),
        optimizer.init(params),
    )
    assert not stored
    assert report(state).tensor_norms == {"a": 5, "b": 12}
    updates, _ = optimizer.update({"a": jnp.array([27.0, 36.0]), "b": jnp.array([2.0])}, state)
    assert_elements(wide(updates), [[-6, -8], [-7]], "float32")
    newer = np.frombuffer(b'{"version": 2}', np.uint8)
    with pytest.raises(ValueError, match="Upgrade gradgate"):
        report(state.clip._replace(header=newer))


ONE = {"weight": jnp.ones((2, 2))}


def update_with(rules, state_of=None, grads=ONE, params=None, **options):
    state = clip(rules if state_of is None else state_of).init(ONE)
    return clip(rules, **options).update(grads, state, params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: clip([1.0, SkipSpikes()]), ValueError, "SkipSpikes.*Use gradgate.jax.gate"),
        (lambda: clip(0), ValueError, "ambiguous"),
        (lambda: clip(Value(1, only="wieght")).init(ONE), ValueError, "matches no parameter"),
        (lambda: clip(1.0, specs=jax.sharding.PartitionSpec()), ValueError, "Pass its axis_name="),
        (lambda: update_with(AGC()), ValueError, "AGC needs the weights"),
        (lambda: update_with(AGC(), params={"weight": jnp.ones(2)}), ValueError, "has shape"),
        (lambda: update_with(1.0, grads=[ONE, ONE]), ValueError, "made for 1 float leaves"),
        (lambda: update_with(AutoClip(), AutoClip(history=3)), ValueError, "does not fit"),
        (lambda: update_with(1.0, axis_name="x"), ValueError, "not called under a shard_map"),
        (lambda: report(optax.sgd(1.0).init(ONE)), ValueError, "holds 0 of"),
        (lambda: report(optax.chain(clip(1), clip(1)).init(ONE)), ValueError, "holds 2 of"),
        (lambda: jax.jit(report)(clip(1).init(ONE)), TypeError, "Return the state from jit"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_on_several_devices():
    """The number of devices is fixed when JAX starts, so those tests get their own process."""
    tests = ROOT / "tests" / "support" / "jax_on_devices.py"
    assert " passed" in run(sys.executable, "-m", "pytest", "-q", tests, JAX_NUM_CPU_DEVICES="4")


@pytest.mark.slow
def test_the_example():
    output = run_example("jax_training.py")
    assert "skipped step 5: NaN or inf in ('bias', 'kernel')" in output
    assert float(output.split()[-1]) < 0.01
