"""A gate drives a loss scaler as PyTorch's recipe does."""

import math

import pytest
import torch
from support.gates import in_float16, warns
from support.reference import close
from support.toy import Rig, batches, loss_of, network

from gradgate import (
    NonFiniteGradientError,
    SkipSpikes,
    TooManySkipsError,
)
from gradgate.torch import Gate

pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_that_the_scaler_has_unscaled_are_refused(accumulate):
    scaler = torch.amp.GradScaler("cpu")
    rig = Rig(scaler=scaler, accumulate=accumulate)
    rig.gate.backward(rig.toy(1.0))
    scaler.unscale_(rig.optimizer)
    with pytest.raises(RuntimeError, match=r"twice\. Remove scaler\.unscale_"):
        rig.gate.step() or rig.feed(1.0)
    assert rig.toy.w.item() == 0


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


def test_a_spike_under_a_scaler_keeps_the_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    rig = Rig(clip=SkipSpikes(warmup=4), scaler=scaler)
    assert rig.epoch([1.0, 1.1, 0.9, 1.0, 1.0, 500.0])[-1].reason == "spike"
    assert scaler.get_scale() == 8


def test_bad_data_does_not_drive_the_scale_down():
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=100)
    rig = Rig(scaler=scaler)
    reports = [in_float16(rig, math.nan if i % 10 == 9 else 0.5) for i in range(300)]
    assert {report.norm for report in reports if not report.skipped} == {0.5}
    assert (rig.gate.skips, scaler.get_scale()) == (30, 4096)


def test_a_scale_so_low_that_gradients_vanish_is_reported_once():
    rig = Rig(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**-4))
    in_float16(rig, 0.5)
    with pytest.warns(UserWarning, match=r"fallen to 0.0625, so low") as caught:
        assert [in_float16(rig, 1e-7).norm for _ in range(2)] == [0, 0]
    assert len(caught) == 1
    assert in_float16(Rig(scaler=torch.amp.GradScaler("cpu", init_scale=8.0)), 0.0).norm == 0
