"""`gate`: accumulation, skips, schedules, and a state that can be scanned, donated and saved."""

import math
import pickle
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import adaptive, jax_versions
from support.pickles import again, old_and_new
from support.reference import assert_same_bits, close

from gradgate import AdaGC, AutoClip, Budget, Schedule, SkipSpikes, ZClip
from gradgate.jax import gate, report


class Run:
    """One parameter under SGD at rate 1, so that an update is minus the gradient that was used."""

    def __init__(self, inner=None, dtype="float32", **options):
        self.optimizer, self.dtype = gate(inner or optax.sgd(1.0), **options), dtype
        self.update = jax.jit(self.optimizer.update)
        self.restart()

    def restart(self):
        self.state = self.optimizer.init({"w": jnp.zeros(1, self.dtype)})

    def __call__(self, gradient, **options):
        grads = {"w": jnp.array([gradient], self.dtype)}
        updates, self.state = self.update(grads, self.state, **options)
        assert updates["w"].dtype == self.dtype
        return -float(updates["w"][0])


def leaves(tree):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


def forms(tree):
    return jax.tree.map(jax.typeof, tree)


@pytest.fixture(scope="module")
def fours():
    return Run(accumulate=4)


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 5000)), min_size=1, max_size=4))
def test_a_window_full_or_short_gives_the_weighted_mean(fours, batches):
    fours.restart()
    *early, last = [
        fours(gradient, weight=weight, flush=count == len(batches) < 4)
        for count, (gradient, weight) in enumerate(batches, 1)
    ]
    total = sum(weight for _, weight in batches)
    assert not any(early)
    assert last == close(sum(gradient * weight for gradient, weight in batches) / total)
    assert (report(fours.state).weight, report(fours.state).norm) == close((total, last))


def test_uneven_batches_equal_the_large_one():
    random = np.random.default_rng(0)
    x, y = np.float32(random.standard_normal((11, 3))), np.float32(random.standard_normal(11))
    gradient = jax.grad(lambda w, rows: jnp.mean((x[rows] @ w - y[rows]) ** 2))
    inner = optax.sgd(optax.linear_schedule(0.5, 0.1, 3), momentum=0.9)
    ours, large = (
        gate(inner, clip=0.2, accumulate=3),
        optax.chain(optax.clip_by_global_norm(0.2), inner),
    )
    w = v = jnp.ones(3)
    state, large_state = ours.init(w), large.init(v)
    for _ in range(3):
        for rows in np.split(np.arange(11), [1, 8]):
            updates, state = ours.update(gradient(w, rows), state, w, weight=len(rows))
            w = optax.apply_updates(w, updates)
        updates, large_state = large.update(gradient(v, np.arange(11)), large_state, v)
        v = optax.apply_updates(v, updates)
        assert report(state).clipped
        np.testing.assert_allclose(w, v, rtol=1e-6)


def test_bfloat16_gradients_are_summed_in_float32():
    optimizer, ones = gate(optax.sgd(1.0), accumulate=512), jnp.ones(512, jnp.bfloat16)
    _, updates = jax.lax.scan(
        lambda state, grad: optimizer.update(grad, state)[::-1], optimizer.init(ones[0]), ones
    )
    assert updates.dtype == jnp.bfloat16
    assert updates.tolist() == [0] * 511 + [-1]


def test_a_weight_may_be_too_great_for_float16():
    run = Run(dtype="float16", accumulate=2)
    assert [run(60_000, weight=1e5), run(60_000, weight=1e5)] == [0, 60_000]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_weight_zero_contributes_nothing_and_a_bad_one_spoils_its_window(accumulate):
    run = Run(accumulate=accumulate)
    assert report(run.state) is None
    for weight, reason in [(0.0, "empty"), (-1.0, "nonfinite"), (math.nan, "nonfinite")]:
        assert not any(run(1 if weight else math.nan, weight=weight) for _ in range(accumulate))
        assert (report(run.state).skipped, report(run.state).reason) == (True, reason)
    assert [run(math.nan, weight=0.0), run(3, weight=2.0)] == [0, 3]
    assert run.state.updates == 1


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_nonfinite_window_leaves_no_trace(accumulate):
    inner = optax.adam(optax.linear_schedule(1.0, 0.1, 5))
    run = Run(inner, clip=[ZClip(warmup=2, max_norm=9), SkipSpikes()], accumulate=accumulate)
    windows = [[g] * accumulate for g in (1, 3, 2, 20, 2)]
    expected = [run(g) for window in windows for g in window]
    run.restart()
    updates = []
    for window, bad in zip(windows, [math.nan, math.inf] * 3, strict=False):
        before = leaves((run.state.inner, run.state.clip.rules, run.state.updates))
        assert not any(run(g) for g in [bad, *window[1:]])
        assert (report(run.state).reason, report(run.state).nonfinite) == ("nonfinite", ("w",))
        assert_same_bits(leaves((run.state.inner, run.state.clip.rules, run.state.updates)), before)
        updates += [run(g) for g in window]
    assert updates == expected


def test_spikes_are_skipped():
    norms = np.float32(np.random.default_rng(0).lognormal(0, 0.2, 30))
    norms[8::7] *= 9
    expected, run = adaptive.skip_spikes(norms.tolist(), 3, 12, 4), Run(clip=SkipSpikes(3, 12, 4))
    assert any(expected)
    for norm, skip in zip(norms, expected, strict=True):
        assert run(norm) == (0 if skip else norm)
        assert report(run.state).reason == ("spike" if skip else None)


def test_the_optimizer_runs_only_when_a_window_closes_and_gets_its_keywords():
    calls = []

    def update(updates, state, params=None, *, value):
        jax.debug.callback(lambda seen: calls.append(float(seen)), value)
        return updates, state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    run = Run(inner, accumulate=2)
    for value, gradient in enumerate([1, 1, math.nan, 1, 1, 1]):
        run(gradient, value=value)
    jax.effects_barrier()
    assert calls == [0.5, 4.5]


def test_a_schedule_counts_applied_updates():
    run = Run(accumulate=Schedule({2: 4}, unit="update"))
    assert [run(g) for g in [math.nan, *[1] * 10]] == [0, 1, 1, 0, 0, 0, 1, 0, 0, 0, 1]


def test_the_state_can_be_donated_and_resumed_in_mid_window():
    inner = optax.adamw(0.1, mu_dtype=jnp.float32)
    optimizer = optax.chain(
        gate(inner, clip=[AutoClip(50, 4), AdaGC(warmup=1)], accumulate=3), optax.scale(0.5)
    )
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(())}
    update = jax.jit(optimizer.update, donate_argnums=1)

    def run(state, steps):
        results, before = [], forms(state)
        for step in steps:
            grads = {"a": jnp.array([step, 1.0]), "b": jnp.float32(step % 4)}
            updates, state = update(grads, state, params, weight=step + 1)
            assert forms(state) == before
            results += leaves(updates)
        return results, state

    expected, whole = run(optimizer.init(params), range(9))
    early, state = run(optimizer.init(params), range(5))
    seen, saved = report(state), pickle.dumps(jax.tree.map(np.array, state))
    run(state, [5])
    late, resumed = run(jax.device_put(pickle.loads(saved)), range(5, 9))
    assert_same_bits(early + late + leaves(resumed), expected + leaves(whole))
    assert (seen.step, seen.weight) == (0, 6)


def test_a_donated_step_copies_neither_the_gradients_nor_the_optimizers_state():
    optimizer = gate(optax.adamw(0.1), clip=1.0)
    params = [jnp.ones((256, 256)) for _ in range(16)]

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, optimizer.init(params), params)
    temporaries = lowered.compile().memory_analysis().temp_size_in_bytes
    # The updates leave a cond, so they take the parameters' size once. A copy would double that.
    assert temporaries < 1.5 * sum(leaf.nbytes for leaf in params)


def test_optax_finds_the_parts_of_the_state_that_are_like_parameters():
    optimizer, params = (
        gate(optax.adam(1.0), clip=AdaGC(only="a"), accumulate=2),
        {"a": jnp.ones(2)},
    )
    marked = optax.tree_map_params(optimizer, lambda _: "param", optimizer.init(params))
    assert (marked.sums, marked.inner[0].mu) == ({"a": "param"}, {"a": "param"})
    assert marked.clip.rules[0]["usual"].shape == (1,)


def test_the_gradient_of_an_integer_is_passed_over():
    params = {"n": jnp.int32(2), "w": jnp.array([3.0, 4.0])}
    grads = jax.grad(lambda p: jnp.sum(p["w"] ** 2) / p["n"], allow_int=True)(params)
    inner = optax.masked(optax.sgd(1.0), {"n": False, "w": True})
    optimizer = gate(inner, clip=2.5, accumulate=2)
    updates, _ = optimizer.update(grads, optimizer.init(params), params, flush=True)
    assert updates["w"].tolist() == close([-1.5, -2])


def update_with(state_of=1, **options):
    state = gate(optax.sgd(1.0), accumulate=state_of).init(jnp.ones(1))
    return gate(optax.sgd(1.0)).update(jnp.ones(1), state, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gate(optax.sgd(1), accumulate={1: 2}), ValueError, 'unit="update"'),
        (lambda: gate(optax.sgd(1), accumulate=Schedule({0: 2})), ValueError, "by epoch"),
        (lambda: gate(optax.sgd(1), accumulate=0), ValueError, "accumulate must be 1 or more"),
        (lambda: gate(optax.sgd), TypeError, "must be an optax transformation"),
        (lambda: update_with(weight=-1), ValueError, "weight must be finite and 0 or more"),
        (lambda: update_with(weight=jnp.float32(-1)), ValueError, "weight must be finite"),
        (lambda: update_with(weight=jnp.ones(2)), ValueError, "weight must be one number"),
        (lambda: update_with(state_of=2), ValueError, "made for another accumulate="),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_pickled_state_of_the_first_release_goes_on():
    """It has applied [3, 4], and holds [6, 8] in an open window of 2."""
    transformation = gate(optax.sgd(1.0), clip=AutoClip(100, 4), accumulate=2)
    params = {"w": jnp.zeros(2)}
    for state in old_and_new("jax"):
        assert jax.tree.structure(state) == jax.tree.structure(transformation.init(params))
        assert report(state).norm == 5
        updates, state = transformation.update({"w": jnp.zeros(2)}, state, params)
        assert (updates["w"].tolist(), report(state).step) == ([-3, -4], 1)


def applied(transformation, batches, jit=True):
    """Each update of a scalar under SGD at rate 1 with its report, for (gradient, weight) pairs."""
    update = jax.jit(transformation.update) if jit else transformation.update
    w, seen = jnp.zeros(()), {}
    state = transformation.init(w)
    for gradient, weight in batches:
        updates, state = update(jnp.float32(gradient), state, w, weight=weight)
        if (last := report(state)) and last.step not in seen:
            seen[last.step] = -float(updates), last.weight, last.dropped, last.reason
    return list(seen.values()), state


@pytest.mark.parametrize("jit", [False, True])
def test_a_bad_batch_is_dropped(jit):
    nan, inf = float("nan"), float("inf")
    batches = [(4, 1), (nan, 5), (0, 3), (inf, 1), (nan, 1), (nan, 0), (2, 1), (2, 1), (nan, 0)]
    seen, state = applied(gate(optax.sgd(1.0), accumulate=3, on_nonfinite="drop"), batches, jit)
    assert seen == [(1, 4, (1,), None), (0, 0, (0, 1), "nonfinite"), (2, 2, (), None)]
    assert report(again(state)).step == 2
    assert applied(gate(optax.sgd(1.0), on_nonfinite="drop"), [(nan, 1), (3, 1)], jit)[0] == [
        (0, 0, (0,), "nonfinite"),
        (3, 1, (), None),
    ]


def test_a_budget():
    schedule = Schedule({0: 1, 1: Budget(4)}, unit="update")
    batches = [(1, 9), (4, 1), (float("nan"), 5), (0, 3), (2, 7)]
    seen, _ = applied(gate(optax.sgd(1.0), accumulate=schedule, on_nonfinite="drop"), batches)
    assert seen == [(1, 9, (), None), (1, 4, (1,), None), (2, 7, (), None)]
    assert applied(gate(optax.sgd(1.0), accumulate=Budget(4)), batches[1:2] + batches[3:4])[0] == [
        (1, 4, (), None)
    ]


def test_what_cannot_be_done_about_bad_batches_is_refused():
    with pytest.raises(ValueError, match="In JAX, on_nonfinite must be 'skip' or 'drop'"):
        gate(optax.sgd(1.0), on_nonfinite="raise")
    both = gate(optax.sgd(1.0)), gate(optax.sgd(1.0), on_nonfinite="drop")
    for ours, other in (both, both[::-1]):
        with pytest.raises(ValueError, match="on_nonfinite="):
            ours.update(jnp.ones(()), other.init(jnp.ones(())))


def test_shards_drop_together():
    transformation = gate(optax.sgd(1.0), on_nonfinite="drop", axis_name="shard")

    def on_shard(gradient):
        return transformation.update(gradient, transformation.init(gradient))[1].drops

    assert jax.vmap(on_shard, axis_name="shard")(jnp.array([1, jnp.nan])).tolist() == [1, 1]


def keeping_the_value():
    """An optimizer whose state is the last value that it got."""
    return optax.GradientTransformationExtraArgs(
        lambda _: jnp.zeros(()), lambda updates, state, params=None, *, value: (updates, value)
    )


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("on_nonfinite", ["skip", "drop"])
def test_the_value_is_the_windows_mean_by_the_gradients_weights(on_nonfinite, x64):
    bad = 0 if on_nonfinite == "skip" else 5
    windows = [[(9, 1), (1, 1)], [(5, 1), (1, 1)], [(8, 1), (4, 3)]]
    windows += [[(math.nan, bad), (7, 2)], [(2, 2), (math.nan, bad)]]
    with jax_versions.enable_x64() if x64 else nullcontext():
        run, got = Run(keeping_the_value(), accumulate=2, on_nonfinite=on_nonfinite), []
        start = forms(run.state)
        for window in windows:
            for value, weight in window:
                used = run(value, value=float(value), weight=weight)
                report(run.state)
                run.state = again(run.state)  # as from a checkpoint in mid-window
            got.append((float(getattr(run.state, "gate", run.state).inner), -used))
        assert forms(run.state) == start
    assert got == [(mean, mean) for mean in (5, 3, 5, 7, 2)]


def test_a_plateau_is_judged_as_on_the_large_batch():
    inner = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau(0.5, patience=1))
    ours, w = gate(inner, accumulate=2), jnp.zeros(())

    def step(state, value):
        return ours.update(jnp.ones(()), state, w, value=value)[::-1]

    _, updates = jax.lax.scan(step, ours.init(w), jnp.array([9.0, 1, 5, 1, 3, 1, 3, 1]))
    assert updates[1::2].tolist() == [-1, -1, -1, -0.5]


def test_what_cannot_be_averaged_over_a_window_is_refused():
    ours, w = gate(keeping_the_value(), accumulate=2), jnp.zeros(())
    with pytest.raises(ValueError, match="value must be one number"):
        ours.update(w, ours.init(w), value=jnp.ones(2))
    with pytest.raises(ValueError, match="accumulate=1"):
        ours.update(w, ours.init(w), value=1.0, value_fn=jnp.sum)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("length", [64, 256, 1024])
def test_long_windows_of_16_bit_gradients(dtype, length):
    grads = jnp.asarray(np.random.default_rng(0).normal(1, 1, (length, 256)), dtype)
    ours = gate(optax.sgd(1.0), accumulate=length)
    _, updates = jax.lax.scan(lambda s, g: ours.update(g, s)[::-1], ours.init(grads[0]), grads)
    mean = np.asarray(grads, np.float64).mean(0)
    assert np.abs(np.asarray(updates[-1], np.float64) / mean + 1).max() < 0.004


def test_a_lasting_rise_is_accepted_under_jit():
    run = Run(clip=SkipSpikes())
    used = [run(norm) for norm in [1.0] * 128 + [100.0] * 12 + [1000.0]]
    assert used[128:] == [0] * 8 + [100] * 4 + [0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_state_follows_its_rules_patterns(order):
    rules = [ZClip(warmup=2, max_norm=math.inf, only=name) for name in "ab"][::order]
    saving, reordered = (gate(optax.sgd(1.0), clip=each) for each in (rules, rules[::-1]))
    grads = {"a": jnp.float32(1), "b": jnp.float32(100)}
    fresh = state = saving.init(grads)
    for _ in range(2):
        _, state = saving.update(grads, state)
    # Release 0.2.0 stored the states in the order of the rules, under a plain header.
    plain = gate(optax.sgd(1.0)).init(grads).clip.header
    old = state._replace(clip=state.clip._replace(header=plain, rules=state.clip.rules[::order]))
    assert forms(old) == forms(fresh)
    for loading, saved in ((reordered, state), (saving, old)):
        for _ in range(2):
            updates, saved = loading.update({"a": 50.0, "b": 50.0}, saved)
            assert (float(updates["a"]), float(updates["b"])) == close((-1, -50))
        assert list(report(saved).tensor_norms) == ["a", "b"]


@pytest.mark.parametrize("rate", [math.nan, math.inf])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rate_that_is_not_finite_never_reaches_the_weights(rate, accumulate):
    inner = optax.adam(lambda count: jnp.where(count == 1, rate, 0.1))
    optimizer, params = gate(inner, accumulate=accumulate), {"w": jnp.ones((2, 3))}
    state, seen = optimizer.init(params), []
    for _ in range(2):
        for _ in range(accumulate):
            updates, state = jax.jit(optimizer.update)({"w": jnp.ones((2, 3))}, state, params)
            params = optax.apply_updates(params, updates)
        seen.append((params, state.updates))
    assert jax.tree.all(jax.tree.map(np.array_equal, *seen))
    assert (report(state).skipped, report(state).reason) == (True, "nonfinite")
