"""CUDA graphs and streams. Without a GPU, a recording of the operators stands for the graph."""

import math

import pytest
import torch
from support import paths
from support.devices import capture, late_stream
from support.hosts.on_torch import parameter
from support.paths import DEVICE
from support.reference import close

import gradgate.torch as gg
from gradgate import AGC, AdaGC, AutoClip, SkipSpikes, Value, ZClip

STATEFUL = [SkipSpikes(3, 4, 2), AutoClip(50, 3), ZClip(warmup=2), AdaGC(warmup=2, exclude="0")]
SIZES = [1.0, 1.25, math.nan, 0.75, 64.0, 1.5]


@pytest.fixture(autouse=True, params=paths.ON_A_GPU)
def kernels(request, monkeypatch):
    on_the_cpu = (DEVICE, request.param) == ("cpu", "portable")
    paths.force("like-cuda" if on_the_cpu else request.param, monkeypatch)


def model():
    shapes = [(2, 3), (5,), (1,)]
    return [torch.nn.Parameter(torch.ones(shape, device=DEVICE)) for shape in shapes]


def backward(params, size):
    """Gradients at new addresses, as a captured backward pass makes them. One stays absent."""
    for index, weights in enumerate(params[:-1]):
        weights.grad = torch.full_like(weights, 1 + index) * size


def assert_same_gradients(first, second):
    grads = ([p.grad for p in params[:-1]] for params in (first, second))
    torch.testing.assert_close(*grads, rtol=0, atol=0, equal_nan=True)


def captured(clip, params, size):
    """A graph of a backward pass and a clip, after the warm-up that any capture needs."""

    def step():
        backward(params, size)
        return clip(params)

    step()
    return capture(step)


@pytest.mark.parametrize("clip", [gg.clip_grad_norm_, gg.clip_grad_value_])
def test_a_drop_in_in_a_graph(clip):
    params, twin, size = model(), model(), torch.ones((), device=DEVICE)
    graph, result = captured(lambda params: clip(params, 1.5), params, size)
    for value in (0.25, 8.0):
        size.fill_(value)
        graph.replay()
        backward(twin, size)
        assert result == clip(twin, 1.5)
        assert_same_gradients(params, twin)


@pytest.mark.parametrize("rules", [STATEFUL, [Value(2), AGC(1.5)]], ids=["stateful", "elements"])
def test_each_replay_is_one_more_decision(rules):
    params, twin, size = model(), model(), torch.ones((), device=DEVICE)
    clipper, eager = (gg.Clipper(rules, on_nonfinite="skip") for _ in range(2))
    graph, report = captured(clipper, params, size)
    backward(twin, size)
    eager(twin)
    for step, value in enumerate(SIZES, start=1):
        size.fill_(value)
        graph.replay()
        backward(twin, size)
        assert repr(report) == repr(eager(twin))
        assert report.step == step
        assert_same_gradients(params, twin)
    assert clipper.state_dict() == eager.state_dict()


def test_a_graph_sees_a_state_that_is_loaded_after_its_capture():
    params, size = model(), torch.ones((), device=DEVICE)
    clipper = gg.Clipper(STATEFUL, on_nonfinite="skip")
    graph, _ = captured(clipper, params, size)
    saved, states = clipper.state_dict(), []
    for _ in range(2):
        graph.replay()
        states.append(clipper.state_dict())
        clipper.load_state_dict(saved)
    assert states[0] == states[1] != saved


def test_a_capture_without_a_warm_up_is_refused():
    params, clipper = model(), gg.Clipper(1.0, on_nonfinite="skip")

    def step():
        backward(params, 1.0)
        with pytest.raises(RuntimeError, match="Call it once before the capture"):
            clipper(params)

    capture(step)


def test_the_current_stream_is_used():
    params = [parameter(torch.zeros(4, device=DEVICE))]
    gg.clip_grad_norm_(params, 1.0)  # so that nothing has to be built while the stream is behind
    with late_stream():
        params[0].grad.fill_(3)
        assert gg.clip_grad_norm_(params, 1.0).item() == 6
        assert params[0].grad.tolist() == close([0.5] * 4)


def test_gradients_on_every_device_share_one_norm():
    devices = ["cpu", DEVICE, *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    params = [parameter(torch.tensor([3.0, 4.0], device=device)) for device in devices]
    norm = 5 * math.sqrt(len(params))
    assert gg.Clipper(norm / 2)(params).norm == close(norm)
    assert [x for p in params for x in p.grad.tolist()] == close([1.5, 2] * len(params))
