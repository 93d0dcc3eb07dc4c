"""What the clips cost on CUDA beside PyTorch's, by the counts of ``support.counts``."""

import pytest
import torch
from support import counts

import gradgate.torch as gg
from gradgate import AGC, GlobalNorm, TensorNorm, Value
from gradgate._core.pending import PendingGradients
from gradgate.torch._gradients.collect import collect, grads_of


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("GRADGATE_KERNELS", raising=False)


@pytest.fixture(params=counts.SHAPES)
def shapes(request):
    return counts.SHAPES[request.param]


def pytorchs(parameters):
    return counts.count(lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0))


def of_clipper(clip, parameters, mode="raise", reads=1.0):
    clipper = gg.Clipper(clip, on_nonfinite=mode)
    return counts.count(lambda: clipper(parameters), reads)


def test_the_model_on_cases_worked_out_by_hand():
    small = [p.grad for p in counts.parameters([(10,)] * 111, torch.bfloat16)]
    large = [p.grad for p in counts.parameters([(321, 65536)])]
    narrow, wide = (torch.ones((), dtype=d, device="meta") for d in (torch.bfloat16, torch.float32))
    cases = [
        (lambda: torch._foreach_mul_(small[:110], 2.0), 1, 110 * 40),
        (lambda: torch._foreach_mul_(small, narrow), 2, 111 * 40 + 2),
        (lambda: torch._foreach_mul_(small, wide), 111, 111 * 40 + 4),
        (lambda: torch._foreach_mul_(small[:97], [2.0] * 97), 2, 97 * 40),
        (lambda: torch._foreach_copy_(small[:65], small[:65]), 2, 65 * 40),
        (lambda: torch._foreach_norm(large), 1 + 2 + 1, 321 * 65536 * 4 + 4),
        (lambda: torch.cat(small * 2), 2, 222 * 40),
    ]
    for call, launches, moved in cases:
        found = counts.count(call)
        assert (found.operators, found.launches, found.bytes) == (1, launches, moved)


def test_the_model_of_a_fused_optimizer():
    parameters = counts.parameters([(1000,)] * 37)
    found = counts.count(torch.optim.AdamW(parameters, fused=True).step)
    assert found.by_operator == {"_foreach_add_": 1, "_fused_adamw_": 2}
    assert found.bytes == 37 * (7 * 4000 + 3 * 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("call", ["clip_grad_norm_", "skip", "raise"])
def test_a_clip_costs_about_what_pytorchs_does(shapes, dtype, call):
    parameters = counts.parameters(shapes, dtype)
    if call == "clip_grad_norm_":
        ours = counts.count(lambda: gg.clip_grad_norm_(parameters, 1.0))
    else:
        ours = of_clipper(1.0, parameters, call)
    theirs = pytorchs(parameters)
    assert ours.bytes <= 1.05 * theirs.bytes
    assert ours.launches <= 2 * theirs.launches
    assert ours.operators <= 2 * theirs.operators
    assert ours.waits == (call == "raise")


def test_frozen_parameters_and_a_second_dtype_cost_little(shapes):
    parameters = counts.parameters(shapes, torch.bfloat16) + counts.parameters([(768,)] * 25)
    for parameter in parameters[::3]:
        parameter.grad = None
    ours = counts.count(lambda: gg.clip_grad_norm_(parameters, 1.0))
    assert ours.launches <= 1.25 * pytorchs(parameters).launches


def test_a_clipper_that_waits_writes_nothing_within_the_limit(shapes):
    parameters = counts.parameters(shapes)
    assert of_clipper(1.0, parameters, reads=1e-3).bytes <= 0.34 * pytorchs(parameters).bytes


@pytest.mark.parametrize("rule", [TensorNorm(0.5), GlobalNorm(1, exclude="1")], ids=repr)
def test_a_factor_for_each_tensor_costs_no_more_after_a_wait(shapes, rule):
    parameters = counts.parameters(shapes, torch.bfloat16)
    ours, theirs = of_clipper(rule, parameters), pytorchs(parameters)
    assert ours.launches <= theirs.launches
    assert ours.bytes <= 1.05 * theirs.bytes


@pytest.mark.parametrize("rule", [TensorNorm(0.5), Value(0.5), AGC()], ids=repr)
def test_small_tensors_cost_launches_by_the_stack(rule):
    few, many = (of_clipper(rule, counts.parameters([(8, 768)] * n), "skip") for n in (40, 400))
    assert many.operators == few.operators
    assert many.launches <= 100


def test_a_clamp_that_a_skip_need_not_void_takes_multi_tensor_operators(shapes):
    parameters = counts.parameters(shapes)

    def clamp():
        gradients = collect(parameters, grads_of(parameters))
        PendingGradients(gradients, keep_on_skip=False).clamp(-0.5, 0.5, None)

    assert counts.count(clamp).launches <= 2 * pytorchs(parameters).launches


def test_a_device_without_float64_takes_launches_by_the_stack(monkeypatch):
    monkeypatch.setattr("gradgate.torch._kernels.arrays.HAS_FLOAT64", set())
    monkeypatch.setattr("gradgate.torch._kernels.portable.CONVERTS_ON_LOAD", set())
    parameters = counts.parameters([(8, 768)] * 400)
    assert counts.count(lambda: gg.clip_grad_norm_(parameters, 1.0)).launches <= 60
