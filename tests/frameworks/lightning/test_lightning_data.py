"""A resumed Trainer gets the batches and the random numbers of one that never stopped."""

import itertools
import random
from functools import partial
from importlib import import_module

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks, stages, trainers
from support.programs import ROOT
from support.trainers import PACKAGES, Batches, trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(
    *trainers.HOST_WARNINGS,
    "ignore:'set_vital'",
    "ignore:Be aware that when using `ckpt_path`.*ModelCheckpoint",
)
two = ranks.fixture(2)
ROWS = torch.arange(1.0, 8.0)


def total(batch):
    return sum(map(total, batch)) if isinstance(batch, list) else batch.sum()


def run(loader, folder, start=None, *, seed=0, package=PACKAGES[0], savers=(), **options):
    """Each batch with a number that was drawn for it, and the last weights. It saves each time."""
    seen, lightning = [], import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            noise = torch.rand(()).item() + random.random() + np.random.rand()
            seen.append((total(batch).item(), noise))
            return (self.w - noise * total(batch)).square()

        def validation_step(self, batch):
            torch.rand(())

        def on_train_batch_end(self, *_):
            if start is None and not savers:
                self.trainer.save_checkpoint(folder / f"{len(seen)}.ckpt")

        def configure_optimizers(self):
            if options.get("max_steps") == 100:
                assert self.trainer.estimated_stepping_batches  # which starts the loader early
            return torch.optim.SGD(self.parameters(), lr=0.1)

    for generator in (torch.manual_seed, random.seed, np.random.seed):
        generator(seed)
    validation = DataLoader(ROWS[:1]) if "val_check_interval" in options else None
    if validation is None:
        del Module.validation_step
    gates = [GateCallback(accumulate=2)] * options.pop("gated", True)
    own = trainer(*gates, *savers, package=package, **{"max_epochs": 3, **options})
    if start is not None:
        torch.load(start, weights_only=True)
    own.fit(module := Module(), loader(), validation, ckpt_path=start)
    return seen, module.w.item()


def assert_resumes(loader, folder, stops, seed=0, **options):
    seen, weight = run(loader, folder, seed=seed, **options)
    for stop in stops:
        resumed = run(loader, folder, folder / f"{stop}.ckpt", seed=99, **options)
        assert resumed == (seen[stop:], weight), stop
    return seen


class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(()) + random.random()


class Stream(IterableDataset):
    def __iter__(self):
        yield from ROWS[torch.randperm(len(ROWS))]


class StatefulStream:
    """It has no length, so Lightning reads one batch ahead."""

    used = start = 0

    def __iter__(self):
        self.used, self.start = self.start, 0
        while self.used < 4:
            self.used += 1
            yield ROWS[self.used]

    def state_dict(self):
        return {"used": self.used}

    def load_state_dict(self, state):
        self.start = state["used"]


def shuffled(**options):
    return DataLoader(ROWS, 2, shuffle=True, **options)


LOADERS = {
    "shuffled": shuffled,
    "generator": lambda: shuffled(generator=torch.Generator().manual_seed(torch.initial_seed())),
    "augmented": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "cycling": lambda: [shuffled(), DataLoader(ROWS[:3] * 10, shuffle=True)],
    "stateful": lambda: Batches(ROWS[:4]),
    "stateful stream": StatefulStream,
    "torchdata": lambda: StatefulDataLoader(ROWS, 2, shuffle=True),
    "mixed": lambda: [shuffled(), Batches(ROWS[:4] * 10)],
}


@pytest.mark.parametrize("name", LOADERS)
def test_from_after_any_batch(tmp_path, name):
    seen = assert_resumes(LOADERS[name], tmp_path, [1, 3, 4, 6])
    assert seen == run(LOADERS[name], tmp_path, gated=False)[0]


def test_a_batch_that_a_large_state_has_passed_is_named(tmp_path):
    class Buffering(StatefulStream):
        def state_dict(self):
            return {**super().state_dict(), "buffer": [0] * 30_000}

    run(Buffering, tmp_path, max_epochs=1)
    with pytest.warns(UserWarning, match="that batch is lost"):
        seen, _ = run(Buffering, tmp_path, tmp_path / "2.ckpt", max_epochs=1)
    assert [row for row, _ in seen] == [5]


@settings(max_examples=6)
@given(st.integers(0, 9), st.integers(1, 11), st.sampled_from(PACKAGES), st.sampled_from([-1, 100]))
def test_with_any_seed_and_either_package(tmp_path, seed, stop, package, most):
    assert_resumes(LOADERS["augmented"], tmp_path, [stop], seed, package=package, max_steps=most)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("keeps", [False, True])
def test_with_workers(tmp_path, keeps):
    assert_resumes(lambda: shuffled(num_workers=1, persistent_workers=keeps), tmp_path, [2, 4, 6])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_persistent_workers_that_draw_get_one_warning(tmp_path):
    loader = partial(DataLoader, Noisy(), 2, shuffle=True, num_workers=1, persistent_workers=True)
    seen, _ = run(loader, tmp_path)
    with pytest.warns(UserWarning, match="as persistent workers do") as caught:
        resumed, _ = run(loader, tmp_path, tmp_path / "6.ckpt", seed=99)
    assert sum("persistent workers" in str(each.message) for each in caught) == 1
    assert [noise for _, noise in resumed] == [noise for _, noise in seen[6:]]


def test_an_endless_generator(tmp_path):
    def loader():
        return (torch.tensor(float(i)) for i in itertools.count())

    assert_resumes(loader, tmp_path, [1, 4], max_steps=4)


@pytest.mark.parametrize("name", ["shuffled", "generator", "stream"])
@pytest.mark.parametrize(
    ("saves", "options"),
    [
        ({"every_n_epochs": 1}, {}),
        ({"every_n_epochs": 1}, {"val_check_interval": 1.0}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 1.0}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 3}),
    ],
    ids=str,
)
def test_from_each_of_model_checkpoints_files(tmp_path, name, saves, options):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, **saves)
    seen, weight = run(LOADERS[name], tmp_path, savers=[saver], **options)
    stop = 3 if options.get("val_check_interval") == 3 else 4
    for epoch, file in enumerate(sorted(tmp_path.iterdir())[:2]):
        resumed = run(LOADERS[name], tmp_path, file, seed=99, **options)
        assert resumed == (seen[4 * epoch + stop :], weight), file.name


def test_a_resumed_run_can_be_resumed(tmp_path):
    seen, weight = run(LOADERS["augmented"], tmp_path)
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "again", every_n_train_steps=1, save_top_k=-1)
    run(LOADERS["augmented"], tmp_path, tmp_path / "5.ckpt", seed=1, savers=[saver])
    again = run(LOADERS["augmented"], tmp_path, tmp_path / "again/epoch=1-step=3.ckpt", seed=2)
    assert again == (seen[6:], weight)


class OwnOrder(Sampler):
    def __init__(self, order):
        self.order = order

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return iter(self.order)


class Positioned(OwnOrder):
    def load_state_dict(self, state):
        self.order = self.order[state["used"] :]


def test_a_sampler_that_the_program_has_positioned_is_not_moved_again(tmp_path):
    loader = partial(DataLoader, ROWS, sampler=(sampler := Positioned(range(7))))
    seen, weight = run(loader, tmp_path, max_epochs=1)
    sampler.load_state_dict({"used": 3})
    resumed = run(loader, tmp_path, tmp_path / "3.ckpt", max_epochs=1)
    assert resumed == (seen[3:], weight)


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (lambda: DataLoader(ROWS, sampler=OwnOrder(range(6, -1, -1))), "batch 1 is not the one"),
        (lambda: DataLoader(ROWS, 2), "batch size have changed"),
        (lambda: DataLoader(ROWS[:5]), r"lengths were \[7\], not \[5\]"),
    ],
)
def test_a_loader_that_gives_other_rows_is_refused(tmp_path, loader, reason):
    run(lambda: DataLoader(ROWS, sampler=OwnOrder(range(7))), tmp_path, max_epochs=1)
    with pytest.raises(ValueError, match=f"middle of an epoch.*{reason}.*end of an epoch"):
        run(loader, tmp_path, tmp_path / "2.ckpt")


def _on_a_rank(rank, folder, distributes):
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": distributes}
    return assert_resumes(LOADERS["augmented"], folder, [1, 3, 4], seed=rank, **options)


@pytest.mark.parametrize("distributes", [False, True])
def test_each_rank_has_its_own_place(two, tmp_path, distributes):
    first, second = two.run(_on_a_rank, tmp_path, distributes)
    assert first != second


def _failing_on_a_rank(rank, folder):
    options = {"devices": 2, "strategy": "ddp", "seed": rank, "loader": "stateful"}
    stages.assert_failures_resume(folder, [("forward", 7)], **options)


def test_ranks_that_all_fail_keep_their_own_random_numbers(two, tmp_path):
    two.run(_failing_on_a_rank, tmp_path)


def test_the_frozen_sample_of_version_2_resumes(tmp_path):
    """It is the callback's state after 5 batches of `run`, with the augmented loader."""
    seen, weight = run(LOADERS["augmented"], tmp_path)
    checkpoint = torch.load(tmp_path / "5.ckpt")
    frozen = torch.load(ROOT / "tests/frozen/lightning-2.ckpt", weights_only=True)
    torch.save({**checkpoint, "callbacks": {"GateCallback": frozen}}, tmp_path / "5.ckpt")
    assert run(LOADERS["augmented"], tmp_path, tmp_path / "5.ckpt", seed=99) == (seen[5:], weight)


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_checkpoint_of_version_1_says_once_that_it_is_not_exact(tmp_path, shuffles):
    loader = partial(DataLoader, ROWS, shuffle=shuffles)
    seen, _ = run(loader, tmp_path)
    checkpoint = torch.load(tmp_path / "2.ckpt")
    del (state := checkpoint["callbacks"]["GateCallback"])["places"]
    state["version"] = 1
    torch.save(checkpoint, tmp_path / "2.ckpt")
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "new", every_n_train_steps=1, save_top_k=-1)
    with pytest.warns(UserWarning, match="neither the random state.*repeats some rows") as caught:
        resumed, weight = run(loader, tmp_path, tmp_path / "2.ckpt", seed=99, savers=[saver])
    assert sum("random state" in str(each.message) for each in caught) == 1
    assert len(resumed) == len(seen[2:])
    assert shuffles or [row for row, _ in resumed] == [row for row, _ in seen[2:]]
    assert run(loader, tmp_path, tmp_path / "new/epoch=0-step=2.ckpt") == (resumed[2:], weight)


class Changing(pl.LightningModule):
    """Its loader may depend on the epoch, and its rate falls at the end of each but the first."""

    def __init__(self, rows, has_plateau):
        super().__init__()
        self.w, self.seen = torch.nn.Parameter(torch.zeros(())), []
        self.rows, self.has_plateau = rows, has_plateau

    def train_dataloader(self):
        return DataLoader(self.rows(self.current_epoch), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(ROWS[:1])

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return (self.w - batch).square().mean()

    def validation_step(self, batch):
        self.log("flat", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        if not self.has_plateau:
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "flat"}}


RELOADS = {"reload_dataloaders_every_n_epochs": 1}
SET_UPS = {
    "max_steps": {"max_steps": 100},
    "plateau": {"has_plateau": True, "limit_val_batches": 1},
    "plateau and max_steps": {"has_plateau": True, "limit_val_batches": 1, "max_steps": 100},
    "shards": {"rows": lambda e: ROWS + 10 * e, "reload_dataloaders_every_n_epochs": 2},
    "random subsets": {"rows": lambda _: torch.randperm(50)[:7].float(), **RELOADS},
    "growing": {"rows": lambda e: torch.arange(8.0 + 4 * e), **RELOADS},
    "rare validation": {"limit_val_batches": 1, "check_val_every_n_epoch": 3},
}


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
@pytest.mark.parametrize("every", [None, 1], ids=["by epoch", "by update"])
@pytest.mark.parametrize("name", SET_UPS)
def test_the_trainers_own_ways_to_restart_change_nothing(tmp_path, name, every):
    options = {"max_epochs": 4, "limit_val_batches": 0, "num_sanity_val_steps": 0, **SET_UPS[name]}
    arguments = options.pop("rows", lambda _: ROWS), options.pop("has_plateau", False)

    def fit(start=None):
        torch.manual_seed(start is None)
        saver = pl.callbacks.ModelCheckpoint(
            tmp_path / str(start is None), "{step}", save_top_k=-1, every_n_train_steps=every
        )
        own = trainer(GateCallback(accumulate=2), saver, **options)
        own.fit(module := Changing(*arguments), ckpt_path=start)
        return module.seen, module.w.item()

    seen, weight = fit()
    by_epoch = (6,) if name == "rare validation" else (2, 4 + (name == "growing"))
    for step in by_epoch if not every else (2, 3):
        rest, last = fit(tmp_path / f"True/step={step}.ckpt")
        assert (rest, last) == (seen[2 * step :], weight), step
