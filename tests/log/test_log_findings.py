"""What the findings say of runs whose story is known, and what they do not say of healthy ones."""

import math

import numpy as np
import pytest
import torch
from support import logs
from support.toy import Rig, stored

from gradgate import Log, read_log
from gradgate._log.analysis import Analysis
from gradgate._log.findings import findings, headline
from gradgate._log.reader import read
from gradgate.torch import Gate

NO_CLIP = "No update was clipped."


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def told(path):
    """The headline, and the findings but that on clipping nothing."""
    with path.open("rb") as file, np.errstate(all="ignore"):
        analysis = Analysis(read(file))
        return headline(analysis), [f.text for f in findings(analysis) if f.text != NO_CLIP]


def found(path, fields, count=100):
    return told(logs.by_hand(path, [{"step": i, "norm": 1, **fields(i)} for i in range(count)]))[1]


def norms(by_name):
    return {"norm": math.hypot(*by_name.values()), "tensor_norms": by_name}


def test_a_rollback_ends_the_skips_that_it_undid(path):
    rig = Rig(log=path)
    for _ in range(10):
        rig.feed(1.0)
    state = stored(rig.gate.state_dict())
    for _ in range(50):
        rig.feed(math.nan)
    assert "Every update since 10 was skipped: the run has stopped learning." in told(path)[1]
    rig.gate.load_state_dict(state)
    for _ in range(20):
        rig.feed(1.0)
    figures, sentences = told(path)
    assert (figures["updates"], figures["skipped"]) == ("30", "0")
    assert sentences == [
        "A rollback: the run went back to update 10 after update 59, so 50 records from there on "
        "are left out."
    ]
    assert [row["skipped"] for row in read_log(path)] == [False] * 30


def test_a_fresh_run_on_the_same_path_is_the_run(path):
    for steps, gradient in [(100, 50.0), (30, 1.0)]:
        rig = Rig(log=path)
        last = [rig.feed(gradient) for _ in range(steps)][-1]
    figures, sentences = told(path)
    assert (figures["updates"], figures["spikes"], figures["last loss"]) == ("30", "0", "-29")
    assert [row["loss"] for row in read_log(path)][-1] == last.loss == -29
    assert sentences == [
        "The run started afresh on this path, so what was recorded before is left out."
    ]


@pytest.mark.parametrize("seed", range(8))
def test_sparse_rewards_are_no_dead_layer(path, seed):
    rewarded = np.random.default_rng(seed).random(300) < 0.2
    run = [logs.report(i, **norms(dict.fromkeys("abc", float(r)))) for i, r in enumerate(rewarded)]
    share = f"{1 - rewarded.mean():.0%}"
    assert told(logs.write(path, run))[1] == [
        f"The gradient was exactly 0 in {share} of applied updates."
    ]


def test_a_dead_layer_is_found_among_sparse_rewards_and_a_rare_expert_is_not(path):
    chosen = np.random.default_rng(0).random((400, 40)) < 0.15

    def fields(i):
        experts = {f"expert.{k}": 0.1 * used for k, used in enumerate(chosen[i].tolist())}
        by_name = {"live": 1.0, "dead": 0.1 * (i < 300), **experts}
        return norms({name: norm * (i % 2 == 0) for name, norm in by_name.items()})

    warnings = [s for s in found(path, fields, 400) if "no gradient" in s]
    assert warnings == ["'dead' has had no gradient since update 300 (50 records)."]


def spike(path, rises, usual):
    (sentence, *_) = found(
        path,
        lambda i: norms({k: x * (rises.get(k, 1) if i == 50 else 1) for k, x in usual.items()}),
    )
    return sentence.partition("the usual norm")[2]


def test_a_spike_in_all_tensors_is_not_led_by_the_small_one_that_rose_most(path):
    usual = {f"h.{i}.weight": 1.0 for i in range(143)} | {"h.0.bias": 0.03}
    rises = dict.fromkeys(usual, 27) | {"h.0.bias": 900}
    assert pytest.approx(0.007, abs=1e-4) == 27**2 / (144 * 27**2)  # its share of the square
    assert spike(path, rises, usual) == ", across the model (the median tensor rose 27-fold)."


@pytest.mark.parametrize(
    ("rises", "expected"),
    [
        ({"a.x": 30, "tiny": 500}, ", led by 'a.x'."),
        ({"a.x": 20, "a.y": 20, "a.z": 20}, ", led by the module 'a'."),
        ({"a.x": 20, "b.x": 20, "c.x": 20}, "."),
    ],
)
def test_a_spike_is_laid_to_what_made_the_norm_rise(path, rises, expected):
    usual = {f"{module}.{name}": 1.0 for module in "abc" for name in "xyz"} | {"tiny": 1e-4}
    assert spike(path, rises, usual) == expected


def test_nan_is_listed_from_where_it_began(path):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(6)))
    with Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), log=path) as gate:
        hidden = model[:5](torch.ones(1, 2))
        gate.backward(model[5]((0 * hidden).sqrt()).sum())
        gate.step()
    assert told(path)[1] == [
        "1 update skipped for NaN or inf at update 0, in '4.bias', '4.weight', '3.bias' and 7 more "
        "(from the end of the model back)."
    ]


def test_a_killed_log_and_its_resumed_one_are_read_when_joined(path, tmp_path):
    run = [logs.report(step) for step in range(9)]
    killed, resumed = logs.write(tmp_path / "a", run[:6]), logs.write(tmp_path / "b", run[5:])
    path.write_bytes(killed.read_bytes()[:-30] + resumed.read_bytes())
    figures, sentences = told(path)
    assert (figures["updates"], sentences) == ("9", [])
    assert [row["step"] for row in read_log(path)] == list(range(9))


def skip(**fields):
    return {"skipped": True, "reason": "nonfinite", **fields}


def ratios(**odd):
    return {"update_ratios": {**dict.fromkeys("abcd", 1e-3), **odd}}


@pytest.mark.parametrize(
    ("fields", "finding"),
    [
        (lambda i: {"clipped": i > 1, "norm_after": 0.5}, "98% of updates, typically to 50% of"),
        (lambda i: {"norm": 9 if i == 50 else 1}, "1 spike reached the optimizer unclipped."),
        (lambda i: {"norm": 1.03**i}, "The median norm rose"),
        (lambda i: {"norm": i % 2 * 0.9**i}, "The median nonzero norm fell"),
        (lambda i: {"lr": max(0, 60 - i)}, "The learning rate has been 0 since update 60."),
        (lambda i: {"norm": int(i < 80)}, "has been exactly 0 since update 80."),
        (lambda i: {"loss_scale": 2.0 ** (16 - i)}, "fell below 1 at update 17."),
        (lambda i: skip(loss_scale=2.0 ** (16 - i)), "so it does not come from scaling"),
        (lambda i: {"step": i + 5 * (i > 9)}, "lacks 5 updates, from update 10"),
        (lambda i: {"step": 10 * i}, "The log holds one update in 10."),
        (lambda i: {"step": i - i // 10}, "the run had 4 more rollbacks"),
        (
            lambda i: {"rules": [f"Value({i // 60})"]},
            "The rules changed at update 60, to Value(1).",
        ),
        (lambda i: norms({"a": 1, "b": 0}), "'b' has had no gradient since update 0"),
        (lambda i: norms({**dict.fromkeys("abcdefg", 1), "h": 9}), "'h' usually makes up 92%"),
        (lambda i: {"drops": 2 * (i == 7)}, "2 micro-batches dropped, at update 7."),
        (
            lambda i: {"drops": 2 * (i % 10 == 3)},
            "dropped repeatedly: 20 micro-batches in 10 updates (10% of all), from update 3 to 93.",
        ),
        (lambda i: ratios(e=0), "The weights of 'e' did not move"),
        (lambda i: ratios(e=0.05), "'e' moves far more than the rest: by 0.05 of its norm in an"),
        (
            lambda i: ratios(e=1e-7, f=1e-8),
            "'f', 'e' move far less than the rest: the first by 1e-08",
        ),
    ],
)
def test_findings(path, fields, finding):
    assert finding in " ".join(found(path, fields))


@pytest.mark.parametrize(
    "fields",
    [
        lambda i: {"loss_scale": 0.5},
        lambda i: {"rules": ["Value(1)"]},
        lambda i: ratios(**{"a.bias": 0.1, "norm.weight": 2e-5}),
        lambda i: ratios(zero_at_first="Infinity" if i == 0 else 1 / (i + 1) ** 2),
        lambda i: {"lr": 0, "lrs": [0, 0.1]},
        lambda i: {"lr": max(0, min(i, 97 - i))},
        lambda i: {"loss": 0.3 if i % 8 == 3 else -0.013 + 3e-5 * i},
        lambda i: {"loss": 2 + 30 * (40 < i < 60)},
        lambda i: {"loss": 2 + 30 * (i > 96)},
        lambda i: {"loss": max(0.5**i, 1e-8 * i)},
    ],
    ids="low-scale rules bias zeros one-rate schedule rewards recovered just-now converged".split(),  # noqa: SIM905
)
def test_what_is_no_finding(path, fields):
    assert found(path, fields) == []


@pytest.mark.parametrize("count", [30, 100, 3000])
@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_healthy_run_has_no_findings(path, seed, count):
    noise = np.random.default_rng(seed).lognormal(0, [0.15, 0.4], (count, 2)).tolist()

    def fields(i):
        return {**norms({"a": noise[i][0]}), "loss": noise[i][1] * (1 + 1 / (1 + i))}

    assert found(path, fields, count) == []


@pytest.mark.parametrize("shift", [0, -5])
@pytest.mark.parametrize(("count", "onset"), [(100, 72), (5000, 4321)])
def test_a_loss_that_rose_and_stayed_up(path, count, onset, shift):
    noise = np.random.default_rng(0).normal(0, 0.05, count).tolist()
    (sentence,) = found(
        path, lambda i: {"loss": shift + 2 + 6 / (1 + i) + noise[i] + 1.5 * (i >= onset)}, count
    )
    assert sentence.startswith(f"The loss rose at about update {onset} and stayed up")


def test_a_rate_of_zero_is_told_and_not_the_weights_that_it_holds_still(path):
    sentences = found(path, lambda i: {"lr": 0, "update_ratios": {"a": 0}})
    assert sentences == ["The learning rate has been 0 since update 0."]


def test_a_loss_scalers_own_skips_are_told_apart_from_a_bad_batch(path):
    model = torch.nn.Linear(1, 1, bias=False)
    scaler = torch.amp.GradScaler("cpu", growth_interval=20)
    with Gate(model, torch.optim.SGD(model.parameters(), 1e-3), scaler=scaler, log=path) as gate:
        for step in range(60):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.tensor([math.nan if step == 50 else 1.0])).float().sum()
            gate.backward(loss)
            gate.step()
    assert told(path)[1] == [
        "1 update skipped for NaN or inf at update 50, in 'weight'.",
        "3 updates skipped while the loss scaler sought its scale, as is usual in float16.",
    ]


def test_a_last_loss_from_before_the_end_has_its_step(path):
    found(path, lambda i: {"loss": 2 if i < 80 else "NaN"})
    assert told(path)[0]["last loss"] == "2 at 79"


def test_each_explanation_is_told_and_many_of_a_kind_once(path):
    def explained(step, module):
        return {"explanation": {"module": module}, "explanation_text": f"Row {step}\nof {module}."}

    few = found(path, lambda i: explained(i, "a") if i in (3, 4) else {})
    assert few == ["Update 3: Row 3 of a.", "Update 4: Row 4 of a."]
    many = found(path, lambda i: explained(i, "b" if i == 50 else "a"))
    assert many == ["Update 0, and 98 more like it: Row 0 of a.", "Update 50: Row 50 of b."]
    assert found(path, lambda i: explained(i, i))[10:] == [
        "Other explanations are on record for 90 more updates."
    ]


def test_a_real_healthy_transformer_has_no_warning_and_a_slow_layer_has(path):
    def train(rate_of_head):
        torch.manual_seed(0)
        block = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
        model = torch.nn.Sequential(torch.nn.Embedding(20, 16), block, torch.nn.Linear(16, 20))
        groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters()}]
        groups[1]["lr"] = rate_of_head
        with Gate(model, torch.optim.AdamW(groups, lr=3e-3), health=2, log=Log(path, "w")) as gate:
            for _ in range(60):
                tokens = torch.randint(20, (32,))
                gate.backward(torch.nn.functional.cross_entropy(model(tokens), tokens))
                gate.step()
        return told(path)[1]

    assert train(3e-3) == []
    assert train(1e-12)[0].startswith("The weights of '2.weight', '2.bias' did not move")


def test_a_loss_that_rises_slowly_and_then_explodes_is_dated_by_its_start(path):
    def loss(i):
        return (
            3 - i / 7 if i <= 7 else 2 + 1.4 * (i - 7) / 23 if i <= 30 else 3.4 * 1.21 ** (i - 30)
        )

    (sentence,) = found(path, lambda i: {"loss": loss(i)}, 97)
    assert 8 <= int(sentence.split()[6]) <= 15


def test_growth_is_named_before_the_run_dies(path):
    def fields(i):
        peaks = {"a": 3 + i / 50, "a:logits": 20 * 1.07 ** max(i - 30, 0), "b:logits": 1 + i}
        return {"peaks": peaks, "weight_norms": {"a.weight": 1.06**i, "b.weight": 1 + i / 9}}

    logits, norm = sorted(found(path, fields))
    assert logits.startswith("The logits in 'a' grew from 20 to 2,131 after update 40.")
    assert norm.startswith("The norm of 'a.weight' grew from 1 to 320 after update 11.")


def test_a_bias_that_starts_at_zero_has_not_grown(path):
    def fields(i):
        ratios = {"bias": 1 / i if i else "Infinity"}
        return {"weight_norms": {"bias": 1e-6 * (1 + i) ** 2}, "update_ratios": ratios}

    assert found(path, fields) == []


def test_a_recovery_is_told_in_the_place_of_the_rise_that_it_ended(path):
    def fields(i):
        back = {"skipped": True, "reason": "diverged", "recovered": 25, "lr_factor": 0.3}
        return {"loss": 9 if 60 <= i <= 90 else 1, **(back if i == 90 else {})}

    assert found(path, fields) == [
        "The weights went bad at update 90. The run went back to those of update 25, with 0.3 "
        "times the learning rate."
    ]
