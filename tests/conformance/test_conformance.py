"""Guarantees 1 to 4 and 8, for every framework's Clipper on every kernel path."""

import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference
from support.reference import PRECISION, assert_elements, assert_same_bits, close

from gradgate import AutoClip, GlobalNorm, NonFiniteGradientError, TensorNorm, Value

ORDERS = [0.5, 1, 2, 3, 7.5, math.inf]
# Around the vector widths, the unrolled loops and the chunks.
SHAPES = [(), (1,), (0,), (3, 0), (7,), (33,), (5, 103), (2, 3, 4, 5), (65_536,), (3, 47_001)]


def normal(shapes, dtype, seed=0):
    random = np.random.default_rng(seed)
    parts = (1, 1j) if "complex" in dtype else (1,)
    return [sum(part * random.standard_normal(shape) for part in parts) for shape in shapes]


def test_the_report_has_the_norm_before_and_after(host, dtype):
    parameters = host.make({"a": [3.0], "b": [4.0]}, dtype)
    report = host.clip(1.0, parameters)
    assert (report.norm, report.norm_after) == close((5, 1))
    assert (report.step, report.clipped, report.skipped, report.reason) == (0, True, False, None)
    assert report.tensor_norms == close({"a": 3, "b": 4})
    assert_elements(host.read(parameters), [[0.6], [0.8]], dtype)


EXTREMES = {
    "float16": [[60000.0] * 4, [6e-8, 1.2e-7]],
    "bfloat16": [[3e20, 4e20], [3e-30, 4e-30], [3e37] * 4],
    "float32": [[3e20, 4e20], [3e-30, 4e-30], [3e37, 1e-37]],
    "float64": [[3e200, 4e200], [3e-200, 4e-200], [1e300, 1e-300]],
    "complex64": [[3e20 + 4e20j], [3e-30 + 4e-30j]],
    "complex128": [[3e200 + 4e200j], [3e-200 + 4e-200j]],
}


@pytest.mark.parametrize("ord", [1, 2, 3, math.inf])
def test_nothing_overflows_or_underflows(host, dtype, ord):
    for values in EXTREMES[dtype]:
        parameters = host.make([values], dtype)
        (before,) = host.read(parameters)
        report = host.clip(GlobalNorm(1.0, ord), parameters)
        assert report.norm == close(reference.norm([before]), PRECISION[dtype].norm)
        expected = before / max(1, reference.norm([before], ord))
        assert_elements(host.read(parameters), [expected], dtype)


def test_a_norm_too_great_for_its_dtype_still_clips(host, dtype):
    most = {4: 6e4, 37: 3e38, 300: 1.5e308}[PRECISION[dtype].exponents]
    parameters = host.make([[most, most], [most, most]], dtype)
    report = host.clip(8.0, parameters)
    assert not report.skipped
    assert report.norm_after == close(8)
    assert_elements(host.read(parameters), [[4, 4], [4, 4]], dtype)


@pytest.mark.parametrize("ord", ORDERS)
def test_global_norm_of_any_order_and_shape(host, dtype, ord):
    parameters = host.make(normal(SHAPES, dtype), dtype)
    before = host.read(parameters)
    report = host.clip(GlobalNorm(reference.norm(before, ord) / 3, ord), parameters)
    rel = PRECISION[dtype].norm
    assert report.norm == close(reference.norm(before), rel)
    assert report.norm_after == close(reference.norm(before) / 3, rel)
    assert list(report.tensor_norms.values()) == close([reference.norm([g]) for g in before], rel)
    assert_elements(host.read(parameters), [g / 3 for g in before], dtype)


@pytest.mark.parametrize("ord", [1, 2, math.inf])
def test_tensor_norm(host, dtype, ord):
    parameters = host.make(normal(SHAPES, dtype), dtype)
    before = host.read(parameters)
    host.clip(TensorNorm(3.0, ord), parameters)
    expected = [g / max(1, reference.norm([g], ord) / 3) for g in before]
    assert_elements(host.read(parameters), expected, dtype)


@pytest.mark.parametrize(("lower", "upper"), [(-0.5, 0.5), (-2, 0.25), (1, 2), (0, math.inf)])
def test_value(host, dtype, lower, upper):
    parameters = host.make(normal(SHAPES, dtype), dtype)
    before = host.read(parameters)
    report = host.clip(Value(lower, upper), parameters)
    expected = [np.clip(g.real, lower, upper) for g in before]
    if "complex" in dtype:
        expected = [
            e + 1j * np.clip(g.imag, lower, upper) for e, g in zip(expected, before, strict=True)
        ]
    for got, wanted in zip(host.read(parameters), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert report.clipped
    assert report.norm_after == close(reference.norm(expected))


@given(data=st.data())
def test_any_finite_gradients(host, dtype, data):
    reach = PRECISION[dtype].exponents - 2
    exponent = data.draw(st.integers(-reach, reach))
    ord = data.draw(st.sampled_from([1, 2, 2, 4, math.inf]))
    numbers = st.integers(-1000, 1000).map(lambda n: n / 100 * 10.0**exponent)
    lists = st.lists(st.lists(numbers, min_size=1, max_size=20), min_size=1, max_size=4)
    parameters = host.make(data.draw(lists), dtype)
    before = host.read(parameters)
    limit = data.draw(st.floats(0.01, 100)) * 10.0**exponent
    report = host.clip(GlobalNorm(limit, ord), parameters)
    assert report.norm == close(reference.norm(before), PRECISION[dtype].norm)
    factor = limit / max(limit, reference.norm(before, ord))
    assert_elements(host.read(parameters), [g * factor for g in before], dtype)


@pytest.mark.parametrize(
    "clip", [None, 1e4, math.inf, TensorNorm(1e4), Value(1e6), Value(1e3)], ids=repr
)
def test_gradients_within_the_limit_keep_their_bits(host, dtype, clip):
    parameters = host.make([*normal(SHAPES[:8], dtype), [-0.0, 0.0]], dtype)
    before = host.read(parameters)
    report = host.clip(clip, parameters)
    assert_same_bits(host.read(parameters), before)
    assert not report.clipped
    assert report.norm_after == report.norm


def test_a_norm_equal_to_the_limit_is_not_clipped(host):
    assert not host.clip(4.0, host.make([[0.0, 4.0]])).clipped


@pytest.mark.parametrize("rule", [GlobalNorm(0), TensorNorm(0), Value(0)], ids=repr)
@pytest.mark.parametrize("values", [[0.0, 0.0], [3.0, 4.0]])
def test_a_limit_of_zero_gives_zeros(host, rule, values):
    parameters = host.make([values])
    assert host.clip(rule, parameters).norm_after == 0
    np.testing.assert_array_equal(host.read(parameters), [[0, 0]])


def test_a_parameter_listed_twice_counts_once(host):
    (parameter,) = host.make([[3.0, 4.0]])
    assert host.clip(1.0, [parameter, parameter]).norm == close(5)
    assert_elements(host.read([parameter]), [[0.6, 0.8]], "float32")


def test_absent_gradients_are_passed_over(host):
    parameters = host.make([None, [3.0, 4.0]])
    assert host.clip(1.0, parameters).tensor_norms == close({"1": 5})
    assert_elements(host.read(parameters[1:]), [[0.6, 0.8]], "float32")


@pytest.mark.parametrize("clip", [1.0, Value(1), TensorNorm(1, 3)], ids=repr)
@pytest.mark.parametrize("gradients", [[], [None]])
def test_no_gradients(host, clip, gradients):
    report = host.clip(clip, host.make(gradients))
    assert (report.norm, report.clipped, report.skipped, report.tensor_norms) == (
        0,
        False,
        False,
        {},
    )


def test_mixed_dtypes_share_one_norm(host):
    dtypes = host.dtypes_on(host.path)
    parameters = [host.make([[3.0, 4.0]], dtype)[0] for dtype in dtypes]
    norm = 5 * math.sqrt(len(dtypes))
    assert host.clip(norm / 2, parameters).norm == close(norm)
    assert_elements(host.read(parameters), [[1.5, 2]] * len(dtypes), "float32")


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", [0, 69_999])
def test_nonfinite_gradients_are_named_and_left_as_found(host, dtype, bad, where):
    spoilt = np.full(70_000, 3.0)
    spoilt[where] = bad
    parameters = host.make({"good": [30.0, 40.0], "bad": spoilt}, dtype)
    before = host.read(parameters)
    rules = [Value(1), GlobalNorm(1, only="good")]
    with pytest.raises(NonFiniteGradientError, match="of 'bad', at step 0"):
        host.clip(rules, parameters)
    report = host.clip(rules, parameters, on_nonfinite="skip")
    assert (report.skipped, report.reason, report.nonfinite) == (True, "nonfinite", ("bad",))
    assert not report.clipped
    np.testing.assert_equal(report.norm, abs(bad))
    assert report.tensor_norms["good"] == close(50)
    assert_same_bits(host.read(parameters), before)


def test_each_rule_sees_what_the_one_before_left(host):
    parameters = host.make([[30.0, 40.0], [0.0, 1.0]])
    report = host.clip([TensorNorm(5), Value(3), GlobalNorm(3.5, ord=1)], parameters)
    assert_elements(host.read(parameters), [[1.5, 1.5], [0, 0.5]], "float32")
    assert report.norm_after == close(math.sqrt(4.75))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (GlobalNorm(1, only="*.weight"), [0.6, 12, 0.8]),
        (GlobalNorm(1, exclude="*.bias"), [0.6, 12, 0.8]),
        (TensorNorm(1, only=["a.*", "b.*"], exclude="a.weight"), [3, 1, 1]),
        (Value(2, only="a.*"), [2, 2, 4]),
    ],
    ids=repr,
)
def test_only_and_exclude(host, rule, expected):
    parameters = host.make(
        {"module.a.weight": [3.0], "a._orig_mod.bias": [12.0], "b.weight": [4.0]}
    )
    report = host.clip(rule, parameters)
    assert report.tensor_norms == close({"a.weight": 3, "a.bias": 12, "b.weight": 4})
    assert_elements(host.read(parameters), [[value] for value in expected], "float32")


@pytest.mark.parametrize("option", ["only", "exclude"])
def test_a_pattern_that_matches_nothing_fails_before_any_write(host, option):
    parameters = host.make({"weight": [3.0, 4.0]})
    with pytest.raises(ValueError, match=f"{option}='wieght' matches no parameter"):
        host.clip([Value(1), GlobalNorm(1, **{option: ["weight", "wieght"]})], parameters)
    np.testing.assert_array_equal(host.read(parameters), [[3, 4]])


def test_the_same_bits_on_every_run(host):
    runs = [host.make(normal(SHAPES, "float32")) for _ in range(2)]
    assert host.clip(1.0, runs[0]).as_dict() == host.clip(1.0, runs[1]).as_dict()
    assert_same_bits(*map(host.read, runs))


def test_a_report_is_a_plain_snapshot(host):
    clipper, parameters = host.Clipper(1.0), host.make([[3.0, 4.0]])
    first, second = host.run(clipper, parameters), host.run(clipper, parameters)
    assert (first.step, first.norm, second.step, second.norm) == close((0, 5, 1, 1))
    assert json.loads(json.dumps(first.as_dict())) == first.as_dict()
    assert pickle.loads(pickle.dumps(first)).as_dict() == first.as_dict()
    assert [type(x) for x in (first.step, first.norm, first.clipped)] == [int, float, bool]
    with pytest.raises(AttributeError, match="read-only"):
        first.norm = 0
    with pytest.raises(TypeError):
        first.tensor_norms["0"] = 0


def test_the_step_survives_a_state_dict(host):
    clipper, resumed = host.Clipper(1.0), host.Clipper(2.0)
    host.run(clipper, host.make([[1.0]]))
    resumed.load_state_dict(json.loads(json.dumps(clipper.state_dict())))
    assert host.run(resumed, host.make([[1.0]])).step == 1


def test_a_clipper_can_be_pickled(host):
    clipper = host.Clipper(AutoClip(0))
    host.run(clipper, host.make([[1.0]]))
    report = host.run(pickle.loads(pickle.dumps(clipper)), host.make([[5.0]]))
    assert (report.step, report.norm_after) == close((1, 1))


def test_a_clipper_cannot_drop_and_says_so(host):
    with pytest.raises(ValueError, match="must be 'raise' or 'skip', not 'drop'"):
        host.Clipper(1.0, on_nonfinite="drop")
