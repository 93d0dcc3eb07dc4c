"""GluonNLP's functions for MXNet, and what is particular to Gluon's parameters."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import paths, reference
from support.hosts.on_mxnet import CONTEXTS, HOST, gradient, mx, parameter
from support.programs import run_example, run_python
from support.reference import assert_elements, assert_same_bits, close

from gradgate import AGC, AdaGC, AutoClip, SkipSpikes, Value, ZClip
from gradgate.mxnet import Clipper, clip_grad_global_norm, grad_global_norm

nn, read = mx.gluon.nn, HOST.read


@pytest.fixture(params=HOST.paths, autouse=True)
def mxnet_path(request, monkeypatch):
    paths.force(request.param, monkeypatch)


@contextlib.contextmanager
def interface(name):
    """``mx.nd``, or ``mx.np`` with its modes switched on."""
    with mx.util.np_shape(name == "np"), mx.util.np_array(name == "np"):
        yield getattr(mx, name)


class Training:
    """The same network, batch and trainer each time, with the batch split over ``contexts``."""

    def __init__(self, arrays=mx.nd, contexts=CONTEXTS, hybrid=False):
        self.net = nn.HybridSequential(prefix="")
        self.net.add(nn.Conv2D(16, 3, in_channels=8, activation="relu", prefix="conv_"))
        self.net.add(nn.Dense(3, in_units=16 * 4 * 4, prefix="dense_"))
        self.net.initialize(ctx=list(contexts))
        self.net.hybridize(hybrid, static_alloc=True, static_shape=True)
        self.parameters = list(self.net.collect_params().values())
        random = np.random.default_rng(0)
        for own in self.parameters:
            own.set_data(arrays.array(random.standard_normal(own.shape) / 10, dtype="f"))
        self.trainer = mx.gluon.Trainer(
            self.parameters, "sgd", {"momentum": 0.9}, update_on_kvstore=False
        )
        parts = np.split(random.standard_normal((4, 8, 6, 6)), len(contexts))
        self.batches = [
            arrays.array(x, ctx=c, dtype="f") for x, c in zip(parts, contexts, strict=True)
        ]

    def backward(self):
        with mx.autograd.record():
            losses = [(self.net(x) ** 2).sum() for x in self.batches]
        mx.autograd.backward(losses)
        self.trainer.allreduce_grads()


@pytest.mark.parametrize("name", ["nd", "np"])
@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("ratio", [4.0, 0.5])
def test_two_contexts_after_an_all_reduce(name, hybrid, check, ratio):
    with interface(name) as arrays:
        whole, split = Training(arrays, CONTEXTS[:1], hybrid), Training(arrays, CONTEXTS, hybrid)
        whole.backward()
        split.backward()
        before = read(split.parameters)
        true = reference.norm(before)
        assert true == close(reference.norm(read(whole.parameters)), 1e-5)
        with mx.cpu(3):  # a context that the parameters are not on
            norm = grad_global_norm(own for own in split.parameters)
            result = clip_grad_global_norm((own for own in split.parameters), true / ratio, check)
        assert [type(value) for value in (norm, *result)] == [float, float, float, bool]
        assert (norm, *result) == close((true, true, max(1, ratio), True))
        if ratio > 1:
            assert_elements(read(split.parameters), [g / ratio for g in before], "float32")
        else:
            assert_same_bits(read(split.parameters), before)
        assert (mx.is_np_shape(), mx.is_np_array()) == (name == "np",) * 2


@pytest.mark.parametrize("clip", [lambda net: clip_grad_global_norm(net, 1.0), Clipper(1.0)])
def test_training_follows_gluons_own_clip_of_one_large_batch(clip):
    """Nothing is read between the steps, so every write must be in order with the engine's."""
    ours, theirs = Training(hybrid=True), Training(contexts=CONTEXTS[:1])
    for _ in range(10):
        ours.backward()
        clip(ours.net)
        ours.trainer.update(1)
    for _ in range(10):
        theirs.backward()
        assert mx.gluon.utils.clip_global_norm([p.grad() for p in theirs.parameters], 1.0) > 1
        theirs.trainer.update(1)
    for got, wanted in zip(ours.parameters, theirs.parameters, strict=True):
        for copy in got.list_data():
            np.testing.assert_allclose(copy.asnumpy(), wanted.data().asnumpy(), 1e-5, 1e-6)


def test_a_queued_read_sees_the_gradient_from_before_the_clip():
    own = parameter(np.ones((500, 500)))
    slow = mx.nd.ones((500, 500), CONTEXTS[1])
    for _ in range(5):
        slow = mx.nd.dot(slow, slow) / 500
    seen = slow * own.grad(CONTEXTS[1])
    clip_grad_global_norm([own], 1.0)
    np.testing.assert_array_equal(seen.asnumpy(), 1)


def test_agc_reads_weights_that_an_inference_has_reordered():
    plain, evaluated = Training(hybrid=True), Training(hybrid=True)
    plain.backward()
    evaluated.backward()
    evaluated.net(evaluated.batches[0]).wait_to_read()
    for training in (plain, evaluated):
        assert Clipper(AGC())(training.net).clipped
    assert_same_bits(read(evaluated.parameters), read(plain.parameters))
    weights = [[p.list_data()[0].asnumpy() for p in t.parameters] for t in (plain, evaluated)]
    assert_same_bits(*weights)


def test_shared_and_frozen_parameters():
    first = nn.Dense(2, in_units=2, prefix="first_")
    second = nn.Dense(2, in_units=2, params=first.params)
    first.initialize(ctx=list(CONTEXTS))
    for name, value in [("weight", 3), ("bias", 100)]:
        for copy in getattr(first, name).list_grad():
            copy[:] = value
    first.bias.grad_req = "null"
    both = [*first.collect_params().values(), *second.collect_params().values()]
    assert clip_grad_global_norm(both, 2.0) == close((6, 3, True))
    assert_elements(read([second.weight]), [1], "float32")


def test_parameters_on_different_contexts():
    places = [CONTEXTS, CONTEXTS[::-1], [mx.cpu(2)]]
    own = [parameter([[x]], contexts=c) for x, c in zip([3.0, 4, 12], places, strict=True)]
    assert clip_grad_global_norm(own, 6.5) == close((13, 2, True))
    assert Clipper([AGC(5.0), Value(1.75, only="1")])(own).norm == close(6.5)
    assert_elements(read(own), [1.5, 1.75, 5], "float32")


@pytest.mark.parametrize("form", [lambda net: net, lambda net: net.collect_params()])
def test_a_block_names_its_parameters(form):
    training = Training()
    training.backward()
    before = read(training.parameters)
    report = Clipper(Value(0, only="*_bias"))(form(training.net))
    names = ["conv_weight", "conv_bias", "dense_weight", "dense_bias"]
    assert list(report.tensor_norms) == names
    assert_same_bits(read(training.parameters)[::2], before[::2])
    assert grad_global_norm(form(training.net)) == close(reference.norm(before[::2]))


def embedding(sparse):
    layer = nn.Embedding(10, 3, sparse_grad=sparse, weight_initializer=mx.init.One())
    layer.initialize(ctx=list(CONTEXTS))
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", update_on_kvstore=False)
    with mx.autograd.record():
        losses = [
            layer(mx.nd.array(rows, context)) * mx.nd.array([1, -2, 3], context)
            for rows, context in zip([[1, 7, 7], [7, 4]], CONTEXTS, strict=True)
        ]
    mx.autograd.backward(losses)
    trainer.allreduce_grads()
    return layer.weight, trainer


@pytest.mark.parametrize(
    "clip",
    [
        lambda own: clip_grad_global_norm(own, 1.0)[0],
        lambda own: Clipper([Value(-4, 5), 2.0])(own).norm,
        lambda own: Clipper([AGC(3.0), 4.0, Value(1)])(own).norm,
        lambda own: Clipper(AGC(1.0, unit_axis=1))(own).norm,
    ],
    ids=["drop-in", "value", "rows", "columns"],
)
def test_row_sparse_gradients_act_as_dense_ones_and_stay_sparse(clip):
    (sparse, trainer), (dense, _) = embedding(True), embedding(False)
    before = gradient(sparse)
    for own in (sparse, dense):
        assert clip([own, parameter([2.0])]) == close(math.sqrt(11 * 14 + 4))
    assert not np.allclose(gradient(sparse), before)
    assert_elements(read([sparse]), read([dense]), "float32")
    for copy in sparse.list_grad():
        assert (copy.stype, copy.indices.asnumpy().tolist()) == ("row_sparse", [1, 4, 7])
    trainer.update(1)
    for copy in sparse.list_data():
        np.testing.assert_allclose(copy.asnumpy(), 1 - 0.01 * gradient(dense), 1e-6)


def test_a_row_sparse_gradient_with_no_rows():
    empty, _ = embedding(True)
    empty.zero_grad()
    assert not Clipper([AGC(), Value(1, 2)])(empty).clipped
    assert clip_grad_global_norm([empty, parameter([3.0, 4.0])], 1.0) == close((5, 5, True))
    assert empty.list_grad()[0].indices.size == 0


@given(
    lists=st.lists(st.lists(st.integers(-99, 99), min_size=1, max_size=9), min_size=1, max_size=3),
    limit=st.integers(1, 300),
    size=st.sampled_from([1e-30, 1, 1e30]),
)
def test_any_gradients(lists, limit, size):
    own = HOST.make([np.multiply(values, size) for values in lists])
    before = read(own)
    true = reference.norm(before)
    ratio = max(1, true / (limit * size))
    assert clip_grad_global_norm(own, limit * size) == close((true, ratio, True))
    assert_elements(read(own), [g / ratio for g in before], "float32")


@pytest.mark.parametrize(
    ("values", "dtype", "limit", "result", "after"),
    [
        ([60000] * 4, "float16", 1, (120000, 120000), 0.5),
        ([1e308] * 4, "float64", 8, (math.inf, 2.5e307), 4),
        ([3, 4], "float32", 0, (5, math.inf), 0),
        ([0, 0], "float32", 0, (0, 1), 0),
        ([2], "float32", math.inf, (2, 1), 2),
    ],
)
def test_extremes(values, dtype, limit, result, after):
    own = HOST.make([values], dtype)
    assert clip_grad_global_norm(own, limit) == close((*result, True))
    assert_elements(read(own), [after], dtype)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_nan_and_inf(bad, limit):
    own = HOST.make([[bad, 3.0], [4.0]])
    before, expected = read(own), (bad, bad / limit, False)
    with pytest.warns(UserWarning, match="nan or inf is detected") as caught:
        np.testing.assert_equal(clip_grad_global_norm(own, limit), expected)
    assert caught[0].filename == __file__
    assert_same_bits(read(own), before)
    np.testing.assert_equal(clip_grad_global_norm(own, limit, check_isfinite=False), expected)
    with np.errstate(invalid="ignore"):
        assert_same_bits(read(own), [g / expected[1] for g in before])


@pytest.mark.parametrize("gradients", [[], [None]])
def test_no_gradients(gradients):
    assert grad_global_norm(HOST.make(gradients)) == 0
    assert clip_grad_global_norm(HOST.make(gradients), 1.0) == (0, 1, True)


def test_recording_plays_no_part():
    own = parameter([3.0, 4.0])
    with mx.autograd.record():
        assert Clipper([AGC(10.0), 1.0])(own).norm_after == close(1)
        assert mx.autograd.is_recording()
    assert_elements(read([own]), [[0.6, 0.8]], "float32")


def test_on_other_devices_a_clipper_reads_nothing_back(monkeypatch):
    paths.force("portable", monkeypatch)
    own = HOST.make([[[3.0], [0.0]], None, [4.0]])
    rules = [SkipSpikes(), AGC(10.0), Value(9), AutoClip(), ZClip(max_norm=9), AdaGC(max_norm=2)]
    clipper = Clipper(rules, on_nonfinite="skip")
    with monkeypatch.context() as patch:
        patch.setattr(mx.nd.NDArray, "asnumpy", lambda _: pytest.fail("waited for the device"))
        reports = [clipper(own), clipper(own)]
    assert [report.norm for report in reports] == close([5, 2])


def deferred():
    layer = nn.Dense(2)
    layer.initialize()
    return layer.weight


@pytest.mark.parametrize(
    ("other", "limit", "error", "message"),
    [
        (lambda: parameter([1.0]), -1, ValueError, "max_norm must be 0 or more"),
        (lambda: mx.nd.ones(2), 1, TypeError, "Gluon parameters, not arrays"),
        (lambda: "dense0_bias", 1, TypeError, "Item 1 is a str"),
        (lambda: parameter([1], "int32"), 1, TypeError, "gradient of '1' has dtype int32"),
        (deferred, 1, mx.gluon.DeferredInitializationError, "not been initialized"),
    ],
)
def test_bad_arguments_fail_before_any_write(other, limit, error, message):
    own = parameter([3.0, 4.0])
    with pytest.raises(error, match=message):
        clip_grad_global_norm([own, other()], limit)
    np.testing.assert_array_equal(read([own]), [[3, 4]])


def test_a_used_up_generator_is_pointed_out():
    with pytest.warns(UserWarning, match="used up"):
        grad_global_norm(iter([]))


@pytest.mark.parametrize("mxnet_path", HOST.paths[:1], indirect=True)
def test_the_example():
    assert "skipped: NaN or inf in" in run_example("mxnet_two_contexts.py")


@pytest.mark.parametrize("clip", [Clipper(0.1), lambda net: clip_grad_global_norm(net, 0.1)])
def test_a_clip_before_the_all_reduce_is_refused(clip):
    net = nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(ctx=list(CONTEXTS))
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=False)
    for share, copy in enumerate(net.weight.list_grad(), 1):
        copy[:] = share
    with pytest.raises(ValueError, match="allreduce_grads"):
        clip(net)
    assert net.weight.list_grad()[0].asscalar() == 1
    trainer.allreduce_grads()
    clip(net)
    assert [copy.asscalar() for copy in net.weight.list_grad()] == close([0.1] * len(CONTEXTS))


@pytest.mark.slow
def test_a_clipper_refuses_gradients_that_amp_has_scaled():
    printed = run_python("""
        import mxnet as mx
        from mxnet.contrib import amp
        from gradgate.mxnet import Clipper
        amp.init()  # which changes MXNet for the whole process
        net = mx.gluon.nn.Embedding(1, 1)
        net.initialize()
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=False)
        amp.init_trainer(trainer)
        with mx.autograd.record(), amp.scale_loss(net(mx.nd.zeros(1)) * 3, trainer) as scaled:
            mx.autograd.backward(scaled)
        try:
            Clipper(1.0)(net)
        except ValueError as error:
            print("amp.unscale" in str(error))
        amp.unscale(trainer)
        print(Clipper(1.0)(net).norm)
    """)
    assert printed.split() == ["True", "3.0"]
