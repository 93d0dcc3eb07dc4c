"""The adaptive rules against their formulas, for every framework's Clipper on every kernel path."""

import json
import math

import numpy as np
import pytest
from support import adaptive, reference
from support.reference import assert_elements, assert_same_bits, close

from gradgate import AGC, AdaGC, AutoClip, GlobalNorm, SkipSpikes, Value, ZClip

STATEFUL = [
    AutoClip(30, history=7),
    ZClip(0.9, 2.0, warmup=4, max_norm=math.inf),
    AdaGC(1.1, 0.8, warmup=4, max_norm=math.inf),
    SkipSpikes(3, history=6, warmup=4),
]
each_stateful = pytest.mark.parametrize("rule", STATEFUL, ids=lambda rule: type(rule).__name__)
# Units that are narrow and wide, few and many, and longer than a chunk.
SHAPES = [(), (1,), (0,), (3, 0), (9,), (1, 5), (5, 1), (7, 103), (3, 4, 5), (2, 3, 4, 5)]
SHAPES += [(2, 3, 2, 3, 70), (1100, 3), (2, 70_001)]


def noisy(count=24, scale=1.0):
    """Rows of two tensors' norms, with spikes, that a float32 holds exactly."""
    rows = np.random.default_rng(0).lognormal(0, 0.2, (count, 2)) * [1, 0.1]
    rows[8::7] *= [[9, 30]]
    return (rows * scale).astype(np.float32).astype(float)


def joint(rows):
    return [math.hypot(*row) for row in rows]


def feed(host, clipper, rows):
    """The report of each update, and the two gradients of one element that it leaves."""
    reports, after = [], []
    for row in rows:
        parameters = host.make({"a": [row[0]], "b": [row[1]]})
        reports.append(host.run(clipper, parameters))
        after.append(np.concatenate(host.read(parameters)))
    return reports, np.array(after)


def units(host, dtype):
    """Parameters of which some units are above their limit, with their gradients and weights."""
    random = np.random.default_rng(0)
    parts = (1, 1j) if "complex" in dtype else (1,)

    def draw():
        arrays = [sum(p * random.standard_normal(shape) for p in parts) for shape in SHAPES]
        return host.read(host.make(arrays, dtype))

    gradients, weights = draw(), draw()
    return host.make(gradients, dtype, weights), gradients, weights


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_agc_for_any_rank_and_axis(host, dtype, axis):
    parameters, gradients, weights = units(host, dtype)
    report = host.clip(AGC(0.97, unit_axis=axis), parameters)
    pairs = zip(gradients, weights, strict=True)
    expected = [adaptive.agc(g, w, 0.97, 1e-3, axis) for g, w in pairs]
    assert_elements(host.read(parameters), expected, dtype)
    assert report.clipped
    assert report.norm_after == close(reference.norm(host.read(parameters)))


def test_agc_takes_the_frameworks_output_axis(host):
    gradient, weight = np.array([[3.0, 4.0], [0.0, 0.5]]), np.array([[1.0, 0.0], [0.0, 2.0]])
    parameters = host.make([gradient], weights=[weight])
    host.clip(AGC(1.0), parameters)
    expected = adaptive.agc(gradient, weight, 1.0, 1e-3, host.matrix_output_axis)
    assert_elements(host.read(parameters), [expected], "float32")


@pytest.mark.parametrize(
    ("rule", "gradient", "weight", "expected"),
    [
        (AGC(0.5, eps=2), [3, 4], [0, 0], [0.6, 0.8]),
        (AGC(0.5, eps=2), [3, 4], [math.nan, 9], [0.6, 0.8]),
        (AGC(0.5, eps=2), [3, 4], [math.inf, 9], [0.6, 0.8]),
        (AGC(1, eps=0), [0, 0], [0, 0], [0, 0]),
        (AGC(0), [3, 4], [1, 1], [0, 0]),
        (AGC(math.inf, eps=0), [3, 4], [0, 0], [3, 4]),
        (AGC(1), [3e30, 4e30], [0, 1e20], [6e19, 8e19]),
        (AGC(1, eps=0), [3e-25, 4e-25], [0, 1e-30], [6e-31, 8e-31]),
    ],
)
def test_agc_at_the_edges(host, rule, gradient, weight, expected):
    parameters = host.make([gradient], weights=[weight])
    host.clip(rule, parameters)
    assert_elements(host.read(parameters), [expected], "float32")


def test_agc_leaves_alone_what_is_excluded_absent_or_below_its_limit(host):
    gradients = {"none": None, "out": [[3.0, 4.0]], "small": [[0.1, 0.2]], "big": [3.0, 4.0]}
    parameters = host.make(gradients)
    kept = [parameters["out"], parameters["small"]]
    before = host.read(kept)
    host.clip(AGC(0.5**0.5, exclude="out"), parameters)
    assert_same_bits(host.read(kept), before)
    assert_elements(host.read([parameters["big"]]), [[0.6, 0.8]], "float32")
    assert not host.clip(AGC(100), parameters).clipped


def test_agc_refuses_an_axis_before_any_rule_writes(host):
    parameters = host.make({"bias": [5.0], "weight": [[3.0, 4.0]]})
    with pytest.raises(ValueError, match="unit_axis=2 is out of range for 'weight'"):
        host.clip([Value(1), AGC(unit_axis=2)], parameters)
    assert_same_bits(host.read(parameters), [np.array([5.0]), np.array([[3.0, 4.0]])])


def test_agc_sees_the_rule_before_and_is_seen_by_the_next(host):
    parameters = host.make([[30.0, 40.0], [0.0, 1.0]], weights=[[0.0, 3.0], [0.0, 9.0]])
    first = GlobalNorm(math.hypot(50, 1) / 2)
    host.clip([first, AGC(0.4), GlobalNorm(0.13)], parameters)
    assert_elements(host.read(parameters), [[0.072, 0.096], [0, 0.05]], "float32")


@pytest.mark.parametrize("scale", [1, 1e25, 1e-25])
class TestFormulas:
    """The squares of the extreme scales do not fit a float32."""

    @pytest.mark.parametrize(("percentile", "history"), [(10, 50), (65, 5), (0, 3), (100, 1)])
    def test_auto_clip(self, host, scale, percentile, history):
        rows = noisy(16, scale)
        rows[3:6] = rows[2]
        _, after = feed(host, host.Clipper(AutoClip(percentile, history)), rows)
        assert joint(after) == close(adaptive.auto_clip(joint(rows), percentile, history))

    @pytest.mark.parametrize("cap", [1.1, math.inf])
    def test_zclip(self, host, scale, cap):
        rows, arguments = noisy(scale=scale), (0.9, 1.5, 5, cap * scale)
        _, after = feed(host, host.Clipper(ZClip(*arguments)), rows)
        assert joint(after) == close(adaptive.zclip(joint(rows), *arguments))

    def test_adagc(self, host, scale):
        rows, arguments = noisy(scale=scale), (1.2, 0.7, 5, 0.9 * scale)
        _, after = feed(host, host.Clipper(AdaGC(*arguments)), rows)
        assert_elements(after, adaptive.adagc(rows, *arguments), "float32")

    @pytest.mark.parametrize(("history", "warmup"), [(12, 4), (4, 10)])
    def test_skip_spikes(self, host, scale, history, warmup):
        rows = noisy(scale=scale)
        reports, after = feed(host, host.Clipper(SkipSpikes(3, history, warmup)), rows)
        expected = adaptive.skip_spikes(joint(rows), 3, history, warmup)
        assert any(expected)
        assert [r.reason for r in reports] == ["spike" if skip else None for skip in expected]
        assert_same_bits(after, rows)


def test_adagc_cuts_the_small_tensor_that_a_global_limit_misses(host):
    _, after = feed(host, host.Clipper(AdaGC(warmup=3)), [[0.01, 0.8]] * 5 + [[0.5, 0.8]])
    assert_elements([after[-1]], [[0.0104, 0.8]], "float32")


def test_adagc_lets_in_a_tensor_whose_first_gradients_are_zero(host):
    rows = [[0, 0.5]] * 4 + [[3, 0.5], [0, 0.5], [3, 0.5]]
    _, after = feed(host, host.Clipper(AdaGC(warmup=2)), rows)
    assert_elements(after[4:], [[1, 0.5], [0, 0.5], [1.04, 0.5]], "float32")


def test_skip_spikes_ignores_jitter_and_accepts_a_new_level(host):
    rows = [[1, 0]] * 8 + [[1.05, 0]] + [[10, 0]] * 14
    reports, _ = feed(host, host.Clipper(SkipSpikes(history=16, warmup=4)), rows)
    assert [reports[i].skipped for i in (8, 9, 10, -2, -1)] == [False, True, True, False, False]


def test_skip_spikes_accepts_a_hundredfold_rise_after_eight_skips(host):
    rows = [[1, 0]] * 6 + [[100, 0]] * 11 + [[1000, 0]]
    reports, _ = feed(host, host.Clipper([SkipSpikes(warmup=6), 1.0]), rows)
    assert [r.step for r in reports if r.skipped] == [*range(6, 14), 17]


def test_a_spike_is_judged_raw_and_leaves_no_trace_in_the_other_rules(host):
    clipper = host.Clipper([Value(2), AGC(1), *STATEFUL])
    feed(host, clipper, noisy(6))
    before = clipper.state_dict()["rules"]
    (report,), after = feed(host, clipper, [[64, 64]])
    assert (report.reason, report.clipped, after.tolist()) == ("spike", False, [[64, 64]])
    now = clipper.state_dict()["rules"]
    assert now[:3] == before[:3]
    assert now[3] != before[3]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nonfinite_gradient_changes_no_state_and_no_gradient(host, bad):
    clipper = host.Clipper([AGC(), *STATEFUL], on_nonfinite="skip")
    for row in noisy(6):
        before = clipper.state_dict()["rules"]
        (report,), after = feed(host, clipper, [[bad, 64]])
        assert report.reason == "nonfinite"
        assert_same_bits(after, np.array([[bad, 64]]))
        assert clipper.state_dict()["rules"][:2] == before[:2]
        feed(host, clipper, [row])
    undisturbed = host.Clipper([AGC(), *STATEFUL])
    feed(host, undisturbed, noisy(6))
    assert clipper.state_dict()["rules"] == undisturbed.state_dict()["rules"]


@each_stateful
def test_zero_gradients_teach_a_rule_nothing(host, rule):
    rows = noisy(10)
    _, expected = feed(host, host.Clipper(rule), rows)
    _, after = feed(host, host.Clipper(rule), [*rows[:6], *[[0, 0]] * 8, *rows[6:]])
    assert_same_bits(after[14:], expected[6:])
    reports, after = feed(host, host.Clipper(rule), [[0, 0]] * 6 + [[0.5, 0.25]])
    assert not reports[-1].skipped
    assert after[-1].tolist() == [0.5, 0.25]


@each_stateful
def test_a_norm_too_great_for_a_float_keeps_the_state_finite(host, rule):
    clipper = host.Clipper(rule)
    _, after = feed(host, clipper, [[3e38, 3e38], *noisy(5), [3e38, 3e38], [1, 1]])
    assert np.isfinite(after).all()
    json.dumps(clipper.state_dict(), allow_nan=False)


@each_stateful
@pytest.mark.parametrize("stop", [0, 2, 9])
def test_resuming_is_exact(host, rule, stop):
    rows, whole, first, second = noisy(16), *(host.Clipper(rule) for _ in range(3))
    expected, gradients = feed(host, whole, rows)
    feed(host, first, rows[:stop])
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    reports, after = feed(host, second, rows[stop:])
    assert [r.as_dict() for r in reports] == [r.as_dict() for r in expected[stop:]]
    assert_same_bits(after, gradients[stop:])
    assert second.state_dict() == whole.state_dict()


def test_each_rule_learns_from_its_own_tensors_as_the_one_before_left_them(host):
    rows = noisy(16)
    rules = [Value(2), AutoClip(80, 5, only="a"), ZClip(0.9, 1.5, 5, 9, exclude="a")]
    _, after = feed(host, host.Clipper(rules), rows)
    a, b = np.minimum(rows, 2).T.tolist()
    assert after[:, 0].tolist() == close(adaptive.auto_clip(a, 80, 5))
    assert after[:, 1].tolist() == close(adaptive.zclip(b, 0.9, 1.5, 5, 9))
