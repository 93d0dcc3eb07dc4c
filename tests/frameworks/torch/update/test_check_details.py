"""Where the gate's checks draw their lines. Any warning that a test does not expect fails it."""

import math
from contextlib import nullcontext

import pytest
import torch
from support.toy import Rig, Toy

from gradgate.torch import Gate


def warns(expected, match):
    return pytest.warns(UserWarning, match=match) if expected else nullcontext()


def toys(count, **options):
    model = torch.nn.ModuleList(Toy() for _ in range(count))
    return model, Gate(model, torch.optim.SGD(model.parameters(), lr=1), **options)


@pytest.mark.parametrize(
    ("scale", "size", "warned"),
    [(1.0, 0.9, True), (2.0, 0.9, False), (0.25, 0.9, True), (0.25, 1.1, False)],
)
def test_a_low_scale_is_judged_by_the_scaled_root_mean_square(scale, size, warned):
    rig = Rig(16, scaler=torch.amp.GradScaler("cpu", init_scale=scale))
    with warns(warned, "loss scale has fallen"):
        rig.feed([size * torch.finfo(torch.float16).smallest_normal / scale] * 16)


def test_a_model_that_is_cast_to_float16_under_a_scaler_is_refused_before_its_update():
    rig = Rig(scaler=torch.amp.GradScaler("cpu", init_scale=2.0))
    rig.toy.half()
    with pytest.raises(ValueError, match="float16 parameters"):
        rig.feed(1.0)
    assert rig.toy.w.item() == 0


def test_gradients_that_are_unscaled_in_mid_window_are_refused_at_the_next_batch():
    scaler = torch.amp.GradScaler("cpu")
    rig = Rig(scaler=scaler, accumulate=3)
    rig.feed(1.0)
    scaler.unscale_(rig.optimizer)
    with pytest.raises(RuntimeError, match="unscale them twice"):
        rig.gate.backward(rig.toy(1.0))


@pytest.mark.parametrize(("window", "warned"), [(0, True), (1, False), (63, False), (64, True)])
def test_a_write_through_data_is_looked_for_in_every_64th_window(window, warned):
    rig = Rig()
    rig.epoch([1.0] * window)
    rig.gate.backward(rig.toy(1.0))
    rig.toy.w.grad.data.mul_(2)
    with warns(warned, r"through \.data"):
        rig.gate.step()


def test_the_sampled_tensors_take_turns():
    model, gate = toys(17)
    for window in range(65):
        gate.backward(sum(toy(1.0) for toy in model))
        model[1].w.grad.data.mul_(2)
        with warns(window == 64, r"through \.data"):
            gate.step()


@pytest.mark.parametrize(
    ("count", "written", "warned"),
    [(1, 1, True), (2, 1, False), (3, 2, True), (6, 3, False), (6, 4, True)],
)
def test_a_few_weights_may_be_written_in_mid_window_but_not_most(count, written, warned):
    model, gate = toys(count)
    gate.backward(sum(toy(1.0) for toy in model))
    for toy in model[:written]:
        toy.w.detach().add_(1)
    with warns(warned, "weights changed"):
        gate.step()


@pytest.mark.parametrize("bad", ["a", "b", "c"])
def test_any_of_several_losses_marks_its_batch_as_bad_for_the_buffers(bad):
    def losses_of(_):
        toy.peak.fill_(math.inf)
        return {key: toy(1.0) + (math.inf if key == bad else 0) for key in "abc"}

    toy = Toy()
    toy.register_buffer("peak", torch.ones(1))
    Gate(toy, torch.optim.SGD(toy.parameters())).update([0], losses_of)
    assert toy.peak.item() == 1
