"""Callbacks, closing, copying and showing a gate."""

import copy
import gc
import math
import os
import pickle
import weakref

import pytest
import torch
from support.gates import sgd
from support.reference import close
from support.toy import Rig, Toy

import gradgate
from gradgate.torch import Gate, optim


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists the open files")
def test_closing_closes_the_log(tmp_path):
    def is_open():
        files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return os.path.realpath(tmp_path / "log") in files

    rig = Rig(log=tmp_path / "log")
    rig.feed(1.0)
    assert is_open()
    rig.gate.close()
    assert not is_open()


@pytest.mark.parametrize(
    "call",
    [
        lambda gate: gate.step(),
        lambda gate: gate.flush(),
        lambda gate: gate.epoch([]),
        lambda gate: gate.load_state_dict(gate.state_dict()),
        lambda gate: setattr(gate, "clip", 1.0),
        lambda gate: setattr(gate, "accumulate", 2),
    ],
    ids=["step", "flush", "epoch", "load", "clip", "accumulate"],
)
def test_a_closed_gate_refuses(call):
    gate = Rig().gate
    gate.close()
    with pytest.raises(RuntimeError, match="closed"):
        call(gate)


def test_an_update_counts_although_its_scheduler_raises():
    model = Toy()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [1][step])
    gate = Gate(model, optimizer, scheduler=scheduler)
    gate.backward(model(1.0))
    with pytest.raises(IndexError):
        gate.step()
    assert (gate.updates, model.w.item(), model.w.grad) == (1, -1, None)


def test_close():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    with pytest.warns(UserWarning, match="dropped 1 micro-batches"):
        rig.gate.close()
    rig.gate.close()
    assert rig.toy.w.grad is None
    with pytest.raises(RuntimeError, match="closed"):
        rig.feed(1.0)


def test_on_update_follows_each_applied_update_and_finds_it_whole():
    def on_update(report):
        state = rig.gate.state_dict()
        seen.append((report.step, rig.toy.w.item(), rig.scheduler.last_epoch, state["updates"]))
        assert (state["window"], rig.gate.report) == (None, report)

    seen = []
    rig = Rig(accumulate=2, on_update=on_update)
    assert rig.gate.report is None
    rig.epoch([1.0, 3.0, math.nan, 1.0])
    assert rig.gate.report.skipped
    rig.feed(5.0)
    rig.gate.flush()
    assert seen == [(0, -2, 1, 1), (2, -7, 2, 2)]
    with pytest.raises(TypeError, match="on_update must be a function"):
        Rig(on_update=1)


def test_an_error_in_a_scheduler_does_not_keep_the_update_from_on_update():
    toy, seen = Toy(), []
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [1][step])
    gate = Gate(toy, optimizer, scheduler=scheduler, on_update=lambda r: seen.append(r) or 1 / 0)
    gate.backward(toy(1.0))
    with pytest.raises(IndexError):
        gate.step()
    assert (seen, gate.updates) == ([gate.report], 1)


def test_with_closes_the_gate():
    rig = Rig(accumulate=2)
    with pytest.warns(UserWarning, match="dropped 1"), rig.gate as gate:
        rig.feed(1.0)
    assert gate is rig.gate
    with pytest.raises(RuntimeError, match="closed"), gate:
        pass


def test_with_keeps_the_window_for_saving_after_an_exception():
    def interrupted():
        with first.gate:
            first.feed(1.0)
            raise KeyboardInterrupt

    first, second = Rig(accumulate=2), Rig(accumulate=2)
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    second.gate.load_state_dict(first.gate.state_dict())
    second.feed(3.0)
    assert second.used == [[2]]
    assert (
        repr(first.gate)
        == "Gate(clip=None, window=1/2, updates=0, skips=0, weighting='equal', closed)"
    )


def test_repr():
    rig = Rig(clip=1.0, accumulate=4)
    rig.epoch([1.0])
    shown = "[GlobalNorm(max_norm=1.0, ord=2.0)]"
    assert (
        repr(rig.gate) == f"Gate(clip={shown}, window=0/4, updates=1, skips=0, weighting='equal')"
    )
    assert repr(gradgate.torch.Clipper(1.0)) == f"Clipper({shown}, on_nonfinite='raise')"


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_nothing_keeps_an_updates_gradients_alive(kind):
    rig = Rig(optimizer=lambda p: kind(p, lr=1), clip=1.0)
    rig.gate.backward(rig.toy(2.0))
    grad = weakref.ref(rig.toy.w.grad)
    gc.disable()
    try:
        rig.gate.step()
        assert grad() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("way", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
def test_a_gate_can_be_copied_with_its_model(way):
    toy = Toy()
    gate = Gate(toy, torch.optim.SGD(toy.parameters(), lr=1), clip=1.0)
    twin, twin_gate = way((toy, gate))
    twin_gate.backward(twin(3.0))
    twin_gate.step()
    assert (toy.w.item(), twin.w.item()) == (0, close(-1))
