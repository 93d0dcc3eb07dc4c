"""recover= and the peaks of health= in Lightning's callback."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import toy
from support.trainers import HOST_WARNINGS, Batches, network_module, trainer, weights

from gradgate import Recover
from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(*HOST_WARNINGS, "ignore:Be aware that when using")
DATA = toy.batches([8] * 12, torch.float64)


def spoiling(module, batch, index):
    if index == 7:
        module.net[2].weight.data.fill_(math.nan)


def setting_the_rate(module, epoch, index, optimizer, closure):
    """As Lightning's manual has a warm-up."""
    optimizer.param_groups[0]["lr"] = 0.05 * 0.9**module.global_step
    optimizer.step(closure=closure)


@pytest.mark.parametrize("members", [{}, {"optimizer_step": setting_the_rate}])
def test_it_goes_back_and_resumes_with_the_lower_rate(tmp_path, members):
    reports, module = [], network_module(torch.float64, on_train_batch_start=spoiling, **members)
    options = {"recover": Recover(3), "health": 1, "on_skip": reports.append}
    saving = ModelCheckpoint(tmp_path, "last", every_n_train_steps=9)
    first = trainer(GateCallback(**options), saving)
    first.fit(module, Batches(DATA))
    assert [(r.step, r.recovered, "net.0" in r.peaks) for r in reports] == [(7, 3, True)]
    assert first.callback_metrics["gate/lr_factor"] == pytest.approx(0.3)
    resumed = network_module(torch.float64, **members)
    trainer(GateCallback(recover=True)).fit(
        resumed, Batches(DATA), ckpt_path=tmp_path / "last.ckpt"
    )

    expected = toy.network(torch.float64)
    optimizer = torch.optim.AdamW(expected.parameters(), eps=1e-3)
    for index in (0, 1, 2, 8, 9, 10, 11):
        optimizer.param_groups[0]["lr"] = 0.05 * (
            0.9**index if index < 3 else 0.3 * 0.9 ** (index - 1)
        )
        toy.large_batch_step(expected, optimizer, [DATA[index]], math.inf)
    assert weights(module) == pytest.approx(weights(expected), abs=1e-12)
    assert weights(resumed) == weights(module)
