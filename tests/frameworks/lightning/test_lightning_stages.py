"""Wherever in the Trainer's loops a checkpoint is saved, the resumed run ends on the same bits.

tests/stress/stress_lightning.py has every moment, with each kind of loader.
"""

import signal
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from support import stages
from support.stages import fail, fit, saving

pytestmark = pytest.mark.filterwarnings(*stages.WARNINGS)


def test_a_checkpoint_from_before_or_after_a_validation(tmp_path):
    moments = [("batch end", 2), ("batch end", 5), ("validation end", 4), ("epoch start", 2)]
    stages.assert_saves_resume(tmp_path, moments)


def test_the_persistent_workers_of_a_validation_draw_no_second_seed(tmp_path):
    validation = {"num_workers": 1, "persistent_workers": True}
    stages.assert_saves_resume(tmp_path, [("batch end", 2)], validation=validation, max_epochs=1)


@pytest.mark.parametrize(
    ("how", "options", "moments"),
    [
        (None, {}, [("backward", 7), ("step", 4), ("update", 3), ("validation", 7)]),
        (signal.SIGINT, {}, [("loader", 7), ("forward", 7), ("backward", 7)]),
        (signal.SIGTERM, {}, [("forward", 7)]),
        (None, {"is_manual": True}, [("before step", 7)]),
        (None, {"loader": "stateful"}, [("forward", 7)]),
    ],
    ids=["error", "Ctrl-C", "SIGTERM", "manual", "stateful"],
)
def test_a_checkpoint_from_an_exception_or_a_signal(tmp_path, how, options, moments):
    stages.assert_failures_resume(tmp_path, moments, how, **options)


@pytest.mark.parametrize("max_time", [None, {"hours": 1}])
def test_a_run_that_is_stopped_goes_on_with_its_epoch(tmp_path, max_time):
    def stop(module, moment):
        if max_time and moment == ("forward", 3):
            (timer,) = (each for each in module.trainer.callbacks if isinstance(each, Timer))
            timer.load_state_dict({"time_elapsed": {"train": 3600}})
        if not max_time and moment == ("batch end", 3):
            module.trainer.should_stop = True

    saver = ModelCheckpoint(tmp_path, "stopped", save_on_train_epoch_end=True)
    stopped = fit(stop, None, saver, val_check_interval=2, max_time=max_time)
    assert stopped["batches"] == 3
    resumed = fit(start=saver.best_model_path, val_check_interval=2)
    assert resumed == fit(val_check_interval=2)


def test_a_loaded_window_that_is_lost_is_not_saved(tmp_path):
    fit(saving(tmp_path, [("batch end", 1)]), max_epochs=1)
    with pytest.raises(RuntimeError, match="would lose them"):
        fail(tmp_path, ("backward", 1), start=tmp_path / "('batch end', 1).ckpt")


@pytest.mark.parametrize("on_epoch", [False, True])
def test_only_a_monitored_running_mean_gets_a_warning(tmp_path, on_epoch):
    def act(module, moment):
        if moment[0] == "forward":
            module.log("noise", 1.0, on_step=not on_epoch, on_epoch=on_epoch)
        saving(tmp_path, [("batch end", 3)])(module, moment)

    options = {"limit_val_batches": 0, "max_epochs": 1}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(act, **options)
        fit(act, tmp_path / "('batch end', 3).ckpt", **options)
    assert sum("monitors 'noise', a running mean" in str(w.message) for w in caught) == on_epoch


def test_a_checkpoint_without_a_point_goes_by_lightnings_counters(tmp_path):
    moments = [("batch end", 5), ("validation end", 4), ("epoch end", 1)]
    whole = fit(saving(tmp_path, moments))
    for moment in moments:
        checkpoint = torch.load(path := tmp_path / f"{moment}.ckpt")
        del checkpoint["callbacks"]["GateCallback"]["places"][0]["point"]
        torch.save(checkpoint, path)
        assert fit(start=path) == whole, moment
