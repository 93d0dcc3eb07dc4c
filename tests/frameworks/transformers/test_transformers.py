"""GateCallback in a real Trainer, on a tiny causal model that is built from a config."""

import json
import math
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks
from support.hf_trainers import (
    CULPRIT,
    IS_VERSION_4,
    LIMIT,
    Rig,
    Spy,
    by_norm,
    llama,
    reference,
    rows,
    weights,
)
from support.pickles import old_and_new
from support.programs import ROOT, run_example, run_python
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

import gradgate
from gradgate._log import reader
from gradgate.torch import optim
from gradgate.transformers import GateCallback

two = ranks.fixture(2)

FROZEN = ROOT / "tests/frozen/transformers-1.json"
KEY = "gradgate.GateCallback"


def as_logged(losses):
    """Transformers 4 rounds the loss that it logs to four places."""
    return pytest.approx(losses, rel=1e-5, abs=6e-5 * IS_VERSION_4, nan_ok=True)


@settings(max_examples=6)
@given(count=st.integers(1, 12), size=st.integers(1, 3), window=st.integers(1, 3))
def test_a_run_equals_the_large_batch_and_logs_its_norms(tmp_path, count, size, window):
    callback, sizes = GateCallback(clip=LIMIT), {"per_device_train_batch_size": size}
    rig = Rig(tmp_path, callback, data=rows(count), gradient_accumulation_steps=window, **sizes)
    assert callback.report is None
    expected, norms, losses = reference(size * window, rows(count))
    assert weights(rig.run().model) == expected
    assert rig.logged("grad_norm") == norms
    assert (callback.report.step, callback.report.clipped) == (len(losses) - 1, True)
    assert callback.report.loss == pytest.approx(losses[-1], rel=1e-5)


def test_a_chain_of_rules_selects_by_name(tmp_path):
    def clip(grads):
        grads[0].clamp_(-0.01, 0.01)
        by_norm(grads)

    rules = [gradgate.Value(0.01, only="lm_head.weight"), LIMIT]  # tied to the embedding
    assert (
        weights(Rig(tmp_path, GateCallback(clip=rules)).run().model) == reference(4, clip=clip)[0]
    )


def test_without_rules_the_run_keeps_its_bits(tmp_path):
    ours, theirs = Rig(tmp_path, GateCallback()).run(), Rig(tmp_path).run()
    assert weights(ours.model) == weights(theirs.model)
    assert ours.logged("loss") == theirs.logged("loss")


def test_the_trainer_alone_is_ruined_by_a_nan_batch_and_logs_a_loss_of_zero(tmp_path):
    rig = Rig(tmp_path, spoil={2: math.nan}, max_grad_norm=1.0).run()
    assert all(map(math.isnan, weights(rig.model)))
    assert rig.logged("loss")[2:] == [0.0] * 4


def test_after_a_nan_batch_the_run_goes_on_as_if_it_had_not_been_there(tmp_path):
    reports = []
    rig = Rig(tmp_path, GateCallback(clip=LIMIT, on_skip=reports.append), spoil={2: math.nan}).run()
    expected, _, losses = reference(4, skipped=[2])
    assert weights(rig.model) == expected
    losses.insert(2, math.nan)
    assert rig.logged("loss") == as_logged(losses)
    assert [(r.step, r.reason, r.nonfinite_batches) for r in reports] == [(2, "nonfinite", (0, 1))]


class Counting(torch.optim.SGD):
    """Like a schedule-free optimizer, it counts a step that has no gradients."""

    def step(self, closure=None):
        state = self.state[self.param_groups[0]["params"][0]]
        state["count"] = state.get("count", 0) + 1
        super().step()


OPTIMIZERS = [torch.optim.AdamW, lambda p: torch.optim.AdamW(p, fused=True), optim.Lamb, Counting]


@pytest.mark.parametrize("own", OPTIMIZERS, ids=["adamw", "fused", "ours", "counting"])
def test_a_skip_changes_nothing_and_names_the_one_tensor(tmp_path, own, caplog):
    spy = Spy()
    rig = Rig(tmp_path, GateCallback(clip=LIMIT), spy, own=own)
    rig.spoil_gradient(CULPRIT, 2, math.nan)
    rig.run()
    assert spy.unchanged() == [2]
    assert rig.lr_scheduler.last_epoch == 5
    assert rig.logged("gradgate/nonfinite") == [None, None, repr(CULPRIT), None, None, None]
    assert rig.logged("gradgate/skips") == [0, 0, 1, 1, 1, 1]
    assert f"Step 2 was skipped because the gradients of {CULPRIT!r} held NaN" in caplog.text


def test_a_spike_is_skipped(tmp_path):
    spy, reports = Spy(), []
    callback = GateCallback(clip=[gradgate.SkipSpikes(warmup=4), LIMIT], on_skip=reports.append)
    Rig(tmp_path, callback, spy, spoil={4: 1e4}).run()
    assert spy.unchanged() == [4]
    assert [report.reason for report in reports] == ["spike"]


def test_a_norm_beyond_float32_is_clipped(tmp_path):
    rig = Rig(tmp_path, GateCallback(clip=LIMIT), spoil={2: 2.0**80}).run()
    assert weights(rig.model) == reference(4)[0]


def test_the_trainer_does_not_measure_as_well(tmp_path, monkeypatch):
    rig, calls = Rig(tmp_path, GateCallback(), max_steps=1), []
    monkeypatch.setattr(rig.accelerator, "clip_grad_norm_", lambda *_: calls.append(1))
    rig.run()
    assert not calls
    rig.remove_callback(GateCallback)
    rig.run()
    assert calls == ([] if IS_VERSION_4 else [1])


def test_the_logs_sum_up_an_interval_for_every_tracker(tmp_path):
    spy, evaluating = Spy(), {"eval_strategy": "steps", "eval_steps": 2}
    callbacks = spy, GateCallback(clip=LIMIT)  # trackers come before the user's callbacks
    rig = Rig(tmp_path, *callbacks, spoil={0: math.nan}, logging_steps=3, **evaluating).run()
    losses = reference(4, skipped=[0])[2]
    assert rig.logged("loss") == as_logged([sum(losses[:2]) / 2, sum(losses[2:]) / 3])
    assert rig.logged("gradgate/clipped") == [2 / 3, 1]
    assert rig.logged("gradgate/norm_after") == pytest.approx([LIMIT] * 2)
    assert [{**logs, "step": 0} for logs in spy.logs] == [
        {**logs, "step": 0} for logs in rig.state.log_history
    ]
    assert all(("loss" in logs) == ("gradgate/skips" in logs) for logs in spy.logs)


def scaled(folder, *callbacks, **options):
    """Accelerate makes no scaler for a CPU, so it is given one."""
    rig = Rig(folder, *callbacks, **options)
    rig.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=3)
    return rig


def test_under_a_scaler_the_rules_see_true_gradients_and_an_overflow_backs_off(tmp_path):
    rig = scaled(tmp_path, GateCallback(clip=LIMIT), spoil={1: 1e37}).run()
    assert weights(rig.model) == reference(4, skipped=[1])[0]
    assert rig.logged("gradgate/loss_scale") == [1024, 1024, 512, 512, 512, 1024]


def test_under_a_scaler_a_spike_holds_a_fused_optimizer_and_keeps_the_scale(tmp_path):
    spy, callback = Spy(), GateCallback(clip=gradgate.SkipSpikes(warmup=4))
    rig = scaled(tmp_path, callback, spy, spoil={4: 1e4}, own=OPTIMIZERS[1]).run()
    assert spy.unchanged() == [4]
    assert rig.logged("gradgate/loss_scale") == [1024] * 3 + [2048] * 3


def test_bfloat16_autocast_equals_the_trainers_own_clip(tmp_path):
    options = {"bf16": True, "max_steps": 1}
    ours = Rig(tmp_path, GateCallback(clip=LIMIT), **options).run()
    theirs = Rig(tmp_path, max_grad_norm=LIMIT, **options).run()
    assert weights(ours.model) == pytest.approx(weights(theirs.model), abs=1e-6)
    assert ours.logged("grad_norm") == pytest.approx(theirs.logged("grad_norm"), rel=1e-6)


def test_lora_adapters_are_clipped_and_skipped_and_the_base_is_left_out(tmp_path):
    limit = 1e-3

    def clip(grads):
        for grad in grads[1::2]:
            grad.mul_(min(1, limit / grad.norm().item()))

    callback = GateCallback(clip=gradgate.TensorNorm(limit, only="*.lora_B.*", exclude="*.mlp.*"))
    rig = Rig(tmp_path, callback, model=llama(lora=True))
    adapters = [name for name, p in rig.model.named_parameters() if p.requires_grad]
    rig.spoil_gradient(adapters[1], 2, math.inf)
    expected = reference(4, model=llama(lora=True), skipped=[2], clip=clip)[0]
    assert weights(rig.run().model) == expected
    assert sum(rig.logged("gradgate/clipped")) > 0
    assert list(callback.report.tensor_norms) == adapters
    assert rig.logged("gradgate/nonfinite")[2] == repr(adapters[1])


def stateful():
    return [
        gradgate.SkipSpikes(history=8, warmup=8),
        gradgate.AdaGC(warmup=2, only="*_proj.*"),
        gradgate.ZClip(z=0.5, warmup=2),
        gradgate.AutoClip(30, history=8),
    ]


def resumed(folder, lora=False, **options):
    """A run with a skip on either side of a checkpoint, and the same run from that checkpoint."""
    options |= {"spoil": {1: math.nan, 4: math.nan}, "save_strategy": "steps", "save_steps": 3}
    results = []
    for checkpoint in (None, folder / "checkpoint-3"):
        callback = GateCallback(clip=stateful(), log=folder / "run.jsonl")
        rig = Rig(folder, callback, model=llama(lora), **options).run(checkpoint)
        rig.accelerator.wait_for_everyone()
        stored = rig.state.stateful_callbacks[KEY]
        results.append((weights(rig.model), stored, callback.report.as_dict()))
    return results


@pytest.mark.filterwarnings("ignore:Could not find a config file")  # from peft 0.17
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("restore", [False, True])
def test_resuming_is_exact(tmp_path, lora, restore):
    whole, parts = resumed(tmp_path, lora, restore_callback_states_from_checkpoint=restore)
    assert whole == parts
    assert whole[1]["skips"]["total"] == 2
    with open(tmp_path / "run.jsonl", "rb") as file:
        assert list(reader.read(file).steps) == list(range(6))


def saved(folder, *callbacks):
    Rig(folder, *callbacks, save_strategy="steps", save_steps=3, spoil={1: math.nan}).run()
    return folder / "checkpoint-3"


def test_a_resume_with_another_size_of_update_is_refused(tmp_path):
    checkpoint = saved(tmp_path, GateCallback())
    larger = {"gradient_accumulation_steps": 4, "num_train_epochs": 2}
    with pytest.raises(ValueError, match=r"had 4 rows each.*ignore_data_skip"):
        Rig(tmp_path, GateCallback(), **larger).run(checkpoint)
    rig = Rig(tmp_path, GateCallback(), ignore_data_skip=True, **larger)
    rig.run(checkpoint)
    assert rig.state.global_step > 3


def with_stored(checkpoint, stored):
    path = checkpoint / "trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"][KEY] = stored
    if stored is None:
        del state["stateful_callbacks"][KEY]
    path.write_text(json.dumps(state))


def test_the_frozen_state_still_resumes(tmp_path):
    checkpoint = saved(tmp_path, GateCallback(clip=stateful()))
    expected = Rig(tmp_path, GateCallback(clip=stateful())).run(checkpoint)
    with_stored(checkpoint, json.loads(FROZEN.read_text()))
    rig = Rig(tmp_path, GateCallback(clip=stateful())).run(checkpoint)
    assert weights(rig.model) == pytest.approx(weights(expected.model), abs=1e-5)
    assert rig.logged("gradgate/skips")[-1] == 1


def test_a_checkpoint_of_other_rules_or_a_later_format_or_none_is_told(tmp_path):
    checkpoint, callback = saved(tmp_path, GateCallback(clip=stateful())), GateCallback(clip=LIMIT)
    with pytest.warns(UserWarning, match="ZClip is gone"):
        Rig(tmp_path, callback).run(checkpoint)
    with_stored(checkpoint, {"format": KEY, "version": 2})
    with pytest.raises(ValueError, match="Upgrade gradgate"):
        Rig(tmp_path, callback).run(checkpoint)
    with_stored(checkpoint, None)
    Rig(tmp_path, callback, save_strategy="steps", save_steps=6).run(checkpoint)
    assert callback.report.step == 5
    with pytest.warns(UserWarning, match="the rules start afresh"):
        Rig(tmp_path, GateCallback(clip=stateful())).run(checkpoint)


def test_a_callback_starts_each_run_afresh_and_hands_the_trainer_back(tmp_path):
    callback = GateCallback(clip=stateful())
    first, second = (Rig(tmp_path, callback, spoil={5: math.nan}).run() for _ in range(2))
    assert weights(first.model) == weights(second.model)
    assert second.logged("gradgate/skips")[-1] == 1
    assert not {"log", "training_step", "_get_grad_norm"} & vars(second).keys()
    assert not second.accelerator.optimizer_step_was_skipped


@pytest.mark.parametrize("keep", [False, True])
def test_a_trainer_that_was_interrupted_in_a_skip_trains_again(tmp_path, keep):
    class Interrupt(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            raise KeyboardInterrupt

    rig = Rig(tmp_path, GateCallback(), Interrupt(), spoil={0: math.nan})
    with pytest.raises(KeyboardInterrupt):
        rig.run()
    rig.spoil = {}
    for kind in [Interrupt] if keep else [Interrupt, GateCallback]:
        rig.remove_callback(kind)
    assert rig.run().lr_scheduler.last_epoch == 6
    assert rig.logged("gradgate/skips") == [0 if keep else None] * 6
    assert "log" not in vars(rig)


@pytest.mark.parametrize(
    ("options", "error", "steps"),
    [
        ({"on_nonfinite": "raise"}, gradgate.NonFiniteGradientError, 0),
        ({"max_consecutive_skips": 2}, gradgate.TooManySkipsError, 2),
    ],
)
def test_giving_up_leaves_the_weights_sound(tmp_path, options, error, steps):
    rig = Rig(tmp_path, GateCallback(**options), spoil=dict.fromkeys(range(6), math.nan))
    with pytest.raises(error, match=CULPRIT):
        rig.run()
    assert (rig.state.global_step, weights(rig.model)) == (steps, weights(llama()))


@pytest.mark.parametrize(
    ("clips", "options", "message"),
    [
        ([1], {"max_grad_norm": 1.0}, r"max_grad_norm=1\.0.*max_grad_norm=0\).*clip=1\.0"),
        ([1, 2], {}, "more than one GateCallback"),
        ([gradgate.Value(1, only="*.typo")], {}, "matches no parameter"),
        ([None], {"own": lambda p: optim.SGD(p, clip=1)}, "to GateCallback alone"),
        ([1], {"own": lambda p: optim.SGD(p, clip=1)}, "has clip= of its own"),
    ],
)
def test_a_bad_set_up_is_refused_before_anything_is_written(tmp_path, clips, options, message):
    log = tmp_path / "run.jsonl"
    rig = Rig(tmp_path, *(GateCallback(clip=clip, log=log) for clip in clips), **options)
    with pytest.raises(ValueError, match=message):
        rig.run()
    assert weights(rig.model) == weights(llama())
    assert not log.exists()


def test_an_optimizer_that_steps_in_backward_is_refused(tmp_path):
    rig = Rig(tmp_path, GateCallback(), own=lambda _: LayerWiseDummyOptimizer(optimizer_dict={}))
    with pytest.raises(ValueError, match="during the backward pass"):
        rig.run()


@pytest.mark.parametrize(
    "options", [{"clip": 0}, {"on_nonfinite": "ignore"}, {"log_tensors_every": 0}, {"on_skip": 1}]
)
def test_bad_options_fail_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        GateCallback(**options)


@pytest.mark.parametrize(
    "name",
    ["_get_num_items_in_batch", "training_step", "log"] + ["_get_grad_norm"] * (not IS_VERSION_4),
)
def test_a_missing_name_of_the_trainers_is_an_error_at_set_up(tmp_path, monkeypatch, name):
    rig = Rig(tmp_path, GateCallback())
    monkeypatch.delattr(Trainer, name)
    monkeypatch.delattr(Rig, name, raising=False)
    with pytest.raises(RuntimeError, match=rf"{name}, which Transformers \d.* 4\.57 to 5\."):
        rig.run()
    assert weights(rig.model) == weights(llama())


def test_on_update_follows_applied_updates_alone(tmp_path):
    seen = []
    callback = GateCallback(on_update=lambda r: seen.append((r.step, weights(rig.model))))
    rig = Rig(tmp_path, callback, spoil={1: math.nan}, max_steps=3)
    rig.run()
    assert [step for step, _ in seen] == [0, 2]
    assert seen[-1][1] == weights(rig.model) != seen[0][1]


def test_a_buffer_gets_its_last_good_value_back_and_bad_data_keeps_the_scale(tmp_path):
    def count(module, inputs):
        module.passes += math.nan if rig.state.global_step == 1 else 1

    model = llama()
    model.lm_head.register_buffer("passes", torch.zeros(()))
    model.lm_head.register_forward_pre_hook(count)
    rig = scaled(tmp_path, GateCallback(), model=model, spoil={1: math.nan}, max_steps=3)
    assert rig.run().logged("gradgate/loss_scale") == [1024] * 3
    assert model.lm_head.passes == 4


class Spoiling(Rig):
    """The loss is NaN for each batch that holds one of the `bad` rows."""

    bad = ()

    def compute_loss(self, model, inputs, *arguments, **options):
        loss, data = super().compute_loss(model, inputs, *arguments, **options), rows()
        spoiled = any(
            row.equal(data[i]["input_ids"]) for row in inputs["input_ids"] for i in self.bad
        )
        return loss * math.nan if spoiled else loss


def dropping(folder, bad, size, scaler=None, **options):
    reports = []
    callback = GateCallback(
        clip=LIMIT, on_nonfinite="drop", on_update=reports.append, on_skip=reports.append
    )
    rig = Spoiling(folder, callback, per_device_train_batch_size=size, **options)
    rig.bad, rig.accelerator.scaler = bad, scaler
    return rig.run(), reports


def without_labels(indices):
    blank = torch.full((6,), -100)
    return [{**row, "labels": blank} if i in indices else row for i, row in enumerate(rows())]


@pytest.mark.parametrize("with_scaler", [False, True])
def test_a_dropped_batch_leaves_the_update_of_the_others_tokens(tmp_path, with_scaler):
    scaler = torch.amp.GradScaler("cpu") if with_scaler else None
    rig, reports = dropping(tmp_path, [0, 2, 6], 2, scaler)
    expected, norms, losses = reference(4, without_labels([6, 7]), skipped=[0])
    assert weights(rig.model) == expected
    assert [(r.dropped, r.reason) for r in reports[:3]] == [
        ((0, 1), "nonfinite"),
        ((1,), None),
        ((), None),
    ]
    assert math.isnan(reports[0].loss)
    assert rig.logged("grad_norm")[1:] == norms
    assert rig.logged("loss")[1:] == as_logged(losses)
    assert rig.logged("gradgate/dropped") == [2, 1, 0, 0, 0, 0]
    assert "backward" not in vars(rig.accelerator)


def test_where_the_trainer_counts_batches_so_does_a_drop(tmp_path):
    callback = GateCallback(on_nonfinite="drop")
    rig = Spoiling(tmp_path, callback, max_steps=1)
    rig.bad, rig.model_accepts_loss_kwargs = [2], False
    assert weights(rig.run().model) == reference(2, rows(2), clip=len)[0]


def _drop_on_one_rank(rank, folder):
    rig, reports = dropping(folder, [7], 1, ddp_find_unused_parameters=False)
    return weights(rig.model), reports[1].dropped


def test_one_of_two_ranks_drops_a_batch(two, tmp_path):
    expected = reference(4, without_labels([7]))[0]
    assert two.run(_drop_on_one_rank, tmp_path) == [(expected, ()), (expected, (1,))]


def test_a_sigint_waits_for_the_optimizers_step(tmp_path):
    rig = Rig(tmp_path, GateCallback(clip=LIMIT), lr_scheduler_type="constant")
    rig.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        rig.run()
    assert weights(rig.model) == reference(4, rows(4))[0]


def test_a_scaled_run_that_was_interrupted_before_its_step_trains_again(tmp_path):
    class Interrupt(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            raise KeyboardInterrupt

    rig = scaled(tmp_path, GateCallback(clip=LIMIT), Interrupt())
    with pytest.raises(KeyboardInterrupt):
        rig.run()
    rig.remove_callback(Interrupt)
    assert rig.run().logged("grad_norm") == reference(4)[1]


def test_a_pickle_of_the_first_release_trains(tmp_path):
    for callback in old_and_new("transformers"):
        assert weights(Rig(tmp_path, callback).run().model) == reference(4)[0]
        assert repr(callback) == "GateCallback(clip=[GlobalNorm(max_norm=0.25, ord=2.0)])"
        with pytest.raises(gradgate.TooManySkipsError, match="2 updates in a row"):
            Rig(tmp_path, callback, spoil={0: math.nan, 1: math.nan}).run()


def test_outside_a_trainer_the_callback_points_to_the_gate():
    with pytest.raises(RuntimeError, match=r"gradgate\.torch\.Gate"):
        GateCallback().on_train_begin(None, None, None)


def test_without_accelerate_the_import_names_the_extra():
    output = run_python("""
        import sys
        sys.modules["accelerate"] = None
        try:
            import gradgate.transformers
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert "[transformers]" in output


@pytest.mark.slow
def test_the_example_learns_through_its_nan_batch(tmp_path):
    output = run_example("transformers_trainer.py", "--log", tmp_path / "run.jsonl")
    assert "gradgate/nonfinite" in output
    assert float(output.split()[-1]) < 1
    assert len((tmp_path / "run.jsonl").read_text().splitlines()) == 31


def _nan_on_one_rank(rank, folder, lora):
    reports = []
    callback = GateCallback(clip=LIMIT, on_skip=reports.append, log=folder / f"{rank}.jsonl")
    sizes = {"per_device_train_batch_size": 1, "ddp_find_unused_parameters": False}
    rig = Rig(folder, callback, model=llama(lora), spoil={2: math.nan if rank else 1}, **sizes)
    assert isinstance(rig.run().model_wrapped, DistributedDataParallel)
    skips = [(report.step, report.nonfinite_batches) for report in reports]
    return weights(rig.model), rig.logged("grad_norm"), callback.report.loss, skips


@pytest.mark.parametrize("lora", [False, True])
def test_two_ranks_equal_the_large_batch_and_skip_together(two, tmp_path, lora):
    first, second = two.run(_nan_on_one_rank, tmp_path, lora)
    expected, norms, losses = reference(4, model=llama(lora), skipped=[2])
    assert first[0] == second[0] == expected
    assert math.isnan(first[1].pop(2))
    assert first[1] == norms
    assert first[2] == second[2] == pytest.approx(losses[-1], rel=1e-5)
    assert (first[3], second[3]) == ([(2, ())], [(2, (0, 1))])
    assert [path.name for path in tmp_path.glob("*.jsonl")] == ["0.jsonl"]


def _resumed(rank, folder):
    return resumed(folder, per_device_train_batch_size=1, ddp_find_unused_parameters=False)


def test_two_ranks_resume_exactly(two, tmp_path):
    (whole, parts), second = two.run(_resumed, tmp_path)
    assert whole == parts == second[0] == second[1]
