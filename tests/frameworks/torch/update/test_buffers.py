"""A bad batch leaves no NaN in the model's buffers."""

import copy
import math

import pytest
import torch
from support.reference import close
from support.toy import Toy

from gradgate import NonFiniteGradientError
from gradgate.torch import Gate
from gradgate.torch._guards import buffers

GOOD = torch.tensor([[1.0, 0.0], [3.0, 4.0]])


@pytest.mark.parametrize("bad", ["a", "b", "c"])
def test_any_of_several_losses_marks_its_batch_as_bad_for_the_buffers(bad):
    def losses_of(_):
        toy.peak.fill_(math.inf)
        return {key: toy(1.0) + (math.inf if key == bad else 0) for key in "abc"}

    toy = Toy()
    toy.register_buffer("peak", torch.ones(1))
    Gate(toy, torch.optim.SGD(toy.parameters())).update([0], losses_of)
    assert toy.peak.item() == 1


def test_train_renews_the_copies_of_the_buffers():
    def loss_of(value):
        toy.mean.add_(value)
        return toy(value)

    toy = Toy()
    toy.register_buffer("mean", torch.zeros(1))
    gate = Gate(toy, torch.optim.SGD(toy.parameters()))
    toy.mean.fill_(5)
    list(gate.train([math.nan], loss_of))
    assert toy.mean.item() == 5


def bad(value=math.nan):
    return torch.tensor([[value, 5.0], [3.0, 9.0]])


def start(model=None, **options):
    model = model or torch.nn.BatchNorm1d(2)
    return model, Gate(model, torch.optim.SGD(model.parameters(), lr=0), **options)


def feed(gate, model, *inputs, **options):
    for batch in inputs:
        gate.backward(model(batch).square().mean(), **options)
        gate.step()


@pytest.mark.parametrize("accumulate", [1, 2, 4])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("position", [0, 1, 3])
def test_batch_norm_is_as_if_it_had_not_seen_the_batch(
    caplog, accumulate, value, momentum, position
):
    model, gate = start(torch.nn.BatchNorm1d(2, momentum=momentum), accumulate=accumulate)
    reference, inputs = copy.deepcopy(model), [GOOD] * 3
    inputs.insert(position, bad(value))
    feed(gate, model, *inputs)
    kept = 4 - accumulate if gate.skips else 3  # a skip takes back its whole window
    for _ in range(kept):
        reference(GOOD)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert model.running_mean[0].item() == close(
        2 * (1 - 0.9**kept) if momentum else 2 * bool(kept)
    )
    assert "'running_var'. They have their last good values back" in caplog.text


def test_off_the_cpu_the_buffers_go_back_to_the_last_update(monkeypatch):
    monkeypatch.setattr(
        buffers.BufferGuard, "is_on_cpu", property(lambda _: False, lambda *_: 0), False
    )
    model, gate = start(accumulate=2)
    feed(gate, model, GOOD, GOOD, GOOD, bad(), GOOD, GOOD)
    assert model.running_mean[0].item() == close(2 * (1 - 0.9**4))


def test_a_batch_of_weight_zero_or_one_that_is_passed_over_or_that_raises():
    model, gate = start(on_nonfinite="raise")
    feed(gate, model, GOOD, weight=1)
    feed(gate, model, bad(), weight=0)
    with pytest.raises(NonFiniteGradientError):
        feed(gate, model, bad(), weight=1)
    for batch in gate.epoch([bad()]):
        model(batch)
    assert model.running_mean.tolist() == close([0.2, 0.2])


@pytest.mark.parametrize("then", ["epoch", "load"])
def test_a_model_that_is_loaded_after_the_gate_was_made_goes_back_to_what_was_loaded(then):
    model, gate = start()
    model.load_state_dict({**model.state_dict(), "running_mean": torch.full((2,), 7.0)})
    if then == "load":
        gate.load_state_dict(gate.state_dict())
    for batch in gate.epoch([bad()]) if then == "epoch" else [bad()]:
        feed(gate, model, batch)
    assert model.running_mean.tolist() == [7, 7]


class Averaging(torch.nn.Linear):
    """Keeps an average of its inputs in the ways that models do, beside a mask."""

    def __init__(self, way, size=2):
        super().__init__(2, 1)
        self.way, self.size = way, size
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("least", torch.tensor(math.inf))
        if way != "late":
            self.register_buffer("average", torch.zeros(size))

    def forward(self, inputs):
        if not hasattr(self, "average"):
            self.register_buffer("average", torch.zeros(self.size))
        if self.way == "replaced":
            self.average = self.average + inputs.mean()
        else:
            (self.average.data if self.way == ".data" else self.average).add_(inputs.mean())
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("way", "size"),
    [*((way, 2) for way in ("in place", ".data", "replaced", "late")), ("in place", 2**21)],
)
def test_a_models_own_buffers(way, size):
    model, gate = start(Averaging(way, size))
    feed(gate, model, GOOD, bad(), GOOD, bad(math.inf))
    assert model.average.unique().tolist() == [4]
    assert model.mask.tolist() == [0, -math.inf]


@pytest.mark.parametrize("in_an_epoch", [False, True])
def test_an_observer_that_starts_at_inf_gets_it_back(in_an_epoch):
    def observe(module, inputs):
        module.least.copy_(inputs[0].min().minimum(module.least))

    model, gate = start(Averaging("in place"))
    model.register_forward_pre_hook(observe)
    for batch in (gate.epoch if in_an_epoch else iter)([bad(), GOOD]):
        feed(gate, model, batch)
    assert model.least.item() == 0


def test_a_buffer_that_is_reset_to_inf_on_purpose_is_left_alone(caplog):
    model, gate = start(Averaging("in place"))
    model.least.fill_(1)
    feed(gate, model, GOOD)
    model.least.fill_(math.inf)
    feed(gate, model, GOOD)
    assert (model.least.item(), caplog.text) == (math.inf, "")
    feed(gate, model, bad())
    assert model.least.item() == math.inf


@pytest.mark.parametrize("why", ["too large", "spoiled from the start"])
def test_a_buffer_that_cannot_be_restored_is_named_once(why):
    model = Averaging(".data", 2**21 if why == "too large" else 2)
    if why != "too large":
        model.average.fill_(math.nan)
    model, gate = start(model)
    with pytest.warns(UserWarning, match="'average' hold NaN") as caught:
        feed(gate, model, GOOD, bad(), bad())
    assert len(caught) == 1


def test_restoring_does_not_spoil_a_graph_that_is_yet_to_be_used():
    model, gate = start(accumulate=2)
    later = model(GOOD).square().mean()
    feed(gate, model, bad())
    gate.backward(later)
    assert gate.step().skipped
