"""A Trainer that resumes from a checkpoint ends on the bits of one that never stopped."""

import math
from importlib import import_module

import lightning.pytorch as pl
import pytest
import torch
from support import programs, toy, trainers
from support.programs import ROOT
from support.trainers import PACKAGES, Batches, network_module, toy_module, trainer

import gradgate
from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)


def run(folder, start=None, *, package=PACKAGES[0], saves=None, manual=False, **options):
    """Two epochs with uneven batches, a NaN, a growing window, a rule with a state and a scaler."""
    lightning = import_module(package)
    batches = toy.batches([4, 2, 5, 3, 1])
    batches[2][0][0, 0] = math.nan
    gate = GateCallback(clip=gradgate.AutoClip(30), accumulate={0: 2, 1: 3})
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)

    def on_train_batch_end(self, *_):
        if start is None and saves is None:
            self.trainer.save_checkpoint(folder / f"{self.trainer.fit_loop.total_batch_idx}.ckpt")

    members = trainers.manual(gate) if manual else {}
    validates = "val_check_interval" in options
    module = network_module(
        package=package, on_train_batch_end=on_train_batch_end, validates=validates, **members
    )
    savers = [lightning.callbacks.ModelCheckpoint(folder, save_top_k=-1, **saves)] if saves else []
    plugin = lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    own = trainer(gate, *savers, package=package, max_epochs=2, plugins=plugin, **options)
    validation = Batches(batches[:1]) if validates else None
    if start is not None:
        torch.load(start, weights_only=True)  # as Lightning does from 2.6
    own.fit(module, Batches(batches), validation, ckpt_path=start)
    state = gate.state_dict()["gate"]
    return {
        "weights": trainers.weights(module),
        "global_step": own.global_step,
        "rate": own.optimizers[0].param_groups[0]["lr"],
        "scaler": scaler.state_dict(),
        "gate": {key: state[key] for key in ("updates", "batches", "skips", "clip")},
    }


@pytest.mark.parametrize(
    "options", [{}, {"package": PACKAGES[1]}, {"manual": True}, {"max_steps": 100}], ids=str
)
def test_from_after_any_batch(tmp_path, options):
    whole = run(tmp_path, **options)
    assert (whole["global_step"], whole["gate"]["skips"]["total"]) == (3, 2)
    for batch in range(9):
        assert run(tmp_path, tmp_path / f"{batch}.ckpt", **options) == whole, batch


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`.*ModelCheckpoint")
@pytest.mark.parametrize(
    ("saves", "options"),
    [
        ({"every_n_epochs": 1}, {}),
        ({"every_n_train_steps": 1}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 3}),
    ],
)
def test_from_each_of_model_checkpoints_files(tmp_path, saves, options):
    whole = run(tmp_path, saves=saves, **options)
    files = sorted(tmp_path.iterdir())
    assert len(files) >= 2
    for file in files:
        assert run(tmp_path, file, **options) == whole, file.name


def test_the_loggers_step_goes_on_from_the_right_number(tmp_path):
    class Steps(pl.loggers.CSVLogger):
        def log_metrics(self, metrics, step):
            steps.append(step)

    def save(self, outputs, batch, index):
        self.trainer.save_checkpoint(tmp_path / f"{index}.ckpt")

    trainer(GateCallback(accumulate=2)).fit(toy_module(on_train_batch_end=save), Batches([1.0] * 6))
    for index in (1, 2):
        steps = []
        own = trainer(GateCallback(accumulate=2), logger=Steps(tmp_path), log_every_n_steps=1)
        own.fit(toy_module(), Batches([1.0] * 6), ckpt_path=tmp_path / f"{index}.ckpt")
        assert steps == [1, 2]


def stopped_after_two(path):
    def stop(self, outputs, batch, index):
        self.trainer.should_stop = index == 1

    module, own = toy_module(on_train_batch_end=stop), trainer(GateCallback(accumulate=4))
    own.fit(module, Batches([1.0, 2.0, 3.0, 4.0]))
    own.save_checkpoint(path)
    return module


def test_a_run_that_is_told_to_stop_saves_its_open_window(tmp_path):
    assert stopped_after_two(tmp_path / "last.ckpt").used == []
    module, own = toy_module(), trainer(GateCallback(accumulate=4), max_epochs=2)
    own.fit(module, Batches([1.0, 2.0, 3.0, 4.0]), ckpt_path=tmp_path / "last.ckpt")
    assert module.used == [[2.5], [2.5]]
    assert own.global_step == module.scheduler.last_epoch == 2


@pytest.mark.filterwarnings("ignore:`?.fit.ckpt_path=")
def test_a_checkpoint_that_is_saved_on_an_exception(tmp_path):
    def fail(self, outputs, batch, index):
        if index == 1:
            raise OSError("The data is gone.")

    saver = pl.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(OSError, match="gone"):
        trainer(GateCallback(accumulate=4), saver).fit(
            toy_module(on_train_batch_end=fail), Batches([1.0, 2.0, 3.0, 4.0])
        )
    module = toy_module()
    trainer(GateCallback(accumulate=4)).fit(
        module, Batches([1.0, 2.0, 3.0, 4.0]), ckpt_path=saver.ckpt_path
    )
    assert module.used == [[2.5]]


def test_from_a_run_that_had_no_gate(tmp_path):
    before = trainer()
    before.fit(toy_module(), Batches([1.0] * 4))
    before.save_checkpoint(tmp_path / "plain.ckpt")
    module, gate = toy_module(), GateCallback(accumulate=gradgate.Schedule({5: 3}, unit="update"))
    trainer(gate, max_epochs=2).fit(
        module, Batches([1.0, 2.0, 3.0, 4.0]), ckpt_path=tmp_path / "plain.ckpt"
    )
    assert module.used == [[1], [3]]


def test_the_frozen_sample_loads():
    """It is the state after the gradients 1 and 2, in a window of 4."""
    saved = torch.load(ROOT / "tests/frozen/lightning-1.ckpt", weights_only=True)
    module, gate = toy_module(), GateCallback(accumulate=4)
    gate.load_state_dict(saved)
    trainer(gate).fit(module, Batches([3.0, 4.0]))
    assert module.used == [[1.5], [3.5]]
    with pytest.raises(ValueError, match="format version 3"):
        gate.load_state_dict({**saved, "version": 3})


def test_the_state_of_another_model_is_refused(tmp_path):
    gate = GateCallback()
    trainer(gate).fit(toy_module(), Batches([1.0]))
    gate.load_state_dict(gate.state_dict())
    with pytest.raises(ValueError, match="of another model"):
        trainer(gate).fit(toy_module(2), Batches([1.0]))


@pytest.mark.slow
def test_the_example(tmp_path):
    output = programs.run_example("lightning_trainer.py", cwd=tmp_path)
    assert "23 updates, 1 skipped" in output


@pytest.mark.parametrize("package", PACKAGES)
def test_estimating_the_steps_does_not_cost_a_stateful_loader_its_place(tmp_path, package):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 6
        return torch.optim.SGD(self.parameters(), lr=1)

    def on_train_batch_end(self, output, batch, index):
        seen.append(batch)
        if batch == 3:
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")

    members = {
        "configure_optimizers": configure_optimizers,
        "on_train_batch_end": on_train_batch_end,
    }
    for start, expected in ((None, range(12)), (tmp_path / "last.ckpt", range(4, 12))):
        module, seen = toy_module(package=package, **members), []
        fit = trainer(GateCallback(accumulate=2), package=package)
        fit.fit(module, Batches(map(float, range(12))), ckpt_path=start)
        assert (seen, module.toy.w.item()) == (list(expected), -33)


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_plain_loader_goes_on_after_the_batches_that_were_used(tmp_path, shuffles):
    def on_train_batch_end(self, output, batch, index):
        seen[-1].append(batch.item())
        if len(seen[-1]) == 9 and len(seen) == 1:
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")

    rows, seen, weights = torch.arange(6.0), [], []
    for start in (None, tmp_path / "last.ckpt"):
        sampler = torch.utils.data.DistributedSampler(rows, 1, 0) if shuffles else None
        module = toy_module(on_train_batch_end=on_train_batch_end)
        seen.append([])
        fit = trainer(GateCallback(accumulate=2), max_epochs=3)
        fit.fit(module, torch.utils.data.DataLoader(rows, sampler=sampler), ckpt_path=start)
        weights.append(module.toy.w.item())
    assert (seen[1], weights[1]) == (seen[0][9:], weights[0])
