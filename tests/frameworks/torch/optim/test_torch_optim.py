"""The optimizers' results, on every back end."""

import inspect
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import paths
from support.optimizers import (
    CASES,
    Case,
    assert_equal,
    assert_near,
    cases,
    clip_plainly,
    doubles,
    each_kind,
    give,
    parameters,
    randoms,
    snapshot,
    wide,
)
from support.reference import close

import gradgate
from gradgate.torch import Clipper, optim

ROUND_ONCE = [*paths.available(paths.COMMON), "like-cuda", "no-float64"]


@pytest.fixture(params=[*ROUND_ONCE, "fused"])
def backend(request, monkeypatch):
    """On the last three the host does not learn of a skip, as on an accelerator."""
    paths.force(request.param, monkeypatch)
    if request.param not in paths.COMMON:
        monkeypatch.setattr("gradgate.torch._gate.updater.READS_FREELY", set())
    return request.param


@pytest.fixture(params=[*paths.available(paths.COMMON), "fused"])
def path(request, monkeypatch):
    paths.force(request.param, monkeypatch)
    return request.param


def follow(case, own, steps=4, limit=2.0, **options):
    """Step `own`, and copies in float64 by the reference after a plain clip, and compare."""
    copies = doubles(own)
    ours, theirs = case.ours(own, clip=limit, **options), case.theirs(copies, **options)
    for step in range(steps):
        give(step, own, copies, size=0.01 if step == 2 else 1)
        found = [p.grad.clone() for p in own]
        norm = clip_plainly(copies, limit)
        ours.step()
        theirs.step()
        assert_near(own, copies)
        assert_equal((p.grad for p in own), found)
        assert (ours.report.step, ours.report.clipped) == (step, norm > limit)
        assert ours.report.norm == close(norm)
    return ours, theirs


@cases()
def test_results(backend, case):
    follow(case, parameters())


@cases()
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128])
def test_other_dtypes(path, case, dtype):
    follow(case, parameters(dtype=dtype))


@each_kind
def test_tensors_of_many_chunks(backend, case):
    follow(case, parameters([(3,), (70_001,), (5,), (2, 66_000), (40_000,), (30_000,)]), steps=2)


@settings(max_examples=25)
@given(
    kind=st.sampled_from(["SGD", "Adam", "AdamW", "Lamb"]),
    shapes=st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=4),
    first=st.sampled_from([0.0, 0.5, 0.9]),
    second=st.sampled_from([0.0, 0.3, 0.99]),
    decay=st.sampled_from([0.0, 0.2]),
    flag=st.booleans(),
    limit=st.floats(0.01, 100),
)
def test_any_options(path, kind, shapes, first, second, decay, flag, limit):
    options = {"betas": (first, second), "always_adapt" if kind == "Lamb" else "amsgrad": flag}
    if kind == "SGD":
        options = {"momentum": first, "dampening": second, "maximize": flag}
    case = Case(kind, {"lr": 0.05, "weight_decay": decay, **options})
    follow(case, parameters(shapes, torch.float64), 3, limit)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_the_arguments_and_defaults_are_pytorchs(kind):
    def described(module):
        added = ("clip", "kahan", "rounding")
        arguments = inspect.signature(getattr(module, kind)).parameters.values()
        return [(a.name, a.kind, a.default) for a in arguments if a.name not in added]

    assert described(optim) == described(torch.optim)
    ours, theirs = Case(kind, {}).ours(parameters()), Case(kind, {}).theirs(parameters())
    assert ours.defaults == {**theirs.defaults, "kahan": False}
    assert isinstance(ours, torch.optim.Optimizer)
    assert ours.report is None


@each_kind
def test_the_norm_is_joint_over_groups_with_options_of_their_own(backend, case):
    def groups(own):
        first = {"params": own[:2], "lr": torch.tensor([0.25]), "weight_decay": 0.0}
        return [first, {"params": []}, {"params": own[2:5], "weight_decay": 0.3}]

    own = parameters()
    copies = doubles(own)
    ours, theirs = case.ours(groups(own), clip=1.0), case.theirs(groups(copies))
    theirs.param_groups[0]["lr"] = 0.25
    for step in range(4):
        if step == 2:
            ours.add_param_group({"params": own[5:]})
            theirs.add_param_group({"params": copies[5:]})
        give(step, own, copies)
        own[step].grad = copies[step].grad = None  # so that the counts differ
        clip_plainly(copies if step >= 2 else copies[:5], 1.0)
        ours.step()
        theirs.step()
        assert_near(own, copies)


def test_the_clip_comes_before_the_decay(backend):
    own = torch.nn.Parameter(torch.tensor([10.0, 20.0]))
    own.grad = torch.tensor([3.0, 4.0])
    optim.SGD([own], lr=1, weight_decay=0.5, clip=1.0).step()
    assert own.tolist() == close([4.4, 9.2])


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 8e37), (torch.float64, 1e300)])
@pytest.mark.parametrize("path", paths.available(paths.COMMON), indirect=True)
def test_gradients_at_the_end_of_the_range(path, dtype, size):
    own = torch.nn.Parameter(torch.zeros(2, dtype=dtype))
    own.grad = torch.tensor([3 * size, 4 * size], dtype=dtype)
    optim.SGD([own], lr=1, clip=1e-4).step()
    assert own.tolist() == close([-6e-5, -8e-5])


RULES = {
    "per-tensor": [gradgate.TensorNorm(1.0, exclude="3"), gradgate.GlobalNorm(0.5, "inf")],
    "stateful": [gradgate.AdaGC(warmup=2), gradgate.AutoClip(50)],
    "value": [gradgate.Value(0.5), 1.0],
    "agc": [gradgate.AGC(0.1)],
}


@each_kind
@pytest.mark.parametrize("rules", RULES)
def test_any_rules_give_what_a_clipper_before_the_step_gives(path, case, rules):
    own, copies = parameters(), parameters()
    ours, theirs = case.ours(own, clip=RULES[rules]), case.theirs(copies)
    clipper = Clipper(RULES[rules])
    for step in range(4):
        give(step, own, copies)
        raw = [p.grad.clone() for p in own]
        report = clipper(copies)
        ours.step()
        theirs.step()
        assert_near(own, copies)
        assert ours.report.norm_after == close(report.norm_after, 1e-5)
        if rules in ("value", "agc"):
            assert_near([p.grad for p in own], [p.grad for p in copies])
        else:
            assert_equal([p.grad for p in own], raw)


@cases()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_nonfinite_step_changes_nothing(backend, case, dtype):
    own, copies = parameters(dtype=dtype), parameters(dtype=dtype)
    named = [(f"module.layer{i}", p) for i, p in enumerate(own)]
    ours, undisturbed = (case.ours(p, clip=1.0, kahan=True) for p in (named, copies))
    for step, bad in enumerate([math.nan, math.inf, -math.inf]):
        give(step, own)
        own[3].grad[1, 2, 3] = bad
        before = snapshot(ours)
        ours.step()
        after = snapshot(ours)
        assert_equal(after[: len(before)], before)
        assert not any(made.any() for made in after[len(before) :])
        assert len(after) == len(before) or backend not in paths.COMMON
        report = ours.report
        assert (report.skipped, report.reason, report.nonfinite) == (True, "nonfinite", ("layer3",))
        give(step, own, copies)
        ours.step()
        undisturbed.step()
        assert_equal(snapshot(ours), snapshot(undisturbed))


def test_a_spike_is_skipped(backend):
    own = parameters()
    ours = optim.AdamW(own, clip=gradgate.SkipSpikes(warmup=4))
    for step in range(7):
        give(step, own, size=1000 if step == 6 else 1)
        before = snapshot(ours)
        ours.step()
    assert ours.report.reason == "spike"
    assert_equal(snapshot(ours), before)


@cases()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ROUND_ONCE, indirect=True)
def test_16_bit_results_are_rounded_once(backend, case, dtype):
    """Each step is compared with one in float64 from the same stored weights and state."""
    own = parameters(dtype=dtype)
    ours = case.ours(own, clip=2.0, rounding="nearest")
    precision = torch.finfo(dtype)
    for step in range(3):
        copies = doubles(own)
        theirs = case.theirs(copies)
        for index, state in ours.state_dict()["state"].items():
            theirs.state[copies[index]] = {key: wide(value) for key, value in state.items()}
        give(step, own, copies)
        clip_plainly(copies, 2.0)
        ours.step()
        theirs.step()
        for p, copy in zip(own, copies, strict=True):
            wanted = {"weights": copy, **theirs.state[copy]}
            wanted.pop("step", None)
            for key, value in wanted.items():
                got = {"weights": p, **ours.state[p]}[key]
                assert got.dtype == dtype
                torch.testing.assert_close(
                    wide(got), wide(value), rtol=precision.eps / 2, atol=1e-6
                )


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Lamb"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kahan_keeps_small_updates(path, kind, dtype):
    precision, ends = torch.finfo(dtype).eps, {}
    nearest = {"rounding": "nearest"}
    options = {"lr": precision / 10} | ({} if kind == "SGD" else {"betas": (0.5, 0.5)})
    for kahan in (False, True, None):
        own = [torch.nn.Parameter(torch.ones(11, dtype=d)) for d in (dtype, torch.float32)]
        own = doubles(own) if kahan is None else own
        case = Case(kind, options)
        optimizer = case.theirs(own) if kahan is None else case.ours(own, kahan=kahan, **nearest)
        for p in own:
            p.grad = torch.ones_like(p)
        for _ in range(60):
            optimizer.step()
        ends[kahan] = own[0].tolist()
        assert ["compensation" in optimizer.state[p] for p in own] == [bool(kahan), False]
    assert ends[False] == [1] * 11
    assert ends[None][0] < 1 - 5 * precision
    assert ends[True] == pytest.approx(ends[None], abs=precision / 4)


@cases("sgd", "amsgrad", "adamw", "lamb")
def test_an_infinite_weight_stays_as_it_is(backend, case):
    own = torch.nn.Parameter(torch.tensor([-math.inf, 1.0], dtype=torch.bfloat16))
    ours = case.ours([own], kahan=True)
    for step in range(2):
        give(step, [own])
        ours.step()
    assert own[0] == -math.inf
    assert own[1] != 1


@pytest.mark.parametrize("always_adapt", [False, True])
def test_lambs_ratio_is_1_without_decay_or_with_a_norm_of_0(backend, always_adapt):
    own = [torch.nn.Parameter(torch.tensor(w)) for w in ([0.0, 0.0], [6.0, 8.0], [6.0, 8.0])]
    for p, gradient in zip(own, ([1.0, 0.0], [0.0, 0.0], [1.0, 0.0]), strict=True):
        p.grad = torch.tensor(gradient)
    optim.Lamb(own, lr=0.1, eps=1e-12, weight_decay=0, always_adapt=always_adapt).step()
    assert torch.cat(own).tolist() == close([-0.1, 0, 6, 8, 5 if always_adapt else 5.9, 8])


@each_kind
def test_layouts_and_dtypes_side_by_side(backend, case):
    four, two = randoms(0, [(2, 3, 4, 5), (6, 8)])
    last = four.contiguous(memory_format=torch.channels_last)
    weights = [four, last, last.clone(), two.T, two.clone()[:, ::2], two.clone(), two.clone()]
    own = [torch.nn.Parameter(w) for w in weights]
    copies = doubles(own)
    ours, theirs = case.ours(own, clip=gradgate.TensorNorm(1.0)), case.theirs(copies)
    for step in range(2):
        give(step, own, copies)
        own[2].grad = own[2].grad.contiguous(memory_format=torch.channels_last)
        own[5].grad = own[5].grad[:1].expand(6, 8)
        own[6].grad = torch.complex(two, -own[6].grad).conj().imag  # lazily negated
        copies[5].grad = wide(own[5].grad).contiguous()
        for copy in copies:
            clip_plainly([copy], 1.0)
        ours.step()
        theirs.step()
        assert_near(own, copies)


def test_float32_gradients_of_16_bit_weights(path):
    own = torch.nn.Parameter(torch.zeros(2, dtype=torch.float16))
    own.grad_dtype = torch.float32
    own.grad = torch.tensor([3e9, 4e9])
    optim.SGD([own], lr=5, clip=1.0).step()
    assert own.tolist() == [-3, -4]


@pytest.mark.parametrize("clip", [1.0, gradgate.TensorNorm(1.0), gradgate.GlobalNorm(1, only="0")])
def test_twin_gradients_count_once_and_both_get_the_factor(backend, clip):
    own = [torch.nn.Parameter(torch.zeros(2)) for _ in range(2)]
    own[0].grad = own[1].grad = torch.tensor([3.0, 4.0])
    ours = optim.SGD([{"params": [p]} for p in own], lr=1, clip=clip)
    ours.step()
    assert ours.report.norm == close(5)
    assert torch.cat(own).tolist() == close([-0.6, -0.8] * 2)


def test_parameters_that_share_their_memory_are_stepped_in_turn(backend):
    weights, gradient = torch.zeros(2, 1 << 15), torch.ones(2, 1 << 15)
    own = [torch.nn.Parameter(weights[i // 8]) for i in range(16)]
    for i, p in enumerate(own):
        p.grad = gradient[i // 8]
    optim.SGD(own, lr=1, clip=gradgate.TensorNorm(0.5, "inf")).step()
    assert weights.unique().tolist() == [-4]


def test_a_parameter_listed_twice_is_stepped_once(path):
    own = parameters([(2,), (2,)])
    with pytest.warns(UserWarning, match="duplicate parameters"):
        ours = optim.SGD([{"params": [own[0]] * 2}, {"params": own[1:], "lr": 2}], lr=1)
    give(0, own)
    wanted = [own[0] - own[0].grad, own[1] - 2 * own[1].grad]
    ours.step()
    assert_near(own, wanted)


@cases("sgd", "sgd-dampened", "nesterov")
def test_sgd_takes_sparse_gradients(backend, case):
    own = parameters([(6, 3), (4,)])
    copies = doubles(own)
    ours, theirs = case.ours(own, clip=1.0), case.theirs(copies)
    for step, bad in enumerate([1, math.nan, 1]):
        give(step, own, copies)
        for table in (own[0], copies[0]):
            table.grad = None
            rows = torch.nn.functional.embedding(torch.tensor([step, 5, step]), table, sparse=True)
            (rows.square().sum() * bad).backward()
        ours.step()
        if bad == 1:
            copies[0].grad = copies[0].grad.to_dense()
            clip_plainly(copies, 1.0)
            theirs.step()
        assert_near(own, copies)
        assert own[0].grad.is_sparse


def test_kahan_with_a_sparse_gradient(path):
    own = torch.nn.Parameter(torch.ones(3, 2, dtype=torch.bfloat16))
    own.grad = torch.tensor([[0, 0], [1, 1], [0, 0]], dtype=torch.bfloat16).to_sparse(1)
    ours = optim.SGD([own], lr=2**-11, kahan=True)
    for _ in range(16):
        ours.step()
    assert own[:, 0].tolist() == [1, 1 - 2**-7, 1]


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_any_number_of_threads_gives_the_same_bits(path, name):
    found, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            own = parameters([(300_001,), (7,), (70_000,)])
            ours = CASES[name].ours(own, clip=1.0)
            give(0, own)
            ours.step()
            results.append(snapshot(ours))
    finally:
        torch.set_num_threads(found)
    assert_equal(*results)
