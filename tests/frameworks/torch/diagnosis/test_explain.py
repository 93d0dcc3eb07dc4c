"""gradgate.torch.explain on one batch: each cause, no false blame, and no trace."""

import copy
import dataclasses
import math
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.faults import Apply
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradgate.torch import explain
from gradgate.torch._diagnosis.halving import MOST_PASSES, rows_to_blame

NAN, INF = math.nan, math.inf


def around(function):
    """A row of zeros reaches `function` as zeros, and any other as positive numbers."""
    torch.manual_seed(0)
    first = nn.Linear(4, 4, bias=False)
    nn.init.uniform_(first.weight, 0.5, 1)
    return nn.Sequential(first, nn.Sequential(Apply(function)), nn.Linear(4, 1))


def data(*zero_rows, rows=8):
    x = torch.rand(rows, 4, generator=torch.Generator().manual_seed(1)) + 0.5
    x[list(zero_rows)] = 0
    return x


def explained(model, batch):
    return explain(model, lambda x: model(x).square().mean(), batch)


def fields(found):
    return found.cause, found.rows, found.module, found.operator


def line_of(function):
    return f"{__file__}:{function.__code__.co_firstlineno}"


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])


def into_a_view(x):
    y = x.clone()
    y[:, :2].sqrt_()
    return y


OPERATORS = [
    (lambda x: x.log(), "forward", "log"),
    (lambda x: x / x.sum(1, keepdim=True), "forward", "div"),
    (lambda x: (x - 0.1).sqrt(), "forward", "sqrt"),
    (lambda x: (100 - 200 * x).exp(), "forward", "exp"),
    (lambda x: x.clone().log_(), "forward", "log"),
    (lambda x: x.masked_fill(x == 0, NAN), "forward", "masked_fill"),
    (lambda x: x.masked_fill(x == 0, -INF), "forward", "masked_fill"),
    (lambda x: torch.where(x == 0, INF, x), "forward", "where"),
    (lambda x: x.masked_fill(x == 0, -INF).softmax(1), "forward", "softmax"),
    (lambda x: x.sqrt(), "backward", "sqrt"),
    (lambda x: x.clone().sqrt_(), "backward", "sqrt"),
    (lambda x: x**0.3, "backward", "pow"),
    (lambda x: (1 - x / 9).acos(), "backward", "acos"),
    (lambda x: torch.where(x > 0, x.log(), 0), "backward", "log"),
    (lambda x: torch.where(x > 0, (x - 0.1).sqrt(), 0), "backward", "sqrt"),
]


@pytest.mark.parametrize(("function", "cause", "operator"), OPERATORS)
@pytest.mark.parametrize("way", ["plain", "reentrant", "not reentrant"])
def test_an_operator_is_named_with_its_row_module_and_line(function, cause, operator, way):
    model = around(function)

    def loss_of(x):
        if way == "plain":
            return model(x).square().mean()
        hidden = checkpoint(model[1], model[0](x), use_reentrant=way == "reentrant")
        return model[2](hidden).square().mean()

    found = explain(model, loss_of, data(5))
    assert fields(found) == (cause, (5,), "1.0", operator)
    assert found.where == line_of(function)
    assert torch.equal(found.inputs, torch.zeros(1, 4))
    assert explain(model, loss_of, data()) is None


def test_the_sentence_and_the_dict():
    function = lambda x: x.sqrt()  # noqa: E731
    found = explained(around(function), data(2, 6))
    line = function.__code__.co_firstlineno
    assert str(found) == (
        f"Rows 2 and 6 make inf in the backward pass of `sqrt`, in `1.0` (test_explain.py:{line})."
    )
    assert found.as_dict() == {
        **{"cause": "backward", "batch": None, "rank": None, "rows": [2, 6]},
        **{"module": "1.0", "operator": "sqrt", "where": line_of(function)},
    }
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


def test_a_custom_function_is_named_with_the_line_of_its_backward():
    found = explained(around(Root.apply), data(1))
    assert fields(found) == ("backward", (1,), "1.0", "Root")
    assert found.where == f"{__file__}:{Root.backward.__code__.co_firstlineno + 2}"


@pytest.mark.parametrize(("fault", "cause"), [(torch.log, "forward"), (torch.sqrt, "backward")])
def test_a_fault_in_the_models_own_forward(fault, cause):
    model = Apply(lambda x: fault(x * model.scale))
    model.scale = nn.Parameter(torch.ones(()))
    assert fields(explained(model, data(1))) == (cause, (1,), "", fault.__name__)


def test_a_write_to_a_view():
    found = explained(around(into_a_view), data(1))
    assert fields(found) == ("backward", (1,), "1.0", "sqrt")


def test_a_hook_that_spoils_a_gradient():
    model = around(torch.tanh)
    hook = lambda grad: grad * NAN  # noqa: E731
    model[2].weight.register_hook(hook)
    found = explained(model, data())
    assert (found.cause, found.rows, found.operator) == ("backward", None, "mul")
    assert found.where == line_of(hook)


def test_a_fault_in_the_loss_is_in_no_module():
    model = around(torch.tanh)
    loss_of = lambda x: (model[0](x).square().sum(1)).sqrt().mean()  # noqa: E731
    found = explain(model, loss_of, data(0))
    assert fields(found) == ("backward", (0,), None, "sqrt")
    assert found.where == line_of(loss_of)
    assert "outside any module" in str(found)


def test_a_number_that_leaves_the_tensors_is_followed():
    model = around(lambda x: x * x.log().min().abs().item())
    assert fields(explained(model, data(3))) == ("forward", (3,), "1.0", "log")


@dataclasses.dataclass
class Record:
    x: torch.Tensor


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize(
    ("wrap", "unwrap", "name", "has_rows"),
    [
        (lambda x: x, lambda b: b, "batch", True),
        (lambda x: {"x": x, "id": list("abcdefgh")}, lambda b: b.pop("x"), "batch['x']", True),
        (lambda x: (torch.arange(8), x.numpy()), lambda b: torch.tensor(b[1]), "batch[1]", True),
        (lambda x: SimpleNamespace(x=x), lambda b: b.x, "batch.x", True),
        (Record, lambda b: b.x.double().float(), "batch.x", True),
        (lambda x: (x, torch.ones(3)), lambda b: b[0], "batch[0]", False),
    ],
)
def test_an_input(value, wrap, unwrap, name, has_rows):
    model, x = around(nn.functional.leaky_relu), data()
    x[[1, 4], 2] = value
    found = explain(model, lambda b: model(unwrap(b)).square().mean(), wrap(x))
    assert fields(found) == ("input", (1, 4) if has_rows else None, None, None)
    assert f"`{name}`{'' if has_rows else ', at 1, 4 on its first axis'}." in str(found)


def test_many_bad_inputs_are_all_named():
    x = data(rows=64)
    x[::3, 0] = NAN
    assert explained(around(torch.tanh), x).rows == tuple(range(0, 64, 3))


def test_a_weight_or_a_buffer():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 1))
    model[1].running_var[1] = NAN
    found = explained(model, data())
    assert (*fields(found), "`1.running_var`" in str(found)) == ("weights", None, "1", None, True)
    model[0].bias.data[0] = INF
    model[1].running_var[1] = 1
    found = explained(model, data())
    assert (*fields(found), "`0.bias`" in str(found)) == ("weights", None, "0", None, True)


def test_an_overflow_under_autocast():
    model, x = around(torch.relu), data()
    x[6] = 3e4

    def loss_of(x):
        with torch.autocast("cpu", torch.float16):
            return model(x).float().square().mean()

    found = explain(model, loss_of, x)
    assert fields(found) == ("forward", (6,), "0", "mm")
    assert "float16" in str(found)


def test_a_fault_that_does_not_repeat():
    faults = [NAN]
    model = around(lambda x: x * (faults.pop() if faults else 1))
    assert fields(explained(model, data())) == ("transient", None, None, None)


# No false blame.


def masked_attention(x):
    mask = torch.full((4, 4), -INF).triu(1)
    scores = x[:, :, None] * x[:, None, :] + mask
    return x + (scores.softmax(-1) @ x[:, :, None])[..., 0] * 0


def filled_later(x):
    out = torch.empty(len(x), 8).fill_(NAN)
    out[:, :4] = x
    return out[:, :4]


HARMLESS = [
    masked_attention,
    filled_later,
    lambda x: torch.where(x < 0, (-1 - x.detach()).log(), x),
    lambda x: x + (x.detach() * 0).log().exp(),
    lambda x: x + (x.detach() * NAN).nan_to_num(),
]


@pytest.mark.parametrize("harmless", HARMLESS)
@pytest.mark.parametrize(("fault", "cause"), [(torch.log, "forward"), (torch.sqrt, "backward")])
def test_harmless_values_before_and_after_are_not_blamed(harmless, fault, cause):
    model = around(fault)
    model[1].insert(0, Apply(harmless)).append(Apply(harmless))
    assert explained(model, data()) is None
    assert fields(explained(model, data(3))) == (cause, (3,), "1.1", fault.__name__)


def test_missing_targets_that_the_loss_masks_are_not_blamed():
    model, targets = around(lambda x: x / x.sum(1, keepdim=True)), torch.ones(8, 1)
    targets[[0, 5]] = NAN

    def loss_of(batch):
        return (model(batch[0]) - batch[1])[~batch[1].isnan()].sum()

    assert explain(model, loss_of, (data(), targets)) is None
    assert fields(explain(model, loss_of, (data(3), targets))) == ("forward", (3,), "1.0", "div")


def test_a_row_of_padding_is_not_blamed_for_its_empty_mean():
    model, labels = around(torch.log), torch.zeros(8, dtype=torch.long)
    labels[[0, 1, 2, 3, 6]] = -100

    def loss_of(batch):
        return nn.functional.cross_entropy(model[1](model[0](batch[0])), batch[1])

    found = explain(model, loss_of, (data(5), labels))
    assert found.rows in ((5,), None)
    assert (found.module, found.operator) == ("1.0", "log")
    found = explain(model, loss_of, (data(), torch.full((8,), -100)))
    assert fields(found) == ("empty", None, None, "nll_loss")


def test_rows_that_are_bad_only_together_or_all_are_not_named():
    def pair(x):
        ids = x[:, 0].tolist()
        return model(x).mean() * (NAN if 2 in ids and 5 in ids else 1)

    model, x = around(torch.tanh), data()
    x[:, 0] = torch.arange(8)
    assert explain(model, pair, x).rows is None
    found = explained(around(torch.log), data(*range(8)))
    assert (found.rows, found.operator) == (None, "log")
    assert "No rows could be singled out" in str(found)


def test_batch_norm_spreads_a_nan_to_all_rows_and_one_is_blamed():
    model = around(torch.log)
    model.insert(2, nn.BatchNorm1d(4))
    assert fields(explained(model, data(4))) == ("forward", (4,), "1.0", "log")


def test_a_fault_that_dropout_makes_is_blamed_on_no_row():
    model = around(lambda x: x / x.sum(1, keepdim=True))
    model.insert(1, nn.Dropout(0.5))
    for seed in range(12):
        torch.manual_seed(seed)
        dead = (model[:2](data()) == 0).all(1).any()
        torch.manual_seed(seed)
        found = explained(model, data())
        assert (found and fields(found)) == (("forward", None, "2.0", "div") if dead else None)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data())
def test_halving_names_the_bad_rows_or_none(draw):
    count = draw.draw(st.integers(2, 512))
    bad = draw.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=6))
    tried = []
    found = rows_to_blame(count, lambda rows: tried.append(rows) or not bad.isdisjoint(rows))
    assert len(tried) <= MOST_PASSES
    assert found in (None, sorted(bad))
    if len(bad) < count <= {1: 512, 2: 32, 3: 8}.get(len(bad), 0):
        assert found


# No trace.


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self, outside):
        super().__init__()
        self.norm, self.spectral = nn.BatchNorm1d(4), nn.utils.spectral_norm(nn.Linear(4, 4))
        self.table = nn.Embedding(3, 4, max_norm=0.1)
        self.codes = nn.Parameter(torch.ones(4))
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.history, self.metrics = 0, [], {"train": {"loss": []}}
        self.outside, self.generator = lambda: outside, torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        self.metrics["train"]["loss"].append(1)
        self.seen, self.last = self.seen + 1, x
        self.codes.data = self.codes.data * 0.5
        self.outside().add_(1)
        noise = torch.rand(4) + torch.rand(4, generator=self.generator)
        return self.spectral(self.norm(x)) * self.codes + self.table(torch.tensor(1)) + noise


def test_nothing_changes():
    outside, x = torch.zeros(()), data(2)
    model = around(torch.sqrt)
    model.insert(2, restless := Restless(outside))
    head = nn.Parameter(torch.ones(()))
    model[0].weight.grad = grad = torch.ones(4, 4)
    model[3].weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("a hook has run"))

    def state():
        python, numpy = random.getstate(), np.random.get_state()[1].tolist()
        tensors = [*model.state_dict().values(), outside, x, grad]
        tensors += [torch.get_rng_state(), restless.generator.get_state()]
        plain = restless.calls, restless.history, restless.metrics, sorted(vars(restless))
        return [t.tolist() for t in tensors], python, numpy, copy.deepcopy(plain)

    before = state()
    found = explain(model, lambda x: model(x.mul_(2)).mean() * head, x)
    assert fields(found) == ("backward", (2,), "1.0", "sqrt")
    assert state() == before
    assert model[0].weight.grad is grad
    assert [p.grad for p in [*model.parameters(), head]][1:] == [None] * 9
    assert not any(p._backward_hooks for p in model.parameters())
    assert len(model[3].weight._post_accumulate_grad_hooks) == 1


def test_nor_does_what_the_loss_keeps_outside_the_model():
    class Centering(nn.Module):
        def forward(self, x):
            self.center = 0.9 * self.center + x.detach().mean()
            return x - self.center

    model, criterion, hidden = around(torch.sqrt), Centering(), torch.zeros(())
    criterion.register_buffer("center", center := torch.zeros(()))
    model.mixer, model.meter = np.random.default_rng(0), SimpleNamespace(count=0)
    draws, first, state = random.Random(0), hidden, [hidden]

    def loss_of(x):
        nonlocal hidden
        model.meter.count += 1
        state[0] = state[0] + 1
        hidden = hidden + model.mixer.random() + draws.random()
        return criterion(model(x)).square().mean() + hidden

    assert explain(model, loss_of, data(2)).rows == (2,)
    assert (criterion.center is center, hidden is first, model.meter.count) == (True, True, 0)
    assert state[0] is first
    assert model.mixer.random() == np.random.default_rng(0).random()
    assert draws.random() == random.Random(0).random()


def test_an_error_of_loss_of_reaches_the_caller_and_leaves_no_trace():
    model = nn.BatchNorm1d(4)
    with pytest.raises(ValueError, match="must be a scalar"):
        explain(model, model, data())
    assert (model.num_batches_tracked, model.running_mean.tolist()) == (0, [0] * 4)
    with pytest.raises(TypeError, match="loss_of must be a function"):
        explain(model, data(), model)


def test_under_no_grad_with_several_losses_and_sparse_gradients():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), Apply(lambda x: x.abs().sqrt()))
    model[0].weight.data[3] = 0
    with torch.no_grad():
        found = explain(
            model, lambda i: {"a": model(i).sum(), "b": torch.ones(())}, torch.arange(4)
        )
    assert fields(found) == ("backward", (3,), "1", "sqrt")


def test_a_compiled_model_runs_eagerly():
    graphs = []
    model = torch.compile(around(lambda x: x.sqrt()), backend=lambda g, _: graphs.append(g) or g)
    model(data())
    assert fields(explained(model, data(7))) == ("backward", (7,), "1.0", "sqrt")
    assert len(graphs) == 1


def test_the_passes_are_bounded():
    calls = []
    model = around(lambda x: calls.append(1) or x.log())
    explained(model, data(*range(0, 256, 2), rows=256))
    assert len(calls) <= 25


def graphs(x):
    from torch_geometric.data import Batch, Data

    edges = torch.tensor([[0], [1]])
    return Batch.from_data_list([Data(x=part, edge_index=edges) for part in x.split(2)])


def tensor_dict(x):
    from tensordict import TensorDict

    return TensorDict(inner=TensorDict(x=x, batch_size=[8]), batch_size=[8])


def detection(x, boxes=3):
    images = [part.T[:3, :, None].clone() for part in x.split(2)]
    return images, [{"boxes": torch.ones(boxes or index + 1, 4)} for index in range(4)]


def of_images(batch):
    return torch.stack([image.sum() for image in batch[0]])[:, None].expand(-1, 4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("wrap", "unwrap", "name", "row"),
    [
        (graphs, lambda batch: batch.x, "batch.x", 2),
        (tensor_dict, lambda batch: batch["inner", "x"], "batch['inner']['x']", 5),
        (detection, of_images, "batch[0][2]", 2),
        (lambda x: detection(x, boxes=None), of_images, "batch[0][2]", 2),
    ],
)
def test_the_graph_row_or_image_of_an_input(wrap, unwrap, name, row):
    model, x = around(nn.functional.leaky_relu), data()
    x[5, 1] = NAN
    found = explain(model, lambda batch: model(unwrap(batch)).square().mean(), wrap(x))
    assert fields(found) == ("input", (row,), None, None)
    assert str(found) == f"Row {row} holds NaN in `{name}`."
    assert unwrap(found.inputs).isnan().any()
