"""A Clipper as `grad_clip=`: parameter groups, skips, AMP, sparse gradients and static graphs."""

import json
import math

import numpy as np
import pytest
from support import adaptive
from support.hosts.on_paddle import paddle, tensor, to_numpy
from support.paddle_runs import (
    HOST_WARNINGS,
    Dial,
    StaticDial,
    graph,
    scaler_on_the_cpu,
    starting_at,
)
from support.reference import assert_elements, assert_same_bits, close

import gradgate.numpy
from gradgate import (
    AGC,
    AdaGC,
    AutoClip,
    GlobalNorm,
    NonFiniteGradientError,
    SkipSpikes,
    TensorNorm,
    Value,
    ZClip,
)
from gradgate.paddle import ClipGradByGlobalNorm, Clipper, _arrays

pytestmark = [pytest.mark.filterwarnings(pattern) for pattern in HOST_WARNINGS]

PAIR = {"a": (2,), "b": (2,)}


def in_groups(model, clip, kind="SGD", rate=1.0, **options):
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    return getattr(paddle.optimizer, kind)(rate, parameters=groups, grad_clip=clip, **options)


def snapshot(model, optimizer):
    state = optimizer.state_dict().values()
    return [*model.values(), *(value.numpy() for value in state if paddle.is_tensor(value))]


def test_a_layer_is_named_by_its_structure(path):
    model = paddle.nn.Sequential(paddle.nn.Linear(1, 1))
    model(tensor([[0.75]])).backward()
    report = Clipper(GlobalNorm(0.5, only="*.bias"))(model)
    assert report.tensor_norms == close({"0.weight": 0.75, "0.bias": 1})
    assert [p.grad.item() for p in model.parameters()] == [0.75, 0.5]


def test_gradients_in_place_of_parameters_get_a_warning():
    with pytest.warns(UserWarning, match="pass their parameters instead"):
        Clipper(1.0)([tensor([3.0, 4.0])])


def test_need_clip_takes_a_tensor_out_of_the_norm_and_the_scaling(path):
    model, clipper = Dial(PAIR, unclipped="b"), Clipper(1.0)
    assert clipper.report is None
    model.turn(a=[3, 4], b=[50, 0])
    paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clipper).step()
    assert clipper.report.tensor_norms == close({model.a.name: 5})
    assert_elements(model.values(), [[-0.6, -0.8], [-50, 0]], "float32")


def test_each_group_learns_from_its_own_norms_and_resumes(path):
    norms = np.random.default_rng(0).lognormal(0, 1, (12, 2)).astype(np.float32) * [1, 64]
    model, rule = Dial({"a": (1,), "b": (1,)}), AutoClip(40, history=5)
    clipper, after = Clipper(rule), []
    for step, (a, b) in enumerate(norms):
        if step == 7:
            saved, clipper = json.dumps(clipper.state_dict()), Clipper(rule)
            clipper.load_state_dict(json.loads(saved))
        model.turn(a=[a], b=[b])
        in_groups(model, clipper).step()
        after.append([p.grad.item() for p in model.parameters()])
        assert (clipper.report.step, clipper.report.norm) == close((step, math.hypot(a, b)))
    expected = [adaptive.auto_clip(own.tolist(), 40, 5) for own in norms.T]
    assert_elements(np.transpose(after), expected, "float32")
    with pytest.raises(ValueError, match="state of 2 parameter groups, but now sees 1"):
        paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clipper).step()


def test_a_pattern_may_match_in_one_group_only_but_must_match():
    model = Dial(PAIR)
    model.turn(a=[3, 4], b=[3, 4])
    with pytest.raises(ValueError, match="only='c' matches no parameter"):
        in_groups(model, Clipper(GlobalNorm(1, only="c"), model=model)).step()
    in_groups(model, Clipper(GlobalNorm(1, only="b"), model=model)).step()
    assert_elements(model.values(), [[-3, -4], [-0.6, -0.8]], "float32")


def test_a_group_may_have_a_clip_of_its_own():
    model, clipper = Dial({"a": (2,), "b": (2,), "c": (2,)}), Clipper(1.0)
    groups = [{"params": [model.a], "grad_clip": None}, {"params": [model.b, model.c]}]
    model.turn(a=[3, 4], b=[3, 0], c=[0, 4])
    paddle.optimizer.SGD(1.0, groups, grad_clip=clipper).step()
    assert_elements(model.values(), [[-3, -4], [-0.6, 0], [0, -0.8]], "float32")
    assert clipper.report.norm == close(5)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_tensor_keeps_its_history_through_a_step_without_a_gradient(grouped):
    model, clipper = Dial(PAIR), Clipper(AdaGC(ratio=2, warmup=1, max_norm=math.inf))
    plain = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clipper)
    optimizer = in_groups(model, clipper) if grouped else plain
    for gradients in ({"a": [0, 1], "b": [0, 1]}, {"b": [0, 1]}, {"a": [0, 9], "b": [0, 1]}):
        model.turn(**gradients)
        optimizer.step()
    assert_elements(model.values(), [[0, -3], [0, -3]], "float32")


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "Adam", "AdamW", "Adamax", "Lamb"])
@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_nan_in_the_last_group_stops_the_update_of_all(kind, on_nonfinite):
    model = Dial(PAIR)
    clipper = Clipper(1.0, on_nonfinite=on_nonfinite, model=model)
    optimizer = in_groups(model, clipper, kind, 0.1)
    model.turn(a=[3, 4], b=[3, 4])
    optimizer.step()
    before = snapshot(model, optimizer)
    model.turn(a=[3, 4], b=[math.nan, 4])
    if on_nonfinite == "raise":
        with pytest.raises(NonFiniteGradientError, match="of 'b', at step 1"):
            optimizer.step()
    else:
        optimizer.step()
    assert clipper.report.nonfinite == ("b",)
    assert_same_bits(snapshot(model, optimizer), before)
    model.turn(a=[3, 4], b=[3, 4])
    optimizer.step()
    assert all((new < old).all() for new, old in zip(model.values(), before, strict=False))


def test_a_spike_in_one_group_skips_all():
    model, clipper = Dial(PAIR), Clipper(SkipSpikes(warmup=3))
    optimizer = in_groups(model, clipper)
    for b in (1, 1, 1, 9, 1):
        model.turn(a=[0, 100], b=[0, b])
        optimizer.step()
        assert clipper.report.reason == ("spike" if b == 9 else None)
    assert_elements(model.values(), [[0, -400], [0, -4]], "float32")


def test_a_multi_tensor_optimizer_clips_but_refuses_to_skip():
    model = Dial(PAIR)
    model.turn(a=[3, 4], b=[0, 0])
    with pytest.raises(ValueError, match="use_multi_tensor=True cannot skip"):
        in_groups(model, Clipper(1, on_nonfinite="skip"), "Momentum", use_multi_tensor=True).step()
    in_groups(model, Clipper(1), "Momentum", use_multi_tensor=True).step()
    assert_elements(model.values(), [[-0.6, -0.8], [0, 0]], "float32")


@pytest.mark.parametrize("make", [Clipper, ClipGradByGlobalNorm])
def test_a_scaler_unscales_first_and_its_overflow_is_no_error(make):
    model, scaler = Dial({"a": (2,)}), scaler_on_the_cpu()
    assert scaler.is_enable()
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=make(1.0))
    steps = [([0.3, 0.4], [-0.3, -0.4]), ([1e37, 0], [-0.3, -0.4]), ([3, 4], [-0.9, -1.2])]
    for gradient, expected in steps:
        with paddle.amp.auto_cast(enable=False, dtype="float16"):
            scaler.scale(model(a=tensor(gradient))).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.state_dict()["decr_count"] == (gradient[0] == 1e37)
        optimizer.clear_grad(set_to_zero=False)
        assert_elements(model.values(), [expected], "float32")


def test_a_float32_main_grad_is_what_gets_clipped(path):
    model = Dial({"a": (2,)})
    model.a.main_grad = tensor([3, 4])
    assert Clipper(1.0)(model).norm == close(5)
    assert_elements([to_numpy(model.a.main_grad)], [[0.6, 0.8]], "float32")


def embedding(sparse):
    weights = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
    table = paddle.nn.Embedding(4, 2, sparse=sparse, weight_attr=starting_at(weights))
    (table(paddle.to_tensor([2, 0, 2])) * tensor([[1, 1], [4, -3], [2, 0.5]])).sum().backward()
    return table


@pytest.mark.parametrize(
    "rule", [1.0, Value(2), AGC(0.4), AGC(0.4, unit_axis=0), [Value(2), TensorNorm(1, 1)]], ids=repr
)
@pytest.mark.parametrize("by_optimizer", [False, True])
def test_a_sparse_gradient_is_clipped_as_the_dense_one(path, rule, by_optimizer):
    results = []
    for sparse in (True, False):
        model, clipper = paddle.nn.LayerList([embedding(sparse), embedding(False)]), Clipper(rule)
        if not by_optimizer:
            clipper(model)
        clip = clipper if by_optimizer else None
        paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip).step()
        assert clipper.report.clipped
        assert model[0].weight.grad.is_selected_rows() == sparse
        results.append([clipper.report.norm, *(p.numpy() for p in model.parameters())])
    assert_elements(*results, "float32")


def test_a_sparse_gradient_within_the_limit_is_left_as_found():
    table = embedding(sparse=True)
    assert Clipper(100.0)(table).norm == close(math.sqrt(36.25))
    assert table.weight.grad.rows() == [2, 0, 2]


def test_a_shard_of_a_parameter_is_refused():
    model = Dial(PAIR)
    model.b.is_distributed = True
    with pytest.raises(ValueError, match="'b' is spread over several ranks"):
        Clipper(1.0)(model)


RULES = [
    None,
    [TensorNorm(2.1, 3, exclude="bias"), Value(-0.7, 0.9), GlobalNorm(3.3, math.inf)],
    AGC(0.9),
    AutoClip(30, history=5),
    ZClip(0.9, 1.5, warmup=3, max_norm=9.1),
    AdaGC(1.1, 0.8, warmup=3, max_norm=4.1),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize(
    ("dtype", "kinds"), [("float64", {"cpu"}), ("float32", {"cpu"}), ("float32", set())]
)
def test_a_graph_runs_the_same_rules_as_numpy(rule, dtype, kinds, monkeypatch):
    monkeypatch.setattr(_arrays, "HAS_FLOAT64", kinds)
    random, shapes = np.random.default_rng(0), {"weight": (3, 2, 40), "bias": (3,), "gain": ()}
    weights = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    rel, numpys = 1e-12 if dtype == "float64" else 1e-6, gradgate.numpy.Clipper(rule)
    with graph() as startup:
        dial = StaticDial(startup, shapes, lambda m: Clipper(rule, model=m), dtype, weights=weights)
        assert dial.clip.report is None
        for step, size in enumerate([0.3, 0.2, 0.35, 0.25, 3.0, 0.3, 0.1]):
            grads = {
                k: np.array(random.standard_normal(s) * size, dtype) for k, s in shapes.items()
            }
            before = dict(zip(shapes, dial.values(), strict=True))
            dial.step(**grads)
            expected, report = numpys(grads, params=before), dial.clip.report
            assert (report.step, report.clipped) == (step, expected.clipped)
            assert report.tensor_norms == close(dict(expected.tensor_norms), rel)
            assert report.norm_after == close(expected.norm_after, rel)
            for name, value in zip(shapes, dial.values(), strict=True):
                reach = np.abs(before[name]) + np.abs(grads[name])
                assert (np.abs(value - (before[name] - grads[name])) <= rel * reach).all()


@pytest.mark.parametrize("when", ["before minimize", "after startup"])
def test_a_graphs_state_resumes_exactly(when):
    rules, norms = [AutoClip(50, 4), AdaGC(warmup=2)], [0.5, 0.3, 0.8, 0.4, 0.9, 0.2]

    def run(norms, saved=None):
        def clipper(model):
            made = Clipper(rules, model=model)
            if saved and when == "before minimize":
                made.load_state_dict(saved)
            return made

        with graph() as startup:
            dial = StaticDial(startup, PAIR, clipper)
            if saved and when == "after startup":
                dial.clip.load_state_dict(saved)
            for norm in norms:
                dial.step(a=[norm, 0], b=[0.1, norm])
            return dial.clip.report.as_dict(), json.loads(json.dumps(dial.clip.state_dict()))

    assert run(norms[3:], run(norms[:3])[1]) == run(norms)


def test_paddles_own_checkpoint_of_a_graph_holds_the_state(tmp_path):
    with graph() as startup:
        dial = StaticDial(startup, PAIR, lambda _: Clipper(ZClip()))
        program, file = paddle.static.default_main_program(), str(tmp_path / "run")
        dial.step(a=[3, 4], b=[0, 0])
        paddle.static.save(program, file)
        saved = dial.clip.state_dict()
        dial.step(a=[1, 1], b=[1, 1])
        paddle.static.load(program, file, dial.executor)
        assert dial.clip.state_dict() == saved
        assert saved["step"] == 1


def test_a_state_is_not_loaded_where_the_startup_program_would_overwrite_it():
    clipper = Clipper(ZClip())
    with graph():
        loss = Dial({"a": (2,)})(a=paddle.static.data("a", [2]))
        paddle.optimizer.SGD(1.0, grad_clip=clipper).minimize(loss)
        with pytest.raises(RuntimeError, match="startup program has not run"):
            clipper.load_state_dict(clipper.state_dict())
        with pytest.raises(ValueError, match="a Clipper of its own"):
            paddle.optimizer.SGD(1.0, grad_clip=clipper).minimize(loss)


@pytest.mark.parametrize("rule", [None, [Value(9), ZClip(max_norm=9)]], ids=["none", "rules"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_graph_stops_before_a_nonfinite_update(rule, bad):
    shapes = {**PAIR, "free": (1,)}
    with graph() as startup:
        dial = StaticDial(startup, shapes, lambda m: Clipper(rule, model=m), unclipped=["free"])
        for step in range(1, 4):
            dial.step(a=[1, 2], b=[3, 4], free=[1])
            rules = dial.clip.state_dict()["rules"]
            with pytest.raises(ValueError, match="AssertOp"):
                dial.step(a=[1, 2], b=[bad, 4], free=[1])
            assert dial.clip.report.nonfinite == ("b",)
            assert dial.clip.state_dict()["rules"] == rules
            expected = [[-step, -2 * step], [-3 * step, -4 * step], [-step]]
            assert [value.tolist() for value in dial.values()] == expected


@pytest.mark.parametrize(
    ("clipper", "message"),
    [
        (lambda: Clipper(1.0, on_nonfinite="skip"), 'on_nonfinite="skip" cannot be honoured'),
        (lambda: Clipper([1.0, SkipSpikes()]), "SkipSpikes.*static graph cannot skip"),
        (lambda: Clipper(Value(1, only="wieght")), "matches no parameter"),
    ],
)
def test_a_graph_refuses_what_it_cannot_keep(clipper, message):
    with graph() as startup, pytest.raises(ValueError, match=message):
        StaticDial(startup, PAIR, lambda _: clipper())


def test_a_model_in_a_graph_cannot_be_clipped_by_a_call():
    with graph(), pytest.raises(RuntimeError, match="as grad_clip="):
        Clipper(1.0)(Dial(PAIR))


@pytest.mark.parametrize("name", ["_apply_optimize", "apply_gradients", "_get_auxiliary_var"])
def test_a_missing_private_name_is_an_error_at_set_up(monkeypatch, name):
    monkeypatch.delattr(paddle.optimizer.Optimizer, name)
    with pytest.raises(RuntimeError, match=rf"{name}, which Paddle \d.* supports Paddle 3\."):
        Clipper(1.0)
