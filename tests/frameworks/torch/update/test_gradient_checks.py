"""Anything but the gate that changes a gradient gets one warning, and a right program none."""

import math
import warnings
from itertools import product

import pytest
import torch
from support import ranks
from support.gates import sgd, the_one_warning, warns
from support.parallel import DOUBLE, WRAPS, after_large_batches, data_of, weights_of
from support.reference import close
from support.toy import Rig, Toy, batches, loss_of, network
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gradgate
from gradgate.torch import Gate

EDITS = {
    "clip": lambda p: torch.nn.utils.clip_grad_norm_(p, 0.01),
    "foreach clip": lambda p: torch.nn.utils.clip_grad_norm_(p, 0.01, foreach=True),
    "our clip": lambda p: gradgate.torch.clip_grad_norm_(p, 0.01),
    "replaced": lambda p: setattr(p, "grad", p.grad * 2),
    "cleared": lambda p: setattr(p, "grad", None),
    "another loss": lambda p: p.sum().backward(),
    "through .data": lambda p: p.grad.data.clamp_(-1e-3, 1e-3),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("accumulate", "at"), [(1, 0), (3, 0), (3, 2)])
def test_a_change_to_any_gradient_gets_one_warning(edit, accumulate, at):
    model = network()
    gate = Gate(model, sgd(model, 0.01), accumulate=accumulate)

    def loop():
        for index, batch in enumerate(batches([2] * 3 * accumulate)):
            gate.backward(loss_of(model, batch))
            if index % accumulate == at:
                EDITS[edit](model[0].bias)
            gate.step()

    message = the_one_warning(loop, ".data" if edit == "through .data" else "of '0.bias'.")
    assert ("between backward() and step()" in message) == (
        at == accumulate - 1 and "data" not in edit
    )
    assert gate.updates == 3


def test_a_deliberate_mask_keeps_working():
    rig = Rig(2, clip=1.0)

    def loop():
        for _ in range(3):
            rig.gate.backward(rig.toy([3.0, 4.0]))
            rig.toy.w.grad.mul_(torch.tensor([1.0, 0.0]))
            rig.gate.step()

    the_one_warning(loop, "If it is a mask")
    assert rig.toy.w.tolist() == close([-3, 0])


@pytest.mark.parametrize("windows_before", [0, 3])
def test_a_backward_pass_before_a_window_opens_gets_a_warning(windows_before):
    rig = Rig()
    rig.epoch([1.0] * windows_before)
    rig.toy(5.0).backward()
    the_one_warning(lambda: rig.feed(2.0), "left gradients on 'w', which are discarded")
    assert rig.used[-1] == [2]


def test_gradients_from_before_the_gate_or_left_for_a_post_mortem_get_none():
    toy = Toy()
    toy(5.0).backward()
    gate = Gate(toy, sgd(toy), on_nonfinite="raise")
    gate.backward(toy(math.nan))
    with pytest.raises(gradgate.NonFiniteGradientError):
        gate.step()
    gate.backward(toy(2.0))
    gate.step()
    assert toy.w.item() == -2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_gates_with_open_windows_on_one_parameter_get_a_warning(accumulate):
    toy = Toy()
    first, second = (Gate(toy, sgd(toy), accumulate=accumulate) for _ in range(2))
    first.backward(toy(1.0))
    second.backward(toy(1.0))
    with pytest.warns(UserWarning, match="'w'. Another gate has run"):
        first.step() or first.backward(toy(1.0))


def test_two_gates_that_take_turns_on_a_shared_trunk_get_none():
    toy = Toy()
    gates = [Gate(toy, sgd(toy)) for _ in range(2)]
    for gate in gates * 2:
        gate.backward(toy(1.0))
        gate.step()
    assert toy.w.item() == -4


@pytest.mark.parametrize("critic_has_gate", [False, True])
def test_a_gans_other_player_sets_off_nothing(critic_has_gate):
    both = torch.nn.ModuleDict({"generator": torch.nn.Linear(2, 6), "critic": network()})
    generator, critic = both.values()
    generator_gate, critic_optimizer = Gate(both, sgd(generator, 0.01)), sgd(critic, 0.01)
    critic_gate = Gate(both, critic_optimizer) if critic_has_gate else None
    for _ in range(5):
        fake = generator(torch.randn(4, 2))
        if critic_gate:
            critic_gate.backward(critic(fake.detach()).mean())
            critic_gate.step()
        else:
            critic_optimizer.zero_grad()
            critic(fake.detach()).mean().backward()
            critic_optimizer.step()
        generator_gate.backward(-critic(fake).mean())
        generator_gate.step()
    assert generator_gate.updates == 5


@pytest.mark.parametrize("is_divided", [False, True])
def test_a_gradient_that_is_a_wrapper_subclass(is_divided):
    from torch.testing._internal.two_tensor import TwoTensor

    def twice(*values):
        return TwoTensor(torch.tensor(values), torch.tensor(values))

    model = torch.nn.ParameterList([torch.nn.Parameter(twice(0.0, 0.0))])
    gate = Gate(model, sgd(model), clip=1.0, accumulate=2)
    for _ in range(2):
        total = (model[0] * twice(3.0, 4.0)).sum()
        gate.backward(total / twice(1.0)[0] if is_divided else total)
        report = gate.step()
    assert (report.norm, model[0].a.tolist()) == (close(5), close([-0.6, -0.8]))


@pytest.mark.parametrize(("window", "warned"), [(0, True), (1, False), (63, False), (64, True)])
def test_a_write_through_data_is_looked_for_in_every_64th_window(window, warned):
    rig = Rig()
    rig.epoch([1.0] * window)
    rig.gate.backward(rig.toy(1.0))
    rig.toy.w.grad.data.mul_(2)
    with warns(warned, r"through \.data"):
        rig.gate.step()


def toys(count, **options):
    model = torch.nn.ModuleList(Toy() for _ in range(count))
    return model, Gate(model, torch.optim.SGD(model.parameters(), lr=1), **options)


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


@pytest.mark.parametrize("then", ["backward", "flush"])
def test_gradients_that_are_zeroed_in_place_make_no_update(then):
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    rig.optimizer.zero_grad(set_to_none=False)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"set to 0 .* Remove zero_grad"):
            rig.feed(1.0) if then == "backward" else rig.gate.flush()
    assert rig.toy.w.item() == 0


def test_zeroing_in_place_between_two_windows_is_harmless():
    rig = Rig()
    for gradient in (1.0, 2.0):
        rig.optimizer.zero_grad(set_to_none=False)
        rig.feed(gradient)
    assert rig.toy.w.item() == -3


def test_a_pass_that_was_added_before_a_zero_grad_gets_its_own_warning():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    rig.toy(1.0).backward()
    rig.optimizer.zero_grad()
    with pytest.warns(UserWarning, match="changed between") as caught:
        rig.feed(1.0)
    assert "will not be their mean" in str(caught[-1].message)


def test_another_backward_pass_into_an_open_window_warns():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    rig.toy(1.0).backward()
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        rig.feed(1.0)


@pytest.mark.parametrize("then", ["backward", "flush"])
def test_a_clip_left_between_backward_and_step_warns(then):
    rig = Rig(accumulate=2)
    rig.gate.backward(rig.toy(5.0))
    torch.nn.utils.clip_grad_norm_(rig.toy.parameters(), 1)
    rig.gate.step()
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        rig.feed(1.0) if then == "backward" else rig.gate.flush()


def test_another_loss_that_reaches_only_the_last_parameter_warns():
    model = torch.nn.ModuleList([Toy(), Toy()])
    gate = Gate(model, sgd(model), accumulate=2)
    gate.backward(model[0](1.0) + model[1](1.0))
    gate.step()
    model[1](1.0).backward()
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        gate.backward(model[0](1.0))


def test_zero_grad_is_noticed_past_an_unused_parameter_and_after_a_load():
    model = torch.nn.ModuleList([Toy(), Toy()])
    gate = Gate(model, sgd(model), accumulate=4)
    gate.backward(model[1](1.0))
    gate.step()
    gate.load_state_dict(gate.state_dict())
    model.zero_grad()
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        gate.backward(model[1](1.0))


def test_a_zero_grad_left_in_the_loop_is_undone_each_time():
    def loop():
        for gradient in (1.0, 2.0, 9.0, 4.0, 4.0, 1.0):
            rig.optimizer.zero_grad()
            rig.feed(gradient)

    rig = Rig(accumulate=3)
    the_one_warning(loop, "put them back")
    assert rig.used == [[pytest.approx(4)], [pytest.approx(3)]]


two = ranks.fixture(2)


def _with_zero_grad(rank, setup, place, set_to_none):
    model = network(DOUBLE)
    if setup.startswith("FSDP1"):
        policy, cpu = ModuleWrapPolicy([torch.nn.Linear]), torch.device("cpu")
        options = {"use_orig_params": "orig" in setup, "device_id": cpu}
        model = FSDP(model, auto_wrap_policy=policy if "nested" in setup else None, **options)
    else:
        model = WRAPS[setup](model)
    optimizer = sgd(model, 0.1)
    gate = Gate(model, optimizer, accumulate=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for batch in data_of(rank, 3):
                if place == "before":
                    optimizer.zero_grad(set_to_none)
                loss = loss_of(model, batch)
                if place == "after":
                    optimizer.zero_grad(set_to_none)
                gate.backward(loss, weight=len(batch[0]))
                gate.step()
                with torch.no_grad():
                    loss_of(model, batch) if place == "evaluates" else None
        except RuntimeError as error:
            return str(error)
    assert place != "evaluates" or not [w for w in caught if "zero_grad" in str(w.message)]
    with FSDP.summon_full_params(model):
        return weights_of(model)


@pytest.mark.parametrize(
    ("place", "set_to_none"),
    [*product(["before", "after"], [True, False]), ("evaluates", True)],
)
@pytest.mark.parametrize(
    "setup", ["bucket views", "FSDP2", "FSDP1", "FSDP1 orig", "FSDP1 nested", "FSDP1 nested orig"]
)
def test_zero_grad_under_a_wrapper_gives_the_right_update_or_none(two, setup, place, set_to_none):
    expected = after_large_batches(data_of(0, 3) + data_of(1, 3))
    for result in two.run(_with_zero_grad, setup, place, set_to_none):
        assert result == expected or (not set_to_none and "set to 0" in result)
