"""What a gate assumes of the step, the gradients and the optimizers' parameters, in one process.

Warnings are errors in these tests, so each right program also shows that it gets none.
"""

import copy
import math
import warnings

import pytest
import torch
from support.reference import close
from support.toy import Rig, Toy, batches, loss_of, network

import gradgate
from gradgate import AutoClip, GlobalNorm, SkipSpikes
from gradgate.torch import Gate, optim


def sgd(model, rate=1):
    return torch.optim.SGD(model.parameters(), lr=rate)


def train(gate, model, count, dtype=torch.float32):
    for batch in batches([4] * count, dtype):
        gate.backward(loss_of(model, batch).float())
        gate.step()


def the_one_warning(work, match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    assert len(caught) == 1, [str(warning.message) for warning in caught]
    assert match in str(caught[0].message)
    assert caught[0].filename.endswith((__file__, "toy.py"))
    return str(caught[0].message)


# The step.


def under_fabric(model, optimizer):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup(model, optimizer)


class Delegating:
    """As Lookahead and its kind: no subclass of anything."""

    def __init__(self, optimizer):
        self.inner, self.param_groups = optimizer, optimizer.param_groups

    def step(self):
        self.inner.step()


class OwnStep(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad


class CallsSuper(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def with_another_step(model, optimizer):
    optimizer.step = lambda: OwnStep.step(optimizer)
    return model, optimizer


@pytest.mark.filterwarnings("ignore:GPU available but not used")
@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (optim.SGD, under_fabric),
        (torch.optim.SGD, under_fabric),
        (optim.SGD, lambda model, optimizer: (model, Delegating(optimizer))),
        (optim.SGD, with_another_step),
        (OwnStep, lambda *both: both),
        (CallsSuper, lambda *both: both),
    ],
)
def test_the_clip_reaches_the_weights_whatever_wraps_the_optimizer(kind, wrap):
    toy = Toy(2)
    model, optimizer = wrap(toy, kind(toy.parameters(), lr=1))
    gate = Gate(model, optimizer, clip=1.0, scaler=torch.amp.GradScaler("cpu"))
    gate.backward(toy([30.0, 40.0]))
    assert gate.step().clipped
    assert toy.w.tolist() == close([-0.6, -0.8])


def test_a_decorated_step_that_never_takes_the_factor_is_an_error():
    import functools

    toy = Toy()
    optimizer = optim.SGD(toy.parameters(), lr=1)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    gate = Gate(toy, optimizer, clip=1.0)
    gate.backward(toy(3.0))
    with pytest.raises(RuntimeError, match="did not call it"):
        gate.step()
    assert gate.updates == 0


class OverCopies(torch.optim.SGD):
    """Float32 master weights, which fetch the model's gradients in the step."""

    def __init__(self, parameters, form):
        self.originals = list(parameters)
        copies = [p.detach().float().clone() for p in self.originals]
        if form == "flat":
            copies = [torch.cat([each.flatten() for each in copies])]
        if form == "some":
            copies[-1] = self.originals[-1]
        super().__init__(copies, lr=1)

    def step(self):
        raise AssertionError("it must not come to this")


@pytest.mark.parametrize(
    ("dtype", "form"),
    [(torch.bfloat16, form) for form in ("each", "flat", "some")] + [(torch.float32, "each")],
)
@pytest.mark.parametrize("spoil", [1, math.nan])
def test_an_optimizer_over_copies_is_refused(dtype, form, spoil):
    model = network(dtype)
    gate = Gate(model, OverCopies(model.parameters(), form), clip=1.0)
    gate.backward(loss_of(model, batches([2], dtype)[0]) * spoil)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"holds copies of '0.weight'.*kahan=True"):
            gate.step()


def test_an_optimizer_that_steps_in_backward_is_refused_before_it_does():
    toy = Toy()
    optimizer = sgd(toy)
    toy.w.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[1])
    gate = Gate(toy, optimizer, clip=1.0)
    with pytest.raises(ValueError, match=r"SGD changes the weights during .* Remove the hooks"):
        gate.backward(toy(30.0))
    assert toy.w.item() == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_pytorchs_own_optimizer_in_backward_is_refused():
    from torch.distributed.optim import _apply_optimizer_in_backward

    toy = Toy()
    _apply_optimizer_in_backward(torch.optim.SGD, toy.parameters(), {"lr": 1})
    with pytest.raises(ValueError, match="during the backward pass"):
        Gate(toy, sgd(toy))


def test_a_hook_that_steps_by_hand_is_refused():
    def step(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    toy = Toy()
    toy.w.register_post_accumulate_grad_hook(step)
    with pytest.raises(ValueError, match="A hook takes each gradient away"):
        Gate(toy, sgd(toy)).backward(toy(1.0))


def test_hooks_that_look_or_mask_and_another_models_step_are_left_alone():
    rig, other = Rig(2, accumulate=2), Toy()
    rig.toy.w.register_hook(lambda grad: grad * torch.tensor([1.0, 0.0]))
    rig.toy.w.register_post_accumulate_grad_hook(lambda _: sgd(other).step())
    rig.epoch([[1.0, 1.0], [3.0, 3.0]])
    assert rig.used == [[2, 0]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_opacus_is_refused():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = GradSampleModule(network())
    optimizer = DPOptimizer(sgd(model), noise_multiplier=0, max_grad_norm=1, expected_batch_size=4)
    with pytest.raises(TypeError, match=r"DPOptimizer makes .* BatchMemoryManager"):
        Gate(model, optimizer, accumulate=4)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_optimizer_step_left_in_the_loop_gets_a_warning(accumulate):
    model = network()
    optimizer = sgd(model, 0.01)
    gate = Gate(model, optimizer, accumulate=accumulate)

    def loop():
        for batch in batches([2] * 4):
            gate.backward(loss_of(model, batch))
            optimizer.step()
            gate.step()

    the_one_warning(loop, "Remove optimizer.step()")


# The gradients.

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

    the_one_warning(loop, "as a mask is")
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


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_that_the_scaler_has_unscaled_are_refused(accumulate):
    scaler = torch.amp.GradScaler("cpu")
    rig = Rig(scaler=scaler, accumulate=accumulate)
    rig.gate.backward(rig.toy(1.0))
    scaler.unscale_(rig.optimizer)
    with pytest.raises(RuntimeError, match=r"twice\. Remove scaler\.unscale_"):
        rig.gate.step() or rig.feed(1.0)
    assert rig.toy.w.item() == 0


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


def test_a_gradient_that_is_a_wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    def twice(*values):
        return TwoTensor(torch.tensor(values), torch.tensor(values))

    model = torch.nn.ParameterList([torch.nn.Parameter(twice(0.0, 0.0))])
    gate = Gate(model, sgd(model), clip=1.0, accumulate=2)
    for _ in range(2):
        gate.backward((model[0] * twice(3.0, 4.0)).sum())
        report = gate.step()
    assert (report.norm, model[0].a.tolist()) == (close(5), close([-0.6, -0.8]))


def test_our_sgds_state_may_hold_an_entry_that_is_no_dict():
    optimizer = optim.SGD(Toy().parameters())
    optimizer.state["count"] = 3
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert saved["state"] == {"count": 3}


# The model's parameters.


@pytest.mark.parametrize("updates_before", [None, 0, 70])
def test_a_head_that_was_replaced_is_named(updates_before):
    model = network()
    optimizer, head = sgd(model, 0.01), torch.nn.Linear(8, 3)
    if updates_before is None:
        model[2] = head
    gate = Gate(model, optimizer)
    train(gate, model, updates_before or 0)
    model[2] = head
    message = the_one_warning(
        lambda: train(gate, model, 64 if updates_before else 1), "holds '2.weight', '2.bias'"
    )
    assert "holds 2 that the model does not" in message


def test_frozen_and_unused_parameters_and_a_copy_for_an_average_get_no_warning():
    model = torch.nn.ModuleDict({"net": network(), "unused": Toy()})
    model["average"] = copy.deepcopy(model["net"])
    model["net"][0].requires_grad_(False)
    train(Gate(model, sgd(model["net"][2], 0.01)), model["net"], 3)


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


# Setting the rules and the window.


def test_clip_can_be_set_from_the_next_window_on():
    rig = Rig(clip=1.0, accumulate=2)
    rig.feed(5.0)
    rig.gate.clip = 0.1
    rig.feed(5.0)
    rig.epoch([5.0, 5.0])
    rig.gate.clip = None
    rig.epoch([5.0, 5.0])
    assert (rig.used, rig.gate.clip) == ([close([1]), close([0.1]), [5]], None)


def test_a_rule_that_stays_keeps_its_state():
    rig = Rig(clip=[AutoClip(0), AutoClip(100, 5)])
    rig.feed(2.0)
    before = rig.gate.state_dict()["clip"]["rules"]
    rig.gate.clip = [SkipSpikes(), AutoClip(100, 5), AutoClip(1), 9.0]
    spikes, *kept = rig.gate.state_dict()["clip"]["rules"]
    assert (kept, spikes["state"]["count"]) == (before[::-1], 0)
    rig.gate.clip = AutoClip(0, only="w")
    assert (rig.feed(7.0).norm_after, rig.gate.report.step) == (7, 1)


def test_accumulate_can_be_set_from_the_next_window_on():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    rig.gate.accumulate = 3
    assert (rig.gate.window, rig.gate.accumulate) == (2, 3)
    for gradient in (3.0, 1.0, 2.0, 6.0):
        rig.feed(gradient)
    assert rig.used == [[2], [3]]


def test_a_bad_setting_changes_nothing():
    rig = Rig(clip=1.0)
    with pytest.raises(ValueError, match="matches no parameter"):
        rig.gate.clip = GlobalNorm(1, only="v")
    with pytest.raises(ValueError, match="accumulate must be 1 or more"):
        rig.gate.accumulate = 0
    assert (rig.gate.clip, rig.gate.accumulate, rig.feed(3.0).clipped) == (1.0, 1, True)
    ruled = Rig(optimizer=lambda p: optim.SGD(p, lr=1, clip=1.0))
    with pytest.raises(ValueError, match="has clip= of its own"):
        ruled.gate.clip = 2.0
    ruled.gate.clip = None
    assert ruled.feed(3.0).clipped
