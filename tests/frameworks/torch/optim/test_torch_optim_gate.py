"""The optimizers under a gate, which hands them its factors."""

import math

import pytest
import torch
from support import paths
from support.optimizers import (
    assert_equal,
    assert_near,
    doubles,
    each_kind,
    parameters,
    randoms,
    snapshot,
)
from support.reference import close

import gradgate
from gradgate.torch import Clipper, Gate, optim


@pytest.fixture(params=[*paths.available(paths.COMMON), "fused"])
def path(request, monkeypatch):
    paths.force(request.param, monkeypatch)
    return request.param


def loss_of(own, seed):
    targets = randoms(seed, [p.shape for p in own])
    return sum((p - target).square().sum() for p, target in zip(own, targets, strict=True))


@each_kind
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("holder", ["gate", "optimizer"])
@pytest.mark.parametrize("clip", [2.0, gradgate.TensorNorm(1.0, exclude="3")], ids=["one", "each"])
def test_windows_equal_large_batches(path, case, scaled, holder, clip):
    model = torch.nn.ParameterList(parameters())
    own, copies = list(model), doubles(model)
    # In another order than the model's, by which the gate lays out its factors.
    ours = case.ours(own[::-1], clip=clip if holder == "optimizer" else None)
    theirs, clipper = case.theirs(copies), Clipper(clip)
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    gate = Gate(model, ours, clip=clip if holder == "gate" else None, accumulate=2, scaler=scaler)
    seen = []
    ours.register_step_post_hook(lambda *_: seen.append([p.grad.clone() for p in own]))
    for window, spoil in enumerate([1, math.inf, 1]):
        before = snapshot(ours)
        for batch, weight in ((2 * window, 1), (2 * window + 1, 3)):
            gate.backward(loss_of(own, batch) * spoil, weight=weight)
            raw = [p.grad.clone() for p in own]
            report = gate.step()
        if spoil != 1:
            assert report.skipped
            assert_equal(snapshot(ours), before)
            continue
        theirs.zero_grad()
        ((loss_of(copies, 2 * window) + 3 * loss_of(copies, 2 * window + 1)) / 4).backward()
        assert report.norm == close(clipper(copies).norm, 1e-5)
        theirs.step()
        assert_near(own, copies)
        assert_equal(seen[-1], raw)
        assert ours.report is report


def test_rules_on_both_are_an_error():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="AdamW has clip= of its own"):
        Gate(model, optim.AdamW(model.parameters(), clip=1.0), clip=1.0)


@pytest.mark.parametrize("second", [optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize("clip", [1.0, [gradgate.Value(4), 1.0]], ids=["norm", "value"])
def test_two_optimizers_share_one_norm(path, second, clip):
    model = torch.nn.ParameterList([torch.zeros(()), torch.zeros(())])
    gate = Gate(model, [optim.SGD([model[0]], lr=1), second([model[1]], lr=1)], clip=clip)
    gate.backward(3 * model[0] + (4 if clip == 1.0 else 9) * model[1])
    gate.step()
    assert [p.item() for p in model] == close([-0.6, -0.8])


def test_a_twin_gradient_gets_the_gates_factor(path):
    model = torch.nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    gate = Gate(model, optim.SGD(model.parameters(), lr=1), clip=gradgate.TensorNorm(1.0))
    gate.backward(model[0] @ torch.tensor([3.0, 4.0]))
    model[1].grad = model[0].grad
    with pytest.warns(UserWarning, match="The gradients changed between"):
        gate.step()
    assert torch.cat(list(model)).tolist() == close([-0.6, -0.8] * 2)


def test_float32_sums_of_16_bit_gradients(path):
    model = torch.nn.ParameterList([torch.zeros(2, dtype=torch.bfloat16)])
    ours = optim.SGD(model.parameters(), lr=5, kahan=True)
    gate = Gate(model, ours, clip=1.0, accumulate=2, accumulate_dtype=torch.float32)
    for gradient in ([6.0, 0.0], [0.0, 8.0]):
        gate.backward(model[0].float() @ torch.tensor(gradient))
        gate.step()
    assert model[0].tolist() == close([-3, -4], 2**-7)


def test_a_step_outside_the_gate_measures_again():
    model = torch.nn.ParameterList([torch.zeros(())])
    ours = optim.SGD(model.parameters(), lr=1, clip=1.0)
    gate = Gate(model, ours)
    gate.backward(4 * model[0])
    gate.step()
    gate.close()
    (2 * model[0]).backward()
    ours.step()
    assert (model[0].item(), ours.report.step, ours.report.norm) == (close(-2), 1, close(2))
