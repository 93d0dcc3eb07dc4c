"""With no gate, an optimizer that keeps skipping warns and then raises, with no wait."""

import math
from logging import getLogger
from logging.handlers import BufferingHandler

import pytest
import torch
from support import simulated

from gradgate import TooManySkipsError
from gradgate.torch import Gate, optim

sim = simulated.fixture()


def made(kind="AdamW", device="cpu"):
    weight = torch.nn.Parameter(torch.ones(2).to(device))
    return weight, getattr(optim, kind)([("weight", weight)], lr=0.1)


def steps_until_error(weight, step, gradients):
    for count, gradient in enumerate(gradients, 1):
        weight.grad = torch.full_like(weight, gradient)
        try:
            step()
        except TooManySkipsError:
            return count
    return None


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Lamb"])
def test_nan_in_every_step(kind, caplog):
    weight, optimizer = made(kind)
    assert steps_until_error(weight, optimizer.step, [math.nan] * 500) == 101
    (message,) = caplog.messages
    assert "'weight' held NaN" in message
    assert weight.tolist() == [1, 1]


def test_a_good_step_or_a_loaded_state_starts_the_count_again(caplog):
    weight, optimizer = made()
    assert steps_until_error(weight, optimizer.step, [1.0] * 3) is None
    assert not caplog.messages
    bad = [math.nan] * 100
    assert steps_until_error(weight, optimizer.step, [*bad, 1.0, *bad]) is None
    optimizer.load_state_dict(optimizer.state_dict())
    assert steps_until_error(weight, optimizer.step, bad * 2) == 101


def scaled_step(weight, optimizer, scaler, gradient):
    optimizer.zero_grad()
    scaler.scale((weight.half() * gradient).float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    return optimizer.report.skipped


def test_a_scalers_overflows_are_routine_until_they_do_not_end(caplog):
    weight, optimizer = made()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32, growth_interval=2)
    assert 30 < sum(scaled_step(weight, optimizer, scaler, 1.0) for _ in range(80)) < 60
    assert not caplog.messages
    with pytest.raises(TooManySkipsError, match="101 steps in a row"):
        [scaled_step(weight, optimizer, scaler, math.nan) for _ in range(500)]
    assert len(caplog.messages) == 1
    scaled_step(weight, optimizer, torch.amp.GradScaler("cpu", init_scale=4.0), 1.0)
    assert optimizer.report.norm == pytest.approx(2**0.5)


def test_under_a_gate_its_limit_holds():
    weight, optimizer = made()
    gate = Gate(torch.nn.ParameterList([weight]), optimizer, max_consecutive_skips=None)
    for _ in range(120):
        gate.backward(weight.sum() * math.nan)
        gate.step()
    assert gate.skips == 120


def _on_a_device(rank, gradients, lag):
    """The device completes its copies only in every ``lag``-th step."""
    weight, optimizer = made(device=simulated.DEVICE)
    said, steps = BufferingHandler(99), iter(range(len(gradients)))

    def step():
        if next(steps) % lag == 0:
            while copies:
                copies.pop(0)()
        optimizer.step()

    getLogger("gradgate").addHandler(said)
    with simulated.late_copies() as copies, simulated.waits() as found:
        count = steps_until_error(weight, step, gradients)
    getLogger("gradgate").removeHandler(said)
    return count, len(said.buffer), found


@pytest.mark.parametrize(
    ("gradients", "lag", "expected"),
    [
        ([math.nan] * 500, 1, (128, 1, [])),
        ([math.nan] * 500, 70, (144, 1, [])),
        ([1.0] * 150, 70, (None, 0, [])),
        (([math.nan] * 100 + [1.0]) * 2, 1, (None, 1, [])),
    ],
    ids=["nan", "far-behind", "healthy", "a-hundred-in-a-row"],
)
def test_on_a_device_the_flags_are_read_late(sim, gradients, lag, expected):
    assert sim.run(_on_a_device, gradients, lag) == [expected]
