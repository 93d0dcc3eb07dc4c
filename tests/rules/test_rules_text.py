"""`clip=` and `accumulate=` as text."""

import copy
import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradgate
from gradgate import (
    AGC,
    AdaGC,
    AutoClip,
    Budget,
    GlobalNorm,
    Schedule,
    SkipSpikes,
    TensorNorm,
    Value,
    ZClip,
)
from gradgate._core.schedule import as_schedule
from gradgate._rules.clip import as_rules

RULES = [
    kind
    for kind in (getattr(gradgate, name) for name in gradgate.__all__)
    if kind in gradgate.Rule.__subclasses__()
]
limits = st.floats(0, math.inf)
fractions, counts = st.floats(0, 1), st.integers(2, 10**6)
patterns = st.none() | st.text() | st.lists(st.text(), min_size=1)
scope = {"only": patterns, "exclude": patterns}
rules = st.one_of(
    st.builds(GlobalNorm, limits, st.floats(1e-3, math.inf), **scope),
    st.builds(TensorNorm, limits, **scope),
    st.builds(Value, st.floats(-math.inf, 0), limits, **scope),
    st.builds(AGC, limits, fractions, st.none() | st.integers(-3, 3), **scope),
    st.builds(AutoClip, fractions, counts, **scope),
    st.builds(ZClip, fractions, limits, counts, limits, **scope),
    st.builds(AdaGC, limits, fractions, counts, limits, **scope),
    st.builds(SkipSpikes, limits, counts, counts, **scope),
)
windows = counts | st.builds(Budget, st.floats(1e-3, 1e30))


@given(st.lists(rules, min_size=1, max_size=3))
def test_what_repr_prints_reads_back(listed):
    texts = [repr(rule) for rule in listed]
    for clip in (repr(listed), repr(tuple(listed)), ", ".join(texts), ",\n".join(texts), texts):
        assert as_rules(clip) == tuple(listed)


@given(st.dictionaries(counts, windows, min_size=1), st.sampled_from(["epoch", "update"]))
def test_a_schedule_reads_back(lengths, unit):
    schedule = Schedule(lengths, unit, start=1)
    assert as_schedule(repr(schedule)) == schedule
    assert as_schedule(repr(lengths)) == Schedule(lengths)
    assert Schedule({key: repr(value) for key, value in lengths.items()}) == Schedule(lengths)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("1.0", 1.0),
        (" 1e-3\n", 0.001),
        ("+2", 2),
        ("Inf", math.inf),
        ("float('inf')", math.inf),
        ('Value(-float("inf"), math.inf)', Value(-math.inf, math.inf)),
        ("\ufeff1.0\r\n", 1.0),  # from a file that starts with a byte order mark
        ("None", None),
        ("null", None),
        ("[]", None),
        ("'ZClip()'", ZClip()),  # with a pair of quotes that no shell took off
        ("gradgate.Value(-inf, 2),", Value(-math.inf, 2)),
        ("GlobalNorm(1, ord='inf')", GlobalNorm(1, math.inf)),
        (
            "SkipSpikes(), ZClip(z=2, exclude='*.bias')",
            [SkipSpikes(), ZClip(z=2, exclude="*.bias")],
        ),
        ("AGC(\n    only=['a#1', 'b'],\n), 1\n", [AGC(only=["a#1", "b"]), 1]),
        (["Value(1), 2", ZClip(), 3], [Value(1), 2, ZClip(), 3]),
    ],
)
def test_what_people_write(text, meaning):
    assert as_rules(text) == as_rules(meaning)


@pytest.mark.parametrize(("text", "meaning"), [("8", 8), ("gradgate.Budget(n=1e3)", Budget(1000))])
def test_a_window_as_text(text, meaning):
    assert as_schedule(text) == as_schedule(meaning)


def fault(read, marked):
    """The message for a text, which must point to where `marked` has its arrow."""
    with pytest.raises(ValueError, match="Cannot read the text") as caught:
        read(marked.replace("→", ""))
    problem, shown, caret, known = str(caught.value).splitlines()
    column = caret.index("^")
    assert f"{shown[:column]}→{shown[column:]}".strip() == marked
    return problem, known


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("→", "is empty"),
        ("SkipSpikes(), →ZClp(z=2)", "Did you mean ZClip?"),
        ("→zclip", "Did you mean ZClip?"),
        ("→ZClip", "needs its parentheses"),
        ("ZClip→(z=2", "never closed"),
        ("ZClip() →AGC()", "not well formed"),
        ("ZClip(exclude=→*.bias)", "A pattern needs quotes"),
        ("ZClip(only=→head.weight)", "put it in quotes"),
        ("ZClip(only='é', →zz=2)", "no argument zz, only alpha, z, warmup"),
        ("ZClip(z=1, →z=2)", "given twice"),
        ("ZClip(→**{})", "no argument **"),
        ("1.0, →ZClip(alpha=2)", "alpha must be from 0 to 1"),
        ("→GlobalNorm()", "max_norm"),
        ("→ZClip(warmup=2.5)", "warmup must be an integer"),
        ("ZClip(), →0", "ambiguous"),
        ("→-1", "must be 0 or more"),
        ("→True", "not True"),
        ("→nan", "nan is not known"),
        ("→false", "leave the option out"),
        ("→off", "leave the option out"),
        ("2→,5", "decimal point"),
        ("ZClip→(exclude='*.bias'", "YAML cuts text at its commas"),
        ("ZClip(max_norm=→.inf)", "infinity is inf"),
        ("→gradgate.torch.ZClip()", "Did you mean ZClip?"),
        ("AGC(exclude=[→value])", "put it in quotes"),
        ("→Budget(4)", "Budget is not known"),
        ("ZClip(z=→1 + 1)", "nothing is evaluated"),
        ("ZClip() →# and AGC()", "comment"),
    ],
)
def test_a_fault_is_shown_in_its_place_with_the_rules_there_are(marked, message):
    problem, known = fault(as_rules, marked)
    assert message in problem
    assert len(RULES) == 8
    assert all(rule.__name__ in known for rule in RULES)


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("→0", "must be 1 or more"),
        ("→2.5", "must be an integer"),
        ("→2, 4", "takes a dict"),
        ("{0: 2, →0: 4}", "given twice"),
        ("{→-1: 2}", "0 or more"),
        ("{0: →Budgte(9)}", "Did you mean Budget?"),
        ("→Schedule({0: 2}, start=1)", "counted from 1"),
        ("Schedule({0: 2}, unit=→update)", "in quotes"),
    ],
)
def test_a_fault_in_accumulate(marked, message):
    problem, known = fault(as_schedule, marked)
    assert message in problem
    assert "Budget, Schedule" in known


def test_a_schedule_comes_back_from_json():
    stored = json.dumps({0: 2, 10: "Budget(64)", 3: 8})
    expected = Schedule({0: 2, 3: 8, 10: Budget(64)})
    assert as_schedule(json.loads(stored)) == as_schedule(stored) == expected
    with pytest.raises(ValueError, match="epoch 0 twice"):
        as_schedule({0: 2, "0": 4})


@pytest.mark.parametrize(
    ("read", "value", "remedy"),
    [
        (as_schedule, {"0:2": None}, "space after each colon"),  # what YAML makes of {0:2}
        (as_schedule, {"lengths": {0: 2}, "unit": "update"}, r"write Schedule\("),
        (as_schedule, {"class_path": "gradgate.Budget"}, "Only LightningCLI"),
        (as_rules, [{"class_path": "gradgate.ZClip"}], "Only LightningCLI"),
        (as_rules, ZClip, r"parentheses: ZClip\(\)"),
    ],
)
def test_a_form_that_is_not_read_gets_its_remedy(read, value, remedy):
    with pytest.raises(TypeError, match=remedy):
        read(value)


def test_nothing_is_evaluated(tmp_path):
    touch = f"open({str(tmp_path / 'touched')!r}, 'w')"
    for text in (touch, f"ZClip(z={touch})", f"[{touch} for _ in 'a']", f'f"{{{touch}}}"'):
        with pytest.raises(ValueError, match="Cannot read"):
            as_rules(text)
    assert not list(tmp_path.iterdir())


PIECES = [*"()[]{},:=-*.'# \n\0é", "ZClip", "Value", "Budget", "z", "1", "inf", "9" * 400, "None"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_is_read_or_explained(text):
    for read, kind in ((as_rules, tuple), (as_schedule, Schedule)):
        try:
            result = read(text)
        except ValueError as error:
            result = str(error)
        assert isinstance(result, kind) or result.startswith("Cannot read the text")


def test_every_framework_takes_text(host):
    parameters = host.make({"weight": [3.0, 400.0], "bias": [7.0]})
    host.clip("Value(4, exclude='bias'), GlobalNorm(1, only='w*')", parameters)
    np.testing.assert_allclose(np.concatenate(host.read(parameters)), [0.6, 0.8, 7], rtol=1e-6)


@pytest.mark.parametrize(
    ("value", "other"), [(Budget(4), Budget(5)), (Schedule({1: Budget(4)}), Schedule({1: 4}))]
)
def test_budgets_and_schedules_are_immutable_values(value, other):
    assert len({value, copy.deepcopy(value), pickle.loads(pickle.dumps(value)), other}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        value.unit = "update"
