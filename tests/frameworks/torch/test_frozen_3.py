"""What release 0.3 stores. These samples are never written again."""

import pickle

import pytest
import torch
from support import toy, trainers
from support.programs import ROOT

import gradgate
from gradgate.torch import Clipper, Gate, optim

FROZEN = ROOT / "tests/frozen"
RULES = [gradgate.ZClip(only="0.*"), gradgate.ZClip(only="1.*"), gradgate.SkipSpikes()]


def frozen(name):
    return pickle.loads((FROZEN / f"pickles-3/{name}.pkl").read_bytes())


def run(saved=None, stop=None):
    """Uneven, shuffled batches, under every option that has a state of its own."""
    torch.manual_seed(0)
    narrow = torch.nn.LayerNorm(64, bias=False, dtype=torch.bfloat16)
    model = torch.nn.ModuleList([torch.nn.BatchNorm1d(1, dtype=torch.float64), narrow])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gate = Gate(model, optimizer, clip=RULES, accumulate=2, health=1, recover=True)
    data = [torch.arange(2.0 + index % 5, dtype=torch.float64)[:, None] for index in range(40)]
    loader = torch.utils.data.DataLoader(data, batch_size=None, shuffle=True)
    for part, state in zip((model, gate), saved or (), strict=False):
        part.load_state_dict(state)
    for batch in gate.epoch(loader, resume="skip"):
        loss = (model[0](batch) - batch).square().mean() + narrow.weight.double().sum() / 10
        gate.backward(loss, metrics={"rows": len(batch)})
        gate.step()
        if gate.batches == stop:
            return model.state_dict(), gate.state_dict()
    return model.state_dict(), gate.report


def test_a_gate_in_mid_window_goes_on_as_if_it_had_not_stopped():
    saved = torch.load(FROZEN / "gate-3.pt", weights_only=True)
    (local,) = saved[1]["ranks"]["0"]
    assert saved[1]["version"] == 3
    assert local.keys() >= {"trail", "rounding", "recovery"}
    assert local["window"].keys() >= {"counts", "metrics", "buffers", "peaks"}
    (weights, report), (expected, expected_report) = run(saved), run()
    torch.testing.assert_close(weights, expected, rtol=1e-12, atol=0)
    assert report.noise_scale == pytest.approx(expected_report.noise_scale)


def test_the_states_of_rules_follow_their_patterns():
    """The first tensor's norm has been 1, and the second's 100."""
    model = torch.nn.ModuleList([toy.Toy(), toy.Toy()])
    clipper = Clipper(
        [gradgate.AutoClip(history=40, only="1.*"), gradgate.AutoClip(history=40, only="0.*")]
    )
    clipper.load_state_dict(frozen("clipper-state"))
    for each in model:
        each.w.grad = torch.tensor([1000.0])
    clipper(model)
    assert [each.w.grad.item() for each in model] == pytest.approx([1, 100], rel=1e-4)


def test_an_optimizer_goes_on_rounding():
    """Its state has the step from which the weight is rounded stochastically."""
    optimizer = frozen("sgd")
    (weight,) = optimizer.param_groups[0]["params"]
    assert isinstance(optimizer, optim.SGD)
    before, weight.grad = weight.float().mean(), torch.ones_like(weight)
    optimizer.step()
    assert (before - weight.float().mean()).item() == pytest.approx(1e-3, rel=0.2)


@pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
def test_the_callbacks_and_their_options():
    assert frozen("recover") == gradgate.Recover(every=10, lr_factor=0.5, tries=2)
    callback = frozen("lightning")
    trainers.trainer(callback).fit(trainers.network_module(), trainers.Batches(toy.batches([5, 4])))
    assert (callback.report.weight, callback.report.recovered) == (9, None)
    assert repr(frozen("transformers")) == "GateCallback(clip=[GlobalNorm(max_norm=2.0, ord=2.0)])"
