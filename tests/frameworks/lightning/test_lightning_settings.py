"""What hooks have set on the data between two epochs is there again after a resume."""

import logging
import multiprocessing
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from support import ranks, stages
from support.trainers import trainer
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(*stages.WARNINGS, "ignore:.*fork")
two = ranks.fixture(2)
EPOCHS = 4


class Rows(Dataset):
    def __init__(self):
        self.level, self.order, self.transform = 0, [0, 1, 2], Scale(1)
        self.options, self.offsets = {"shift": 0}, np.zeros(3)
        self.shared = torch.zeros(()).share_memory_()
        self.config = SimpleNamespace(shift=0.0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        shifts = self.options["shift"], self.offsets[index], self.config.shift, self.shared.item()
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


def fit(make, hook, folder, start=None, *, again=None, **options):
    """``make`` gives a loader and what the hook does. It saves after each batch and each epoch."""
    (loader, change), seen, saved = make(), [], []

    def save(own):
        if start is None or again is not None:
            saved.append((folder / f"{start and start.stem}-{len(saved)}.ckpt", len(seen)))
            own.save_checkpoint(saved[-1][0])

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def train_dataloader(self):
            return loader if isinstance(loader, DataLoader) else loader(self.current_epoch)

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

    torch.manual_seed(0 if start is None else 99)
    hooks = dict.fromkeys(hook.split(), lambda own, _: change(own.current_epoch))
    callbacks = GateCallback(accumulate=2), pl.callbacks.LambdaCallback(**hooks), Saver()
    own = trainer(*callbacks, max_epochs=EPOCHS, num_sanity_val_steps=0, **options)
    if start is not None:
        torch.load(start, weights_only=True)
    own.fit(module := Module(), val_dataloaders=DataLoader([0.0]), ckpt_path=start)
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


def of_a_sampler():
    def change(epoch):
        sampler.weights = torch.eye(3, dtype=torch.float64)[epoch % 3] + 0.01

    return DataLoader(Rows(), sampler=(sampler := WeightedRandomSampler([1] * 3, 3))), change


def of_shared_values():
    """The program keeps the containers, and changes them in place."""
    rows = Rows()
    options, offsets, order = rows.options, rows.offsets, rows.order

    def change(_):
        options["shift"] += 1
        offsets[1] += 0.5
        order.append(order.pop(0))

    return DataLoader(rows), change


def once():
    rows = Rows()
    return DataLoader(rows), lambda epoch: epoch == 1 and setattr(rows, "added", np.float32(7))


def in_turn():
    rows = Rows()
    return DataLoader(rows), lambda epoch: setattr(rows, "level", (epoch + 1) % 2)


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


KINDS = {
    "dataset": partial(of_rows, raise_level, shuffle=True),
    "wrapped": partial(of_rows, raise_level, lambda rows: Subset(ConcatDataset([rows]), [2, 0, 1])),
    "inner objects": partial(of_rows, shift),
    "deep inside": of_inner_parts,
    "data module": of_a_data_module,
    "stream": of_a_stream,
    "collator": of_a_collator,
    "sampler": of_a_sampler,
    "in place": of_shared_values,
    "new, and set once": once,
    "back to the first value": in_turn,
}


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_setting_comes_back(tmp_path, kind, hook):
    rows = assert_resumes(KINDS[kind], hook, tmp_path)
    assert sorted(rows[:3]) != sorted(rows[3:6]) or sorted(rows[:3]) != sorted(rows[6:9])


def test_one_that_follows_an_epochs_validation(tmp_path):
    assert assert_resumes(KINDS["dataset"], "on_validation_end", tmp_path)[-1] >= 30


@pytest.mark.parametrize("keeps", [False, True])
def test_workers_see_what_they_saw_in_the_saved_run(tmp_path, keeps):
    def change(rows):
        raise_level(rows)
        rows.shared += 100 * keeps * (rows.level > 1)

    make = partial(of_rows, change, num_workers=1, persistent_workers=keeps)
    assert_resumes(make, "on_train_epoch_start", tmp_path, [1, 7, 9])


def test_a_value_that_is_shared_with_persistent_workers(tmp_path):
    def make():
        (rows := Rows()).config = Sharing()
        loader = DataLoader(rows, num_workers=1, persistent_workers=True)
        return loader, lambda epoch: setattr(rows.config.number, "value", epoch + 1)

    class Sharing:
        shift = property(lambda self: self.number.value)

        def __init__(self):
            self.number = multiprocessing.Value("i", 0)

    assert assert_resumes(make, "on_train_epoch_end", tmp_path, [7, 9])[-1] == 5


def test_a_batch_size_that_a_hook_has_set(tmp_path):
    def make():
        loader = DataLoader(
            ConcatDataset([Rows()] * 2), batch_sampler=BatchSampler(range(6), 1, False)
        )
        return loader, lambda _: setattr(loader.batch_sampler, "batch_size", 2)

    assert_resumes(make, "on_train_epoch_end", tmp_path, [7, 8])


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_reloaded_epoch_is_as_long_as_the_dataset_had_grown(tmp_path, hook, every):
    def make():
        subset = Subset(Rows(), [0, 1, 2])
        return lambda _: DataLoader(
            Subset(subset, range(len(subset)))
        ), lambda _: subset.indices.append(1)

    stops = 9, 11, 13, 14
    rows = assert_resumes(make, hook, tmp_path, stops, reload_dataloaders_every_n_epochs=every)
    assert len(rows) > 3 * EPOCHS


@pytest.mark.parametrize("is_new", [False, True])
def test_with_reloaded_loaders(tmp_path, is_new):
    def make():
        made = [Rows()]

        def build(epoch):
            made[0] = Rows() if is_new else made[0]
            made[0].config.shift = epoch % 3
            return DataLoader(made[0], shuffle=True)

        return build, lambda _: raise_level(made[0])

    assert_resumes(make, "on_train_epoch_start", tmp_path, reload_dataloaders_every_n_epochs=2)


@pytest.mark.parametrize(("first", "second"), [(4, 0), (7, 1), (4, 2)])
def test_a_resumed_run_passes_them_on(tmp_path, first, second):
    run = partial(fit, once, "on_train_epoch_start", tmp_path)
    whole = run()
    file, used = whole.saved[first]
    file, more = run(file, again=True).saved[second]
    assert run(file).rows == whole.rows[used + more :]


def test_a_value_that_the_program_has_chosen_anew_stays(tmp_path):
    def make():
        loader, change = of_rows(raise_level)
        loader.dataset.level = 7
        return loader, change

    whole = fit(partial(of_rows, raise_level), "on_train_epoch_end", tmp_path)
    assert fit(make, "on_train_epoch_end", tmp_path, whole.saved[7][0]).rows[:3] == [70, 71, 72]


def swapping():
    """The level says whether the transform is up to date, so it must not come back alone."""
    rows = Rows()

    def change(epoch):
        if rows.level != (level := min(epoch, 1)):
            rows.level, rows.transform = level, Scale(3)

    return DataLoader(rows), change


def test_an_object_that_a_hook_has_put_in_is_refused_in_mid_epoch(tmp_path):
    whole = fit(swapping, "on_train_epoch_start", tmp_path)
    with pytest.raises(ValueError, match=r"set loaders\[0\].dataset.transform.*in on_train_start"):
        fit(swapping, "on_train_epoch_start", tmp_path, whole.saved[5][0])
    assert_resumes(swapping, "on_train_epoch_start", tmp_path, [1, 7, 11])
    assert_resumes(swapping, "on_train_start on_train_epoch_start", tmp_path)


TRANSFORMS = {
    "object": Scale,
    "closure": lambda factor: lambda row: factor * row,
    "partial": lambda factor: partial(np.multiply, factor),
}


def replacing(transform, epochs):
    (rows := Rows()).transform = transform(1)

    def change(epoch):
        if epoch in epochs:
            rows.transform = transform(epoch + 2)

    return DataLoader(rows), change


@pytest.mark.parametrize("stop", [6, 7])
@pytest.mark.parametrize("kind", TRANSFORMS)
def test_one_that_no_hook_puts_in_again_is_named_between_epochs(tmp_path, kind, stop):
    run = partial(fit, partial(replacing, TRANSFORMS[kind], [1]), "on_train_epoch_start", tmp_path)
    file, _ = run().saved[stop]
    with pytest.warns(UserWarning, match=r"not as in the saved run.*dataset.transform, which"):
        run(file)


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_one_that_each_epoch_puts_in_gets_no_warning(tmp_path, kind):
    make = partial(replacing, TRANSFORMS[kind], range(EPOCHS))
    assert_resumes(make, "on_train_epoch_start", tmp_path, [6, 7])


def _sharing_out(rank, folder, is_own):
    make = partial(of_rows, lambda rows: setattr(rows, "level", 1 + rank * is_own))
    return fit(make, "on_train_epoch_end", folder, devices=2, strategy="ddp").saved


@pytest.mark.parametrize("is_own", [False, True])
def test_other_ranks_get_only_a_value_that_all_had(two, tmp_path, is_own):
    file, _ = two.run(_sharing_out, tmp_path, is_own)[0][2]
    resume = partial(fit, partial(of_rows, id), "on_train_epoch_end", tmp_path, file)
    if is_own:
        with pytest.warns(UserWarning, match=r"not as in the saved run.*dataset.level, which"):
            assert resume().rows[:3] == [0, 1, 2]
    else:
        assert resume().rows[:3] == [10, 11, 12]


def test_what_reads_change_is_left_alone(tmp_path):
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
            rows.level, rows.seen = rows.level + 1, []
            rows.logger.handlers = [logging.NullHandler()] * epoch

        return DataLoader(rows := Caching()), change

    assert_resumes(make, "on_train_epoch_start", tmp_path)
