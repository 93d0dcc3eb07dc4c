"""Muon for the matrices and AdamW for the rest, under one gate."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support import toy

from gradgate.torch import Gate, optim


def pair(model, adamw):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p.ndim != 2]
    return [torch.optim.Muon(matrices, lr=0.02), adamw(rest, lr=0.02, eps=1e-3)]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Muon came with PyTorch 2.9")
@pytest.mark.parametrize("adamw", [torch.optim.AdamW, optim.AdamW])
def test_one_norm_and_one_skip_for_both(adamw):
    model, reference = toy.network(torch.float64), toy.network(torch.float64)
    ours, theirs = pair(model, adamw), pair(reference, torch.optim.AdamW)
    both = SimpleNamespace(zero_grad=reference.zero_grad, step=lambda: [o.step() for o in theirs])
    gate = Gate(model, ours, clip=0.5)

    def everything():
        return model.state_dict(), [optimizer.state_dict()["state"] for optimizer in ours]

    for seed in range(3):
        window = toy.batches([2, 7, 4], torch.float64, seed)
        report = gate.update(window, lambda b: toy.loss_of(model, b), weight=lambda b: len(b[0]))
        assert report.clipped
        assert report.norm == pytest.approx(toy.large_batch_step(reference, both, window, 0.5)[1])
        torch.testing.assert_close(model.state_dict(), reference.state_dict())

        # NaN in one of AdamW's gradients alone holds Muon back too.
        before = copy.deepcopy(everything())
        with model[2].bias.register_hook(lambda grad: grad * torch.nan):
            report = gate.update(window, lambda b: toy.loss_of(model, b))
        assert report.nonfinite == ("2.bias",)
        torch.testing.assert_close(everything(), before, rtol=0, atol=0)
