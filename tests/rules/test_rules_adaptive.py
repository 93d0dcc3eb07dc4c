"""The adaptive rules' arguments, their stored state, and their formulas on arbitrary runs."""

import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import adaptive
from support.programs import ROOT
from support.reference import close

from gradgate import AGC, AdaGC, AutoClip, SkipSpikes, ZClip
from gradgate.numpy import Clipper

FROZEN = ROOT / "tests/frozen"

# Few distinct values, so that there are ties.
norms = st.integers(1, 40).map(lambda n: 1.3**n / 100)
runs = st.lists(norms, min_size=6, max_size=60)


def reports(rule, run):
    clipper = Clipper(rule)
    return [clipper(np.array([norm])) for norm in run]


@pytest.mark.parametrize(
    ("rule", "option", "value", "error"),
    [
        (AGC, "ratio", -1, ValueError),
        (AGC, "eps", -1, ValueError),
        (AGC, "eps", math.inf, ValueError),
        (AGC, "unit_axis", 1.0, TypeError),
        (AutoClip, "percentile", 101, ValueError),
        (AutoClip, "percentile", math.nan, ValueError),
        (AutoClip, "history", 0, ValueError),
        (AutoClip, "history", None, TypeError),
        (ZClip, "alpha", 1.5, ValueError),
        (ZClip, "z", -1, ValueError),
        (ZClip, "warmup", 0, ValueError),
        (ZClip, "max_norm", -1, ValueError),
        (AdaGC, "ratio", math.nan, ValueError),
        (AdaGC, "beta", -0.1, ValueError),
        (AdaGC, "warmup", -1, ValueError),
        (AdaGC, "max_norm", True, TypeError),
        (SkipSpikes, "sigma", -1, ValueError),
        (SkipSpikes, "history", 1, ValueError),
        (SkipSpikes, "warmup", 2.5, TypeError),
    ],
)
def test_bad_arguments_are_named(rule, option, value, error):
    with pytest.raises(error, match=f"^{option} "):
        rule(**{option: value})


def test_defaults():
    rules = [AGC(), AutoClip(), ZClip(), AdaGC(), SkipSpikes()]
    assert pickle.loads(pickle.dumps(rules)) == rules
    assert list(map(repr, rules)) == [
        "AGC(ratio=0.01, eps=0.001)",
        "AutoClip(percentile=10.0, history=10000)",
        "ZClip(alpha=0.97, z=2.5, warmup=25, max_norm=1.0)",
        "AdaGC(ratio=1.04, beta=0.99, warmup=100, max_norm=1.0)",
        "SkipSpikes(sigma=6.0, history=128, warmup=64)",
    ]


@given(runs, st.floats(0, 100), st.integers(1, 20))
def test_auto_clip(run, percentile, history):
    after = [report.norm_after for report in reports(AutoClip(percentile, history), run)]
    assert after == close(adaptive.auto_clip(run, percentile, history), 1e-9)


@given(runs, st.floats(0.5, 1), st.floats(0.5, 4), st.integers(1, 6), norms)
def test_zclip(run, alpha, z, warmup, cap):
    after = [report.norm_after for report in reports(ZClip(alpha, z, warmup, cap), run)]
    assert after == close(adaptive.zclip(run, alpha, z, warmup, cap), 1e-9)


@given(st.lists(st.tuples(norms, norms), min_size=6), st.floats(0.5, 3), st.floats(0, 1), norms)
def test_adagc(rows, ratio, beta, cap):
    clipper, after = Clipper(AdaGC(ratio, beta, 3, cap)), np.array(rows)
    for row in after:
        clipper([row[:1], row[1:]])
    np.testing.assert_allclose(after, adaptive.adagc(rows, ratio, beta, 3, cap), rtol=1e-9)


@given(runs, st.sampled_from([0.7, 2.1, 6.2]), st.integers(2, 20), st.integers(1, 20))
def test_skip_spikes(run, sigma, history, warmup):
    skipped = [report.skipped for report in reports(SkipSpikes(sigma, history, warmup), run)]
    assert skipped == adaptive.skip_spikes(run, sigma, history, warmup)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (ZClip(warmup=2, max_norm=0), 0),
        (AdaGC(warmup=2, max_norm=0), 0),
        (AdaGC(ratio=0, warmup=2), 0),
        (ZClip(z=math.inf, warmup=2, max_norm=math.inf), 1e6),
        (AdaGC(ratio=math.inf, warmup=2), 1e6),
    ],
    ids=repr,
)
def test_a_limit_of_0_zeroes_and_inf_never_clips(rule, expected):
    assert reports(rule, [1.0, 2.0, 1.0, 1e6])[-1].norm_after == expected


@given(
    st.sampled_from([10, 100, 1e6]),
    st.sampled_from([0, 0.05, 0.2]),
    st.sampled_from([64, 90, 300]),
    st.sampled_from([128, 1000]),
)
def test_skip_spikes_accepts_a_lasting_rise_and_guards_the_new_level(rise, noise, before, history):
    run = np.random.default_rng(0).uniform(1 - noise, 1 + noise, before + 200)
    run[before:] *= rise
    run[before + 20] *= 10
    skipped = [
        report.step - before
        for report in reports(SkipSpikes(history=history), run)
        if report.skipped
    ]
    assert skipped == [*range(8), 20]


@pytest.mark.parametrize("burst", [1, 3, 8])
def test_skip_spikes_skips_each_short_burst_whole(burst):
    run = [1.0] * 128 + ([100.0] * burst + [1.0] * 2) * 2
    assert [report.skipped for report in reports(SkipSpikes(), run)] == [n > 1 for n in run]


def test_skip_spikes_resumes_in_the_middle_of_a_rise():
    skipped, clipper = [], Clipper(SkipSpikes())
    for norm in [1.0] * 64 + [100.0] * 12:
        saved, clipper = json.dumps(clipper.state_dict()), Clipper(SkipSpikes())
        clipper.load_state_dict(json.loads(saved))
        skipped.append(clipper(np.array([norm])).skipped)
    assert skipped[64:] == [True] * 8 + [False] * 4


def test_adagc_follows_its_tensors_by_name():
    clipper = Clipper(AdaGC(1.0, warmup=1, max_norm=10))
    clipper({"a": np.array([1.0]), "b": np.array([2.0])})
    gradients = {"new": np.array([20.0]), "b": np.array([9.0]), "a": np.array([9.0])}
    clipper(gradients)
    assert np.concatenate(list(gradients.values())).tolist() == close([10, 2, 1])


def test_another_history_cannot_be_loaded():
    with pytest.raises(ValueError, match="arguments that it had in the saved run"):
        Clipper(AutoClip(history=5)).load_state_dict(Clipper(AutoClip(history=6)).state_dict())


def test_a_frozen_state_dict_goes_on_as_its_run_would():
    rules = [SkipSpikes(3, 4, 3), AutoClip(50, 4), ZClip(0.9, 1.0, 2, 10), AdaGC(1.5, 0.5, 2, 10)]
    loaded, whole = Clipper(rules), Clipper(rules)
    frozen = json.loads((FROZEN / "clipper-1-adaptive.json").read_text())
    loaded.load_state_dict(frozen)
    assert loaded.state_dict() == frozen

    def run(clipper, rows):
        made = [clipper({"a": np.array([a]), "b": np.array([b])}) for a, b in rows]
        return [report.norm_after for report in made]

    run(whole, [(3.0, 4.0), (6.0, 8.0), (3.0, 4.0)])
    rows = [(9.0, 1.0), (90.0, 1.0), (5.0, 12.0), (1.0, 1.0), (6.0, 8.0)]
    assert run(loaded, rows) == close(run(whole, rows), 1e-12)
