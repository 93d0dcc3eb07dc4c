"""Under torch.compile: one graph for all steps, and the values of eager code."""

import copy
import json
import math

import pytest
import torch
from support import paths
from support.hosts.on_torch import parameter
from support.reference import close
from torch._dynamo.testing import CompileCounterWithBackend

import gradgate.torch as gg
from gradgate import AGC, AdaGC, AutoClip, SkipSpikes, TensorNorm, Value, ZClip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

STATEFUL = [SkipSpikes(3, 4, 3), AutoClip(50, 3), ZClip(warmup=2), AdaGC(warmup=2, exclude="0.*")]
SIZES = [1.0, 1.25, math.nan, 0.75, 1.5, 64.0, 0.01]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def model():
    torch.manual_seed(0)
    made = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2, dtype=torch.bfloat16))
    made.unused = torch.nn.Parameter(torch.ones(2))
    return made


def give(size, *models):
    """New tensors at each step, as after zero_grad()."""
    for model in models:
        torch.manual_seed(1)
        for weights in list(model.parameters())[1:]:
            weights.grad = torch.randn_like(weights) * size


def assert_same_gradients(first, second):
    grads = (
        [p.grad for p in model.parameters() if p.grad is not None] for model in (first, second)
    )
    torch.testing.assert_close(*grads, rtol=0, atol=0, equal_nan=True)


def assert_same_numbers(first, second):
    """Nested values, of which the floats have been through float64 arithmetic in another order."""
    rounded = (
        json.loads(json.dumps(values), parse_float=lambda text: f"{float(text):.10e}")
        for values in (first, second)
    )
    assert repr(next(rounded)) == repr(next(rounded))


def compiled(function, backend):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, backend=counter), counter


def in_two_calls(params):
    norm = gg.get_total_norm([p.grad for p in params.parameters() if p.grad is not None], "inf")
    gg.clip_grads_with_norm_(params.parameters(), 1, norm)
    return norm


DROP_INS = {
    "norm": lambda params: gg.clip_grad_norm_(params.parameters(), 1.0),
    "value": lambda params: gg.clip_grad_value_(params.parameters(), 0.5),
    "two calls": in_two_calls,
}


@pytest.mark.parametrize("clip", DROP_INS.values(), ids=DROP_INS)
def test_drop_ins(clip):
    params, twin = model(), model()
    function, counter = compiled(clip, "aot_eager")
    for size in SIZES:
        give(size, params, twin)
        torch.testing.assert_close(function(params), clip(twin), rtol=0, atol=0, equal_nan=True)
        assert_same_gradients(params, twin)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("rules", "backend"),
    [
        pytest.param([Value(1, only="*.bias"), AGC(1), TensorNorm(1, 3)], "aot_eager", id="fixed"),
        pytest.param(STATEFUL, "aot_eager", id="stateful"),
        pytest.param(
            [Value(2), ZClip(warmup=2)], "inductor", id="inductor", marks=pytest.mark.slow
        ),
    ],
)
def test_clipper(rules, backend):
    params, twin = model(), model()
    clipper, eager = (gg.Clipper(rules, on_nonfinite="skip") for _ in range(2))
    function, counter = compiled(lambda params: clipper(params), backend)
    reports, expected = [], []
    for size in SIZES:
        give(size, params, twin)
        reports.append(function(params))
        expected.append(eager(twin))
        assert_same_gradients(params, twin)
    assert counter.frame_count == 1
    assert_same_numbers(*([report.as_dict() for report in run] for run in (reports, expected)))
    assert_same_numbers(clipper.state_dict(), eager.state_dict())


def test_eager_calls_and_a_loaded_state_need_no_new_graph():
    params, twin = model(), model()
    clipper, eager = (gg.Clipper(AdaGC(warmup=2), on_nonfinite="skip") for _ in range(2))
    give(1, params, twin)
    clipper(params), eager(twin)
    saved = eager.state_dict()
    function, counter = compiled(clipper, "aot_eager")
    for step, size in enumerate(SIZES):
        if step == 4:
            clipper.load_state_dict(saved), eager.load_state_dict(saved)
        give(size, params, twin)
        assert (clipper if step % 2 else function)(params).step == eager(twin).step
        assert_same_gradients(params, twin)
    assert counter.frame_count == 1


def test_each_clipper_keeps_its_own_state_in_one_compiled_function():
    clippers = [gg.Clipper(1.0, on_nonfinite="skip") for _ in range(2)]
    function, _ = compiled(lambda clipper, params: clipper(params), "eager")
    params = [parameter([3.0, 4.0])]
    assert [function(clippers[i], params).step for i in (0, 0, 1, 0, 1)] == [0, 1, 0, 2, 1]


def test_a_clipper_made_inside_the_compiled_function():
    function, _ = compiled(lambda params: gg.Clipper(1.0, on_nonfinite="skip")(params), "eager")
    for _ in range(2):
        params = [parameter([3.0, 4.0])]
        assert function(params).norm == 5
        assert params[0].grad.tolist() == close([0.6, 0.8])


def test_the_state_is_set_up_outside_inference_mode(monkeypatch):
    paths.force("portable", monkeypatch)
    clipper, params = gg.Clipper(ZClip()), [parameter([3.0, 4.0])]
    with torch.inference_mode():
        clipper(params)
    assert clipper(params).step == 1


def test_the_triton_kernels_run_in_compiled_code(monkeypatch):
    paths.force("triton", monkeypatch)
    params, twin = model(), model()
    give(3, params, twin)
    assert compiled(DROP_INS["norm"], "aot_eager")[0](params) == DROP_INS["norm"](twin)
    assert_same_gradients(params, twin)


@pytest.mark.parametrize(
    ("view", "norm"), [(lambda g: g, 5), (lambda g: g.view(2), math.sqrt(50))], ids=["same", "view"]
)
def test_shared_memory_is_scaled_once(view, norm):
    grad = torch.tensor([3.0, 4.0])
    params = [parameter(grad), parameter(view(grad))]
    function, _ = compiled(lambda params: gg.clip_grad_norm_(params, norm / 2), "aot_eager")
    assert function(params).item() == close(norm)
    assert [x for p in params for x in p.grad.tolist()] == close([1.5, 2] * 2)


def test_nothing_overflows():
    params = [parameter([3e20, 4e20])]
    assert compiled(gg.clip_grad_norm_, "aot_eager")[0](params, 1.0).item() == close(5e20)
    assert params[0].grad.tolist() == close([0.6, 0.8])


def test_raising_breaks_the_graph_and_still_raises():
    clipper, params = gg.Clipper(1.0), [parameter([3.0, 4.0])]
    counter = CompileCounterWithBackend("eager")
    function = torch.compile(lambda params: clipper(params), backend=counter)
    assert function(params).norm == 5
    params[0].grad = torch.tensor([math.nan, 1.0])
    with pytest.raises(RuntimeError, match="NaN or inf in the gradients of '0', at step 1"):
        function(params)
    assert counter.frame_count == 1


def test_the_operators_do_as_they_declare():
    from gradgate.torch._kernels import traced

    tensors, vector = [torch.randn(2, 3), torch.randn(4).half()], torch.rand(2).double()
    torch.library.opcheck(traced._measure, (tensors, 2.0), test_utils="test_faketensor")
    torch.library.opcheck(traced._measure_units, (tensors, [0, -1]), test_utils="test_faketensor")
    torch.library.opcheck(traced._exceeds, (tensors, -vector, vector), test_utils="test_faketensor")
    torch.library.opcheck(traced._scale, (tensors, vector), test_utils="test_schema")


def test_a_gate_around_a_compiled_model_equals_the_large_batch():
    params, batches = torch.nn.Sequential(torch.nn.Linear(3, 1)), torch.randn(2, 3, 4, 3)
    twin = copy.deepcopy(params)
    wrapped, counter = compiled(params, "aot_eager")
    clip = TensorNorm(0.1, only="0.weight")
    gate = gg.Gate(wrapped, torch.optim.SGD(wrapped.parameters(), 1.0), clip=clip, accumulate=3)
    reference = torch.optim.SGD(twin.parameters(), 1.0)
    for window in batches:
        for batch in window:
            gate.backward(wrapped(batch).square().mean(), weight=len(batch))
            report = gate.step()
        reference.zero_grad()
        twin(window).square().mean().backward()
        twin[0].weight.grad *= 0.1 / twin[0].weight.grad.norm()
        reference.step()
    assert list(report.tensor_norms) == ["0.weight", "0.bias"]
    torch.testing.assert_close(params.state_dict(), twin.state_dict())
    assert counter.frame_count == 1
