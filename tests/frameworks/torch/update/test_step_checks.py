"""The optimizer steps once, on the gate's gradients, or is refused."""

import gc
import math

import pytest
import torch
from support.gates import sgd, the_one_warning
from support.reference import close
from support.toy import Rig, Toy, batches, loss_of, network

from gradgate.torch import Gate, optim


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
def test_an_optimizer_step_left_in_the_loop_moves_no_weight(accumulate):
    model = network()
    optimizer = sgd(model, 0.01)
    gate = Gate(model, optimizer, accumulate=accumulate)

    def loop():
        for batch in batches([2] * 4):
            gate.backward(loss_of(model, batch))
            optimizer.step()
            gate.step()

    the_one_warning(loop, "Remove optimizer.step()")
    expected = network()
    right = Gate(expected, sgd(expected, 0.01), accumulate=accumulate)
    list(right.train(batches([2] * 4), lambda batch: loss_of(expected, batch)))
    assert all(map(torch.equal, model.parameters(), expected.parameters()))


@pytest.mark.parametrize("end", ["close", "drop"])
def test_an_optimizer_keeps_no_hook_of_a_gate_that_is_gone(end):
    toy = Toy()
    optimizer = sgd(toy)
    gate = Gate(toy, optimizer)
    if end == "close":
        gate.close()
    else:
        del gate
        gc.collect()
    assert optimizer._optimizer_step_pre_hooks == optimizer._optimizer_step_post_hooks == {}


def scheduled():
    toy = Toy()
    optimizer = sgd(toy)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return toy, scheduler, lambda: Gate(toy, optimizer, scheduler=scheduler)


def test_a_scheduler_step_left_in_the_loop_is_refused():
    toy, scheduler, make = scheduled()
    gate = make()
    with pytest.raises(RuntimeError, match=r"ExponentialLR is stepped by the loop .* Remove"):
        [scheduler.step() for _ in gate.train([1.0] * 9, toy)]
    assert gate.updates == 3


def test_and_so_is_one_of_a_chain_in_every_second_update():
    toy, inner, _ = scheduled()
    scheduler = torch.optim.lr_scheduler.ChainedScheduler([inner])
    gate = Gate(toy, inner.optimizer, scheduler=scheduler)
    with pytest.raises(RuntimeError, match="is stepped by the loop"):
        [scheduler.step() for report in gate.train([1.0] * 20, toy) if report.step % 2]


def test_a_schedule_may_be_wound_forward_shared_and_stepped_after_skips():
    toy, scheduler, make = scheduled()
    gates = make(), make()
    for turn, gradient in enumerate([1.0] * 9 + [float("nan")] * 9 + [1.0] * 2):
        if gates[turn % 2].update([gradient], toy).skipped or turn == 3:
            scheduler.step()
    assert scheduler.last_epoch == 21


def test_a_schedule_that_was_not_loaded_with_the_gate_is_named_once(caplog):
    toy, saved_scheduler, make = scheduled()
    list((saved := make()).train([1.0] * 3, toy))
    toy, _, make = scheduled()
    (gate := make()).load_state_dict(saved.state_dict())
    list(gate.train([1.0] * 3, toy))
    assert "loaded at update 3, and ExponentialLR" in caplog.text

    toy, scheduler, make = scheduled()
    (gate := make()).load_state_dict(saved.state_dict())
    scheduler.load_state_dict(saved_scheduler.state_dict())
    list(gate.train([1.0] * 3, toy))
    assert (scheduler.last_epoch, len(caplog.messages)) == (6, 1)


def test_a_warm_up_that_nothing_steps_is_named_once(caplog):
    def train(steps_it):
        optimizer = sgd(toy := Toy())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 500)
        for _ in Gate(toy, optimizer).train([1.0] * 210, toy):
            if steps_it:
                scheduler.step()

    train(steps_it=True)
    assert not caplog.messages
    train(steps_it=False)
    assert ["has been 0 for 100 updates" in each for each in caplog.messages] == [True]


def test_our_sgds_state_may_hold_an_entry_that_is_no_dict():
    optimizer = optim.SGD(Toy().parameters())
    optimizer.state["count"] = 3
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert saved["state"] == {"count": 3}


def test_an_optimizer_needs_only_groups_and_a_step():
    class Plain:
        noise_multiplier = 0.0  # which alone does not make it Opacus'

        def __init__(self, parameter):
            self.param_groups = [{"params": [parameter]}]

        def step(self):
            toy.w.data -= toy.w.grad

    toy = Toy()
    Gate(toy, Plain(toy.w)).update([2.0], toy)
    assert toy.w.item() == -2


def test_an_embedding_with_max_norm_is_not_taken_for_a_step():
    model = torch.nn.Embedding(3, 4, max_norm=0.1)
    gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=3)
    assert gate.update([*torch.arange(3)], lambda row: model(row).sum()).weight == 3
