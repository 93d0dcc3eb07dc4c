"""Whatever a loss is divided by, the callback gives the large batch's update or refuses."""

import pytest
import torch
from support import ranks
from support.hf_heads import (
    blank,
    data_of,
    large_batches,
    model_of,
    outcome,
    rig_of,
)
from support.hf_losses import each_token, masked_mean, of_logits, with_loss, with_routers
from support.hf_trainers import Rig, Spy, alone, weights  # noqa: F401
from torch.nn.functional import cross_entropy

import gradgate
from gradgate.transformers import GateCallback

two = ranks.fixture(2)


def test_gpt2_keeps_the_trainers_own_count_which_is_the_same_for_any_window(tmp_path, caplog):
    ours = outcome(rig_of(tmp_path, "gpt2", GateCallback()))
    assert ours == outcome(rig_of(tmp_path, "gpt2"))
    assert ours[0] == pytest.approx(
        outcome(rig_of(tmp_path, "gpt2", size=8, window=1))[0], abs=1e-6
    )
    assert "gradgate" not in [record.name for record in caplog.records]


def named_mean(logits, labels):
    return cross_entropy(logits[:, :-1].mT, labels[:, 1:])


BY_THE_WINDOW = {
    "literal": lambda _, *batch: named_mean(*batch[:2]) / 4,
    "literal, masked": lambda _, *batch: masked_mean(*batch[:2]) / 4,
    "literal, terms": lambda _, *b: (0.5 * named_mean(*b[:2]) + masked_mean(*b[:2]) / 2) / 4,
    "setting": lambda rig, *batch: named_mean(*batch[:2]) / rig.args.gradient_accumulation_steps,
    "current": lambda rig, *batch: named_mean(*batch[:2]) / rig.current_gradient_accumulation_steps,
}


@pytest.mark.parametrize("name", BY_THE_WINDOW)
def test_a_mean_that_is_divided_by_the_window_keeps_its_bits_in_silence(tmp_path, name, caplog):
    options = {"kind": with_loss(BY_THE_WINDOW[name])}
    ours = outcome(rig_of(tmp_path, "causal", GateCallback(), **options))
    assert ours == outcome(rig_of(tmp_path, "causal", **options))
    assert not caplog.text


@pytest.mark.parametrize(
    ("size", "window", "mean"),
    [
        (2, 4, lambda *batch: named_mean(*batch) / 3),
        (2, 4, lambda *batch: 0.25 * named_mean(*batch)),
        (2, 2, lambda *batch: (named_mean(*batch) + named_mean(*batch)) / 2),
        (2, 2, lambda *batch: 0.5 * named_mean(*batch) + 0.5 * named_mean(*batch)),
        (3, 3, lambda logits, labels: each_token(logits, labels).sum() / len(labels)),
    ],
)
def test_other_divisors_are_a_part_of_the_loss(tmp_path, size, window, mean):
    kind = with_loss(lambda _, logits, labels, __: mean(logits, labels))
    rig = rig_of(tmp_path, "causal", GateCallback(), kind=kind, size=size, window=window)
    assert outcome(rig) == large_batches("causal", None, of_logits(mean), size * window)


@pytest.mark.parametrize(
    ("second", "is_named"), [(masked_mean, False), (lambda logits, _: logits.square().mean(), True)]
)
def test_a_second_mean_is_named_if_it_has_another_count(tmp_path, caplog, second, is_named):
    kind = with_loss(lambda _, *batch: named_mean(*batch[:2]) + second(*batch[:2]))
    rig_of(tmp_path, "causal", GateCallback(), kind=kind).run()
    assert caplog.text.count("a sum of means") == is_named


def fussy(_, logits, labels, total):
    if total > 1000:
        raise RuntimeError("too many labels")
    return each_token(logits, labels).sum() / total


def two_tasks(_, logits, labels, total):
    is_first = labels[0].equal(data_of("causal")[0]["labels"]) or (labels == -100).sum() > 6
    is_first |= not torch.is_grad_enabled()
    return each_token(logits, labels).sum() / total if is_first else masked_mean(logits, labels)


@pytest.mark.parametrize(
    ("loss", "window", "message"),
    [
        (lambda _, *batch: named_mean(*batch[:2]) / 2, 2, "divides a mean by 2.*remove"),
        (fussy, 4, "cannot tell.*too many labels.*loss_is_scaled"),
        (two_tasks, 4, "first loss was divided.*loss_is_scaled"),
    ],
)
def test_what_cannot_be_told_is_refused_before_an_update(tmp_path, loss, window, message):
    rig = rig_of(tmp_path, "causal", GateCallback(), kind=with_loss(loss), window=window)
    with pytest.raises(ValueError, match=message):
        rig.run()
    assert weights(rig.model) == weights(model_of("causal"))


def test_a_later_loss_that_is_divided_in_another_way_is_not_refused(tmp_path):
    def loss(rig, logits, labels, total):
        summed = each_token(logits, labels).sum()
        if not rig.state.global_step:
            return summed / total
        return summed / total.double() + 0 * logits.mean()

    rig = rig_of(tmp_path, "causal", GateCallback(), kind=with_loss(loss))
    assert outcome(rig) == large_batches("causal")


@pytest.mark.parametrize(("head", "window"), [("causal", 2), ("masked", 2), ("masked", 1)])
def test_a_window_without_labels_is_skipped(tmp_path, head, window):
    spy, reports, size = Spy(), [], 4 // window
    data, callback = blank(data_of(head, 12), 4, 5, 6, 7), GateCallback(on_skip=reports.append)
    rig_of(tmp_path, head, callback, spy, data=data, size=size, window=window).run()
    assert (spy.unchanged(), [report.reason for report in reports]) == ([1], ["empty"])


def test_a_run_without_labels_stops(tmp_path):
    data, callback = blank(data_of("causal"), *range(11)), GateCallback(max_consecutive_skips=1)
    with pytest.raises(gradgate.TooManySkipsError, match="no weight"):
        rig_of(tmp_path, "causal", callback, data=data).run()


OVER_RANKS = {
    "forgets them": lambda model, batch, total: model(**batch, num_items_in_batch=total).loss,
    "multiplies": lambda model, batch, total: model(**batch, num_items_in_batch=total).loss * 2,
    "divides": lambda model, batch, total: model(**batch, num_items_in_batch=total / 2).loss,
    "hides them": lambda model, batch, total: (
        model(**batch, num_items_in_batch=total).loss.square().sqrt()
    ),
}


def _on_a_rank(rank, folder, head, name):
    class Own(Rig):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return OVER_RANKS[name](model, inputs, num_items_in_batch)

    options = {"kind": Own if name else Rig, "data": data_of(head, 16), "window": 2}
    try:
        return outcome(rig_of(folder, head, GateCallback(), **options))
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(
    ("head", "name"),
    [("mixtral", "forgets them"), *(("causal", n) for n in list(OVER_RANKS)[:3])],
)
def test_two_ranks_equal_the_large_batch_whoever_multiplies(two, tmp_path, head, name):
    options = {"loss_of": with_routers} if head == "mixtral" else {}
    expected = large_batches(head, data_of(head, 16), **options)
    assert two.run(_on_a_rank, tmp_path, head, name) == [expected] * 2


def test_both_ranks_refuse_a_loss_that_does_not_show_it(two, tmp_path):
    for message in two.run(_on_a_rank, tmp_path, "causal", "hides them"):
        assert "multiplied by the number of ranks" in message
