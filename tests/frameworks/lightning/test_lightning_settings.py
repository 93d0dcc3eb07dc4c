"""A resumed run that lacks what hooks had set on the data is refused."""

import logging
import multiprocessing
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from support import stages
from support.trainers import trainer
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(*stages.WARNINGS)
EPOCHS = 4


class Rows(Dataset):
    def __init__(self):
        self.level, self.order, self.transform = 0, [0, 1, 2], Scale(1)
        self.options, self.offsets = {"shift": 0}, np.zeros(3)
        self.config = SimpleNamespace(shift=0.0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        shifts = self.options["shift"], self.offsets[index], self.config.shift
        row = self.order[index] + 10 * self.level + sum(shifts) + getattr(self, "added", 0)
        return torch.tensor(float(self.transform(row)))


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, row):
        return self.factor * row


class Stream(IterableDataset):
    level = 0

    def __iter__(self):
        return iter(torch.arange(3.0) + 10 * self.level)


class Collator:
    level = 0

    def __call__(self, rows):
        return torch.stack(rows) + 100 * self.level


def raise_level(part):
    part.level += 1


def fit(make, hook, folder, start=None, *, repeats=False, savers=(), **options):
    """``make`` gives the data and what the hook does. It saves after each batch and each epoch.

    With ``repeats``, ``on_train_start`` makes the changes that the saved run had made.
    """
    (loader, change), seen, saved = make(), [], []

    def save(own):
        if start is None:
            saved.append((folder / f"{len(saved)}.ckpt", len(seen)))
            own.save_checkpoint(saved[-1][0])

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.w, self.calls = torch.nn.Parameter(torch.zeros(())), 0

        def train_dataloader(self):
            return loader if isinstance(loader, DataLoader) else loader(self.current_epoch)

        def on_train_start(self):
            for epoch in range(self.calls * repeats):
                change(epoch)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["calls"] = self.calls

        def on_load_checkpoint(self, checkpoint):
            self.calls = checkpoint["calls"]

        def training_step(self, batch):
            seen.append(batch.sum().item())
            return (self.w - batch).square().mean()

        def validation_step(self, batch):
            pass

        def on_train_batch_end(self, *_):
            save(self.trainer)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Saver(pl.callbacks.Checkpoint):
        def on_train_epoch_end(self, own, _):
            save(own)

    def call(own, module, *_):
        change(own.current_epoch)
        module.calls += 1

    torch.manual_seed(0 if start is None else 99)
    hooks = {hook: call}
    callbacks = GateCallback(accumulate=2), pl.callbacks.LambdaCallback(**hooks), Saver()
    own = trainer(*callbacks, *savers, max_epochs=EPOCHS, **{"num_sanity_val_steps": 0, **options})
    if start is not None:
        torch.load(start, weights_only=True)
    is_module = isinstance(loader, pl.LightningDataModule)
    data = {"datamodule": loader} if is_module else {"val_dataloaders": DataLoader([0.0])}
    own.fit(module := Module(), **data, ckpt_path=start)
    return SimpleNamespace(rows=seen, weight=module.w.item(), saved=saved)


def assert_resumes(make, hook, folder, stops=(1, 6, 7, 9, 11), **options):
    """Each epoch saves four times: after its three batches, and at its end."""
    whole = fit(make, hook, folder, **options)
    for file, used in (whole.saved[stop] for stop in stops):
        resumed = fit(make, hook, folder, file, **options)
        assert (resumed.rows, resumed.weight) == (whole.rows[used:], whole.weight), file.name
    return whole.rows


def of_rows(change, wrap=lambda rows: rows, **options):
    return DataLoader(wrap(rows := Rows()), **options), lambda _: change(rows)


def of_a_stream():
    return DataLoader(stream := Stream()), lambda _: raise_level(stream)


def of_a_collator():
    return DataLoader(Rows(), collate_fn=(collate := Collator())), lambda _: raise_level(collate)


def of_the_loader():
    def change(epoch):
        loader.collate_fn = lambda rows: torch.stack(rows) + 100 * (epoch + 1)

    return (loader := DataLoader(Rows())), change


def of_a_sampler():
    sampler = WeightedRandomSampler([1] * 3, 60)

    def change(epoch):
        sampler.weights = torch.eye(3, dtype=torch.float64)[epoch % 3] + 0.01

    return DataLoader(Rows(), 20, sampler=sampler), change


def of_shared_values():
    """The program keeps the containers, and changes them in place."""
    rows = Rows()
    options, offsets, order = rows.options, rows.offsets, rows.order

    def change(_):
        options["shift"] += 1
        offsets[1] += 0.5
        order[2] += 1

    return DataLoader(rows), change


def once():
    rows = Rows()
    return DataLoader(rows), lambda epoch: epoch == 0 and setattr(rows, "added", np.float32(7))


@dataclass(slots=True)
class Slotted:
    shift: float = 0


LAST = [297, 298, 299]


def of_inner_parts():
    """The last of many datasets, with a transform inside a module, and a record with slots."""
    rows = Rows()
    rows.config, dropout = Slotted(), torch.nn.Sequential(torch.nn.Identity(), torch.nn.Dropout(1))
    rows.transform = Through(dropout)

    def change(epoch):
        rows.config.shift += 1
        dropout.train(epoch < 1)

    return DataLoader(Subset(ConcatDataset([*(Rows() for _ in range(99)), rows]), LAST)), change


class Through:
    def __init__(self, module):
        self.modules = [module]

    def __call__(self, row):
        return self.modules[0](torch.tensor(row))


def of_a_data_module():
    class Data(pl.LightningDataModule):
        level = 0

        def collate(self, rows):
            return torch.stack(rows) + 100 * self.level

    def change(_):
        data.level += 1 + len(data.hparams)

    return DataLoader(Rows(), collate_fn=(data := Data()).collate), change


def shift(rows):
    rows.config.shift += 0.25
    rows.transform.factor *= 2


def replacing(transform):
    (rows := Rows()).transform = transform(1)
    return DataLoader(rows), lambda epoch: setattr(rows, "transform", transform(epoch + 2))


def of_a_shared_number():
    class Sharing:
        shift = property(lambda self: self.number.value)

    (rows := Rows()).config = Sharing()
    rows.config.number = multiprocessing.Value("i", 0)
    return DataLoader(rows), lambda epoch: setattr(rows.config.number, "value", epoch + 1)


KINDS = {
    "dataset": partial(of_rows, raise_level, shuffle=True),
    "wrapped": partial(of_rows, raise_level, lambda rows: Subset(ConcatDataset([rows]), [2, 0, 1])),
    "inner objects": partial(of_rows, shift),
    "deep inside": of_inner_parts,
    "data module": of_a_data_module,
    "stream": of_a_stream,
    "collator": of_a_collator,
    "new collator": of_the_loader,
    "sampler": of_a_sampler,
    "in place": of_shared_values,
    "new, and set once": once,
    "new object": partial(replacing, Scale),
    "new closure": partial(replacing, lambda factor: lambda row: factor * row),
    "new partial": partial(replacing, lambda factor: partial(np.multiply, factor)),
    "shared number": of_a_shared_number,
}


LOST = r"loaders\[0\]\..* has an early value again.*on_train_start"


@pytest.mark.parametrize("kind", KINDS)
def test_a_lost_setting_is_refused_in_mid_epoch(tmp_path, kind):
    run = partial(fit, KINDS[kind], "on_train_epoch_start", tmp_path)
    file, _ = run().saved[5]
    with pytest.raises(ValueError, match=f"middle of an epoch.*{LOST}"):
        run(file)


@pytest.mark.parametrize(
    ("hook", "stop"),
    [("on_train_epoch_end", 7), ("on_validation_end", 7), ("on_train_epoch_start", 6)],
)
def test_one_that_no_hook_sets_again_is_refused_between_epochs(tmp_path, hook, stop):
    run = partial(fit, once, hook, tmp_path)
    file, _ = run().saved[stop]
    with pytest.raises(ValueError, match=r"other data.*dataset.added has an early value again"):
        run(file)


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_refused_though_the_last_batch_does_not_show_it(tmp_path, workers):
    def make():
        rows = Rows()
        return DataLoader(rows, num_workers=workers), lambda _: rows.offsets.put(2, 5)

    run = partial(fit, make, "on_train_epoch_start", tmp_path)
    file, _ = run().saved[4]
    with pytest.raises(ValueError, match=f"other data.*{LOST}"):
        run(file)


def test_a_checkpoint_from_the_refusal_is_refused_too(tmp_path):
    class Saver(pl.callbacks.Checkpoint):
        def on_exception(self, own, *_):
            own.save_checkpoint(tmp_path / "failed.ckpt")

    run = partial(fit, once, "on_train_epoch_end", tmp_path, savers=[Saver()])
    for file in (run().saved[7][0], tmp_path / "failed.ckpt"):
        with pytest.raises(ValueError, match=LOST):
            run(file)


@pytest.mark.parametrize(
    ("hook", "stop"), [("on_train_epoch_start", 7), ("on_train_epoch_end", 10)]
)
def test_a_level_that_a_hook_counts_up_from_its_start_again_is_refused(tmp_path, hook, stop):
    run = partial(fit, KINDS["dataset"], hook, tmp_path)
    with pytest.raises(ValueError, match=LOST):
        run(run().saved[stop][0])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", [5, 7])
def test_a_setting_from_a_batchs_hook_is_refused(tmp_path, stop, workers):
    def make():
        loader, change = once()
        return DataLoader(loader.dataset, num_workers=workers), change

    run = partial(fit, make, "on_train_batch_end", tmp_path)
    with pytest.raises(ValueError, match=LOST):
        run(run().saved[stop][0])


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_so_is_one_that_goes_through_a_method_or_comes_a_batch_late(tmp_path, hook):
    class Settable(Rows):
        def set_level(self, level):
            self.level = level

    def make():
        return DataLoader(rows := Settable()), lambda epoch: rows.set_level(min(epoch, 1))

    run = partial(fit, make, hook, tmp_path)
    with pytest.raises(ValueError, match=LOST):
        run(run().saved[7][0])


@pytest.mark.parametrize("stop", [3, 5, 7])
def test_a_level_from_which_a_data_module_makes_its_loaders(tmp_path, stop):
    class Data(pl.LightningDataModule):
        level = 0

        def train_dataloader(self):
            (rows := Rows()).level = self.level
            return DataLoader(rows)

        def val_dataloader(self):
            return DataLoader([0.0])

    def make():
        return (data := Data()), lambda epoch: setattr(data, "level", epoch + 1)

    options = {"reload_dataloaders_every_n_epochs": 1}
    run = partial(fit, make, "on_train_epoch_end", tmp_path, **options)
    with pytest.raises(ValueError, match=r"datamodule\.level has an early value again"):
        run(run().saved[stop][0])
    assert_resumes(make, "on_train_epoch_end", tmp_path, [stop], repeats=True, **options)


def test_what_only_a_later_read_changes_is_no_setting(tmp_path):
    class Forgiving(Rows):
        errors = 0

        def __getitem__(self, index):
            if self.errors < 100 and index == 2:
                self.errors += 1
            return super().__getitem__(index)

    assert_resumes(lambda: (DataLoader(Forgiving()), id), "on_train_epoch_end", tmp_path)


def test_a_setting_that_lasts_for_one_validation_is_not_lost(tmp_path):
    class Saver(pl.callbacks.Checkpoint):
        def on_validation_start(self, own, _):
            own.train_dataloader.dataset.level = 5

        def on_validation_end(self, own, _):
            own.save_checkpoint(tmp_path / f"validated-{own.fit_loop.total_batch_idx + 1}.ckpt")
            own.train_dataloader.dataset.level = 0

    def make():
        return DataLoader(Rows()), id

    run = partial(fit, make, "on_train_epoch_end", tmp_path, savers=[Saver()], val_check_interval=2)
    assert run().rows[5:] == run(tmp_path / "validated-5.ckpt").rows


def test_many_datasets_that_each_epoch_sets_or_opens_later(tmp_path):
    class Opening(Rows):
        def __getitem__(self, index):
            self.file = Scale(1)
            return super().__getitem__(index)

    def make():
        def change(epoch):
            for rows in many:
                rows.level = epoch + 1

        many = [Opening() for _ in range(1200)]
        return DataLoader(Subset(ConcatDataset(many), [0, 30, 60])), change

    assert_resumes(make, "on_train_epoch_start", tmp_path, [7])


def cycling():
    return DataLoader(rows := Rows()), lambda epoch: setattr(rows, "level", epoch % 2)


def test_a_first_value_that_a_hook_assigns_may_be_meant(tmp_path):
    with pytest.warns(UserWarning, match=f"may train on other data.*{LOST}"):
        assert_resumes(cycling, "on_train_epoch_start", tmp_path, [7])
    assert not {"__setattr__", "__getattribute__"} & vars(Rows).keys()
    assert_resumes(cycling, "on_train_epoch_start", tmp_path, [5, 7], repeats=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hook_that_reads_samples_sets_nothing(tmp_path, workers):
    class Opening(Rows):
        file, reads = None, 0

        def __getitem__(self, index):
            self.file, self.reads = self.file or Scale(2), self.reads + 1
            return self.file(super().__getitem__(index))

    def make():
        return DataLoader(rows := Opening(), num_workers=workers), lambda _: rows[0]

    assert_resumes(make, "on_train_epoch_end", tmp_path, [5, 7])


@pytest.mark.parametrize("workers", [0, 1])
def test_what_each_read_sets_for_itself_is_not_lost(tmp_path, workers):
    """As a tokenizer's padding side, which generation has changed."""

    class Padding:
        side = 0

        def __call__(self, rows):
            self.side = 0
            return torch.stack(rows) + self.side

    def make():
        loader = DataLoader(Rows(), collate_fn=Padding(), num_workers=workers)
        loader.collate_fn.side = 0
        return loader, lambda _: setattr(loader.collate_fn, "side", 1)

    assert_resumes(make, "on_train_epoch_end", tmp_path, [5, 7])


@pytest.mark.parametrize("workers", [0, 1])
def test_what_no_read_uses_is_not_refused(tmp_path, workers):
    def make():
        rows = Rows()
        return DataLoader(rows, num_workers=workers), lambda _: setattr(rows, "for_the_log", 1)

    with pytest.warns(UserWarning, match=f"may train on other data.*{LOST}"):
        assert_resumes(make, "on_train_epoch_end", tmp_path, [5, 7])


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}])
def test_what_a_stream_uses_in_its_worker_is_refused(tmp_path, options):
    def make():
        stream = Stream()
        return DataLoader(stream, num_workers=1, **options), lambda _: raise_level(stream)

    run = partial(fit, make, "on_train_epoch_end", tmp_path)
    file, _ = run().saved[7]
    with pytest.raises(ValueError, match=LOST):
        run(file)


def test_a_setting_of_an_object_that_a_reload_drops_is_not_lost(tmp_path):
    def make():
        def loader(_):
            made.append(Rows())
            return DataLoader(made[-1])

        made = []
        return loader, lambda epoch: epoch == 1 and raise_level(made[-1])

    options = {"reload_dataloaders_every_n_epochs": 1}
    assert_resumes(make, "on_train_epoch_start", tmp_path, [6, 7], **options)


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_program_that_sets_it_again_is_exact_and_gets_no_warning(tmp_path, kind, hook):
    assert_resumes(KINDS[kind], hook, tmp_path, [5, 6, 7], repeats=True)


def guarded():
    """The level says whether the rest is up to date, so it must not come back alone."""
    rows, rest = Rows(), {"factor": 1}
    rows.transform = lambda row: rest["factor"] * row

    def change(epoch):
        if rows.level != (level := min(epoch, 1)):
            rows.level, rest["factor"] = level, 3

    return DataLoader(rows), change


@pytest.mark.parametrize("make", [guarded, KINDS["new closure"], KINDS["shared number"]])
def test_a_hook_that_each_epoch_runs_needs_nothing_more_between_epochs(tmp_path, make):
    assert_resumes(make, "on_train_epoch_start", tmp_path, [6, 7])


@pytest.mark.parametrize("every", [1, 2])
def test_a_reloaded_epoch_is_as_long_as_the_dataset_had_grown(tmp_path, every):
    def make():
        subset = Subset(Rows(), [0, 1, 2])
        return lambda _: DataLoader(subset), lambda _: subset.indices.append(1)

    options = {"reload_dataloaders_every_n_epochs": every, "repeats": True}
    rows = assert_resumes(make, "on_train_epoch_end", tmp_path, [1, 9, 10], **options)
    assert len(rows) > 3 * EPOCHS


def test_what_reads_change_is_no_setting(tmp_path):
    class Caching(Rows):
        def __init__(self):
            super().__init__()
            self.shard, self.cache, self.seen = None, None, []
            self.logger = logging.getLogger("rows")

        def __getitem__(self, index):
            if self.shard != index // 2:
                self.shard, self.cache = index // 2, Scale(1 + index // 2)
            self.seen.append(object())
            return self.cache(super().__getitem__(index))

    def make():
        def change(epoch):
            rows.seen, rows.logger.handlers = [], [logging.NullHandler()] * epoch

        return DataLoader(rows := Caching()), change

    assert_resumes(make, "on_train_epoch_end", tmp_path)


def test_a_data_modules_own_bookkeeping_is_no_setting(tmp_path):
    def make():
        loader, _ = of_a_data_module()
        return loader, lambda _: loader.collate_fn.__self__.hparams

    assert_resumes(make, "on_train_epoch_end", tmp_path)


def test_a_hook_that_only_reads_a_shared_config_sets_nothing(tmp_path):
    def make():
        (rows := Rows()).all = config = OmegaConf.create({"a": {"b": 1}, "c": "${a.b}"})
        return DataLoader(rows), lambda _: OmegaConf.to_yaml(config, resolve=True) * config.a.b

    assert_resumes(make, "on_train_epoch_end", tmp_path)


def test_attributes_that_are_hard_to_read_do_not_stop_a_fit(tmp_path):
    def make():
        rows, gone = Rows(), None
        rows.odd = [10**9000, lambda: gone, torch.eye(3).T, torch.eye(3).to_sparse()]  # noqa: F821
        del gone
        return DataLoader(rows), id

    assert_resumes(make, "on_train_epoch_end", tmp_path, [5])


def test_the_sanity_check_of_a_resumed_run_is_not_taken_for_the_next_epoch(tmp_path):
    def make():
        rows = Rows()
        return DataLoader(rows), lambda epoch: setattr(rows, "level", epoch + 1)

    run = partial(fit, make, "on_validation_end", tmp_path, num_sanity_val_steps=1)
    whole = run()
    file, used = whole.saved[7]
    assert run(file).rows == whole.rows[used:]
