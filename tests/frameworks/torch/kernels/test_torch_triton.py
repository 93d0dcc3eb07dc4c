"""What is particular to the Triton kernels. The conformance suite has the rest."""

import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import optimizers, paths
from support.hosts.on_torch import parameter
from support.optimizers import assert_equal, assert_near, cases, snapshot
from support.paths import DEVICE
from support.reference import close

import gradgate.torch as gg
from gradgate import GlobalNorm, TensorNorm
from gradgate._kernels.choice import _choose, choice
from gradgate.torch import optim
from gradgate.torch._kernels import arrays
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._kernels.triton import passes, steps, table
from gradgate.torch._kernels.triton.kernels import BLOCK, TritonKernels, join_chunks

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(autouse=True)
def triton_path(monkeypatch):
    paths.force("triton", monkeypatch)
    monkeypatch.setattr("gradgate.torch._gate.updater.READS_FREELY", set())


@pytest.fixture
def launches(monkeypatch):
    """The kernels that are launched from now on."""
    seen, kind = [], type(passes.scale)
    run = kind.run
    monkeypatch.setattr(
        kind, "run", lambda params, *a, **k: (seen.append(params), run(params, *a, **k))
    )
    return seen


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def test_triton_is_used_only_when_asked_for(monkeypatch):
    assert isinstance(kernels_for([ones(2), None]), TritonKernels)
    monkeypatch.delenv("GRADGATE_KERNELS")
    assert choice().path != "triton"
    assert not isinstance(kernels_for([ones(2), None]), TritonKernels)


def test_asking_for_triton_without_it_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    _choose.cache_clear()
    with pytest.raises(ImportError, match=r"GRADGATE_KERNELS=triton, but .* \[triton\] extra"):
        gg.get_total_norm(ones(2))


def test_one_launch_takes_all_tensors_of_a_dtype(launches):
    params = [parameter(ones(3, dtype=dtype)) for dtype in DTYPES[1:] * 4]
    gg.clip_grad_norm_(params, 1.0)
    assert launches == [*[passes.reduce_chunks] * 2, passes.reduce_tensors, *[passes.scale] * 2]
    optimizer = optim.AdamW(params)
    launches.clear()
    optimizer.step()
    assert launches[3:] == [steps.count_steps, steps.step, steps.step]


def test_a_table_is_uploaded_only_when_a_tensor_has_moved(monkeypatch):
    uploads, upload = [], arrays.upload
    monkeypatch.setattr(arrays, "upload", lambda *a: (uploads.append(a), upload(*a))[1])
    arrays._constant.cache_clear()
    param, elsewhere = parameter(ones(4)), 2 * ones(4)
    for grad, norm, total in [(param.grad, 2, 2), (param.grad, 2, 2), (elsewhere, 4, 3)]:
        param.grad = grad
        assert gg.clip_grad_norm_(param, 9.0).item() == norm
        assert len(uploads) == total


def test_what_triton_cannot_take_goes_to_the_other_kernels(launches):
    last = ones(1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    grads = [last, ones(4, 2).T, ones(16)[::2], ones(8, dtype=torch.float64), ones(8).to_sparse()]
    params = [parameter(grad) for grad in grads]
    assert gg.Clipper(math.sqrt(10))(params).norm == close(math.sqrt(40))
    assert {x for p in params for x in p.grad.to_dense().flatten().tolist()} == {0.5}
    assert passes.scale in launches


def test_gradients_that_share_memory_are_each_scaled_once():
    shared = ones(4)  # four views of four ones, so that every square root is exact
    params = [parameter(shared.view(shape)) for shape in [(4,), (4, 1), (1, 4), (2, 2)]]
    assert gg.Clipper(1.0)(params).norm == 4
    assert [p.grad.flatten().tolist() for p in params] == [[0.25] * 4] * 4


@settings(max_examples=10)
@given(
    dtype=st.sampled_from(DTYPES),
    offset=st.integers(1, 7),
    size=st.sampled_from([BLOCK - 1, BLOCK, 2 * BLOCK + 1, table.CHUNK + 1]),
)
def test_alignment_changes_no_bit_and_no_neighbour_is_touched(dtype, offset, size):
    torch.manual_seed(0)
    memory = torch.randn(size + 16).to(DEVICE, dtype)
    before, view = memory.clone(), memory[offset : offset + size]
    aligned = parameter(view.clone())
    assert gg.Clipper(1.0)(parameter(view)).norm == gg.Clipper(1.0)(aligned).norm
    before[offset : offset + size] = aligned.grad
    assert torch.equal(memory, before)


def test_a_tensor_of_more_chunks_than_one_block_of_results():
    tensor = torch.empty((table.THREADS + 2) * table.CHUNK, dtype=torch.float16, device=DEVICE)
    params = kernels_for([tensor])._table
    partials = params.partials(1).fill_(1)
    assert join_chunks(params, partials, "sizes").item() == table.THREADS + 2


def test_offsets_have_64_bits():
    """Only the last chunk is run, and only its pages are ever touched."""
    tensor = torch.empty(2**31 + 3, dtype=torch.float16, device=DEVICE)
    tensor[-4:] = 8
    kernels = kernels_for([tensor])
    plan = kernels._table.plan
    kernels._table.plan = plan._replace(launches={torch.float16: range(plan.chunks)[-1:]})
    kernels.scale(kernels.backend.full((), 0.5))
    assert tensor[-4:].tolist() == [8, 4, 4, 4]


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_16_bit_number_is_rounded_as_pytorch_does(dtype):
    every = torch.arange(-(1 << 15), 1 << 15, device=DEVICE).to(torch.int16).view(dtype)
    params = every.clone()
    kernels_for([params]).scale(torch.tensor(0.75, dtype=torch.float64, device=DEVICE))
    assert_equal([params], [(every.float() * 0.75).to(dtype)])


def test_a_factor_of_one_writes_nothing():
    nans = torch.arange(0x7F81, 0x8000, device=DEVICE).to(torch.int16)
    params = nans.clone()
    kernels_for([params.view(torch.bfloat16)]).scale(ones(dtype=torch.float64))
    assert torch.equal(params, nans)


@pytest.mark.parametrize(("size", "factor"), [(2.0**126, 1.7 * 2.0**-200), (2.0**-140, 2.0**200)])
def test_a_factor_beyond_float32_keeps_its_precision(size, factor):
    params = torch.tensor([size, -size], device=DEVICE)
    kernels_for([params]).scale(factor * ones(dtype=torch.float64))
    assert params.tolist() == close([size * factor, -size * factor], 1e-7)


def test_autograd_learns_of_a_write():
    param, x = parameter(3 * ones(2)), ones(2).requires_grad_()
    product = (param.grad * x).sum()
    gg.clip_grad_norm_(param, 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def models(shapes, dtype=torch.float32):
    """Parameters on the device, and the same in float64 on the CPU."""
    made = optimizers.parameters(shapes, dtype)
    return [torch.nn.Parameter(p.detach().to(DEVICE)) for p in made], optimizers.doubles(made)


def give(seed, params, twins):
    grads = optimizers.randoms(seed, [p.shape for p in params], params[0].dtype)
    for grad, p, twin in zip(grads, params, twins, strict=True):
        p.grad, twin.grad = torch.empty_like(p).copy_(grad), grad.double()


@cases()
def test_steps_against_float64(case, launches):
    params, twins = models([(), (0, 3), (3, 700)])
    ours, theirs = case.ours(params, clip=GlobalNorm(3.0)), case.theirs(twins)
    for seed in range(3):
        give(seed, params, twins)
        optimizers.clip_plainly(twins, 3.0)
        ours.step()
        theirs.step()
    assert launches.count(steps.step) >= 3
    assert_near([p.cpu() for p in params], twins)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@cases("nesterov", "amsgrad")
def test_16_bit_steps_are_those_of_the_portable_path(case, dtype, monkeypatch):
    results = []
    for path in paths.ON_A_GPU:
        paths.force(path, monkeypatch)
        params, twins = models([(1100,), (3,)], dtype)
        optimizer = case.ours(params, clip=TensorNorm(3.0), kahan=True, rounding="nearest")
        for seed in range(2):
            give(seed, params, twins)
            optimizer.step()
        results.append([p.float() + optimizer.state[p]["compensation"] for p in params])
    # One rounding of a moment may fall the other way, which moves a step of about 0.1.
    torch.testing.assert_close(*results, rtol=0, atol=torch.finfo(dtype).eps / 4)


def test_kahan_keeps_steps_that_are_below_the_weights_precision():
    param = parameter(ones(2, dtype=torch.bfloat16))
    optimizer = optim.SGD([param], lr=2**-10, kahan=True)
    for _ in range(4):
        optimizer.step()
    assert param.tolist() == [1 - 2**-8] * 2


@optimizers.each_kind
def test_a_skip_on_the_device_changes_nothing(case):
    params, twins = models([(5,), (2,)])
    optimizer = case.ours(params)
    give(0, params, twins)
    optimizer.step()
    before = snapshot(optimizer)
    params[1].grad[0] = math.nan
    optimizer.step()
    assert optimizer.report.nonfinite == ("1",)
    assert_equal(snapshot(optimizer), before)


def test_a_gradient_in_another_order_than_its_weights():
    param = torch.nn.Parameter(torch.zeros(2, 3, device=DEVICE))
    param.grad = torch.arange(6.0, device=DEVICE).view(3, 2).T
    optim.SGD([param], lr=1.0).step()
    assert torch.equal(param, -param.grad)


def test_float32_gradients_for_16_bit_weights(launches):
    param = torch.nn.Parameter(ones(3, dtype=torch.float16))
    param.grad_dtype = torch.float32
    param.grad = 2.0**20 * ones(3)
    optim.SGD([param], lr=2.0**-21).step()
    assert param.tolist() == [0.5] * 3
    assert steps.step in launches
