"""Gradients that are strided, sparse, tied or share memory, through the drop-in and the Clipper."""

import math
import weakref

import numpy as np
import pytest
import torch
from support import reference
from support.hosts.on_torch import parameter, to_numpy
from support.reference import assert_elements, close
from torch.testing._internal.two_tensor import TwoTensor

import gradgate.torch as gg
from gradgate import AGC, GlobalNorm, Value

pytestmark = pytest.mark.usefixtures("torch_path")


@pytest.fixture(params=["drop-in", "Clipper"])
def clip(request):
    """clip(parameters, limit, ord) gives the 2-norm. Limits are large, to hide the epsilon."""

    def run(parameters, limit, ord=2):
        if request.param == "Clipper":
            return gg.Clipper(GlobalNorm(limit, ord))(parameters).norm
        norm = gg.clip_grad_norm_(parameters, math.inf).item()
        gg.clip_grad_norm_(parameters, limit, ord)
        return norm

    return run


VIEWS = {
    "transposed": lambda x: x.transpose(0, 2),
    "channels last": lambda x: x.permute(0, 3, 1, 2),
    "with gaps": lambda x: x[:, ::2, 1:],
    "offset": lambda x: x.view(-1)[3:],
    "0-d": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("ord", [2, 3, math.inf])
def test_views_are_clipped_in_place(clip, view, dtype, ord):
    base = 1000 * torch.randn(3, 4, 5, 6, dtype=getattr(torch, dtype))
    params = [parameter(VIEWS[view](base)), parameter([500.0])]
    gradient, expected = params[0].grad, torch.tensor(to_numpy(base))
    before = [to_numpy(p.grad) for p in params]
    assert clip(params, reference.norm(before, ord) / 4, ord) == close(reference.norm(before))
    assert params[0].grad is gradient
    VIEWS[view](expected).div_(4)
    assert_elements([to_numpy(base), to_numpy(params[1].grad)], [expected.numpy(), [125]], dtype)


def assert_grads(parameters, *expected):
    assert_elements([to_numpy(p.grad) for p in parameters], expected, "float32")


def test_a_parameter_listed_twice(clip):
    param = parameter([300.0, 400.0])
    assert clip([param, param], 100) == close(500)
    assert_grads([param], [60, 80])


def test_one_tensor_assigned_to_two_parameters_counts_once(clip):
    gradient = torch.tensor([300.0, 400.0])
    params = [parameter(gradient), parameter(gradient)]
    assert clip(params, 100) == close(500)
    assert_grads(params, [60, 80], [60, 80])


def test_parameters_tied_by_their_memory_count_once(clip):
    first = parameter([[300.0, 400.0]])
    second = torch.nn.Parameter(first.detach().t())
    second.grad = first.grad.t()
    assert clip([first, second], 100) == close(500)
    assert_grads([first, second], [[60, 80]], [[60], [80]])


def test_separate_gradients_that_autograd_put_in_one_buffer_count_separately(clip):
    params = [torch.nn.Parameter(torch.ones(2, 1)) for _ in range(2)]
    ((params[0].view(-1) + params[1].view(-1)) * 100).sum().backward()
    assert params[0].grad.data_ptr() == params[1].grad.data_ptr()
    assert clip(params, 100) == close(200)
    assert_grads(params, [[50], [50]], [[50], [50]])


@pytest.mark.parametrize("cuts", [(slice(2), slice(2, 4)), (slice(0, 4, 2), slice(1, 4, 2))])
def test_disjoint_views_of_one_buffer_stay_views(clip, cuts):
    flat = torch.tensor([300.0, 0.0, 0.0, 400.0])
    assert clip([parameter(flat[cut]) for cut in cuts], 100) == close(500)
    assert flat.tolist() == close([60, 0, 0, 80])


def test_overlapping_gradients_are_each_scaled_once(clip):
    flat = torch.full((3,), 100.0)
    params = [parameter(flat[:2]), parameter(flat[1:])]
    assert clip(params, 100) == close(200)
    assert_grads(params, [50, 50], [50, 50])


def test_an_expanded_gradient_is_scaled_once(clip):
    param = parameter(torch.tensor(100.0).expand(4))
    assert clip(param, 100) == close(200)
    assert_grads([param], [50] * 4)


def test_the_total_norm_counts_views_of_the_same_elements_once():
    gradient = torch.tensor([[3.0, 4.0]])
    assert gg.get_total_norm([gradient, gradient, gradient.t()]).item() == close(5)


def uncoalesced(dtype=torch.float32):
    values = torch.tensor([100.0, 200.0, 400.0], dtype=dtype)
    return parameter(torch.sparse_coo_tensor([[0, 0, 1]], values, (3,), check_invariants=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sparse_duplicates_are_summed_first(clip, dtype):
    param = uncoalesced(dtype)
    assert clip([param, param, parameter([0.0])], 100) == close(500)
    assert param.grad.is_sparse
    assert param.grad.dtype == dtype
    assert_grads([param], [60, 80, 0])


def test_sparse_within_the_limit_is_untouched(clip):
    param = uncoalesced()
    clip(param, 1000)
    assert param.grad._values().tolist() == [100, 200, 400]


def test_sparse_values_are_clamped_after_summing():
    ours, other = uncoalesced(), uncoalesced()
    gg.clip_grad_value_(ours, 250)
    assert gg.Clipper(Value(250))(other).norm_after == close(250 * math.sqrt(2))
    assert_grads([ours, other], [250, 250, 0], [250, 250, 0])


def test_sparse_embeddings_that_share_their_values(clip):
    tables = [torch.nn.Embedding(3, 1, sparse=True) for _ in range(3)]
    rows = torch.tensor([0, 1])
    (tables[0](rows) + tables[1](rows)).backward(torch.full((2, 1), 100.0))
    tables[2](rows[:0]).sum().backward()
    params = [table.weight for table in tables]
    assert clip(params, 100) == close(200)
    assert_grads(params, [[50], [50], [0]], [[50], [50], [0]], np.zeros((3, 1)))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_compressed_sparse(clip):
    param = torch.nn.Parameter(torch.eye(2).to_sparse_csr())
    param.grad = torch.tensor([[300.0, 0], [0, 400]]).to_sparse_csr()
    assert clip(param, 100) == close(500)
    assert_grads([param], [[60, 0], [0, 80]])


def test_a_lazily_conjugated_gradient_is_clamped_by_its_true_signs():
    param = parameter(torch.tensor([3 + 4j]).conj())
    gg.Clipper(Value(-1, 2))(param)
    assert param.grad.tolist() == [2 - 1j]


def test_autograd_learns_of_the_write(clip):
    param = torch.nn.Parameter(torch.tensor([30.0, 40.0]))
    (param.grad,) = torch.autograd.grad(param.square().sum(), param, create_graph=True)
    penalty = param.grad.square().sum()
    clip(param, 10)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_a_tensor_subclass(clip):
    class Tagged(torch.Tensor):
        pass

    params = [parameter(torch.tensor([300.0]).as_subclass(Tagged)), parameter([400.0])]
    assert clip(params, 100) == close(500)
    assert_grads(params, [60], [80])


def test_tied_weights_answer_to_every_name():
    model = torch.nn.ModuleDict({"embed": torch.nn.Linear(1, 1), "head": torch.nn.Linear(1, 1)})
    model["head"].weight = model["embed"].weight
    model["embed"].weight.grad = torch.tensor([[5.0]])
    report = gg.Clipper(GlobalNorm(1, only="head.*"))(torch.nn.DataParallel(model))
    assert report.tensor_norms == {"embed.weight": 5}
    assert model["head"].weight.grad.item() == close(1)


def test_equal_names_are_kept_apart():
    pairs = [("w", parameter([3.0])), ("w", parameter([4.0])), ("module.w", parameter([0.0]))]
    assert gg.Clipper(None)(pairs).tensor_norms == {"w": 3, "w#1": 4, "module.w": 0}


@pytest.mark.parametrize("order", [1, -1])
def test_sparse_values_that_are_a_dense_gradients_memory(clip, order):
    table, position = torch.nn.Embedding(2, 1, sparse=True), torch.nn.Parameter(torch.ones(2))
    (table(torch.tensor([0, 1])) + position.view(2, 1)).backward(torch.full((2, 1), 100.0))
    assert table.weight.grad._values().data_ptr() == position.grad.data_ptr()
    assert clip([table.weight, position][::order], 100) == close(200)
    assert_grads([table.weight, position], [[50], [50]], [50, 50])


@pytest.mark.parametrize(
    "call",
    [
        gg.Clipper(1.0),
        gg.Clipper([Value(9), AGC(9), GlobalNorm(9, 3), 1.0], on_nonfinite="skip"),
        lambda parameters: gg.clip_grad_norm_(parameters, 1.0),
        lambda parameters: gg.clip_grads_with_norm_(
            parameters, 1.0, gg.get_total_norm([p.grad for p in parameters])
        ),
    ],
)
@pytest.mark.parametrize("beside", [0, 1])
def test_a_subclass_that_wraps_other_tensors(call, beside):
    wrapped = torch.nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    wrapped.grad = TwoTensor(torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0]))
    parameters = [wrapped] + [parameter([0.0])] * beside
    assert gg.get_total_norm(wrapped.grad).tolist() == 5
    assert gg.Clipper(None)(parameters).tensor_norms["0"] == 5
    call(parameters)
    assert [wrapped.grad.a.tolist(), wrapped.grad.b.tolist()] == [close([0.6, 0.8])] * 2


def test_names_follow_each_calls_keys_and_ties():
    first, second, clipper = parameter([3.0]), parameter([4.0]), gg.Clipper(None)
    assert clipper({"a": first, "b": second}).tensor_norms == {"a": 3, "b": 4}
    assert clipper({"a": second, "b": second}).tensor_norms == {"a": 4}
    assert clipper([first, first, second]).tensor_norms == {"0": 3, "2": 4}
    assert clipper({1: first}).tensor_norms == {"1": 3}
    assert clipper({1.0: first}).tensor_norms == {"1.0": 3}


def test_no_gradient_is_kept_alive(clip):
    made = parameter([300.0, 400.0])
    watched = weakref.ref(made.grad)
    clip([made], 100)
    made.grad = None
    assert watched() is None
