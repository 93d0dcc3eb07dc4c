"""`explain` and the check of a cut, with stand-ins for what a model uses only on GPUs."""

import gc
import math
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import simulated
from support.faults import Apply
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from gradgate.torch import Gate, explain

sim = simulated.fixture()
aten = torch.ops.aten


def chain(*functions):
    """A row of zeros reaches the functions as zeros, and any other as positive numbers."""
    torch.manual_seed(0)
    first = nn.Linear(4, 4, bias=False)
    nn.init.uniform_(first.weight, 0.5, 1)
    return nn.Sequential(first, *map(Apply, functions))


def data(*zero_rows):
    x = torch.rand(4, 3, 4, generator=torch.Generator().manual_seed(1)) + 0.5
    x[list(zero_rows)] = 0
    return x


def fields(found):
    return found and (found.cause, found.rows, found.module, found.operator)


def explained(model, batch):
    return fields(explain(model, lambda x: model(x).mean(), batch))


def trains_in_halves(model):
    """Whether `split=True` trusts its cut, and so applies the whole batch."""

    def loss_of(x):
        if len(x) > 2:
            raise torch.OutOfMemoryError
        return model(x).square().mean()

    with Gate(model, torch.optim.SGD(model.parameters(), lr=0.1)) as gate:
        return gate.update([data()], loss_of, weight=len, split=True).weight == 4


def _checkpointed(rank, reentrant):
    model = chain(torch.sqrt, torch.tanh, torch.sin).to(simulated.DEVICE)

    def loss_of(x):
        hidden = model[:2](x.to(simulated.DEVICE))
        for layer in list(model[2:]) * 20:  # each is run again in the backward pass
            hidden = checkpoint(layer, hidden, use_reentrant=reentrant, preserve_rng_state=False)
        return hidden.mean()

    return fields(explain(model, loss_of, data(0)[:1]))[2:]


@pytest.mark.parametrize("reentrant", [False, True])
def test_on_a_device_checkpointing_does_not_shift_the_blame(sim, reentrant):
    assert sim.run(_checkpointed, reentrant) == [("1", "sqrt")]


def test_a_failed_explanation_frees_its_activations_and_says_where_it_failed(capsys):
    model = chain()

    def loss_of(x):
        weakref.finalize(hidden := model(x), print, "freed")
        try:
            return hidden[9]
        except IndexError as error:
            raise torch.OutOfMemoryError("no room") from error

    gc.disable()
    try:
        with pytest.raises(torch.OutOfMemoryError, match="no room") as caught:
            explain(model, loss_of, data())
        assert capsys.readouterr().out == "freed\n"
    finally:
        gc.enable()
    assert "return hidden[9]" in "".join(traceback.format_exception(caught.value))


@pytest.fixture
def flex_on_the_cpu(monkeypatch):
    """PyTorch refuses its backward pass there, though the unfused one works."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def flexed(x):
    heads, slopes = x[:, None], torch.ones(1)
    mask = flex.create_block_mask(
        lambda b, h, q, k: k < q, None, None, 3, 3, "cpu"
    )  # a row of none
    return flex.flex_attention(heads, heads, heads, lambda s, b, h, q, k: s * slopes[h], mask)[:, 0]


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:The .grad attribute")
@pytest.mark.usefixtures("flex_on_the_cpu")
def test_flex_attention():
    assert explained(chain(flexed), data()) is None
    assert explained(chain(torch.sqrt, flexed), data(2)) == ("backward", (2,), "1", "sqrt")
    huge = data().index_fill(0, torch.tensor(1), 1e30)
    assert explained(chain(flexed), huge) == ("forward", (1,), "1", "flex_attention")
    assert trains_in_halves(chain(flexed))


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:The .grad attribute")
@pytest.mark.usefixtures("flex_on_the_cpu")
def test_flex_attention_with_a_learned_bias():
    def attend(x):
        heads, bias = x[:, None], model.bias.sqrt()
        return flex.flex_attention(heads, heads, heads, lambda s, b, h, q, k: s + bias[k])

    model = chain(attend)
    model.bias = nn.Parameter(torch.ones(3))
    assert explained(model, data()) is None
    nn.init.zeros_(model.bias)
    assert explained(model, data()) == ("backward", None, "1", "sqrt")


@pytest.fixture
def fused_attention():
    """CPU kernels for CUDA's operators. They pad the logsumexp with inf and drop as CUDA's do."""

    def attend(value, rate):
        statistics = value.new_full((*value.shape[:2], 32), math.inf)
        return torch.dropout(value, rate, True).clone(), statistics, *torch.zeros(2).long()

    def efficient(q, k, v, bias, keeps, dropout_p=0.0, *_, **__):
        return attend(v, dropout_p)

    def efficient_backward(grad, q, k, v, *_, **__):
        return grad / q, grad.clone(), grad.clone(), None

    def flash(q, k, v, dropout_p=0.0, *_, **__):
        output, statistics, seed, offset = attend(v, dropout_p)
        return output, statistics, None, None, 3, 3, seed, offset, torch.empty(0)

    def flash_backward(grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout_p, *_, **__):
        return grad * 0, grad * 0, torch.dropout(grad, dropout_p, True).clone()

    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in (efficient, efficient_backward, flash, flash_backward):
            kind, _, backward = kernel.__name__.partition("_")
            name = f"_scaled_dot_product_{kind}_attention_{backward}".rstrip("_")
            library.impl(name, kernel, "CPU")
        yield


@pytest.mark.usefixtures("fused_attention")
def test_the_padding_of_a_logsumexp_is_not_blamed():
    model = chain(lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0])
    assert explained(model, data()) is None
    found = explain(model, lambda x: model(x).mean(), data(1))
    assert fields(found) == ("backward", (1,), "1", "scaled_dot_product_efficient_attention")
    assert "in the backward pass of" in str(found)


@pytest.mark.usefixtures("fused_attention")
def test_a_cut_is_trusted_where_attention_drops_in_its_backward_pass_too():
    assert trains_in_halves(
        chain(lambda x: aten._scaled_dot_product_flash_attention(x, x, x, 0.5)[0])
    )


@pytest.fixture
def on_two_gpus(monkeypatch):
    """Makes an `nn.DataParallel` whose chunks stay on the CPU, each with a thread of its own."""

    def in_threads(replicas, inputs, *_):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda module, args: module(*args), replicas, inputs))

    def wrap(model):
        wrapper = nn.DataParallel(model)
        wrapper.device_ids, wrapper.output_device = [0, 1], 0
        wrapper.dim, wrapper.src_device_obj = 0, torch.device("cpu")
        return wrapper

    for name, function in {
        "scatter_kwargs": lambda args, *_, **__: ([(x,) for x in args[0].chunk(2)], [{}, {}]),
        "replicate": lambda module, *_: [module, module],
        "parallel_apply": in_threads,
        "gather": lambda outputs, *_, **__: torch.cat(outputs),
    }.items():
        monkeypatch.setattr(sys.modules[nn.DataParallel.__module__], name, function)
    return wrap


@pytest.mark.parametrize(("fault", "cause"), [(torch.sqrt, "backward"), (torch.log, "forward")])
def test_under_data_parallel(on_two_gpus, fault, cause):
    model = chain(fault)
    model.append(norm := nn.InstanceNorm1d(3, track_running_stats=True))
    wrapper, before = on_two_gpus(model), dict(vars(nn.DataParallel))
    found = explain(model, lambda x: wrapper(x).square().mean(), data(3))
    assert fields(found) == (cause, (3,), "1", fault.__name__)
    assert not norm.running_mean.any()
    assert dict(vars(nn.DataParallel)) == before


def test_a_cut_is_trusted_with_dropout_under_data_parallel(on_two_gpus):
    assert trains_in_halves(on_two_gpus(chain(nn.Dropout(0.5))))
