"""Steps that fail part of the way, and what a gate leaves behind when it closes."""

import gc
import math
import os
import signal
import weakref

import pytest
import torch
from support.toy import Rig, Toy

from gradgate import NonFiniteGradientError, TooManySkipsError
from gradgate.torch import Gate

OOM = torch.OutOfMemoryError


class Halting(torch.optim.Optimizer):
    """SGD with no state, which fails once before the parameter `halt_at`."""

    def __init__(self, parameters, counts=False):
        super().__init__(parameters, {"steps": 0})
        self.halt_at, self.counts = None, counts

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += self.counts
        for parameter in group["params"]:
            if parameter is self.halt_at:
                self.halt_at = None
                raise OOM
            if parameter.grad is not None:
                parameter.sub_(parameter.grad)


def pair():
    return torch.nn.ModuleList([Toy(), Toy()])


def test_a_step_that_fails_twice_keeps_every_gradient_and_steps_each_weight_once():
    model = torch.nn.ModuleList([Toy(), Toy(), Toy()])
    optimizer = Halting(model.parameters())
    gate = Gate(model, optimizer)
    gate.backward(sum(toy(1.0) for toy in model))
    for toy in model[1:]:
        optimizer.halt_at = toy.w
        with pytest.raises(OOM):
            gate.step()
    assert [toy.w.grad.item() for toy in model] == [1, 1, 1]
    gate.step()
    assert [toy.w.item() for toy in model] == [-1, -1, -1]


def test_a_parameter_in_two_optimizers_is_stepped_by_the_second_after_the_first_failed():
    model = pair()
    first = Halting(model.parameters())
    gate = Gate(model, [first, Halting([model[0].w])])
    gate.backward(model[0](1.0) + model[1](1.0))
    first.halt_at = model[1].w
    with pytest.raises(OOM):
        gate.step()
    gate.step()
    assert [toy.w.item() for toy in model] == [-2, -1]


def test_an_optimizer_that_counts_in_its_groups_cannot_go_on_from_the_middle():
    model = pair()
    optimizer = Halting(model.parameters(), counts=True)
    gate = Gate(model, optimizer)
    gate.backward(model[0](1.0) + model[1](1.0))
    optimizer.halt_at = model[1].w
    with pytest.raises(OOM):
        gate.step()
    with pytest.raises(RuntimeError, match="neither finished nor taken back"):
        gate.step()


def test_closing_takes_back_an_update_that_failed_before_any_write():
    toy = Toy()
    optimizer = Halting(toy.parameters())
    gate = Gate(toy, optimizer)
    gate.backward(toy(1.0))
    optimizer.halt_at = toy.w
    with pytest.raises(OOM):
        gate.step()
    with pytest.warns(UserWarning, match="dropped 1 micro-batches"):
        gate.close()
    assert (gate.report, gate.state_dict()["clip"]["step"], toy.w.grad) == (None, 0, None)


def test_a_held_window_whose_step_is_tried_again_counts_its_batches_once():
    toy = Toy()
    optimizer = Halting(toy.parameters())
    gate = Gate(toy, optimizer)
    optimizer.halt_at = toy.w
    with pytest.raises(OOM):
        gate.update([1.0, 3.0], toy)
    gate.step()
    assert (gate.batches, toy.w.item()) == (2, -2)


def test_an_optimizer_needs_only_groups_and_a_step():
    class Plain:
        noise_multiplier = 0.0  # which alone does not make it Opacus'

        def __init__(self, parameter):
            self.param_groups = [{"params": [parameter]}]

        def step(self):
            toy.w.data -= toy.w.grad

    toy = Toy()
    Gate(toy, Plain(toy.w)).update([2.0], toy)
    assert toy.w.item() == -2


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


def test_a_skip_that_has_raised_needs_no_collector_to_free_its_gradients():
    rig = Rig(on_nonfinite="raise")
    gc.disable()
    try:
        with pytest.raises(NonFiniteGradientError):
            rig.feed(math.nan)
        gradient = weakref.ref(rig.toy.w.grad)
        rig.feed(1.0)
        assert gradient() is None
    finally:
        gc.enable()


def test_a_limit_of_no_skips_raises_at_the_first_and_a_negative_one_is_refused():
    with pytest.raises(TooManySkipsError):
        Rig(max_consecutive_skips=0).feed(math.nan)
    with pytest.raises(ValueError, match="max_consecutive_skips"):
        Rig(max_consecutive_skips=-1)


@pytest.mark.parametrize("held", [False, True])
def test_ctrl_c_in_a_pass_waits_and_the_handler_is_then_the_programs_again(held):
    def handler(*_):
        seen.append((rig.gate.batches, rig.gate.updates))

    rig, seen = Rig(), []
    rig.toy.w.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, handler)
    try:
        rig.gate.update([1.0], rig.toy) if held else rig.feed(1.0)
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert seen == [(1, int(held))]


def test_flush_finishes_an_update_whose_checks_had_raised():
    rig = Rig(scaler=torch.amp.GradScaler("cpu", init_scale=2.0))
    rig.toy.half()
    rig.gate.backward(rig.toy(3.0))
    with pytest.raises(ValueError, match="float16 parameters"):
        rig.gate.step()
    rig.toy.float()
    rig.gate.flush()
    assert rig.toy.w.item() == -3
