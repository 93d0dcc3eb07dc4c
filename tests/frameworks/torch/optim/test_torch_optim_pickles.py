"""Pickles of the first release's optimizers, and of rules in a checkpoint."""

import pytest
import torch
from support.pickles import FOLDER, old_and_new
from support.toy import stored

import gradgate
from gradgate.torch import optim


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.Lamb])
def test_an_optimizer_goes_on_from_its_state(kind):
    def step(optimizer, *gradient):
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        return weight.tolist(), optimizer.report.as_dict()

    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    options = {"momentum": 0.5} if kind is optim.SGD else {}
    fresh = kind([("w", weight)], lr=0.1, clip=gradgate.AutoClip(100, 4), **options)
    step(fresh, 3, 4)
    weights, report = step(fresh, 1, 0)
    for loaded in old_and_new(kind.__name__.lower()):
        assert type(loaded) is kind
        assert step(loaded, 1, 0) == (pytest.approx(weights, rel=1e-12), report)
        assert loaded.state_dict()["param_groups"] == fresh.state_dict()["param_groups"]
        assert "clip: [AutoClip(percentile=100.0, history=4)]" in repr(loaded)


def test_rules_in_a_checkpoint_load_with_weights_only():
    with torch.serialization.safe_globals([gradgate.ZClip, gradgate.Schedule]):
        old = torch.load(FOLDER / "hyperparameters.pt", weights_only=True)
        new = stored(old)
    assert old == new == {"clip": gradgate.ZClip(z=2), "accumulate": gradgate.Schedule({1: 2})}
