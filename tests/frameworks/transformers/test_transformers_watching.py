"""The callback beside what a Trainer has of its own: its clip, and tensors outside its model."""

import math

import pytest
import torch
from support import ranks
from support.hf_trainers import (
    CULPRIT,
    LIMIT,
    RATE,
    Rig,
    Spy,
    alone,  # noqa: F401
    llama,
    reference,
    rows,
    weights,
)
from transformers import TrainerCallback

import gradgate
from gradgate.transformers import GateCallback

two = ranks.fixture(2)


def with_scaler(rig):
    """As on a GPU. For a CPU, Accelerate makes no scaler and does not unscale."""
    rig.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    rig.accelerator.unscale_gradients = lambda: rig.accelerator.scaler.unscale_(
        rig.optimizer.optimizer
    )
    return rig


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("limit", [LIMIT, 100.0])
def test_a_watched_run_keeps_its_bits_and_its_clip_is_reported(tmp_path, limit, scaled):
    reports, prepare = [], with_scaler if scaled else lambda rig: rig
    ours, theirs = (
        prepare(Rig(tmp_path, *callbacks, max_grad_norm=limit))
        for callbacks in ([GateCallback(on_update=reports.append)], [])
    )
    used = []
    ours.optimizer.register_step_pre_hook(
        lambda *_: used.append(
            torch.cat([p.grad.flatten() for p in ours.model.parameters()]).norm().item()
        )
    )
    assert weights(ours.run().model) == weights(theirs.run().model)
    assert ours.logged("grad_norm") == pytest.approx(theirs.logged("grad_norm"), rel=1e-6)
    assert [report.norm_after for report in reports] == pytest.approx(used, rel=1e-6)
    assert ours.logged("gradgate/clipped") == [limit == LIMIT] * 6
    assert "clip_grad_norm_" not in vars(ours.accelerator)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_is_named_and_skipped_before_the_trainers_clip_spreads_it(tmp_path, scaled):
    spy = Spy()
    rig = Rig(tmp_path, GateCallback(), spy, max_grad_norm=LIMIT)
    rig.spoil_gradient(CULPRIT, 2, math.nan)
    (with_scaler(rig) if scaled else rig).run()
    assert spy.unchanged() == [2]
    assert rig.logged("gradgate/nonfinite")[2] == repr(CULPRIT)
    assert weights(rig.model) == reference(4, skipped=[2])[0]


def test_the_trainers_clip_comes_after_a_drop_is_made_up_for(tmp_path):
    class FirstIsBad(Rig):
        calls = 0

        def compute_loss(self, *arguments, **options):
            self.calls += 1
            return super().compute_loss(*arguments, **options) * (self.calls > 1 or math.nan)

    rig = FirstIsBad(tmp_path, GateCallback(on_nonfinite="drop"), max_grad_norm=LIMIT, max_steps=1)
    assert weights(rig.run().model) == reference(2, rows(4)[2:])[0]


def test_a_subclass_may_use_the_accelerators_clip_in_mid_window(tmp_path):
    class Measuring(Rig):
        def training_step(self, model, *arguments):
            loss = super().training_step(model, *arguments)
            self.accelerator.clip_grad_norm_(model.parameters(), math.inf)
            return loss

    rig = Measuring(tmp_path, GateCallback(), max_grad_norm=LIMIT)
    assert weights(rig.run().model) == reference(4)[0]


def _watch(rank, folder):
    options = {"per_device_train_batch_size": 1, "ddp_find_unused_parameters": False}
    spoil = {2: math.nan if rank else 1}
    return weights(
        Rig(folder, GateCallback(), max_grad_norm=LIMIT, spoil=spoil, **options).run().model
    )


def test_two_ranks_are_watched(two, tmp_path):
    assert two.run(_watch, tmp_path) == [reference(4, skipped=[2])[0]] * 2


class Temperature(torch.nn.Module):
    """A loss module that refers to the model, as those of sentence-transformers do."""

    def __init__(self, model):
        super().__init__()
        self.model, self.scale = model, torch.nn.Parameter(torch.ones(()))

    def method(self):
        pass


class Tempered(Rig):
    """`place` puts the loss module somewhere, and `named` gives the optimizer names."""

    def __init__(self, folder, callback, place=None, named=False, **options):
        model = llama()
        module = Temperature(model)
        pairs = [*model.named_parameters(), ("temperature", module.scale)]
        given = pairs if named else [parameter for _, parameter in pairs]
        super().__init__(
            folder, callback, model=model, own=lambda _: torch.optim.SGD(given, RATE), **options
        )
        self.tempered = lambda loss: loss * module.scale
        vars(self).update(place(module) if place else {})

    def compute_loss(self, *arguments, **options):
        return self.tempered(super().compute_loss(*arguments, **options))


def as_attribute(module):
    return {"loss": module}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"place": as_attribute}, "loss.scale"),
        ({"place": lambda module: {"loss": {"pairs": module}}}, "loss.pairs.scale"),
        ({"place": lambda module: {"losses": [None, module]}}, "losses.1.scale"),
        ({"place": lambda module: {"criterion": module.method}}, "criterion.scale"),
        ({"place": lambda module: {"scale": module.scale}}, "scale"),
        ({"place": as_attribute, "named": True}, "temperature"),
        ({}, "11"),
    ],
)
def test_a_tensor_outside_the_model_has_its_name(tmp_path, options, name):
    callback = GateCallback(clip=gradgate.Value(0.5, only=name))
    rig = Tempered(tmp_path, callback, max_steps=1, **options).run()
    assert list(callback.report.tensor_norms) == [*dict(llama().named_parameters()), name]
    assert rig.optimizer.param_groups[0]["params"][-1].item() == 1 - RATE * 0.5


def test_a_run_that_knew_it_by_its_position_resumes_with_its_state(tmp_path):
    def run(place, resume=None):
        callback = GateCallback(clip=gradgate.AdaGC(warmup=2, only="11"))
        rig = Tempered(tmp_path, callback, place, save_strategy="steps", save_steps=3, max_steps=4)
        return rig.run(resume).state.stateful_callbacks["gradgate.GateCallback"]["clip"]

    run(None)
    checkpoint = tmp_path / "checkpoint-3"
    assert '"11"' in (checkpoint / "trainer_state.json").read_text()
    unnamed, named = run(None, checkpoint), run(as_attribute, checkpoint)
    assert (unnamed["names"][-1], named["names"][-1]) == ("11", "loss.scale")
    assert named["rules"] == unnamed["rules"]


def test_the_trainers_clip_is_reported_without_the_tensors_that_it_leaves_out(tmp_path):
    callback, used = GateCallback(), []
    rig = Tempered(tmp_path, callback, as_attribute, max_grad_norm=LIMIT, max_steps=1)
    held = rig.optimizer.param_groups[0]["params"]
    rig.optimizer.register_step_pre_hook(
        lambda *_: used.append(torch.cat([p.grad.flatten() for p in held]).norm().item())
    )
    rig.run()
    assert [callback.report.norm_after] == pytest.approx(used, rel=1e-6)
    assert used[0] > 2 * LIMIT


def cleared_by_hand(steps, skipped=()):
    """A callback with which the Trainer alone is the reference, and the options of both runs."""

    class Clearing(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            if state.global_step in skipped:
                optimizer.zero_grad()

        def on_step_end(self, args, state, control, optimizer, **_):
            optimizer.zero_grad()

    return Clearing(), {"max_steps": steps, "lr_scheduler_type": "constant"}


def trained(rig):
    return torch.cat([p.detach().flatten() for p in rig.optimizer.param_groups[0]["params"]])


@pytest.mark.parametrize("clip", [None, math.inf])
def test_an_outside_gradient_is_that_of_its_own_window(tmp_path, clip):
    clearing, options = cleared_by_hand(3)
    ours = Tempered(tmp_path, GateCallback(clip=clip), **options).run()
    assert torch.equal(trained(ours), trained(Tempered(tmp_path, clearing, **options).run()))


@pytest.mark.parametrize("clip", [None, math.inf])
def test_a_nan_in_an_outside_gradient_skips_one_update_only(tmp_path, clip):
    clearing, options = cleared_by_hand(2, skipped=[0])
    ours = Tempered(tmp_path, GateCallback(clip=clip), spoil={0: math.nan}, **options).run()
    assert ours.logged("gradgate/skips") == [1, 1]
    assert torch.equal(trained(ours), trained(Tempered(tmp_path, clearing, **options).run()))


def _tempered_on_a_rank(rank, folder, clip):
    options = {"per_device_train_batch_size": 1, "ddp_find_unused_parameters": False}
    return trained(Tempered(folder, GateCallback(clip=clip), max_steps=3, **options).run()).tolist()


@pytest.mark.parametrize("clip", [None, LIMIT])
def test_with_an_outside_tensor_the_replicas_stay_equal(two, tmp_path, clip):
    first, second = two.run(_tempered_on_a_rank, tmp_path, clip)
    single = trained(Tempered(tmp_path, GateCallback(clip=clip), max_steps=3).run())
    assert first == second == pytest.approx(single.tolist(), abs=1e-5)


def _unequal_on_a_rank(rank, folder):
    rig = Tempered(folder, GateCallback(clip=LIMIT), as_attribute)
    rig.loss.scale.data += rank
    with pytest.raises(ValueError, match=r"'loss\.scale' on this rank\) differ between the ranks"):
        rig.run()
    return weights(rig.model)


def test_an_outside_tensor_that_differs_between_the_ranks_is_refused(two, tmp_path):
    assert two.run(_unequal_on_a_rank, tmp_path) == [weights(llama())] * 2


def _with_a_table(rank, folder):
    """Only the second rank looks anything up, and no rank uses `idle`."""
    table, idle = torch.nn.Embedding(3, 1, sparse=True), torch.nn.Parameter(torch.ones(()))
    table.weight.data.zero_()
    rig = Tempered(folder, GateCallback(), max_steps=1, gradient_accumulation_steps=1)
    rig.optimizer.add_param_group({"params": [table.weight, idle], "weight_decay": 0})
    rig.tempered = lambda loss: loss + 2 * table(torch.tensor([1, 1])).mean() if rank else loss
    seen = []
    rig.optimizer.register_step_pre_hook(lambda *_: seen.extend([table.weight.grad, idle.grad]))
    rig.loss_is_scaled_for_ga = True
    rig.run()
    return seen[0].is_sparse, seen[0].to_dense().flatten().tolist(), seen[1]


def test_an_outside_gradient_that_only_one_rank_has_is_averaged_too(two, tmp_path):
    assert two.run(_with_a_table, tmp_path) == [(True, [0, 1, 0], None)] * 2
