"""Under the callback, the Trainer's window gives the update and the loss of one large batch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks
from support.hf_heads import (
    HEADS,
    blank,
    data_of,
    large_batches,
    model_of,
    outcome,
    own_loss,
    rig_of,
)
from support.hf_losses import each_token, masked_mean, of_logits, with_loss, with_routers
from support.hf_trainers import LIMIT, Rig, alone, shard, weights  # noqa: F401
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate
from transformers import Trainer

from gradgate.transformers import GateCallback

two = ranks.fixture(2)
SAID = "weighs each micro-batch"


@pytest.mark.parametrize("head", [head for head in HEADS if head not in ("gpt2", "mixtral")])
def test_each_head_equals_its_large_batch(tmp_path, head):
    rig, expected = rig_of(tmp_path, head, callback := GateCallback()), large_batches(head)
    assert outcome(rig) == expected
    assert [rig.logged("loss")[0], callback.report.loss] == expected[1]


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(2, 4), st.sets(st.integers(0, 10), max_size=4))
def test_any_window_equals_the_large_batch_whichever_rows_lack_labels(
    tmp_path, size, window, empty
):
    data = blank(data_of("masked"), *(i for i in empty if (i + 1) % (size * window) and i != 10))
    callback = GateCallback(clip=math.inf)
    rig = rig_of(tmp_path, "masked", callback, data=data, size=size, window=window)
    assert outcome(rig) == large_batches("masked", data, size=size * window)


def test_the_trainers_own_clip_meets_the_true_gradient(tmp_path):
    large = rig_of(tmp_path, "masked", size=8, window=1, max_grad_norm=LIMIT).run()
    ours = rig_of(tmp_path, "masked", GateCallback(), max_grad_norm=LIMIT).run()
    assert weights(ours.model) == pytest.approx(weights(large.model), abs=1e-5)
    assert ours.logged("grad_norm") == pytest.approx(large.logged("grad_norm"), rel=1e-4)


def test_under_a_scaler(tmp_path):
    rig = rig_of(tmp_path, "masked", GateCallback())
    rig.accelerator.scaler = torch.amp.GradScaler("cpu")
    assert outcome(rig) == large_batches("masked")


MEANS = {
    "cross-entropy": lambda logits, labels: cross_entropy(logits[:, :-1].mT, labels[:, 1:]),
    "masked": masked_mean,
    "rows": lambda logits, labels: each_token(logits, labels).sum(1).mean(),
}


@pytest.mark.parametrize("name", MEANS)
@pytest.mark.parametrize("route", ["compute_loss", "compute_loss_func"])
def test_a_mean_of_the_users_own_even_if_the_first_batch_has_no_labels(tmp_path, name, route):
    mean, data = MEANS[name], blank(data_of("causal"), 0, 1, 4, 5)
    kind = with_loss(lambda _, logits, labels, __: mean(logits, labels))
    rig = rig_of(
        tmp_path, "causal", GateCallback(), data=data, kind=kind if route == "compute_loss" else Rig
    )
    if route == "compute_loss_func":
        rig.compute_loss_func = lambda outputs, labels, **_: mean(outputs.logits, labels)
    assert outcome(rig) == large_batches("causal", data, of_logits(mean))


def test_two_tasks_count_alike_whatever_they_are_means_of(tmp_path):
    data = data_of("causal", 4)

    def task(logits, labels):
        is_first = labels[0].equal(data[0]["labels"])
        return masked_mean(logits, labels) if is_first else logits.square().mean()

    def both(logits, labels):
        return (task(logits[:2], labels[:2]) + task(logits[2:], labels[2:])) / 2

    kind = with_loss(lambda _, logits, labels, __: task(logits, labels))
    rig = rig_of(tmp_path, "causal", GateCallback(), kind=kind, data=data)
    assert outcome(rig) == large_batches("causal", data, of_logits(both))


def test_a_compiled_model_counts_its_labels(tmp_path):
    rig = rig_of(tmp_path, "masked", GateCallback(), data=data_of("masked", 8))
    rig.model.compile(backend="aot_eager")
    assert outcome(rig) == large_batches("masked", data_of("masked", 8))


def test_label_smoothing(tmp_path):
    large = rig_of(tmp_path, "masked", size=8, window=1, label_smoothing_factor=0.1).run()
    ours = rig_of(tmp_path, "masked", GateCallback(), label_smoothing_factor=0.1).run()
    assert weights(ours.model) == pytest.approx(weights(large.model), abs=1e-5)


RIGHT = {
    "by labels": lambda _, logits, labels, total: each_token(logits, labels).sum() / total,
    "a sum": lambda _, logits, labels, __: each_token(logits, labels).sum(),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_loss_that_is_divided_or_is_a_sum_keeps_its_bits_in_silence(tmp_path, name, caplog):
    options = {
        "kind": with_loss(RIGHT[name]),
        "data": blank(data_of("causal"), 0, 1),
    }
    ours = outcome(rig_of(tmp_path, "causal", GateCallback(), **options))
    assert ours == outcome(rig_of(tmp_path, "causal", **options))
    assert not caplog.text


def test_equal_batches_that_the_trainer_divides_keep_their_bits_in_silence(tmp_path, caplog):
    options = {"data": data_of("spans", 12), "window": 3}
    ours = outcome(rig_of(tmp_path, "spans", GateCallback(), **options))
    assert ours == outcome(rig_of(tmp_path, "spans", **options))
    assert not caplog.text


def test_a_correction_is_said_once_and_can_be_turned_off(tmp_path, caplog):
    theirs, ours = rig_of(tmp_path, "masked"), rig_of(tmp_path, "masked", GateCallback())
    ours.loss_is_scaled_for_ga = theirs.loss_is_scaled_for_ga = True
    assert outcome(ours) == outcome(theirs)
    assert SAID not in caplog.text
    rig_of(tmp_path, "masked", GateCallback()).run()
    assert caplog.text.count(SAID) == 1


def test_a_training_step_that_does_not_call_the_trainers_is_left_alone(tmp_path):
    class Own(Rig):
        def training_step(self, model, inputs, _):
            self.accelerator.backward(loss := self.compute_loss(model, inputs) / 4)
            return loss.detach()

    ours = outcome(rig_of(tmp_path, "masked", GateCallback(), kind=Own))
    assert ours == outcome(rig_of(tmp_path, "masked", kind=Own))


def test_the_probe_leaves_no_trace(tmp_path):
    def run(*callbacks):
        calls, norm = [], torch.nn.BatchNorm1d(6)

        def loss(trainer, logits, labels, total):
            calls.append(len(calls))
            trainer.model.seen += 1
            logits = torch.nn.functional.dropout(norm(logits))
            return each_token(logits, labels).sum() / total

        rig = rig_of(tmp_path, "causal", *callbacks, kind=with_loss(loss))
        rig.model.register_buffer("seen", torch.zeros(()))
        return outcome(rig), calls, rig.model.seen.item(), norm.running_var.tolist()

    assert run(GateCallback()) == run()


def test_a_mean_that_takes_gradients_of_its_own(tmp_path):
    def penalized(logits, labels):
        loss = masked_mean(logits, labels)
        return loss + 0 * torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum()

    kind = with_loss(lambda _, logits, labels, __: penalized(logits, labels))
    assert outcome(rig_of(tmp_path, "causal", GateCallback(), kind=kind)) == large_batches("causal")


def test_a_routers_loss_counts_once(tmp_path):
    rig = rig_of(tmp_path, "mixtral", GateCallback(), data=(data := data_of("mixtral", 16)))
    assert outcome(rig) == large_batches("mixtral", data, with_routers)


def spoiling(row):
    def loss(_, logits, labels, __):
        return masked_mean(logits, labels) * (math.nan if (labels == row).all(1).any() else 1)

    return with_loss(loss)


@pytest.mark.parametrize("bad", [0, 6])
def test_a_drop_leaves_the_mean_of_the_rest(tmp_path, bad):
    data, callback = data_of("causal"), GateCallback(on_nonfinite="drop")
    rig = rig_of(tmp_path, "causal", callback, kind=spoiling(data[bad]["labels"]))
    assert outcome(rig) == large_batches("causal", blank(data, bad, bad + 1))


def own_norms(head, size, count=8):
    model, data, norms = model_of(head), data_of(head, count), []
    for start in range(0, count, size):
        own_loss(model, default_collate(data[start : start + size])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item())
        model.zero_grad()
    return pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("head", ["masked", "mixtral"])
def test_batch_norms_are_of_each_batchs_own_mean(tmp_path, head):
    rig_of(tmp_path, head, callback := GateCallback(health=1), max_steps=1).run()
    assert list(callback.report.batch_norms) == own_norms(head, 2)


class OnTwoGpus(Rig):
    """It scatters and gathers as `nn.DataParallel` does, which cannot run without GPUs."""

    def _wrap_model(self, model, *_, **__):
        return model

    def compute_loss(self, model, inputs, **options):
        def scattered(**batch):
            halves = [{key: each.chunk(2)[i] for key, each in batch.items()} for i in range(2)]
            return {"loss": torch.cat([model(**half).loss.reshape(1) for half in halves])}

        return Trainer.compute_loss(self, scattered, inputs, **options)


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("head", ["masked", "causal"])
def test_under_data_parallel(tmp_path, head, averaged):
    # Unless it averages, the Trainer rounds each GPU's count down. These rows have an even count.
    data, callback = data_of(head, 10)[:8], GateCallback(health=1)
    assert sum((row["labels"][1:] != -100).sum() for row in data[:7]) % 2 == 0
    data = blank(data, 7)
    options = {"data": data, "window": 2, "average_tokens_across_devices": averaged}
    rig = rig_of(tmp_path, head, callback, kind=OnTwoGpus, **options)
    rig.args._n_gpu, rig._train_batch_size = 2, 4
    rig.args.average_tokens_across_devices = averaged
    assert outcome(rig) == large_batches(head, data)
    assert list(callback.report.batch_norms[:1]) == own_norms(head, 4, count=4)


def _on_a_rank(rank, folder, head, data, bad, window):
    callback = GateCallback(on_nonfinite="skip" if bad is None else "drop")
    kind = Rig if bad is None else spoiling(data[bad]["labels"])
    options = {"data": data, "kind": kind, "window": window}
    options["ddp_find_unused_parameters"] = head == "mixtral"
    return outcome(rig_of(folder, head, callback, **options))


@pytest.mark.parametrize(
    ("head", "empty", "bad", "window"),
    [
        ("classifier", (), None, 2),
        ("masked", (), None, 1),
        ("masked", (0, 1, 6, 7), None, 2),
        ("masked", (0, 1, 2, 3), None, 2),
        ("causal", (), 2, 2),
        ("mixtral", (), None, 2),
    ],
)
def test_two_ranks_equal_the_large_batch(two, tmp_path, head, empty, bad, window):
    data = blank(data_of(head, 16 if head == "mixtral" else 12), *empty)
    kept = data if bad is None else blank(data, bad, bad + 1)
    loss_of = with_routers if head == "mixtral" else own_loss
    first, second = two.run(_on_a_rank, tmp_path, head, data, bad, window)
    assert first == second == large_batches(head, kept, loss_of, 4 * window)


def _sharded(rank, folder):
    rig = rig_of(
        folder,
        "causal",
        GateCallback(),
        kind=with_loss(lambda _, logits, labels, __: masked_mean(logits, labels)),
        window=2,
        data=data_of("causal", 12),
    )
    rig.model.double()  # FSDP2 in PyTorch 2.7 adds up the ranks' float32 gradients on a CPU
    final = [
        p.full_tensor().flatten() for p in shard(rig).run().optimizer.param_groups[0]["params"]
    ]
    return torch.cat(final).tolist(), rig.logged("loss")


def test_a_mean_under_fsdp2(two, tmp_path):
    assert two.run(_sharded, tmp_path) == [large_batches("causal", data_of("causal", 12))] * 2


def _summing_on_a_rank(rank, folder):
    results = []
    for callbacks in ([], [GateCallback()]):
        rig = rig_of(folder, "causal", *callbacks, window=2, ddp_find_unused_parameters=False)
        rig.compute_loss_func = lambda out, labels, **_: each_token(out.logits, labels).sum()
        results.append(outcome(rig))
    return results


def test_a_sum_keeps_its_bits_on_two_ranks(two, tmp_path):
    for theirs, ours in two.run(_summing_on_a_rank, tmp_path):
        assert ours == theirs
