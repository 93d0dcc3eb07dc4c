"""health=N, each figure against a case with a known answer."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks
from support.parallel import WRAPS, data_of, gated, weights_of
from support.toy import Toy, batches, joined, loss_of, network, stored
from torch.utils.checkpoint import checkpoint

from gradgate.torch import Gate, optim

two = ranks.fixture(2)
DOUBLE = torch.float64


def rows(batch):
    return len(batch[0])


def norm_of(model, batch):
    grads = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
    return torch.cat([grad.flatten() for grad in grads]).norm().item()


def noise_of(model, window):
    """The formula, from gradients that the gate has had no part in."""
    total, whole = sum(map(rows, window)), norm_of(model, joined(window)) ** 2
    variance = sum(rows(b) * norm_of(model, b) ** 2 for b in window) - total * whole
    variance /= len(window) - 1
    signal = whole - variance / total
    return max(variance, 0) / signal if signal > 0 else None


def shifted(window):
    """With targets so far off that the gradient has a signal."""
    return [(inputs, targets + 3) for inputs, targets in window]


def run(model, gate, window, way="update", **options):
    if way == "update":
        return gate.update(window, lambda batch: loss_of(model, batch), weight=rows, **options)
    for batch in window:
        gate.backward(loss_of(model, batch), weight=rows(batch))
        report = gate.step()
    return report


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=5),
    st.sampled_from(["update", "backward"]),
    st.booleans(),
    st.sampled_from([torch.optim.AdamW, optim.AdamW]),
)
def test_the_figures_of_one_update(sizes, way, scaled, optimizer):
    model, window = network(DOUBLE), shifted(batches(sizes, DOUBLE))
    before, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", enabled=scaled)
    options = {"accumulate": len(sizes), "scaler": scaler, "clip": 0.1, "health": 1}
    report = run(model, Gate(model, optimizer(model.parameters()), **options), window, way)
    assert report.batch_norms == pytest.approx([norm_of(before, b) for b in window], rel=1e-6)
    assert report.noise_scale == pytest.approx(noise_of(before, window), rel=1e-4)
    pairs = zip(model.named_parameters(), before.parameters(), strict=True)
    ratios = {name: ((new - old).norm() / old.norm()).item() for (name, new), old in pairs}
    assert report.update_ratios == pytest.approx(ratios, rel=1e-12)


def test_the_noise_scale_of_unequal_batches_finds_the_truth():
    """Each unit of weight has a gradient of norm 1 plus noise whose variances add up to 100."""
    toy, draw = Toy(400, DOUBLE), torch.Generator().manual_seed(0)
    gate = Gate(toy, torch.optim.SGD(toy.parameters()), health=1)

    def loss(weight):
        return toy(0.05 + 0.5 * torch.randn(400, generator=draw, dtype=DOUBLE) / weight**0.5)

    scales = [gate.update([32, 5, 17, 9, 3], loss, weight=float).noise_scale for _ in range(300)]
    assert sum(scales[100:]) / 200 == pytest.approx(100, rel=0.03)


def test_only_every_nth_update_is_measured_and_the_run_keeps_its_bits():
    def train(health):
        model = network().insert(1, torch.nn.Dropout())
        gate = Gate(model, torch.optim.AdamW(model.parameters()), accumulate=2, health=health)
        reports = list(gate.train(shifted(batches([4, 5] * 7)), lambda b: loss_of(model, b)))
        figures = [(r.update_ratios, r.batch_norms, r.noise_scale) for r in reports]
        return [sum(x is not None for x in each) for each in figures], weights_of(model)

    assert train(3) == ([3, 0, 0, 3, 0, 0, 3], train(None)[1])
    assert train(None)[0] == [0] * 7


def test_ratios_are_those_of_the_stored_weights():
    model = torch.nn.ParameterDict(
        {
            "rounded": torch.ones(4, dtype=torch.bfloat16),
            "zeros": torch.zeros(4),
            "unused": torch.zeros(4),
            "large": torch.randn(1000, 1000),
            "complex": torch.ones(2, dtype=torch.complex64),
            "frozen": torch.nn.Parameter(torch.ones(4), requires_grad=False),
        }
    )
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=1e-3), health=1)
    used = [p for name, p in model.items() if name != "unused"]
    ratios = gate.update([0], lambda _: sum(p.sum().real.float() for p in used)).update_ratios
    expected = {"rounded": 0, "zeros": math.inf, "unused": 0, "large": 1e-3, "complex": 1e-3}
    assert ratios == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("tokens", [[49_408], range(0, 49_409, 1000)])
def test_an_embedding_of_which_few_rows_move(sparse, tokens):
    table = torch.nn.Embedding(49_409, 16, sparse=sparse)
    before = table.weight.detach().clone()
    gate = Gate(table, torch.optim.SGD(table.parameters(), lr=0.1), health=1)
    report = gate.update([torch.tensor(tokens)], lambda batch: table(batch).sum())
    truth = (table.weight - before).norm() / before.norm()
    assert report.update_ratios["weight"] == pytest.approx(truth.item(), rel=0.03)


@pytest.mark.parametrize("way", ["update", "backward"])
def test_skips_drops_and_batches_of_no_weight(way):
    model, window = network(DOUBLE), shifted(batches([4, 3, 0, 5], DOUBLE))
    before = copy.deepcopy(model)
    window[1][0][0, 0] = math.nan
    expected = [norm_of(before, window[0]), math.nan, 0, norm_of(before, window[3])]
    options = {"accumulate": 4, "health": 1}
    skipped = run(model, Gate(model, torch.optim.SGD(model.parameters()), **options), window, way)
    assert skipped.batch_norms == pytest.approx(expected, nan_ok=True)
    assert (skipped.update_ratios, skipped.noise_scale) == (None, None)
    gate = Gate(model, torch.optim.SGD(model.parameters()), on_nonfinite="drop", **options)
    dropped = run(model, gate, window, way)
    assert dropped.batch_norms == pytest.approx(expected, nan_ok=True)
    assert dropped.noise_scale == pytest.approx(noise_of(before, window[::3]))


def test_what_cannot_be_had_is_none():
    model, window = network(), shifted(batches([4, 4]))
    gate = Gate(model, torch.optim.SGD(model.parameters()), health=1)
    alone = run(model, gate, window[:1])
    assert (len(alone.batch_norms), alone.noise_scale) == (1, None)

    def twice(batch):
        x = batch[0].clone().requires_grad_()
        return sum(checkpoint(model, x, use_reentrant=True).sum() for _ in range(2))

    report = gate.update(window, twice)
    assert (report.batch_norms, report.noise_scale, len(report.update_ratios)) == (None, None, 4)

    counts = iter([{"a": 1, "b": 5}, {"a": 3, "b": 1}])
    report = gate.update(
        window, lambda b: dict.fromkeys("ab", loss_of(model, b)), weight=lambda _: next(counts)
    )
    assert report.noise_scale is None


def test_pieces_count_as_batches_for_the_noise_scale():
    model, window = network(DOUBLE), shifted(batches([8], DOUBLE))
    halves = [tuple(part[i : i + 4] for part in window[0]) for i in (0, 4)]
    expected = noise_of(model, halves)

    def loss(batch):
        if rows(batch) > 4:
            raise torch.OutOfMemoryError
        return loss_of(model, batch)

    gate = Gate(model, torch.optim.SGD(model.parameters()), health=1)
    report = gate.update(window, loss, weight=rows, split=True)
    assert (report.batch_norms, report.noise_scale) == (None, pytest.approx(expected))


@pytest.mark.parametrize("stop", [3, 6, 7, 8])
def test_a_resume_gives_the_same_figures(stop):
    def train(stop):
        model, reports = network(), []
        options = {"accumulate": 3, "health": 2}
        gate = Gate(model, optimizer := torch.optim.SGD(model.parameters()), **options)
        for index, batch in enumerate(shifted(batches([4, 9, 2] * 5))):
            if index == stop:
                state = stored(gate.state_dict())
                (gate := Gate(model, optimizer, **options)).load_state_dict(state)
            gate.backward(loss_of(model, batch), weight=rows(batch))
            reports += filter(None, [gate.step()])
        return [report.as_dict() for report in reports]

    assert train(stop) == train(None)


@pytest.mark.parametrize("health", [0, True, 1.5])
def test_a_bad_interval(health):
    with pytest.raises((TypeError, ValueError), match="health must be"):
        Gate(toy := Toy(), torch.optim.SGD(toy.parameters()), health=health)


def _on_ranks(rank, setup, way):
    scaler = torch.amp.GradScaler("cpu")
    model, gate = gated(setup, network(DOUBLE), accumulate=3, health=1, scaler=scaler)
    report = run(model, gate, shifted(data_of(rank, 3)), way)
    return report.batch_norms, report.noise_scale, dict(report.update_ratios), weights_of(model)


@pytest.mark.parametrize("way", ["update", "backward"])
@pytest.mark.parametrize("setup", WRAPS)
def test_on_two_ranks(two, setup, way):
    model, windows = network(DOUBLE), [shifted(data_of(rank, 3)) for rank in range(2)]
    for window, (norms, scale, ratios, weights) in zip(
        windows, two.run(_on_ranks, setup, way), strict=True
    ):
        assert norms == pytest.approx([norm_of(model, batch) for batch in window])
        assert scale == pytest.approx(noise_of(model, windows[0] + windows[1]))
        old = model[0].weight.detach().flatten()
        change = torch.tensor(weights[: len(old)], dtype=DOUBLE) - old
        assert ratios["0.weight"] == pytest.approx((change.norm() / old.norm()).item())
