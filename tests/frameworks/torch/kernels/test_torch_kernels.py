"""How the kernels behave beside PyTorch: its threads, its devices and its memory."""

import pytest
import torch
from support.devices import Operators
from support.hosts.on_torch import parameter
from support.programs import run_python
from support.reference import close

import gradgate.torch as gg
from gradgate import GlobalNorm, TensorNorm, Value
from gradgate.torch._kernels import native
from gradgate.torch._kernels.dispatch import kernels_for


@pytest.fixture
def threads():
    found = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(found)
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("ord", [2, 3])
def test_any_number_of_threads_gives_the_same_bits(path, threads, dtype, ord):
    source, results = [torch.randn(n, dtype=dtype) for n in (1_000_003, 7, 300_000)], []
    for count in (1, 2, 5):
        threads(count)
        params = [parameter(gradient.clone()) for gradient in source]
        report = gg.Clipper(GlobalNorm(1.0, ord))(params)
        results.append([torch.tensor(report.norm, dtype=torch.float64), *(p.grad for p in params)])
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_one_threads_flush_to_zero_does_not_reach_the_result(monkeypatch, threads):
    monkeypatch.setenv("GRADGATE_KERNELS", "native")
    gradient = torch.full((1 << 20,), 2.0**-140)
    torch.set_flush_denormal(True)
    assert gg.Clipper(None)(parameter(gradient)).norm == 2.0**-130


def test_the_native_kernels_start_no_threads_beside_pytorchs():
    assert native.openmp() != 0 or not torch.backends.openmp.is_available()


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_forked_child_can_clip(imported):
    program = f"""
        import os, signal, torch
        gradient = torch.ones(1 << 22) * 2
        if "{imported}" == "before":
            import gradgate.torch
            gradgate.torch.get_total_norm(gradient)
        if not (child := os.fork()):
            signal.alarm(60)
            import gradgate.torch
            os._exit(gradgate.torch.get_total_norm(gradient).item() != 4096)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(program, GRADGATE_KERNELS="native", OMP_NUM_THREADS="2") == "0\n"


def test_a_pytorch_without_the_exchange_api(monkeypatch):
    monkeypatch.setenv("GRADGATE_KERNELS", "native")
    monkeypatch.setattr(native, "_HAS_EXCHANGE_API", False)
    params = [parameter([3.0]), parameter([4.0])]
    assert isinstance(kernels_for([p.grad for p in params]), native.TorchNative)
    assert gg.Clipper(1.0)(params).norm == 5
    assert [p.grad.item() for p in params] == close([0.6, 0.8])


def test_every_bfloat16_is_rounded_as_pytorch_does(path):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.bfloat16)
    finite = every[every.isfinite()]
    param = parameter(finite.clone())
    gg.Clipper(GlobalNorm(finite.max().item() * 0.75, "inf"))(param)
    assert torch.equal(param.grad.view(torch.int16), (finite * 0.75).view(torch.int16))


def on_meta():
    dtypes = [torch.float16, torch.float32, torch.float32, torch.complex64]
    made = [torch.ones(3, 4, dtype=dtype, device="meta") for dtype in dtypes]
    absent = torch.nn.Parameter(torch.ones(1, device="meta"))
    return [*map(parameter, [*made, made[1][:, ::2], made[1][0, 0], made[1][:0]]), absent]


def test_no_device_value_is_read():
    """Any read of a tensor on the meta device raises."""
    params = on_meta()
    for ord in (2, 3, "inf"):
        norm = gg.clip_grad_norm_(params, 1.0, ord)
    assert norm.is_meta
    gg.clip_grads_with_norm_(params, 1.0, gg.get_total_norm([p.grad for p in params[:-1]]))
    gg.clip_grad_value_(params, 1.0)
    report = gg.Clipper([TensorNorm(1, only="1"), Value(1), 1.0], on_nonfinite="skip")(params)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        report.as_dict()


def test_an_accelerator_gets_a_fixed_number_of_operators():
    counts = []
    for tensors in (2, 50):
        params = [parameter(torch.ones(3, device="meta")) for _ in range(tensors)]
        with Operators() as operators:
            gg.clip_grad_norm_(params, 1.0)
        counts.append(len(operators.names))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("ord", [2, 3])
def test_no_full_size_copy_and_no_float64_where_the_device_has_none(torch_path, ord):
    param = parameter(torch.ones(2048, 1024))
    with Operators() as operators:
        gg.Clipper([GlobalNorm(1.0, ord), Value(1e-9)])(param)
    assert param.grad.max().item() == close(1e-9)
    assert all(made.numel() <= param.numel() / 16 for made in operators.made)
    if torch_path == "no-float64":
        assert torch.float64 not in {made.dtype for made in operators.made}
