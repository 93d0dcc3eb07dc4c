"""The four drop-ins: as PyTorch where it is right, and right where it is not."""

import inspect
import math

import pytest
import torch
from support import reference
from support.hosts.on_torch import parameter, to_numpy
from support.reference import assert_elements, close

import gradgate.torch as gg

pytestmark = pytest.mark.usefixtures("torch_path")


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3),
        torch.nn.BatchNorm2d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(16, 2),
    )
    model[1].bias.requires_grad_(False)
    model(torch.randn(5, 3, 4, 4)).square().sum().backward()
    return list(model.parameters())


def grads(parameters):
    return [p.grad for p in parameters if p.grad is not None]


def assert_as_torch(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name", ["clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_"]
)
def test_signatures_are_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)) for module in (gg, torch.nn.utils))
    assert [(p.name, p.kind, p.default) for p in ours.parameters.values()] == [
        (p.name, p.kind, p.default) for p in theirs.parameters.values()
    ]


@pytest.mark.parametrize("norm_type", [0.5, 1, 2, 4, "inf", math.inf, 0, -1.5, "-inf"])
@pytest.mark.parametrize("max_norm", [0, 1e-5, 2, 1e9, math.inf, torch.tensor(0.5)])
def test_clip_grad_norm_as_pytorch(norm_type, max_norm):
    ours, theirs = trained(), trained()
    norm = gg.clip_grad_norm_(iter(ours), max_norm, norm_type, foreach=True)
    assert_as_torch(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    assert_as_torch(grads(ours), grads(theirs))


def test_the_two_halves_as_pytorch():
    ours, theirs = trained(), trained()
    norm = gg.get_total_norm(iter(grads(ours)), 3)
    assert_as_torch(norm, torch.nn.utils.get_total_norm(grads(theirs), 3))
    assert gg.clip_grads_with_norm_(iter(ours), 0.5, norm) is None
    torch.nn.utils.clip_grads_with_norm_(theirs, 0.5, norm)
    assert_as_torch(grads(ours), grads(theirs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_clip_grad_value_as_pytorch(dtype):
    values = [-math.inf, -3, -0.05, math.nan, 0.05, 0.1, 3, math.inf]
    ours, theirs = parameter(values, dtype), parameter(values, dtype)
    assert gg.clip_grad_value_(ours, 0.1) is None
    torch.nn.utils.clip_grad_value_(theirs, 0.1)
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0, equal_nan=True)


def test_the_epsilon_is_pytorchs():
    small = parameter([3e-6, 4e-6])
    gg.clip_grad_norm_(small, 3e-6)
    assert small.grad.tolist() == close([1.5e-6, 2e-6])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("norm_type", [1, 2, 3, "inf"])
@pytest.mark.parametrize("max_norm", [1, math.inf])
def test_nan_and_inf_as_pytorch(bad, norm_type, max_norm):
    ours, theirs = ([parameter([1.0, bad]), parameter([2.0])] for _ in range(2))
    with pytest.raises(RuntimeError, match="is non-finite, so it cannot be clipped"):
        gg.clip_grad_norm_(ours, max_norm, norm_type, error_if_nonfinite=True)
    assert_as_torch(grads(ours), grads(theirs))
    norm = gg.clip_grad_norm_(ours, max_norm, norm_type)
    assert_as_torch(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    assert_as_torch(grads(ours), grads(theirs))


@pytest.mark.parametrize(
    ("dtype", "values", "norm", "after"),
    [
        ("float32", [3e20, 4e20], 5e20, [0.6, 0.8]),
        ("float16", [60000] * 4, 120000, [0.5] * 4),
        ("float32", [3e-30, 4e-30], 5e-30, [3e-30, 4e-30]),
        ("complex64", [3e20 + 4e20j], 5e20, [0.6 + 0.8j]),
    ],
)
def test_norms_that_overflow_or_underflow_in_pytorch(dtype, values, norm, after):
    param = parameter(values, getattr(torch, dtype))
    total = gg.clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert (total.dtype, total.shape, total.item()) == (torch.float32, (), close(norm))
    assert_elements([to_numpy(param.grad)], [after], dtype)


def test_a_limit_of_zero_on_zeros():
    param = parameter([0.0, 0.0])
    assert gg.clip_grad_norm_(param, 0) == 0
    assert param.grad.tolist() == [0, 0]


@pytest.mark.parametrize("limit", [-1, math.nan])
def test_a_bad_limit_writes_nothing(limit):
    param = parameter([3.0, 4.0])
    for call in (
        lambda: gg.clip_grad_norm_(param, limit),
        lambda: gg.clip_grad_value_(param, limit),
        lambda: gg.clip_grads_with_norm_(param, limit, torch.tensor(5.0)),
    ):
        with pytest.raises(ValueError, match=r"max_norm|clip_value"):
            call()
    assert param.grad.tolist() == [3, 4]


def test_no_parameters():
    gg.clip_grad_value_([], 1.0)
    gg.clip_grad_value_(torch.nn.Linear(1, 1).parameters(), 1.0)
    gg.clip_grads_with_norm_([], 1.0, torch.tensor(5.0))
    assert_as_torch(gg.clip_grad_norm_([], 1.0), torch.tensor(0.0))
    assert_as_torch(gg.get_total_norm([]), torch.tensor(0.0))


@pytest.mark.parametrize(
    "clip", [gg.clip_grad_norm_, gg.clip_grad_value_, lambda p, limit: gg.Clipper(limit)(p)]
)
def test_calls_that_can_only_be_mistakes_warn(clip):
    used = filter(None, [])
    with pytest.warns(UserWarning, match="used up") as caught:
        clip(used, 1.0)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="pass their parameters instead"):
        clip(grads(trained()), 1.0)


def test_what_is_no_parameter_is_named():
    with pytest.raises(TypeError, match=r"is a tuple\. Pass model\.parameters"):
        gg.clip_grad_norm_(torch.nn.Linear(1, 1).named_parameters(), 1.0)
    with pytest.raises(TypeError, match="not a float"):
        gg.clip_grad_norm_(1.0, 1.0)
    with pytest.raises(TypeError, match=r"Tensor 1 has dtype torch\.int64"):
        gg.get_total_norm([torch.ones(1), torch.tensor([1])])


@pytest.mark.slow
def test_a_quarter_of_a_billion_ones():
    assert gg.get_total_norm(torch.ones(1 << 28)).item() == close(16384)


@pytest.mark.slow
def test_an_embedding_sized_gradient():
    gradient = torch.randn(50257, 768, generator=torch.Generator().manual_seed(0))
    rows = gradient.numpy().astype("float64")
    assert gg.get_total_norm(gradient).item() == close(reference.norm([(rows**2).sum(1) ** 0.5]))
