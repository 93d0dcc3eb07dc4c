"""Long lists on the routes that accelerators take: multi-tensor operators, stacks and floats."""

import math

import numpy as np
import pytest
import torch
from support import paths, reference
from support.hosts.on_torch import parameter, to_numpy
from support.reference import assert_elements, assert_same_bits, close

import gradgate.torch as gg
from gradgate import AGC, GlobalNorm, TensorNorm, Value
from gradgate._core.arrays import NUMPY
from gradgate._core.pending import PendingGradients
from gradgate.torch._gradients.collect import collect, grads_of
from gradgate.torch._kernels.fetched import fetched

SHAPES = [(3, 4), (5,), (), (2, 3, 2)] * 5 + [(7, 2), (600, 500)]
DTYPES = ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture(autouse=True)
def like_cuda(monkeypatch):
    paths.force("like-cuda", monkeypatch)


def made(dtypes, size=1.0):
    """Parameters of these dtypes in turn, and their gradients in float64."""
    parameters = [
        parameter(size * (1 + i % 3) * torch.randn(shape), getattr(torch, dtypes[i % len(dtypes)]))
        for i, shape in enumerate(SHAPES)
    ]
    return parameters, grads(parameters)


def grads(parameters):
    return [to_numpy(p.grad) for p in parameters]


def by_units(gradient, axis, ratio):
    """AGC, for weights that are all 1."""
    axes = None if gradient.ndim < 2 else tuple(set(range(gradient.ndim)) - {axis % gradient.ndim})
    norms = np.sqrt((gradient**2).sum(axes, keepdims=True))
    return gradient * np.minimum(1, ratio * math.sqrt(gradient.size / norms.size) / norms)


RULES = {
    TensorNorm(3): lambda g: g * min(1, 3 / reference.norm([g])),
    TensorNorm(3, 3): lambda g: g * min(1, 3 / reference.norm([g], 3)),
    Value(1.5): lambda g: g.clip(-1.5, 1.5),
    Value(-0.5, 2): lambda g: g.clip(-0.5, 2),
    AGC(1.5): lambda g: by_units(g, 0, 1.5),
    AGC(1.5, unit_axis=-1): lambda g: by_units(g, -1, 1.5),
}


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["raise", "skip"])
def test_rules_that_treat_each_tensor_by_itself(rule, dtype, mode):
    parameters, before = made([dtype])
    frozen = torch.nn.Parameter(torch.ones(2))
    report = gg.Clipper(rule, on_nonfinite=mode)([frozen, *parameters])
    assert report.clipped
    assert report.norm == close(reference.norm(before))
    assert_elements(grads(parameters), list(map(RULES[rule], before)), dtype)


@pytest.mark.parametrize("rule", [1.0, *RULES], ids=repr)
def test_a_skip_keeps_every_bit(rule):
    parameters, _ = made(DTYPES[:3])
    parameters[4].grad[0, 0] = math.inf
    before = grads(parameters)
    assert gg.Clipper(rule, on_nonfinite="skip")(parameters).nonfinite == ("4",)
    assert_same_bits(grads(parameters), before)


def test_each_norm_keeps_its_name_among_dtypes_and_gaps():
    parameters, before = made(DTYPES[:3])
    listed = [parameter(torch.ones(0)), *parameters, torch.nn.Parameter(torch.ones(2))]
    norms = gg.Clipper(None, on_nonfinite="skip")(listed).tensor_norms
    assert list(norms.values()) == close([0, *(reference.norm([g]) for g in before)])


def test_a_common_factor_is_rounded_for_many_bfloat16_tensors_as_in_pytorch():
    parameters, before = made(["bfloat16"])
    originals, norm = [p.grad.clone() for p in parameters], reference.norm(before)
    assert gg.clip_grad_norm_(parameters, 0.7).item() == close(norm)
    factor = torch.tensor(0.7 / norm).bfloat16()
    assert_same_bits(grads(parameters), [to_numpy(g * factor) for g in originals])


def test_a_clipper_that_waits_does_not_round_its_factor():
    parameters, before = made(["bfloat16"])
    gg.Clipper(0.7)(parameters)
    factor = 0.7 / reference.norm(before)
    assert_elements(grads(parameters), [factor * g for g in before], "bfloat16")


def test_a_factor_below_float16s_range():
    parameters = [parameter(torch.full((10_000,), 6e4), torch.float16) for _ in range(16)]
    gg.clip_grad_norm_(parameters, 0.1)  # a factor of 4e-9
    assert_elements(grads(parameters), [np.full(10_000, 0.1 / 400)] * 16, "float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_factor_below_float32s_range_in_a_clipper_that_waits(dtype):
    parameters, before = made([dtype], size=1e36)
    gg.Clipper(GlobalNorm(1e-12))(parameters)
    factor = 1e-12 / reference.norm(before)
    assert_elements(grads(parameters), [factor * g for g in before], dtype)


@pytest.mark.parametrize("kernels", ["baseline", "portable", "like-cuda", "triton"])
def test_fetched_kernels_take_numpys_factors(kernels, monkeypatch):
    paths.force(kernels, monkeypatch)
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    parameters = [parameter([3.0, 4.0]), parameter([12.0], torch.bfloat16), parameter(sparse)]
    gradients = collect(parameters, grads_of(parameters))
    extras = [torch.tensor([7, 8]), torch.tensor(0.5)]
    gradients, values = fetched(gradients, gradients.kernels.measure(2), extras)
    assert [value.tolist() for value in values] == [[7, 8], 0.5]
    assert gradients.kernels.backend is NUMPY
    assert gradients.kernels.measure(2).value.tolist() == [5, 12, 3]
    version = parameters[1].grad._version
    gradients.kernels.scale(np.array([0.5, 1, 2]))
    assert kernels == "triton" or parameters[1].grad._version == version
    assert gradients.kernels.measure(2).value.tolist() == [2.5, 12, 6]
    assert gradients.kernels.exceeds(-5.0, 5.0).tolist() == [False, True, True]
    gradients.kernels.clamp(np.full(3, -np.inf), np.array([np.inf, 4, 5]))
    assert [g.tolist() for g in grads(parameters)] == [[1.5, 2], [4], [5, 0]]


@pytest.mark.parametrize("bounds", [(-1.5, 1.5), (-0.5, 2.0), (-math.inf, 2.0), (-99.0, 99.0)])
def test_a_clamp_that_a_skip_need_not_void(bounds):
    parameters, before = made(DTYPES[:3])
    pending = PendingGradients(collect(parameters, grads_of(parameters)), keep_on_skip=False)
    pending.clamp(*bounds, None)
    assert_same_bits(grads(parameters), [np.asarray(g.clip(*bounds)) for g in before])
    assert [bool(flag) for flag in pending.findings().changed] == [bounds[1] < 99]
