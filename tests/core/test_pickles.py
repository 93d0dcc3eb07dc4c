"""Pickles of the first release load for ever, and new ones name only public modules."""

import math
import pickle

import pytest
from support.pickles import FOLDER, frozen, old_and_new
from support.programs import ROOT, run_python

import gradgate as g


def test_rules_and_schedules():
    expected = [
        g.GlobalNorm(2, 3, only="a.*"),
        g.TensorNorm(2, exclude=["*.bias"]),
        g.Value(-1, 2),
        g.AGC(0.1, unit_axis=1),
        g.AutoClip(50, 8),
        g.ZClip(z=2),
        g.AdaGC(warmup=3),
        g.SkipSpikes(4.0),
        g.Schedule({1: 2, 3: 4}, "update", 1),
    ]
    for loaded in old_and_new("rules"):
        assert loaded == expected


def test_reports():
    for applied, skipped in old_and_new("reports"):
        assert (applied.step, applied.norm, applied.clipped, applied.weight) == (0, 5, True, 4)
        assert (applied.loss_scale, dict(applied.tensor_norms)) == (8, {"w": 5})
        assert (skipped.reason, skipped.nonfinite, skipped.nonfinite_batches) == (
            "nonfinite",
            ("w",),
            (1,),
        )
        assert math.isnan(skipped.loss)


def test_a_report_pickles_every_field():
    report = frozen("reports")[0]
    assert report.__reduce__()[2]["fields"].keys() == report.as_dict().keys()


def test_a_report_of_version_3():
    report = pickle.loads((ROOT / "tests/frozen/report-3.pickle").read_bytes())
    assert (report.loss, report.metrics) == (0.0, {"accuracy": 0.5})


def test_errors():
    for errors in old_and_new("errors"):
        assert list(map(type, errors)) == [g.NonFiniteGradientError, g.TooManySkipsError]


def test_a_clipper_goes_on_from_its_state(host):
    """It has seen the norms 5 and 10, so AutoClip(100) lets 10 through and AdaGC then acts."""
    fresh = host.Clipper(
        [g.AutoClip(100, 4), g.AdaGC(ratio=1.5, beta=0.5, warmup=1, max_norm=100)],
        on_nonfinite="skip",
    )
    for gradient in ([3.0, 4.0], [6.0, 8.0], [30.0, 40.0]):
        expected = host.run(fresh, host.make({"w": gradient}))
    for clipper in old_and_new(f"clipper-{host.name}"):
        report = host.run(clipper, host.make({"w": [30.0, 40.0]}))
        assert (report.step, report.norm_after) == (2, pytest.approx(expected.norm_after))
        assert report.clipped
        assert host.run(clipper, host.make({"w": [math.nan, 0.0]})).skipped


def test_a_clipper_keeps_what_the_user_has_set_on_it_and_refuses_a_later_format():
    clipper = frozen("clipper-numpy")
    clipper.note = "warm-up"
    assert pickle.loads(pickle.dumps(clipper)).note == "warm-up"
    with pytest.raises(ValueError, match="Upgrade gradgate"):
        clipper.__setstate__({**clipper.__getstate__(), "version": 99})


def test_an_old_pickle_loads_before_gradgate_is_imported():
    program = (
        f"import pickle; print(pickle.load(open({str(FOLDER / 'clipper-numpy.pkl')!r}, 'rb')))"
    )
    assert run_python(program).startswith("Clipper([AutoClip(percentile=100.0")
