"""Parameters that do not train are named."""

import copy

import pytest
import torch
from support.gates import sgd, the_one_warning
from support.toy import Toy, batches, loss_of, network

from gradgate.torch import Gate, optim


def train_on(gate, model, count, dtype=torch.float32):
    for batch in batches([4] * count, dtype):
        gate.backward(loss_of(model, batch).float())
        gate.step()


@pytest.mark.parametrize("updates_before", [None, 0, 70])
def test_a_head_that_was_replaced_is_named(updates_before):
    model = network()
    optimizer, head = sgd(model, 0.01), torch.nn.Linear(8, 3)
    if updates_before is None:
        model[2] = head
    gate = Gate(model, optimizer)
    train_on(gate, model, updates_before or 0)
    model[2] = head
    message = the_one_warning(
        lambda: train_on(gate, model, 64 if updates_before else 1), "holds '2.weight', '2.bias'"
    )
    assert "holds 2 that the model does not" in message


def test_frozen_and_unused_parameters_and_a_copy_for_an_average_get_no_warning():
    model = torch.nn.ModuleDict({"net": network(), "unused": Toy()})
    model["average"] = copy.deepcopy(model["net"])
    model["net"][0].requires_grad_(False)
    train_on(Gate(model, sgd(model["net"][2], 0.01)), model["net"], 3)


def ones(dtype, kind=torch.optim.AdamW, rate=1e-4, **options):
    model = torch.nn.ModuleDict({"norm": Toy(100, dtype), "small": Toy(100, dtype)})
    torch.nn.init.ones_(model["norm"].w)
    return model, kind(model.parameters(), lr=rate, **options)


def push(gate, model, updates=100, gradient=1.0):
    for _ in range(updates):
        gate.backward((model["norm"](gradient) + model["small"](gradient)).float())
        gate.step()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim.AdamW])
def test_updates_that_are_rounded_away_get_one_warning(kind):
    model, optimizer = ones(torch.bfloat16, kind)
    gate = Gate(model, optimizer)
    assert "kahan=True" in the_one_warning(lambda: push(gate, model), "updates of 'norm.w' are")


@pytest.mark.parametrize(
    "case", ["kahan", "float32", "large rate", "no rate", "no gradient", "warm-up"]
)
def test_sixteen_bit_weights_that_are_right_get_none(case):
    options = {
        "kahan": {"kind": optim.AdamW, "kahan": True, "rate": 1e-6},
        "large rate": {"rate": 0.02},
        "no rate": {"rate": 0.0},
        "warm-up": {"rate": 0.05},
    }.get(case, {})
    model, optimizer = ones(torch.float32 if case == "float32" else torch.bfloat16, **options)
    warm_up = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: n / 5000 if "warm" in case else 1
    )
    push(Gate(model, optimizer, scheduler=warm_up), model, gradient=float(case != "no gradient"))
