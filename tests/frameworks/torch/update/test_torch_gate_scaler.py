"""Mixed precision, with a real GradScaler and autocast."""

import math

import pytest
import torch
from support.reference import close
from support.toy import Rig, batches, loss_of, network

from gradgate import NonFiniteGradientError, TooManySkipsError
from gradgate.torch import Gate

pytestmark = pytest.mark.usefixtures("path")


def scaler(scale=1024.0, **options):
    return torch.amp.GradScaler("cpu", init_scale=scale, **options)


@pytest.mark.parametrize(("true", "used"), [([3.0, 4.0], [0.6, 0.8]), ([0.3, 0.4], [0.3, 0.4])])
def test_a_fused_optimizer_uses_the_clipped_true_gradient(true, used):
    rig = Rig(2, optimizer=lambda p: torch.optim.Adam(p, fused=True), clip=1.0, scaler=scaler())
    report = rig.feed(true)
    assert (report.norm, report.loss_scale) == close((math.hypot(*true), 1024))
    assert rig.used == [close(used)]
    assert (rig.optimizer.state[rig.toy.w]["exp_avg"] * 10).tolist() == close(used)


def test_an_overflow_holds_the_scheduler():
    rig = Rig(scaler=scaler())
    assert [report.loss_scale for report in rig.epoch([1e37, 1.0, 1.0])] == [1024, 512, 512]
    assert (rig.used, rig.scheduler.last_epoch) == ([[1], [1]], 2)


def test_a_routine_overflow_is_a_skip_even_under_raise_and_a_nan_loss_is_not():
    rig = Rig(scaler=scaler(), on_nonfinite="raise")
    assert rig.feed(1e37).reason == "nonfinite"
    with pytest.raises(NonFiniteGradientError):
        rig.feed(math.nan)


@pytest.mark.parametrize("fused", [False, True])
def test_the_scale_moves_as_in_pytorchs_recipe(fused):
    def start():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, fused=fused)
        return model, optimizer, scaler(2.0**19, growth_interval=3), []

    def loss(model, batch):
        with torch.autocast("cpu", torch.float16):
            return loss_of(model, batch)

    data = batches([4] * 96)
    theirs, optimizer, their_scaler, their_scales = start()
    for index, batch in enumerate(data):
        their_scaler.scale(loss(theirs, batch) / 4).backward()
        if index % 4 == 3:
            their_scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1e3)
            their_scaler.step(optimizer)
            their_scaler.update()
            optimizer.zero_grad()
            their_scales.append(their_scaler.get_scale())

    ours, optimizer, our_scaler, our_scales = start()
    gate = Gate(ours, optimizer, clip=1e3, accumulate=4, scaler=our_scaler)
    for batch in data:
        gate.backward(loss(ours, batch), weight=4096)
        if gate.step():
            our_scales.append(our_scaler.get_scale())
    assert our_scales == their_scales
    assert {b / a for a, b in zip(our_scales, our_scales[1:], strict=False)} == {0.5, 1, 2}  # noqa: RUF007
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [0.0, 1e-44, 1e-39])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_a_collapsed_scale_never_lets_inf_reach_the_weights(scale, clip):
    rig = Rig(scaler=scaler(scale), clip=clip, max_consecutive_skips=2)
    with pytest.raises(TooManySkipsError, match="loss scale"):
        rig.epoch([1.0] * 3)
    assert rig.toy.w.item() == 0


@pytest.mark.parametrize(("clip", "used"), [(None, []), (1.0, [close([1])])])
def test_a_gradient_that_overflows_only_when_unscaled(clip, used):
    rig = Rig(scaler=scaler(2.0**-20), clip=clip)
    rig.gate.backward(rig.toy(1e38) * 1000)
    rig.gate.step()
    assert rig.used == used


def test_an_empty_window_leaves_the_scale_alone():
    own = scaler(growth_interval=1)
    Rig(scaler=own).feed(1.0, weight=0)
    assert own.get_scale() == 1024


def test_a_scale_that_changes_in_mid_window_does_no_harm():
    shared = scaler(growth_interval=1)
    slow, quick = Rig(scaler=shared, accumulate=2), Rig(scaler=shared)
    for _ in range(2):
        slow.feed(3.0)
        quick.feed(5.0)
    assert (slow.used, quick.used) == ([[3]], [[5], [5]])


def test_float16_parameters_work_without_a_scaler_and_are_refused_with_one():
    with pytest.raises(ValueError, match=r"'w': float16 .* use torch\.autocast"):
        Rig(dtype=torch.float16, scaler=scaler())
    rig = Rig(4, torch.float16, clip=1.0, scaler=scaler(enabled=False))
    assert rig.feed([60000.0] * 4).loss_scale is None
    assert rig.used == [[0.5] * 4]
