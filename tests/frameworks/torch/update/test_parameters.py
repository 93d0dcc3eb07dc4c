"""Which parameters a gate updates, also when they join or freeze in mid-run."""

import pytest
import torch
from support.gates import sgd
from support.reference import close
from support.toy import Rig, Toy, stored

from gradgate import GlobalNorm
from gradgate.torch import Gate


@pytest.mark.parametrize("joins", ["before backward", "before step"])
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_parameter_from_outside_the_model_joins_without_its_old_sums(joins, dtype):
    rig, outside = Rig(accumulate=2, accumulate_dtype=dtype), Toy()
    for batch in range(8):
        if batch == 5 and joins == "before backward":
            rig.optimizer.param_groups[0]["params"].append(outside.w)
        rig.gate.backward(rig.toy(1.0) + outside(1.0))
        if batch == 5 and joins == "before step":
            rig.optimizer.param_groups[0]["params"].append(outside.w)
        rig.gate.step()
    assert (rig.toy.w.item(), outside.w.item()) == (-4, -1)


def test_several_optimizers_share_one_norm():
    model = torch.nn.ModuleDict({"a": Toy(), "b": Toy()})
    gate = Gate(model, [sgd(model["a"]), sgd(model["b"])], clip=1.0)
    gate.backward(model["a"](3.0) + model["b"](4.0))
    assert gate.step().tensor_norms == {"a.w": 3, "b.w": 4}
    assert [p.item() for p in model.parameters()] == close([-0.6, -0.8])


@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_the_parameters_are_the_optimizers():
    model, loose = torch.nn.ModuleDict({"a": Toy(), "b": Toy()}), Toy()
    optimizer = torch.optim.SGD([model["a"].w, loose.w], lr=1)
    gate = Gate(model, optimizer, clip=GlobalNorm(1, exclude="b.*"))
    gate.backward(model["a"](3.0) + model["b"](100.0) + loose(4.0))
    assert gate.step().tensor_norms == {"a.w": 3, "1": 4}


@pytest.mark.parametrize(("joins_at", "moved"), [(2, -2), (3, -1)])
@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_parameters_frozen_and_added_in_mid_run(joins_at, moved):
    model = torch.nn.ModuleDict({"a": Toy(), "b": Toy()})
    optimizer = sgd(model["a"])
    gate = Gate(model, optimizer, accumulate=2)
    for batch in range(6):
        if batch == joins_at:  # it has been gathering gradients that nothing cleared
            optimizer.add_param_group({"params": [model["b"].w]})
        model["a"].requires_grad_(batch < 4)
        gate.backward(model["a"](1.0) + model["b"](1.0))
        gate.step()
    assert [p.item() for p in model.parameters()] == [-2, moved]


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("joins_at", "weights", "moved"),
    [(1, (1, 1, 1), -1), (1, (1, 1, 1000), -1), (2, (1, 1000, 1), 0), (4, (1,) * 6, 0)],
)
@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_a_parameter_that_joins_in_mid_window_gets_the_mean_or_nothing(
    joins_at, weights, moved, resumed
):
    model = torch.nn.ModuleDict({"a": Toy(), "b": Toy()})
    optimizer = sgd(model["a"])
    gate = Gate(model, optimizer, accumulate=3)
    for batch, weight in enumerate(weights):
        if batch == joins_at:
            optimizer.add_param_group({"params": [model["b"].w]})
        gate.backward(model["a"](1.0) + model["b"](1.0), weight=weight)
        gate.step()
        if resumed and batch == joins_at:
            state, gate = gate.state_dict(), Gate(model, optimizer, accumulate=3)
            gate.load_state_dict(state)
    assert [p.item() for p in model.parameters()] == close([-len(weights) / 3, moved])


@pytest.mark.parametrize("when", ["backward", "flush", "state_dict"])
def test_a_parameter_from_outside_the_model_that_joins_with_no_gradient(when):
    toy, extra = Toy(), Toy()
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    gate = Gate(toy, optimizer, accumulate=3)
    gate.backward(toy(1.0))
    gate.step()
    optimizer.add_param_group({"params": [extra.w]})
    if when == "state_dict":
        assert len(gate.state_dict()["parameters"]) == 2
    if when != "flush":
        gate.backward(toy(1.0) + extra(4.0))
        gate.step()
    gate.flush()
    assert (toy.w.item(), extra.w.item()) == (-1, 0 if when == "flush" else -2)


def test_the_old_sums_of_a_parameter_that_has_just_joined_are_not_saved():
    toy, extra = Toy(), Toy()
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    gate = Gate(toy, optimizer, accumulate=2)
    extra(100.0).backward()
    gate.backward(toy(1.0))
    gate.step()
    optimizer.add_param_group({"params": [extra.w]})
    state = stored(gate.state_dict())
    gate = Gate(toy, optimizer, accumulate=2)
    gate.load_state_dict(state)
    gate.flush()
    assert (toy.w.item(), extra.w.item()) == (-1, 0)


def test_a_state_loads_after_its_group_was_added_to_the_new_gates_optimizer():
    model = torch.nn.ModuleList([Toy(), Toy()])
    whole = Gate(model, torch.optim.SGD(model.parameters(), lr=1), accumulate=2)
    whole.backward(model[0](1.0) + model[1](2.0))
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1)
    gate = Gate(model, optimizer, accumulate=2)
    optimizer.add_param_group({"params": [model[1].w]})
    gate.load_state_dict(whole.state_dict())
    gate.flush()
    assert [toy.w.item() for toy in model] == [-1, -2]
