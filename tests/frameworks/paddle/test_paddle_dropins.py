"""The three clips beside Paddle's own, and a convolution trained in both modes."""

import math
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference
from support.hosts.on_paddle import paddle, parameter, tensor, to_numpy
from support.paddle_runs import HOST_WARNINGS, Dial, StaticDial, graph, starting_at
from support.programs import run_example, run_python
from support.reference import assert_elements

import gradgate.paddle as ours
from gradgate import TensorNorm, Value

pytestmark = [pytest.mark.filterwarnings(pattern) for pattern in HOST_WARNINGS]

CLIPS = {"ClipGradByGlobalNorm": (1.5,), "ClipGradByNorm": (1.5,), "ClipGradByValue": (0.5, -0.25)}
each_clip = pytest.mark.parametrize("name", CLIPS)

OPTIMIZERS = {
    "SGD": {},
    "Adam": {},
    "Lamb": {"lamb_weight_decay": 0.1},
}


def make(module, name):
    return getattr(module, name)(*CLIPS[name])


def pairs_of(gradients, dtype="float32"):
    return [(parameter(g, dtype), tensor(g, dtype)) for g in gradients]


def clipped(clip, gradients, dtype="float32"):
    return [to_numpy(grad) for _, grad in clip(pairs_of(gradients, dtype))]


def train(optimizer, clip, static):
    """The losses of 100 steps, on batches whose gradients vary a hundredfold."""
    random = np.random.default_rng(0)
    start = random.standard_normal((3, 3, 3, 3), np.float32) / 5
    sizes = 10 ** random.uniform(-1, 1, (100, 1, 1, 1, 1))
    batches = ((random.standard_normal((100, 2, 3, 10, 10)) + 0.3) * sizes).astype(np.float32)

    def build():
        model = paddle.nn.Conv2D(3, 3, 3, weight_attr=starting_at(start))
        kind = getattr(paddle.optimizer, optimizer)
        options = OPTIMIZERS[optimizer]
        return model, kind(0.1, parameters=model.parameters(), grad_clip=clip, **options)

    if static:
        with graph() as startup:
            model, stepper = build()
            loss = model(paddle.static.data("x", [2, 3, 10, 10])).mean()
            stepper.minimize(loss)
            executor = paddle.static.Executor()
            executor.run(startup)
            return [executor.run(feed={"x": x}, fetch_list=[loss])[0].item() for x in batches]
    model, stepper = build()
    losses = []
    for x in batches:
        loss = model(paddle.to_tensor(x)).mean()
        loss.backward()
        stepper.step()
        stepper.clear_grad()
        losses.append(loss.item())
    return losses


@cache
def paddles_losses(optimizer, name):
    losses = train(optimizer, make(paddle.nn, name), static=False)
    unclipped = train(optimizer, None, static=False)
    assert not np.allclose(losses, unclipped, rtol=1e-2), "the data must make the clip matter"
    return losses


@each_clip
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["drop-in", "Clipper"])
def test_training_agrees_between_the_modes_and_with_paddle(kind, optimizer, name):
    rule = dict(zip(CLIPS, [1.5, TensorNorm(1.5), Value(-0.25, 0.5)], strict=True))[name]
    dynamic, static = (
        train(optimizer, make(ours, name) if kind == "drop-in" else ours.Clipper(rule), mode)
        for mode in (False, True)
    )
    np.testing.assert_allclose(dynamic, static, rtol=1e-5, atol=1e-6)
    for losses in (dynamic, static):
        np.testing.assert_allclose(losses, paddles_losses(optimizer, name), rtol=1e-5, atol=1e-6)


@each_clip
@given(st.lists(st.lists(st.integers(-300, 300), min_size=1, max_size=9), min_size=1, max_size=4))
def test_ordinary_gradients_come_out_as_paddles(path, name, lists):
    gradients = [np.array(values) / 100 for values in lists]
    expected = clipped(make(paddle.nn, name), gradients)
    assert_elements(clipped(make(ours, name), gradients), expected, "float32")


@each_clip
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_inf_spread_as_in_paddle(path, name, bad):
    gradients = [[3.0, bad], [4.0, 0.1]]
    np.testing.assert_allclose(
        clipped(make(ours, name), gradients), clipped(make(paddle.nn, name), gradients), rtol=1e-6
    )


@pytest.mark.parametrize("values", [[3, 4], [0.3, 0.4], [3, math.nan]])
def test_auto_skip_clip_is_as_paddles(path, values):
    clips = [m.ClipGradByGlobalNorm(1, auto_skip_clip=True) for m in (ours, paddle.nn)]
    np.testing.assert_allclose(*(clipped(clip, [values]) for clip in clips), rtol=1e-6)


@pytest.mark.parametrize("name", ["ClipGradByGlobalNorm", "ClipGradByNorm"])
@pytest.mark.parametrize(
    ("values", "dtype", "limit"),
    [
        ([3e20, 4e20], "float32", 1),
        ([3e37, 4e37], "float32", 1e-20),
        ([3e-30, 4e-30], "float32", 1e-30),
        ([300, 400], "float16", 1),
        ([3e200, 4e200], "float64", 0.1),
    ],
)
def test_nothing_overflows_or_underflows(path, name, values, dtype, limit):
    expected = [[0.6 * limit, 0.8 * limit]]
    assert_elements(clipped(getattr(ours, name)(limit), [values], dtype), expected, dtype)
    if path == "portable" and dtype != "float16":
        with graph() as startup:
            dial = StaticDial(startup, {"a": (2,)}, lambda _: getattr(ours, name)(limit), dtype)
            dial.step(a=values)
            assert_elements(dial.values(), -np.array(expected), dtype)


def test_paddles_own_clip_still_wipes_a_large_gradient():
    assert not np.any(clipped(paddle.nn.ClipGradByGlobalNorm(1), [[3e20, 4e20]]))


@each_clip
def test_need_clip_and_absent_gradients(path, name):
    def run(module):
        pairs = pairs_of([[3.0, 4.0], [50.0], [1.0]])
        pairs[1][0].need_clip = False
        result = make(module, name)([*pairs[:2], (pairs[2][0], None)])
        assert [id(p) for p, _ in result] == [id(p) for p, _ in pairs[:2]]
        return [to_numpy(grad) for _, grad in result]

    assert run(ours)[1] == [50]
    assert_elements(run(ours), run(paddle.nn), "float32")


@each_clip
def test_need_clip_in_a_graph(name):
    with graph() as startup:
        dial = StaticDial(
            startup, {"a": (2,), "b": (1,)}, lambda _: make(ours, name), unclipped="b"
        )
        dial.step(a=[3, 4], b=[50])
        values = dial.values()
    assert_elements(values, [-clipped(make(paddle.nn, name), [[3, 4]])[0], [-50]], "float32")


def test_each_parameter_group_has_its_own_norm(path):
    def run(clip):
        model = Dial({"a": (2,), "b": (2,)})
        groups = [{"params": [model.a]}, {"params": [model.b]}]
        model.turn(a=[3, 4], b=[0, 12])
        paddle.optimizer.SGD(1.0, groups, grad_clip=clip).step()
        return model.values()

    for clip in (ours.ClipGradByGlobalNorm(1), ours.Clipper(1), paddle.nn.ClipGradByGlobalNorm(1)):
        assert_elements(run(clip), [[-0.6, -0.8], [0, -1]], "float32")


@each_clip
def test_sparse_gradients_are_summed_by_row_and_stay_sparse(path, name):
    def run(module, sparse):
        start = starting_at(np.zeros((4, 2), np.float32))
        table = paddle.nn.Embedding(4, 2, sparse=sparse, weight_attr=start)
        (
            table(paddle.to_tensor([2, 0, 2])) * tensor([[0.4, 1], [4, -3], [0.4, 2]])
        ).sum().backward()
        paddle.optimizer.SGD(1.0, table.parameters(), grad_clip=make(module, name)).step()
        assert table.weight.grad.is_selected_rows() == sparse
        return [table.weight.numpy()]

    assert_elements(run(ours, True), run(paddle.nn, False), "float32")


def test_a_sparse_embedding_in_a_graph():
    with graph() as startup:
        start = starting_at(np.zeros((3, 1), np.float32))
        table = paddle.nn.Embedding(3, 1, sparse=True, weight_attr=start)
        rows = table(paddle.static.data("x", [7], "int64"))
        paddle.optimizer.SGD(1.0, grad_clip=ours.ClipGradByGlobalNorm(1)).minimize(rows.sum())
        executor = paddle.static.Executor()
        executor.run(startup)
        executor.run(feed={"x": np.array([0, 1, 0, 1, 0, 1, 1])})
        weight = np.array(paddle.static.global_scope().find_var(table.weight.name).get_tensor())
    assert_elements([weight], [[[-0.6], [-0.8], [0]]], "float32")


@pytest.mark.parametrize("view", [lambda t: t.T, lambda t: t[:, ::2], lambda t: t[1:]])
def test_strided_gradients_are_clipped_in_place(path, view):
    values = np.arange(12.0).reshape(3, 4)
    whole = tensor(values)
    ((_, grad),) = ours.ClipGradByGlobalNorm(1)([(parameter(view(values)), view(whole))])
    view(values)[...] /= reference.norm([view(values)])
    assert_elements([to_numpy(grad), to_numpy(whole)], [view(values), values], "float32")


def test_shared_memory_counts_once_or_is_refused(path):
    whole, owner = tensor([[3.0, 4.0]]), parameter([[0.0, 0.0]])
    ours.ClipGradByGlobalNorm(1)([(owner, whole), (owner, whole), (owner, whole.T)])
    assert_elements([to_numpy(whole)], [[[0.6, 0.8]]], "float32")
    with pytest.raises(ValueError, match="shares memory with a part of"):
        ours.ClipGradByGlobalNorm(0.1)([(owner, whole), (owner, whole[:, 1:])])
    assert_elements([to_numpy(whole)], [[[0.6, 0.8]]], "float32")


def test_the_limit_can_be_changed_between_steps():
    clip = ours.ClipGradByGlobalNorm(1)
    clip.clip_norm = 2.5
    assert_elements(clipped(clip, [[3, 4]]), [[1.5, 2]], "float32")


@each_clip
def test_each_is_a_subclass_of_paddles(name):
    assert isinstance(make(ours, name), getattr(paddle.nn, name))
    assert str(make(ours, name)) == str(make(paddle.nn, name))


def test_distributed_tensors_are_left_to_paddle_or_refused():
    output = run_python("""
        import paddle, paddle.distributed as dist
        import gradgate.paddle as ours

        mesh = dist.ProcessMesh([0], dim_names=["x"])
        spread = lambda: dist.shard_tensor(paddle.to_tensor([3.0, 4.0]), mesh, [dist.Replicate()])
        ((_, grad),) = ours.ClipGradByGlobalNorm(2.5)([(spread(), spread())])
        print(grad.is_dist(), grad.numpy())
        try:
            ours.Clipper(1.0)([(spread(), spread())])
        except ValueError as error:
            print(error)
    """)
    assert "True [1.5 2. ]" in output
    assert "is spread over several ranks" in output


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ours.ClipGradByGlobalNorm(-1), ValueError, "clip_norm must be 0 or more"),
        (lambda: ours.ClipGradByNorm(math.nan), ValueError, "clip_norm is NaN"),
        (lambda: ours.ClipGradByNorm("1"), TypeError, "clip_norm must be a number"),
        (lambda: ours.ClipGradByValue(-1), ValueError, "max must be 0 or more"),
        (lambda: ours.ClipGradByValue(-2, 5), ValueError, r"The order is \(max, min\)"),
        (lambda: clipped(ours.ClipGradByNorm(1), [[1]], "int64"), TypeError, "has dtype int64"),
        (
            lambda: ours.ClipGradByNorm(1)([(tensor([1]), tensor([1]).to_sparse_coo(1))]),
            TypeError,
            "neither dense nor",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_the_example():
    output = run_example("paddle_training.py")
    assert "skipped step 20: NaN or inf in" in output
    assert "the two modes agree" in output
