"""split=True gives the update of the whole batch, or says why it cannot."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.gates import DOUBLE, assert_same, seed_all, sgd_gate
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.rnn = nn.Linear(4, 4), nn.GRU(4, 4)
        self.norm, self.bare_norm = nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True)


def limited(loss, model, capacity):
    """As if memory held so many rows with their graph, and twice as many without."""

    def loss_of(batch):
        first = batch[0] if isinstance(batch, list) else batch
        if len(first) > capacity * (1 if torch.is_grad_enabled() else 2):
            raise torch.OutOfMemoryError
        return loss(model, batch)

    return loss_of


def contrastive(model, x):
    return F.cross_entropy(model.linear(x[:, 0]) @ model.linear(x[:, 1]).T, torch.arange(len(x)))


WRONG = {
    "contrastive": contrastive,
    "contrastive with dropout": lambda m, x: contrastive(m, F.dropout(x, 0.3)),
    "contrastive with noise": lambda m, x: contrastive(m, x * (1 + 0.01 * np.random.rand())),
    "time first": lambda m, x: m.rnn(x)[0].square().mean(),
    "a loss that hides it": lambda m, x: 1e4 + m.rnn(x)[0].square().mean(),
    "a sum": lambda m, x: m.linear(x).square().sum(),
}


def set_up():
    seed_all()
    return *sgd_gate(Net().double()), torch.randn(8, 3, 4, dtype=DOUBLE)


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("capacity", [2, 4])
def test_a_cut_whose_halves_are_not_the_whole_is_refused(name, capacity):
    model, gate, batch = set_up()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"cannot cut this batch rightly.*split=f"):
            gate.update([batch], limited(WRONG[name], model, capacity), split=True)
    assert_same(model, before, 0)
    assert torch.equal(random_state, torch.get_rng_state())


def test_where_only_one_row_fits_two_are_checked_without_gradients():
    model, gate, batch = set_up()
    with pytest.raises(ValueError, match="its halves have 0"):
        gate.update([batch], limited(contrastive, model, 1), split=True)


def test_a_contrastive_loss_is_refused_even_if_two_rows_never_fit():
    def loss_of(x):
        if len(x) > 1:
            raise torch.OutOfMemoryError
        return contrastive(model, x)

    model, gate, batch = set_up()
    with pytest.raises(ValueError, match="one row alone has no loss"):
        gate.update([batch], loss_of, split=True)


def test_a_list_of_samples_is_refused():
    model, gate, _ = set_up()
    sequences = list(torch.randn(3, 8, 4, dtype=DOUBLE))
    last = limited(lambda m, xs: sum(m.rnn(x)[0][-1].mean() for x in xs) / len(xs), model, 4)
    with pytest.raises(ValueError, match="split=f"):
        gate.update([sequences], last, split=True)
    vectors = list(torch.randn(3, 4, dtype=DOUBLE))
    stacked = limited(lambda m, xs: m.linear(torch.stack(xs)).mean(), model, 2)
    with pytest.raises(TypeError, match=r"shapes cannot be multiplied.*split=f"):
        gate.update([vectors], stacked, split=True)


def test_a_function_of_the_users_is_trusted():
    model, gate, batch = set_up()
    report = gate.update([batch], limited(contrastive, model, 4), split=lambda x: x.chunk(2))
    assert not report.skipped


def in_bfloat16(model, x):
    weights = {name: p.bfloat16() for name, p in model.linear.named_parameters()}
    return torch.func.functional_call(model.linear, weights, x.bfloat16()).square().mean()


def diffusion(model, x):
    time, noise = torch.randint(1000, (len(x), 1, 1)) / 1000, torch.randn_like(x)
    return F.mse_loss(model.linear(x + time * noise + torch.rand(len(x), 1, 1)), noise)


def with_mode(model, x):
    model.train()
    return (
        checkpoint(lambda y: model.norm(model.linear(y)), x.flatten(0, 1), use_reentrant=False)
        .tanh()
        .mean()
    )


RIGHT = {
    "dropout and attention": lambda m, x: (m.attention(x) - x).square().mean(),
    "batch norm": lambda m, x: m.norm(m.linear(x).flatten(0, 1)).tanh().mean(),
    "no statistics": lambda m, x: m.bare_norm(m.linear(x).flatten(0, 1)).tanh().mean(),
    "train() and a checkpoint": with_mode,
    "diffusion": diffusion,
    "numpy": lambda m, x: (m.linear(x) - torch.tensor(np.random.randn(*x.shape))).square().mean(),
    "mask": lambda m, x: m.linear(x)[x[..., 0] > -0.5].square().mean(),
    "penalty": lambda m, x: m.linear(x).square().mean() + m.linear.weight.square().sum(),
    "bfloat16": in_bfloat16,
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("capacity", [1, 2, 4])
def test_a_right_cut_is_accepted_and_the_check_leaves_no_trace(name, capacity):
    results = []
    for split in (True, lambda x: x.chunk(2) if len(x) > 1 else None):
        (model, gate, batch), seen = set_up(), []

        def noted(model, x, seen=seen):
            seen.append(len(x))
            return RIGHT[name](model, x)

        gate.update([batch], limited(noted, model, capacity), split=split)
        results.append((model, seen, torch.rand(1), np.random.rand()))
    assert_same(results[0][0], results[1][0], 0)
    assert results[0][1:] == results[1][1:]
    assert all(module.training for module in results[0][0].modules())
