"""Under backward and step, a skipped or dropped batch leaves no trace in the buffers."""

import copy
import math

import pytest
import torch
from support import simulated
from support.gates import assert_same, sgd
from support.toy import stored
from torch import nn

from gradgate import SkipSpikes
from gradgate.torch import Gate

device = simulated.fixture()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)
        for name in ("written", "replaced", "unseen", "mask"):
            self.register_buffer(name, torch.zeros(1))

    def forward(self, x):
        self.written.lerp_(x.mean(), 0.1)
        self.replaced = 0.9 * self.replaced + 0.1 * x.mean()
        self.unseen.data.add_(x.mean())
        return (self.norm(x) * x.pow(3)).mean()


def batch(value):
    return torch.tensor([[value], [3.0]])


def trained(values, way, model=None, **options):
    model = model or Net()
    gate = Gate(model, sgd(model, 0), **options)
    data = [batch(value).to(model.mask.device) for value in values]
    for each in gate.epoch(data) if way == "epoch" else data:
        gate.backward(model(each))
        gate.step()
    return model.cpu(), gate


def plain(values):
    model = Net()
    for value in values:
        model(batch(value))
    return model


@pytest.mark.parametrize("way", ["epoch", "bare"])
@pytest.mark.parametrize("bad", [1e15, math.nan])
@pytest.mark.parametrize("place", range(6))
@pytest.mark.parametrize("on_nonfinite", ["skip", "drop"])
def test_the_buffers_are_those_of_the_other_batches(way, bad, place, on_nonfinite):
    values = [bad if index == place else index + 0.5 for index in range(6)]
    model, _ = trained(values, way, accumulate=2, on_nonfinite=on_nonfinite)
    lost = {place} if on_nonfinite == "drop" else {place, place ^ 1}
    assert_same(model, plain(v for index, v in enumerate(values) if index not in lost), 0)


def test_a_spike_leaves_none():
    values = [1 + index % 3 / 100 for index in range(150)]
    model, gate = trained([*values, 1e4], "bare", clip=SkipSpikes())
    assert gate.report.reason == "spike"
    assert_same(model, plain(values), 0)


def _on_a_device(rank, way, on_nonfinite):
    model = Net().to(simulated.DEVICE)
    trained([1, 2, 4, 1e15, 5, 6], way, model, accumulate=2, on_nonfinite=on_nonfinite)
    assert_same(model, plain([1, 2, *[4] * (on_nonfinite == "drop"), 5, 6]), 1e-6)


@pytest.mark.parametrize("way", ["epoch", "bare"])
@pytest.mark.parametrize("on_nonfinite", ["skip", "drop"])
def test_on_a_device(device, way, on_nonfinite):
    device.run(_on_a_device, way, on_nonfinite)


@pytest.mark.parametrize("good", [0, 3])
@pytest.mark.parametrize("overflows", [False, True])
def test_a_model_that_is_loaded_just_before_a_skip_stays_loaded(good, overflows):
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0) if overflows else None
    model, gate = trained([1.0] * good, "bare", scaler=scaler)
    model.load_state_dict((loaded := plain([50, 70])).state_dict())
    loss = loaded(batch(2.0)) * 0 + model(batch(2.0))
    if overflows:
        loss.register_hook(lambda grad: grad * math.inf)
    gate.backward(loss * (1 if overflows else math.inf))
    assert gate.step().skipped
    assert model.norm.running_mean > 5
    assert min(model.written, model.replaced, model.unseen) > 5


def test_a_buffer_that_the_user_sets_before_an_overflow_stays_set():
    model = Net()
    gate = Gate(model, sgd(model, 0), scaler=torch.amp.GradScaler("cpu", init_scale=1e38))
    for index, each in enumerate(gate.epoch([batch(100.0)] * 3)):
        model.mask.data.fill_(index + 1)
        gate.backward(model(each))
        assert gate.step().skipped
        assert (model.mask, model.norm.num_batches_tracked) == (index + 1, 0)


def test_a_resume_in_mid_window_takes_back_the_same():
    first, gate = trained([1, 2, 4], "bare", accumulate=2)
    state, model = stored(gate.state_dict()), copy.deepcopy(first)
    (gate := Gate(model, sgd(model, 0), accumulate=2)).load_state_dict(state)
    gate.backward(model(batch(1e15)))
    assert gate.step().skipped
    assert_same(model, plain([1, 2]), 0)
