"""Parameters that do not train are named."""

import copy

import pytest
import torch
from support.gates import sgd, the_one_warning
from support.toy import Toy, batches, loss_of, network

from gradgate.torch import Gate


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
