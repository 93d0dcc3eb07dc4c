"""MegEngine's drop-ins beside its own functions, and what is particular to its tensors."""

import importlib
import math
import sys

import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from megengine import optimizer
from megengine.autodiff import GradManager
from support import reference
from support.hosts.on_megengine import HOST, force, parameter, tensor, to_numpy
from support.programs import run_example, run_python
from support.reference import assert_elements, assert_same_bits, close

from gradgate import AGC, AdaGC, AutoClip, SkipSpikes, Value, ZClip
from gradgate.megengine import Clipper, clip_grad_norm, clip_grad_value

every_path = pytest.mark.usefixtures("megengine_path")
read = HOST.read


@pytest.fixture(params=HOST.paths)
def megengine_path(request, monkeypatch):
    force(request.param, monkeypatch)
    return request.param


class Network(M.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = M.Conv2d(3, 4, 3, stride=4), M.BatchNorm2d(4)
        self.pool, self.linear = M.AvgPool2d(8), M.Linear(4 * 7 * 7, 10)

    def forward(self, x):
        return self.linear(F.flatten(self.pool(F.relu(self.norm(self.conv(x)))), 1))


class Training:
    """The same network, batch and optimizer each time."""

    def __init__(self):
        mge.random.seed(0)
        self.net = Network()
        self.parameters = list(self.net.parameters())
        self.manager = GradManager().attach(self.parameters)
        self.sgd = optimizer.SGD(self.parameters, lr=0.01, momentum=0.9)
        self.images = tensor(np.random.default_rng(0).standard_normal((10, 3, 224, 224)))

    def backward(self, scale=1.0):
        with self.manager:
            loss = F.nn.cross_entropy(self.net(self.images), mge.Tensor(np.arange(10)))
            self.manager.backward(loss * scale)

    def step(self, clip):
        self.backward()
        result = clip(self.net.parameters())
        self.sgd.step().clear_grad()
        return result


@every_path
@pytest.mark.parametrize("ord", [2.0, 1, "inf"])
def test_a_networks_gradients_are_scaled_to_the_limit(ord):
    training = Training()
    training.backward(scale=100.0)
    before = read(training.parameters)  # which also fills the cache of numpy()
    true = reference.norm(before, float(ord))
    assert true > 1
    norm = clip_grad_norm(training.net.parameters(), 0.25, ord)
    assert (type(norm), norm.shape, norm.dtype) == (mge.Tensor, (), np.float32)
    assert norm.item() == close(true)
    for own, old in zip(training.parameters, before, strict=True):
        np.testing.assert_almost_equal(own.grad.numpy(), old * 0.25 / true, decimal=7)


def test_a_networks_gradients_are_clamped():
    training = Training()
    training.backward(scale=300.0)
    before = read(training.parameters)
    assert min(g.min() for g in before) < -2 < 5 < max(g.max() for g in before)
    assert clip_grad_value(training.net.parameters(), -2, 5) is None
    assert_same_bits(read(training.parameters), [g.clip(-2, 5) for g in before])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda p: clip_grad_norm(p, 0.2), lambda p: optimizer.clip_grad_norm(p, 0.2)),
        (Clipper(0.2), lambda p: optimizer.clip_grad_norm(p, 0.2)),
        (
            lambda p: clip_grad_value(p, -0.02, 0.05),
            lambda p: optimizer.clip_grad_value(p, -0.02, 0.05),
        ),
    ],
    ids=["norm", "Clipper", "value"],
)
def test_training_with_momentum_follows_megengines_own_clip(ours, theirs):
    weights = []
    for clip in (ours, theirs, lambda _: None):
        training = Training()
        for _ in range(3):
            training.step(clip)
        weights.append(np.concatenate([p.numpy().ravel() for p in training.parameters]))
    np.testing.assert_allclose(weights[0], weights[1], rtol=1e-5, atol=1e-7)
    assert np.abs(weights[0] - weights[2]).max() > 1e-3


@every_path
@given(
    lists=st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=30), min_size=1, max_size=4),
    limit=st.integers(0, 300),
    ord=st.sampled_from([1, 2, 3, math.inf, 0, -1, -math.inf]),
)
def test_any_order_agrees_with_megengine(lists, limit, ord):
    ours, theirs = HOST.make(lists), HOST.make(lists)
    expected = optimizer.clip_grad_norm(theirs, limit, ord).item()
    assert clip_grad_norm(ours, limit, ord).item() == close(expected, 2e-6)
    for got, wanted in zip(read(ours), read(theirs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-6)


@every_path
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_nan_and_inf_get_megengines_treatment(bad, limit):
    ours, theirs = (HOST.make([[bad, 3.0], [4.0] * 20]) for _ in range(2))
    np.testing.assert_equal(
        clip_grad_norm(ours, limit).item(), optimizer.clip_grad_norm(theirs, limit).item()
    )
    assert_same_bits(read(ours), read(theirs))
    clip_grad_value(ours, -2, 2)
    optimizer.clip_grad_value(theirs, -2, 2)
    assert_same_bits(read(ours), read(theirs))


@every_path
@pytest.mark.parametrize(
    ("values", "dtype", "norm"),
    [([3e20, 4e20], "float32", 5e20), ([36000, 48000], "float16", 60000)],
)
def test_squares_that_overflow_for_megengine(values, dtype, norm):
    (ours,), (theirs,) = HOST.make([values], dtype), HOST.make([values], dtype)
    assert optimizer.clip_grad_norm(theirs, 1.0).item() == math.inf
    assert clip_grad_norm(ours, 1.0).item() == close(norm)
    assert ours.grad.dtype == np.dtype(dtype)
    assert_elements(read([ours]), [[0.6, 0.8]], dtype)


def test_the_least_factor(megengine_path):
    """On the CPU there is none. Elsewhere it is the least normal float32."""
    factor = 2.0**-126 if megengine_path == "like-gpu" else 1e-60
    own = parameter([0.0, 2.0**120])
    clip_grad_norm(own, factor * 2.0**120)
    assert_elements(read([own]), [[0, factor * 2.0**120]], "float32")


@every_path
def test_one_tensor_repeats_and_absent_gradients():
    absent, own = HOST.make([None, [3.0, 4.0]])
    grad = own.grad
    assert clip_grad_norm(iter([absent, own, own]), 2.5).item() == close(5)
    assert clip_grad_norm(own, 1.0).item() == close(2.5)
    clip_grad_value([absent, own], None, 0.7)
    clip_grad_value(own, 0.65, None)
    assert own.grad is grad
    assert absent.grad is None
    assert_elements(read([own]), [[0.65, 0.7]], "float32")


@pytest.mark.parametrize("gradients", [[], [None]])
def test_no_gradients(gradients):
    norm = clip_grad_norm(HOST.make(gradients), 1.0)
    assert (type(norm), norm.item()) == (mge.Tensor, 0)
    assert clip_grad_value(HOST.make(gradients), -1, 1) is None


@every_path
@pytest.mark.parametrize("size", [2, 5000])
@pytest.mark.parametrize("sharing", ["autodiff", "object", "constant", "slice"])
def test_gradients_that_share_a_buffer_each_count_and_are_scaled_once(size, sharing):
    a, b = HOST.make([None, None], weights=[np.ones(size)] * 2)
    source = tensor(np.full(size, 3.0))
    if sharing == "autodiff":
        with GradManager().attach([a, b]) as manager:
            manager.backward(((a + b) * source).sum())
    else:
        a.grad = source * 1
        others = {"object": a.grad, "constant": tensor(np.full(size, 3.0)), "slice": a.grad[:]}
        b.grad = others[sharing]
    bystander, seen = a.grad.detach(), a.grad.numpy()
    true = 3 * math.sqrt(2 * size)
    assert clip_grad_norm([a, b], true / 3).item() == close(true)
    assert_elements(
        [a.grad.numpy(), b.grad.numpy(), to_numpy(a.grad + b.grad) / 2], [1] * 3, "float32"
    )
    for untouched in (seen, to_numpy(bystander + 0), to_numpy(source + 0)):
        np.testing.assert_array_equal(untouched, 3)


def test_the_norm_waits_for_work_that_the_engine_has_queued():
    ones = F.ones((400, 400))
    for step in range(1, 6):
        grad = ones * step
        for _ in range(5):
            grad = F.matmul(grad, ones) / 400
        own = mge.Parameter(ones)
        own.grad = grad
        assert clip_grad_norm(own, 1.0).item() == close(400 * step)


def nhwc(values):
    made = tensor(values)
    made.format = "nhwc"
    return made


LAYOUTS = {
    "transposed": lambda g: tensor(g.T).transpose(3, 2, 1, 0),
    "strided": lambda g: tensor(g.repeat(2, 3))[..., ::2],
    "broadcast": lambda g: F.broadcast_to(tensor(g[:1]), g.shape),
    "filled": lambda g: F.full(g.shape, 0.5),
    "nhwc": nhwc,
    "cpu1": lambda g: tensor(g, device="cpu1"),
}


@every_path
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 1, 3])
def test_layouts_and_devices(layout, axis):
    values = np.random.default_rng(0).standard_normal((2, 3, 4, 5))
    own = [parameter(LAYOUTS[layout](values)), parameter(values)]
    before, device = read(own), own[0].grad.device
    report = Clipper([AGC(1e-3, unit_axis=axis), Value(1e-3)])(own)
    assert report.norm == close(reference.norm(before))
    others = tuple({0, 1, 2, 3} - {axis})
    limit = 1e-3 * math.sqrt(values.size / values.shape[axis])
    units = [g * limit / np.sqrt((g * g).sum(others, keepdims=True)) for g in before]
    assert_elements(read(own), [g.clip(-1e-3, 1e-3) for g in units], "float32")
    assert clip_grad_norm(own, 1e-3).item() == close(report.norm_after)
    assert own[0].grad.device == device


def test_gradients_on_the_cpu_beside_those_on_other_devices(monkeypatch):
    monkeypatch.setattr("gradgate.megengine._kernels.CPU_TYPES", {"multithread"})
    devices = ["multithread1:0", "cpu0", "cpu1"]
    own = [parameter(tensor([[x]], device=d)) for x, d in zip([3, 4, 12], devices, strict=True)]
    assert clip_grad_norm(own, 6.5).item() == close(13)
    assert Clipper([AGC(5.0), Value(1.25, only="0"), AdaGC(max_norm=9)])(own).norm == close(6.5)
    assert_elements(read(own), [1.25, 2, 5], "float32")


@every_path
def test_the_norm_of_more_elements_than_a_float32_can_count():
    values = np.random.default_rng(0).standard_normal((4200, 4200), np.float32)
    true = math.sqrt(np.square(values, dtype=np.float64).sum())
    assert clip_grad_norm(parameter(values), math.inf).item() == close(true)


def test_a_module_names_its_parameters():
    training = Training()
    training.backward()
    before = dict(zip(training.parameters, read(training.parameters), strict=True))
    report = Clipper(Value(0, only="conv.*"))(training.net)
    named = dict(training.net.named_parameters())
    assert report.tensor_norms == close({n: reference.norm([before[p]]) for n, p in named.items()})
    assert [n for n, p in named.items() if not p.grad.numpy().any()] == ["conv.bias", "conv.weight"]


@pytest.mark.parametrize(("symbolic", "ord"), [(False, 2), (True, 2), (True, 3), (True, math.inf)])
def test_the_dropins_follow_the_data_under_a_trace(symbolic, ord):
    a, b = HOST.make([None, None], weights=[np.zeros(2), np.zeros((1, 1))])
    manager, sgd = GradManager().attach([a, b]), optimizer.SGD([a, b], lr=1.0)

    @mge.jit.trace(symbolic=symbolic)
    def step(x):
        with manager:
            manager.backward((a * x[:2]).sum() + (b * x[2]).sum())
        norm = clip_grad_norm([a, b], 1.0, ord)
        clip_grad_value([a, b], -1, 0.5)
        sgd.step().clear_grad()
        return norm

    expected = np.zeros(3)
    batches = [[0.1, 0.2, 0.2], [3, 0, 4], [-3e20, 4e20, 0], [3e-25, 0, 4e-25], [0, 0, 0]]
    for x in np.array(batches):
        assert step(tensor(x)).item() == close(np.linalg.norm(x, ord))
        expected -= (x / max(1, np.linalg.norm(x, ord) + 1e-6)).clip(-1, 0.5)
        np.testing.assert_allclose([*a.numpy(), b.item()], expected, atol=1e-6)


def test_a_clipper_refuses_a_trace():
    own = parameter([3.0, 4.0])
    with pytest.raises(RuntimeError, match="Use clip_grad_norm there"):
        mge.jit.trace(lambda: Clipper(1.0)(own))()
    np.testing.assert_array_equal(read([own]), [[3, 4]])


@every_path
def test_autocast_and_recording_play_no_part():
    own = parameter([3e20, 4e20])
    with mge.amp.autocast(), GradManager().attach([own]):
        assert Clipper([2.0, AGC(10.0)])(own).norm == close(5e20)
        assert clip_grad_norm(own, 1.0).item() == close(2)
    assert_elements(read([own]), [[0.6, 0.8]], "float32")


def test_on_other_devices_nothing_is_read_back(monkeypatch):
    force("like-gpu", monkeypatch)
    own = HOST.make([[[3.0], [0.0]], None, [4.0]])
    rules = [SkipSpikes(), AGC(10.0), Value(9), AutoClip(), ZClip(max_norm=9), AdaGC(max_norm=2)]
    clipper = Clipper(rules, on_nonfinite="skip")
    with monkeypatch.context() as patch:
        patch.setattr(mge.Tensor, "numpy", lambda _: pytest.fail("waited for the device"))
        patch.setattr(mge, "_full_sync", lambda: pytest.fail("waited for the device"))
        reports = [clipper(own), clipper(own)]
        norm = clip_grad_norm(own, 1.0)
        clip_grad_value(own, -1, 1)
    assert [reports[0].norm, reports[1].norm, norm.item()] == close([5, 2, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: clip_grad_norm(p, -1), ValueError, "max_norm must be 0 or more"),
        (lambda p: clip_grad_norm(p, math.nan), ValueError, "max_norm is NaN"),
        (lambda p: clip_grad_norm(p, 1, "fro"), TypeError, "ord must be a number"),
        (lambda p: clip_grad_norm([p, "bias"], 1), TypeError, "Item 1 is a str"),
        (lambda p: clip_grad_value(p, 5, -2), ValueError, "Swap them"),
        (lambda p: clip_grad_value(p, None, None), TypeError, "at least one bound"),
        (
            lambda p: clip_grad_value([p, parameter(mge.Tensor([1]))], 0, 1),
            TypeError,
            "gradient of '1' is of dtype int32",
        ),
    ],
)
def test_bad_arguments_fail_before_any_write(call, error, message):
    own = parameter([3.0, 4.0])
    with pytest.raises(error, match=message):
        call(own)
    np.testing.assert_array_equal(read([own]), [[3, 4]])


def test_mistakes_that_would_clip_nothing_are_pointed_out():
    with pytest.warns(UserWarning, match="used up"):
        clip_grad_norm(iter([]), 1.0)
    with pytest.warns(UserWarning, match="pass their parameters") as caught:
        clip_grad_norm([parameter([3.0, 4.0]).grad], 1.0)
    assert caught[0].filename == __file__


def test_in_a_process_that_flushes_subnormal_numbers():
    run_python(
        """
        import warnings
        import megengine as mge, numpy as np
        warnings.simplefilter("error")
        from gradgate.megengine import Clipper

        assert np.float32(1e-30) * np.float32(1e-10) == 0, "MegEngine no longer flushes"
        for size, limit in [(1e-30, 1e-31), (1e20, 1.0), (8e37, 1.0), (1e30, 1e-30)]:
            own = mge.Parameter(np.ones((2, 100)))
            own.grad = mge.Tensor(np.repeat([[0.3 * size], [0.4 * size]], 100, 1))
            np.testing.assert_allclose(Clipper(limit)(own).norm, 5 * size, 1e-6)
            np.testing.assert_allclose(own.grad.numpy()[:, 0], [0.06 * limit, 0.08 * limit], 1e-6)
        """
    )


def test_the_example():
    assert "skipped: NaN or inf in" in run_example("megengine_convnet.py")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("", "_full_sync"),
        ("core._trace_option", "set_symbolic_shape"),
        ("jit.tracing", "is_tracing"),
    ],
)
def test_a_missing_private_name_is_an_error_on_import(monkeypatch, path, name):
    monkeypatch.delattr(sys.modules[f"megengine.{path}".rstrip(".")], name)
    with pytest.raises(RuntimeError, match=rf"{name}, which MegEngine 1\.13.* MegEngine 1\."):
        importlib.reload(sys.modules["gradgate.megengine"])
