"""Guarantee 9: no needless wait for an accelerator.

Without a GPU, the portable path runs on the meta device, where any read raises, and the Triton
path under the interpreter, with each read counted.
"""

import math

import numpy as np
import pytest
import torch
from support import paths
from support.devices import no_waits, waits
from support.hosts.on_torch import parameter

import gradgate.torch as gg
from gradgate import AGC, AdaGC, AutoClip, GlobalNorm, SkipSpikes, TensorNorm, Value, ZClip
from gradgate.torch import optim
from gradgate.torch._kernels.arrays import TorchBackend

RULES = [None, 1.0, GlobalNorm(1, 3), TensorNorm(1, math.inf, only="1"), Value(1), AGC()]
RULES += [AutoClip(history=4), ZClip(warmup=1), AdaGC(warmup=1), SkipSpikes(history=4, warmup=2)]


@pytest.fixture(params=paths.ON_A_GPU)
def device(request, monkeypatch):
    paths.force(request.param, monkeypatch)
    monkeypatch.setattr("gradgate.torch._gate.updater.READS_FREELY", set())
    return "meta" if (paths.DEVICE, request.param) == ("cpu", "portable") else paths.DEVICE


def parameters(device):
    dtypes = torch.bfloat16, torch.float32
    own = [parameter(torch.ones(3, 4, dtype=dtype, device=device)) for dtype in dtypes]
    return [*own, torch.nn.Parameter(torch.ones(1, device=device))]


def test_a_wait_is_noticed(device):
    tensor = torch.ones(1, device=device)
    with waits(device) as found:
        tensor.item()
        torch.tensor([1.0], device=device)
    assert len(found) == (1 if device == "cpu" else 2)


def test_the_drop_ins_never_wait(device):
    own = parameters(device)
    with no_waits(device):
        norms = [gg.clip_grad_norm_(own, 1.0, ord) for ord in (2, 3, "inf")]
        gg.clip_grads_with_norm_(own, 1.0, gg.get_total_norm([p.grad for p in own[:-1]]))
        gg.clip_grad_value_(own, 1.0)
    assert {norm.device.type for norm in norms} == {device}


@pytest.mark.parametrize("clip", RULES, ids=repr)
def test_a_clipper_that_skips_never_waits(device, clip):
    clipper = gg.Clipper(clip, on_nonfinite="skip")
    for own in [parameters(device) for _ in range(2)]:  # the gradients move
        with no_waits(device):
            clipper(own)


def test_a_clipper_does_not_wait_when_its_parameters_change(device):
    clipper, own = gg.Clipper(ZClip(), on_nonfinite="skip"), parameters(device)
    with no_waits(device):
        clipper(own)
        clipper(own[:1])


def test_a_whole_report_costs_one_wait(monkeypatch):
    paths.force("portable", monkeypatch)
    report = gg.Clipper(1.0, on_nonfinite="skip")(parameters(paths.DEVICE))
    with waits(paths.DEVICE) as found:
        assert report.as_dict()["step"] == report.step == 0
    assert len(found) == 1


def test_an_optimizer_never_waits(device):
    # For weights on the CPU, LAMB keeps its ratios in NumPy, which would count as a read.
    for kind in [optim.SGD, optim.AdamW] + [optim.Lamb] * (device != "cpu"):
        optimizer = kind(parameters(device), lr=0.1, clip=1.0)
        with no_waits(device):
            optimizer.step()
            optimizer.step()


@pytest.fixture
def fetches(device, monkeypatch):
    """The meta device has no values. Answer its fetches with a sound update, and count them."""
    counted = []

    def fetch(space, arrays):
        counted.extend(["fetch"] * bool(arrays))
        return [np.full(array.shape, float(array.dtype != torch.bool)) for array in arrays]

    if device == "meta":
        monkeypatch.setattr(TorchBackend, "fetch", fetch)
    return counted


@pytest.mark.parametrize("weights", [None, "numbers", "tensors"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.AdamW], ids=["theirs", "ours"])
def test_a_gate_waits_once_for_an_update(device, fetches, kind, weights):
    model = torch.nn.Linear(3, 1, device=device)
    optimizer = kind(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    gate = gg.Gate(model, optimizer, clip=[ZClip(), 1.0], accumulate=2, scheduler=scheduler)
    batch, count = torch.ones(2, 3, device=device), torch.full((), 2, device=device)
    weight = {None: None, "numbers": 2, "tensors": count}[weights]
    # A loss on the CPU is read at once, since there that costs nothing.
    for_each_batch = (weights == "tensors") + (device == "cpu")
    for closes in (False, True) * 2:
        with waits(device) as found:
            gate.backward(model(batch).mean(), weight=weight)
        assert len(found + fetches) == for_each_batch
        with waits(device) as found:
            report = gate.step()
            assert not closes or not report.as_dict()["skipped"]
        assert len(found + fetches) == closes
        fetches.clear()
    assert gate.updates == 2
