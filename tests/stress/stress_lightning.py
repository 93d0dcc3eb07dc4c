"""A Lightning fit that saves or fails at each moment, with each kind of loader."""

import signal
from contextlib import nullcontext
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from support import ranks, stages
from support.stages import fail, failing, fit, saving

from gradgate.torch._distributed import watch

pytestmark = pytest.mark.filterwarnings(*stages.WARNINGS)
two = ranks.fixture(2)

SET_UPS = [{"loader": name} for name in stages.LOADERS]
SET_UPS += [{"max_steps": 100, "num_sanity_val_steps": 1}, {"val_check_interval": 2}]
SET_UPS += [{"is_manual": True}, {"reload_dataloaders_every_n_epochs": 1}]


def moments_of(options, leaving_out=()):
    """Those of the first batch, and of two on either side of the first epoch's end."""
    found = []

    def note(module, moment):
        if module.trainer.fit_loop.total_batch_idx in (-1, 0, 3, 4, 5, 6):
            found.extend([moment] * (module.trainer.training or module.trainer.validating))

    fit(note, **options)
    return [moment for moment in found if moment[0] not in leaving_out]


@pytest.mark.parametrize("options", SET_UPS, ids=str)
def test_a_checkpoint_from_any_hook(tmp_path, options):
    moments = moments_of(options, ["loader", "backward", "step", "update"])
    stages.assert_saves_resume(tmp_path, moments, **options)


@pytest.mark.parametrize("options", SET_UPS, ids=str)
def test_an_exception_at_any_moment(tmp_path, options):
    moments = [each for each in moments_of(options) if each != ("loader", 1)]  # before the fit
    stages.assert_failures_resume(tmp_path, moments, **options)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_moment(tmp_path, how):
    stages.assert_failures_resume(tmp_path, moments_of({}), how)


@pytest.mark.parametrize("loader", ["shuffled", "stateful"])
def test_a_run_that_fails_again_and_again(tmp_path, loader):
    fit(saving(tmp_path, [("batch end", 2)]), loader=loader)
    start = tmp_path / "('batch end', 2).ckpt"
    in_replay = [("loader", 1)] * (loader == "shuffled")
    for moment in (*in_replay, ("validation", 1), ("forward", 2), ("forward", 1), ("step", 2)):
        start = fail(tmp_path, moment, start=start, loader=loader)
    assert fit(start=start, loader=loader) == fit(loader=loader)


def _saving_alone(rank, folder, loader):
    options = {"devices": 2, "strategy": "ddp", "seed": rank, "loader": loader}
    options["limit_train_batches"] = 2  # a rank's third batch is one row, which batch norm refuses

    class Saver(pl.callbacks.Checkpoint):
        def on_exception(self, own, *_):
            if own.is_global_zero:  # as save_checkpoint does, before it waits for the others
                torch.save(own._checkpoint_connector.dump_checkpoint(False), folder / "0.ckpt")

    with mock.patch.object(watch, "PATIENCE_SECONDS", 0.2), pytest.raises(OSError, match="broke"):
        fit(failing(("forward", 4)), None, Saver(), **options)
    torch.distributed.barrier()
    warning = pytest.warns(UserWarning, match="Rank 1 did not save this checkpoint along with")
    with warning if rank else nullcontext():
        try:
            return fit(start=folder / "0.ckpt", **options)["counts"]
        except (ValueError, RuntimeError) as error:
            return str(error)


def test_rank_0_can_save_alone_and_the_others_then_warn(two, tmp_path):
    assert two.run(_saving_alone, tmp_path, "shuffled") == [(2, 2, 3)] * 2


def test_they_do_not_take_its_loaders_state(two, tmp_path):
    first, second = two.run(_saving_alone, tmp_path, "stateful")
    assert "Rank 1 left its gate" in first
    assert "no place in the data for this rank" in second
