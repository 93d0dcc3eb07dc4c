"""What the findings and the summary say, and where they point."""

import linecache
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import findings_of, kit
from torch import nn
from torch.nn import functional as F

from gradgate.torch import Gate, check


def line_at(finding):
    file, _, number = finding.where.rpartition(":")
    return linecache.getline(file, int(number))


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("mean_of_token_means", "up to 9 times differently in 3 of 3 updates"),
        ("short_last_window", "2 micro-batches was divided by 4 in 1 of 3 updates"),
        ("nan_batch", "in 7 of 12 updates, first in update 6"),
        ("float16_adam", "out of finite gradients in update 1, in the float16 weights of '0."),
        ("float16_adam", "eps of 1e-08 is 0 in float16.\nFix: keep the weights in float32"),
        ("clip_before_unscale", "65536, its limit of 1 acts as 1.5e-05"),
        ("clip_in_the_window", "Of 9 such calls, 9 shrank"),
        ("zero_grad_in_the_window", "9 backward passes"),
        ("temperature_never_cleared", "'<tensor of shape []>' were stepped on again in 11 of 12"),
        ("embedding_never_cleared", "'0.weight' were stepped on again in 11 of 12"),
        ("head_replaced", "holds '2.bias', '2.weight', which"),
        ("head_replaced", "2 tensors that the model has lost"),
        ("bfloat16_norm_weights", "weights of '0.weight' got"),
        ("nan_from_the_start", "weights of '2.bias' held NaN or inf from the start"),
        ("a_trial_pass_before_the_optimizer", "from before the optimizer was made"),
        ("never_divided", "so the gradient was 4 times the large batch's"),
        ("divided_twice", "divided by 3 twice in 4 of 4 updates"),
        ("one_class", "Every gradient was zero in 12 of this optimizer's 12 steps"),
        ("left_in_eval_mode", "in 8 of 12 updates, first in update 5. That changes 'Dropout'"),
        ("decay_for_each_batch", "in 18 of 24 updates, first in update 7"),
        ("seeded_in_each_epoch", "RandomSampler gave the rows in the order of the epoch before"),
        ("row_minus_column", "shape [8, 1] was broadcast to [8, 8]"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
def test_the_evidence(name, evidence):
    assert evidence in findings_of(name)[0][0].message


@pytest.mark.parametrize(
    ("name", "update", "clip"),
    [
        (
            "plain",
            "1 micro-batch on 1 rank. Loss: the mean over all targets.",
            "norm 0.1, which acted in 12 of 12.",
        ),
        (
            "mean_of_token_means",
            "4 micro-batches on 1 rank. Loss: a mean of means.",
            "none before a step.",
        ),
        ("never_divided", "Loss: the mean over all targets, times 4.", "Rate: 0.01 throughout."),
        (
            "summed_over_a_known_count",
            "(at times 2) on 1 rank. Loss: the mean over all targets.",
            "",
        ),
        ("divided_afterwards", "Loss: the sum over all targets, then changed by hand.", ""),
        ("dcgan", "Update of the largest Adam: 1 micro-batch", ""),
        ("from_zero_to_zero", "2 micro-batches", "Rate: 0, up to 0.0099, down to "),
        (
            "gate_counts_tokens",
            "Loss: the mean over all targets.",
            "GlobalNorm(max_norm=0.1, ord=2.0), which acted in 3 of 3.",
        ),
        ("scaler_skips", "", " Skipped: "),
    ],
)
def test_the_summary_says_what_it_saw(name, update, clip):
    first, second = findings_of(name)[0].seen
    assert update in first
    assert clip in second


@given(length=st.integers(3, 6), power=st.integers(0, 2), scale=st.sampled_from([1.0, 1024.0]))
def test_window_scale_is_found_exactly_if_the_gradient_is_not_the_large_batchs(
    length, power, scale
):
    model, data = kit.mlp(), kit.batches([4] * length)
    whole = kit.loss_of(model, [torch.cat(each) for each in zip(*data, strict=True)])
    (expected,), start = torch.autograd.grad(whole, model[2].bias), model[2].bias.detach().clone()
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    with check() as findings:
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for batch in data:
            scaler.scale(kit.loss_of(model, batch) / length**power).backward()
        scaler.step(optimizer)
    is_right = torch.allclose(start - model[2].bias, expected, atol=1e-5)
    assert [finding.code for finding in findings] == ["window-scale"] * (not is_right)


@given(counts=st.lists(st.integers(1, 20), min_size=2, max_size=4), counts_alike=st.booleans())
def test_a_gate_is_found_uneven_exactly_if_its_targets_weigh_differently(counts, counts_alike):
    model, optimizer = kit.start()
    with check() as findings, Gate(model, optimizer, accumulate=len(counts)) as gate:
        for batch in kit.padded(counts):
            gate.backward(kit.loss_of(model, batch), weight=1 if counts_alike else None)
            gate.step()
    uneven = counts_alike and max(counts) >= 1.1 * min(counts)
    assert ([each.code for each in findings], findings.updates) == (["uneven-weights"] * uneven, 1)


@given(shift=st.integers(0, 3), time_first=st.booleans(), padding=st.integers(0, 4))
def test_labels_are_found_shifted_twice_exactly_if_they_are(shift, time_first, padding):
    model, rows = nn.Embedding(64, 64), torch.randperm(64).view(4, 16)
    inputs, labels = rows[:, :12], rows[:, shift : shift + 12].clone()
    labels[:, 12 - padding :] = -100
    inputs, labels = (inputs.T, labels.T) if time_first else (inputs, labels)
    with check() as findings:
        kit.fit(model, [F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())])
    assert [finding.code for finding in findings] == ["labels-shifted-twice"] * (shift == 2)


@pytest.mark.parametrize("skipper", ["scaler", "gate"])
def test_weights_that_were_nan_from_the_start_are_named_when_every_step_is_skipped(skipper):
    model, optimizer = kit.start()
    model[0].bias.data[0], scaler = math.nan, torch.amp.GradScaler("cpu")
    with check() as findings:
        if skipper == "gate":
            with Gate(model, optimizer) as gate:
                list(gate.train(kit.batches([8] * 2), lambda batch: kit.loss_of(model, batch)))
        else:
            scaler.scale(kit.loss_of(model, kit.batches()[0])).backward()
            scaler.step(optimizer)
    (finding,) = findings
    assert "'0.bias' held NaN or inf from the start" in finding.message
    assert "step only if" not in finding.message


def test_a_dataset_that_refuses_to_give_its_length_is_still_watched():
    class Rows(torch.utils.data.TensorDataset):
        def __len__(self):
            raise NotImplementedError

    model, loader = (
        kit.mlp(),
        torch.utils.data.DataLoader(Rows(*kit.batches()[0]), 2, sampler=range(8)),
    )
    with check() as findings:
        kit.fit(model, (kit.loss_of(model, batch) for batch in loader))
    assert (findings, findings.unchecked, findings.updates) == ([], {}, 4)


def test_the_users_own_anomaly_mode_stays_on():
    with torch.autograd.set_detect_anomaly(True):
        (finding,), _ = findings_of("softmax_before_cross_entropy")
        assert (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()) == (True, True)
    assert "softmax(" in line_at(finding)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the hosts' advice on workers, devices and the like
@pytest.mark.parametrize(
    ("name", "line", "said"),
    [
        ("transformers_bert", "loss_fct(", "with gradient_accumulation_steps"),
        ("lightning_short_window", "accumulate_grad_batches=", "Under Lightning: see accumulate_"),
        ("lightning_forgets_a_layer", "def configure_optimizers", "see configure_optimizers"),
    ],
)
def test_under_a_trainer_a_finding_names_the_argument_or_the_models_line(name, line, said):
    (finding,), _ = findings_of(name)
    assert line in line_at(finding)
    assert said in finding.message
