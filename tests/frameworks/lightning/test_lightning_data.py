"""A resumed Trainer gets the batches and the random numbers of one that never stopped."""

import itertools
import random
import warnings
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import datasets
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks, stages
from support.programs import ROOT
from support.trainers import PACKAGES, Batches, trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(*stages.WARNINGS)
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
            return (self.w - noise * total(batch)).square().sum()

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


class Cropping(Noisy):
    def __init__(self):
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)
        self.numpy = np.random.default_rng(0), np.random.RandomState(0)

    def __getitem__(self, index):
        noise = self.python.random() + sum(each.random() for each in self.numpy)
        return ROWS[index] + noise + torch.rand((), generator=self.torch)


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
    "large stream": lambda: stages.Buffering(ROWS[:4], ballast=stages.LARGE),
    "mixed with torchdata": lambda: [shuffled(), LOADERS["torchdata"]()],
    "mixed with a stream": lambda: [DataLoader(Stream(), 2), StatefulStream()],
    "mixed with a large state": lambda: [shuffled(), stages.Uncopyable(ROWS[:4] * 10)],
    "torchdata": lambda: StatefulDataLoader(ROWS, 2, shuffle=True),
    "torchdata with PyTorch's sampler": lambda: StatefulDataLoader(
        ROWS, 2, sampler=RandomSampler(ROWS)
    ),
    "own generators": lambda: DataLoader(Cropping(), 2, shuffle=True),
    "mixed": lambda: [shuffled(), Batches(ROWS[:4] * 10)],
}


@pytest.mark.parametrize("name", LOADERS)
def test_from_after_any_batch(tmp_path, name):
    seen = assert_resumes(LOADERS[name], tmp_path, [1, 3, 4, 6])
    assert seen == run(LOADERS[name], tmp_path, gated=False)[0]


def test_a_large_state_is_copied_seldom_and_loses_no_batch(tmp_path):
    class Counting(stages.Buffering):
        def state_dict(self):
            copies.append(self.state["read"])
            return super().state_dict()

    copies, loader = [], partial(Counting, torch.arange(230.0), ballast=stages.LARGE)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=50, save_top_k=-1)
    seen, weight = run(loader, tmp_path, savers=[saver], max_epochs=1)
    assert len(copies) < 10
    for step in (50, 100):
        resumed = run(loader, tmp_path, tmp_path / f"epoch=0-step={step}.ckpt", max_epochs=1)
        assert resumed == (seen[2 * step :], weight)


@settings(max_examples=6)
@given(st.integers(0, 9), st.integers(1, 11), st.sampled_from(PACKAGES), st.sampled_from([-1, 100]))
def test_with_any_seed_and_either_package(tmp_path, seed, stop, package, most):
    assert_resumes(LOADERS["augmented"], tmp_path, [stop], seed, package=package, max_steps=most)


@pytest.mark.parametrize("keeps", [False, True])
def test_with_workers(tmp_path, keeps):
    assert_resumes(lambda: shuffled(num_workers=1, persistent_workers=keeps), tmp_path, [2, 4, 6])


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_persistent_workers_that_draw_get_one_warning(tmp_path, kind):
    loader = partial(kind, Noisy(), 2, shuffle=True, num_workers=1, persistent_workers=True)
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


@pytest.mark.parametrize("name", ["augmented", "stateful stream", "large stream", "torchdata"])
def test_a_resumed_run_can_be_resumed(tmp_path, name):
    seen, weight = run(LOADERS[name], tmp_path)
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "again", every_n_train_steps=1, save_top_k=-1)
    run(LOADERS[name], tmp_path, tmp_path / "5.ckpt", seed=1, savers=[saver])
    again = run(LOADERS[name], tmp_path, tmp_path / "again/epoch=1-step=3.ckpt", seed=2)
    assert again == (seen[6:], weight)


@pytest.mark.parametrize("name", ["stateful stream", "large stream"])
def test_a_stream_after_a_failure_at_either_end_of_an_epoch(tmp_path, name):
    moments = [("forward", 5), ("forward", 6), ("loader", 6), ("loader", 8)]
    stages.assert_failures_resume(tmp_path, moments, loader=name)


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_hugging_face_stream(tmp_path, shuffles):
    """Its state lacks the shuffle buffer, and it would start each later epoch from that state."""

    def loader():
        stream = hugging_face_stream(24)
        stream = stream.shuffle(0, buffer_size=5) if shuffles else stream
        return StatefulDataLoader(stream, 2, collate_fn=column)

    seen = assert_resumes(loader, tmp_path, [3, 11, 12, 15], max_epochs=2)
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "again", every_n_train_steps=1, save_top_k=-1)
    run(loader, tmp_path, tmp_path / "3.ckpt", savers=[saver], max_epochs=1)
    again, _ = run(loader, tmp_path, tmp_path / "again/epoch=0-step=3.ckpt", max_epochs=2)
    assert again == seen[6:]


class Moving(IterableDataset):
    """Its place is its own, so it goes on where any pass has left it."""

    def __init__(self, length=4):
        self.read, self.length = 0, length

    def __iter__(self):
        for _ in range(self.length - self.read % self.length):
            self.read += 1
            yield torch.tensor(float(self.read))

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class AtEachEnd(pl.callbacks.Checkpoint):
    """Saves before an epoch's first batch, after its last, and at its end."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, own, used):
        self.saved.append((self.folder / f"{len(self.saved)}.ckpt", used))
        own.save_checkpoint(self.saved[-1][0])

    def on_train_batch_start(self, own, module, batch, index):
        if own.current_epoch == 1 and index == 0:
            self.save(own, own.fit_loop.total_batch_idx)

    def on_train_batch_end(self, own, *_):
        if own.current_epoch == 0 and own.is_last_batch:
            self.save(own, own.fit_loop.total_batch_idx + 1)

    def on_train_epoch_end(self, own, _):
        if own.current_epoch == 0:
            self.save(own, own.fit_loop.total_batch_idx + 1)


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize(
    "loader",
    [Moving, lambda: StatefulDataLoader(Moving(), None), StatefulStream, LOADERS["torchdata"]],
    ids=["moving", "moving in torchdata", "starting again", "torchdata"],
)
def test_a_loaders_state_goes_into_its_next_epoch(tmp_path, loader, limit):
    saver = AtEachEnd(tmp_path)
    seen, weight = run(loader, tmp_path, savers=[saver], limit_train_batches=limit)
    assert len(saver.saved) == 3
    for file, used in saver.saved:
        resumed = run(loader, tmp_path, file, seed=99, limit_train_batches=limit)
        assert resumed == (seen[used:], weight), file


class Counting(IterableDataset):
    def __init__(self, goes_on=True):
        self.numbers, self.goes_on = itertools.count(), goes_on

    def __iter__(self):
        return (torch.tensor(float(n)) for n in (self.numbers if self.goes_on else range(99)))


class Steps(Counting):
    def __len__(self):
        return 2

    def __iter__(self):
        return itertools.islice(super().__iter__(), 2)


class Seeded:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(torch.tensor(self.generator.permutation(99)[:2]) / 10)


class Sharded:
    """It takes its next shard when a pass ends."""

    shard = 0

    def __iter__(self):
        yield from ROWS[:2] + 10 * self.shard
        self.shard += 1


class Slotted:
    __slots__ = ("shard",)

    def __init__(self):
        self.shard = 0

    __iter__ = Sharded.__iter__


class Mixing(Seeded):
    """Its own generator picks each batch from a buffer, so every read changes the next pass."""

    def __iter__(self):
        buffer = list(torch.arange(50.0) / 10)
        return (buffer.pop(self.generator.integers(len(buffer))) + 10 * i for i in range(2))


ENDLESS = {
    "changing at its end": Sharded,
    "generator": lambda: iter(Counting()),
    "going on": lambda: DataLoader(Counting(), 2),
    "starting again": lambda: DataLoader(Counting(goes_on=False), 2),
    "with a length": Steps,
    "seeded": Seeded,
    "shuffling": lambda: DataLoader(Stream()),
    "persistent worker": lambda: StatefulDataLoader(
        Moving(1000), num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.filterwarnings("ignore:Your `IterableDataset`")
@pytest.mark.parametrize("name", ENDLESS)
def test_a_loader_that_changes_from_one_short_epoch_to_the_next(tmp_path, name):
    limit = None if name in ("with a length", "seeded", "changing at its end") else 2
    assert_resumes(ENDLESS[name], tmp_path, [2, 3, 4, 5], limit_train_batches=limit)


@pytest.mark.parametrize("loader", [Sharded, Seeded, Steps, Mixing, Slotted])
def test_a_loader_with_no_state_after_many_epochs(tmp_path, loader):
    assert_resumes(loader, tmp_path, [6, 7, 8], max_epochs=5)


def test_a_loader_that_each_start_puts_back_is_not_read_again(tmp_path, caplog):
    class Rewinding:
        def __iter__(self):
            self.rows, self.read = iter(ROWS[:3]), 0
            for row in self.rows:
                self.read, reads[0] = self.read + 1, reads[0] + 1
                yield row

    reads = np.zeros(1)
    run(Rewinding, tmp_path, max_epochs=4)
    for stop, count in ((6, 6), (10, 3)):
        reads[0] = 0
        run(Rewinding, tmp_path, tmp_path / f"{stop}.ckpt", max_epochs=4)
        assert reads[0] == count
    assert "read again" not in caplog.text


class Augmented(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (row + torch.rand(()) for row in self.inner)


class Slow(Sharded):
    """It takes each shard twice."""

    def __iter__(self):
        yield from ROWS[:2] + 10 * (self.shard // 2)
        self.shard += 1


@pytest.mark.parametrize("kind", [Sharded, Slow, Seeded, Mixing, Steps])
def test_noise_does_not_hide_that_a_loader_has_changed(tmp_path, caplog, kind):
    assert_resumes(lambda: DataLoader(Augmented(kind())), tmp_path, [2, 4, 5])
    assert ("earlier batches are read again" in caplog.text) == (kind is not Seeded)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_noise_does_not_hide_that_a_stateful_stream_goes_on(tmp_path, kind):
    class NoisyStream(Moving):
        def __iter__(self):
            return (row + torch.rand(()) for row in super().__iter__())

    assert_resumes(lambda: kind(NoisyStream(99)), tmp_path, [2, 4], limit_train_batches=2)


class OwnShuffle(Sampler):
    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(self.generator.sample(range(7), 4))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_sampler_with_a_generator_and_no_state(tmp_path, kind):
    assert_resumes(lambda: kind(Noisy(), 2, sampler=OwnShuffle()), tmp_path, [2, 4, 5])


def test_a_stream_with_no_state_beside_a_loader_with_one(tmp_path):
    assert_resumes(lambda: [Moving(2), Sharded()], tmp_path, [2, 4, 5])


def test_a_stream_that_changes_in_a_persistent_worker(tmp_path):
    def loader():
        return DataLoader(Plain(Sharded()), num_workers=1, persistent_workers=True)

    class Plain(Augmented):
        def __iter__(self):
            return iter(self.inner)

    assert_resumes(loader, tmp_path, [2, 4, 5])


@pytest.mark.parametrize("has_state", [False, True])
def test_a_data_module_that_takes_its_next_shard_at_each_reload(tmp_path, has_state):
    class Shards(pl.LightningDataModule):
        shard = 0

        def train_dataloader(self):
            self.shard += 1
            return DataLoader(ROWS[:4] + 10 * self.shard)

        def state_dict(self):
            return {"shard": self.shard} if has_state else {}

        def load_state_dict(self, state):
            self.shard = state["shard"]

    assert_resumes(Shards, tmp_path, [2, 4, 6, 8], **RELOADS)


def test_a_loader_with_no_state_that_the_program_has_positioned(tmp_path):
    seen, weight = run(Sharded, tmp_path)
    (loader := Sharded()).shard = 2
    assert run(lambda: loader, tmp_path, tmp_path / "4.ckpt") == (seen[4:], weight)
    rest = (torch.tensor(float(n)) for n in itertools.count(4))
    seen, weight = run(ENDLESS["generator"], tmp_path, limit_train_batches=2)
    resumed = run(lambda: rest, tmp_path, tmp_path / "4.ckpt", limit_train_batches=2)
    assert resumed == (seen[4:], weight)


def test_shards_that_the_program_takes_in_turn(tmp_path):
    class Chosen:
        shard = 0

        def __iter__(self):
            return iter(ROWS[:2] + 10 * self.shard)

    class Chooser(AtEachEnd):
        def on_train_epoch_start(self, own, _):
            own.train_dataloader.shard = own.current_epoch % 2

        def on_train_epoch_end(self, own, _):
            own.save_checkpoint(self.folder / f"end {own.current_epoch}.ckpt")

    options = {"savers": [Chooser(tmp_path)], "max_epochs": 4}
    seen, weight = run(Chosen, tmp_path, **options)
    assert run(Chosen, tmp_path, tmp_path / "end 1.ckpt", **options) == (seen[4:], weight)


class Unsaved(Moving):
    """Its state lacks the rows that wait in its buffer."""

    def __init__(self, goes_on):
        super().__init__(9)
        self.goes_on, self.buffer, self.is_loaded = goes_on, [], False

    def __iter__(self):
        if not (self.goes_on or self.is_loaded):
            self.read, self.buffer = 0, []
        self.is_loaded = False
        while self.buffer or self.read < self.length:
            while len(self.buffer) < 3 and self.read < self.length:
                self.read += 1
                self.buffer.append(torch.tensor(float(self.read)))
            yield self.buffer.pop()

    def load_state_dict(self, state):
        self.read, self.buffer, self.is_loaded = state["read"], [], True


def test_a_state_that_would_lose_a_buffer_between_epochs_is_refused(tmp_path):
    run(partial(Unsaved, True), tmp_path, limit_train_batches=2)
    with pytest.raises(ValueError, match="a shuffle buffer that it does not save"):
        run(partial(Unsaved, True), tmp_path, tmp_path / "2.ckpt", limit_train_batches=2)


@pytest.mark.parametrize("limit", [None, 3])
def test_an_inexact_state_is_enough_for_a_loader_that_starts_again(tmp_path, limit):
    assert_resumes(partial(Unsaved, False), tmp_path, [limit or 9], limit_train_batches=limit)


class Wrapping(Moving):
    """It goes back to its beginning when a pass ends."""

    def __iter__(self):
        while self.read < self.length:
            self.read += 1
            yield torch.tensor(float(self.read))
        self.read = 0


@pytest.mark.parametrize("kind", [Moving, Wrapping])
def test_persistent_workers_after_a_stream_has_ended(tmp_path, kind):
    def loader():
        return StatefulDataLoader(kind(), None, num_workers=1, persistent_workers=True)

    assert_resumes(loader, tmp_path, [4, 6, 8])


def test_a_resume_between_epochs_takes_no_batch_from_a_server(tmp_path):
    class Served:
        def __iter__(self):
            self.passes = getattr(self, "passes", 0) + 1
            return iter(queue.pop, None)

    queue = [None, *ROWS[2:4], None, *ROWS[:2]]
    run(Served, tmp_path, max_epochs=1)
    seen, _ = run(Served, tmp_path, tmp_path / "2.ckpt", max_epochs=2)
    assert [row for row, _ in seen] == [4, 3]


def hugging_face_stream(rows):
    return datasets.Dataset.from_dict({"x": list(map(float, range(rows)))}).to_iterable_dataset(4)


def column(rows):
    return torch.tensor([row["x"] for row in rows])


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_dataset_gets_back_the_epoch_that_a_hook_had_set(tmp_path, kind):
    class Setter(pl.Callback):
        def on_train_epoch_start(self, own, _):
            own.train_dataloader.dataset.set_epoch(own.current_epoch)

        def on_train_batch_end(self, own, *_):
            own.save_checkpoint(tmp_path / f"{own.fit_loop.total_batch_idx + 1}.ckpt")

    def loader():
        return kind(hugging_face_stream(8).shuffle(0, buffer_size=3), 2, collate_fn=column)

    seen = assert_resumes(loader, tmp_path, [6], savers=[Setter()])
    assert [row for row, _ in seen[:4]] != [row for row, _ in seen[4:8]]


@pytest.mark.parametrize("read", [0, 2, 3])
def test_a_stream_in_a_plain_data_loader_gets_its_state_whatever_was_loaded(tmp_path, read):
    def loader(read=0):
        (dataset := Moving()).read = read
        return DataLoader(dataset, None)

    seen, weight = run(loader, tmp_path)
    assert run(partial(loader, read), tmp_path, tmp_path / "2.ckpt") == (seen[2:], weight)


@pytest.mark.parametrize("shows_state", [True, False])
def test_a_position_that_is_one_batch_too_far_on_is_refused(tmp_path, shows_state):
    class Rest:
        def __init__(self, used=0):
            self.used, state = used, used * shows_state
            self.dataset = SimpleNamespace(state_dict=lambda: state, load_state_dict=id)

        def __iter__(self):
            return iter(ROWS[self.used :])

    seen, _ = run(Rest, tmp_path, max_epochs=1)
    with pytest.raises(ValueError, match="too far on" if shows_state else "is not the one"):
        run(partial(Rest, 3), tmp_path, tmp_path / "2.ckpt", max_epochs=1)
    resumed = run(partial(Rest, 2), tmp_path, tmp_path / "2.ckpt", max_epochs=1)
    assert [row for row, _ in resumed[0]] == [row for row, _ in seen[2:]]


def test_a_position_that_is_past_an_unfinished_batch_is_refused(tmp_path):
    class Saver(pl.callbacks.Checkpoint):
        def on_train_batch_start(self, own, module, batch, index):
            own.save_checkpoint(tmp_path / f"{index}.ckpt")

    def loader(used=0):
        return DataLoader(ROWS, sampler=Positioned(range(used, 7)))

    seen, weight = run(loader, tmp_path, savers=[Saver()], max_epochs=1)
    with pytest.raises(ValueError, match="too far on, so do not load it"):
        run(partial(loader, 4), tmp_path, tmp_path / "3.ckpt", max_epochs=1)
    assert run(loader, tmp_path, tmp_path / "3.ckpt", max_epochs=1) == (seen[3:], weight)


def as_of_two_ranks(file):
    checkpoint = torch.load(file)
    checkpoint["callbacks"]["GateCallback"]["places"][0]["ranks"] = 2
    torch.save(checkpoint, file)
    return file


def on_other_ranks(loader, folder, limit, resumed=None):
    """The rows of two epochs, of which the second is resumed as if two ranks had saved it."""
    seen, _ = run(loader, folder, limit_train_batches=limit, max_epochs=1)
    file = as_of_two_ranks(folder / f"{len(seen)}.ckpt")
    later, _ = run(resumed or loader, folder, file, limit_train_batches=limit, max_epochs=2)
    return [row for row, _ in seen], [row for row, _ in later]


@pytest.mark.parametrize("limit", [None, 3])
def test_another_number_of_ranks_is_refused_for_a_stream_that_goes_on(tmp_path, limit):
    class Placed:
        def __iter__(self):
            return iter(stream)

    with pytest.raises(ValueError, match=r"no state for this rank.*2 ranks.*position it yourself"):
        on_other_ranks(Moving, tmp_path, limit)
    (stream := Moving()).read = 8
    assert on_other_ranks(Moving, tmp_path, limit, Placed)[1][:3] == [9, 10, 11]


@pytest.mark.parametrize(
    ("loader", "limit"),
    [
        (Wrapping, None),
        (StatefulStream, None),
        (StatefulStream, 3),
        (lambda: StatefulDataLoader(ROWS, 2), None),
        (lambda: StatefulDataLoader(ROWS, 2), 3),
        (lambda: StatefulDataLoader(ROWS[:2], 1, shuffle=True), None),
    ],
)
def test_another_number_of_ranks_is_right_for_a_loader_that_starts_again(tmp_path, loader, limit):
    first, second = on_other_ranks(loader, tmp_path, limit)
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize(
    ("loader", "limit"), [(Sharded, None), (Steps, 3), (ENDLESS["going on"], 3)]
)
def test_another_number_of_ranks_is_refused_for_a_changing_loader(tmp_path, loader, limit):
    with pytest.raises(ValueError, match=r"no place in it for this rank.*position it yourself"):
        on_other_ranks(loader, tmp_path, limit)
    (positioned := Moving()).read = 8
    assert on_other_ranks(loader, tmp_path, limit, lambda: positioned)[1][:3] == [9, 10, 11]


@pytest.mark.filterwarnings("ignore:Your `IterableDataset`")
@pytest.mark.parametrize("kind", [Moving, Wrapping])
def test_another_number_of_ranks_with_a_share_of_another_length(tmp_path, kind):
    def share(length):
        return type("Share", (kind,), {"__len__": lambda _: length})()

    resume = partial(on_other_ranks, partial(share, 4), tmp_path, None, partial(share, 3))
    if kind is Moving:
        with pytest.raises(ValueError, match="no state for this rank"):
            resume()
    else:
        first, second = resume()
        assert second == first[:3]


def test_another_number_of_ranks_is_right_for_a_count_that_the_program_has_set(tmp_path):
    (positioned := Sharded()).shard = 1
    assert on_other_ranks(Sharded, tmp_path, None, lambda: positioned)[1] == [11, 12]


@pytest.mark.parametrize("loader", [Seeded, lambda: DataLoader(ROWS, sampler=OwnShuffle())])
def test_another_number_of_ranks_goes_on_with_a_loaders_own_shuffle(tmp_path, loader):
    """The run that follows can itself be resumed."""
    seen = [row for row, _ in run(loader, tmp_path, max_epochs=4)[0]]
    size, file = len(seen) // 4, tmp_path / "later.ckpt"
    saver = pl.callbacks.LambdaCallback(on_train_end=lambda own, _: own.save_checkpoint(file))
    second, _ = run(loader, tmp_path, as_of_two_ranks(tmp_path / f"{size}.ckpt"), savers=[saver])
    third, _ = run(loader, tmp_path, file, max_epochs=4)
    assert [row for row, _ in second + third] == seen[size:]


class Elastic:
    """Its state counts the rows of all ranks, which take them in turn."""

    def __init__(self, size, rank=0, ranks=1, used=0):
        self.size, self.rank, self.ranks, self.used = size, rank, ranks, used

    def __len__(self):
        return 12 // (self.size * self.ranks)

    def __iter__(self):
        self.used %= 12
        while (first := self.used) < 12:
            self.used += self.size * self.ranks
            yield torch.arange(first + self.rank, self.used, self.ranks).float()

    def state_dict(self):
        return {"used": self.used}

    def load_state_dict(self, state):
        self.used = state["used"]


def _saving_a_share(rank, folder):
    run(partial(Elastic, 1, rank, 2), folder, max_epochs=1, devices=2, strategy="ddp")


class EachBatch(pl.callbacks.Checkpoint):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_start(self, own, module, batch, index):
        own.save_checkpoint(self.folder / f"{own.current_epoch}-before-{index}.ckpt")

    def on_train_batch_end(self, own, module, output, batch, index):
        own.save_checkpoint(self.folder / f"{own.current_epoch}-after-{index}.ckpt")


def assert_goes_on(loader, folder, start, first):
    """A resumed run's own checkpoints lead to its own batches. It begins with batch `first`."""
    seen, weight = run(loader, folder, start, savers=[EachBatch(folder)], max_epochs=2)
    for name, used in [(f"before-{first}", 0), (f"after-{first}", 1), (f"after-{first + 1}", 2)]:
        file = folder / f"0-{name}.ckpt"
        assert run(loader, folder, file, max_epochs=2) == (seen[used:], weight)
    return [row for row, _ in seen]


def test_other_ranks_in_mid_epoch_are_refused_until_the_program_drops_the_places(two, tmp_path):
    two.run(_saving_a_share, tmp_path)
    file, loader = tmp_path / "2.ckpt", partial(Elastic, 2)
    for each in (loader, partial(loader, used=4)):
        with pytest.raises(ValueError, match=r"middle of an epoch.*number of ranks"):
            run(each, tmp_path, file)
    checkpoint = torch.load(file)
    checkpoint["callbacks"]["GateCallback"]["places"] = []
    torch.save(checkpoint, file)
    with pytest.warns(UserWarning, match="holds neither"):
        rows = assert_goes_on(loader, tmp_path, file, 2)
    assert rows == [4 + 5, 6 + 7, 8 + 9, 10 + 11, 0 + 1, 2 + 3, *rows[:4]]


class Plain(IterableDataset):
    def __iter__(self):
        yield from ROWS


@pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Your `IterableDataset`")
@pytest.mark.parametrize(
    ("loader", "row"),
    [
        (partial(Batches, ROWS), 2),
        (partial(StatefulDataLoader, ROWS), 2),
        (partial(StatefulDataLoader, ROWS, sampler=list(range(7))), 2),
        (partial(StatefulDataLoader, Plain()), 2),
        (partial(DataLoader, ROWS), 2),
        (partial(DataLoader, Plain()), 1),  # which starts again, as the warning says
    ],
)
def test_a_run_that_began_at_a_checkpoint_with_no_place_can_be_resumed(tmp_path, loader, row):
    run(loader, tmp_path, gated=False, max_epochs=1)
    file = tmp_path / "1.ckpt"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This checkpoint holds neither")
        assert assert_goes_on(loader, tmp_path, file, 1)[:3] == [row, row + 1, row + 2]


@pytest.mark.parametrize(
    ("name", "is_right"), [("in order", True), ("shuffled", False), ("stateful", False)]
)
def test_a_rank_that_did_not_save_gets_no_other_ranks_place(tmp_path, name, is_right):
    loader = {"in order": partial(StatefulDataLoader, ROWS), **LOADERS}[name]
    seen, _ = run(loader, tmp_path, max_epochs=1)
    checkpoint = torch.load(file := tmp_path / "2.ckpt")
    checkpoint["callbacks"]["GateCallback"]["places"][0]["rank"] = 1
    torch.save(checkpoint, file)
    with pytest.warns(UserWarning, match="Rank 0 did not save"):  # noqa: PT031
        if is_right:
            resumed, _ = run(loader, tmp_path, file, max_epochs=1)
            assert [row for row, _ in resumed] == [row for row, _ in seen[2:]]
        else:
            with pytest.raises(ValueError, match="no place in the data for this rank"):
                run(loader, tmp_path, file, max_epochs=1)


def test_another_number_of_ranks_is_right_for_a_stream_that_has_the_saved_state(tmp_path):
    (stream := Moving(10)).read = 3
    assert on_other_ranks(partial(Moving, 10), tmp_path, 3, lambda: stream)[1] == [4, 5, 6]


def test_a_state_that_is_not_of_plain_values(tmp_path):
    loader = partial(stages.Buffering, ROWS[:4], ballast=range(3))
    with torch.serialization.safe_globals([range]):
        assert_resumes(loader, tmp_path, [1, 2, 6])


class OwnOrder(Sampler):
    def __init__(self, order):
        self.order = order

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return iter(self.order)


class Positioned(OwnOrder):
    def state_dict(self):
        return {"used": len(ROWS) - len(self.order)}

    def load_state_dict(self, state):
        self.order = self.order[state["used"] :]


@pytest.mark.parametrize("used", [1, 3])
def test_a_sampler_that_the_program_has_positioned_is_not_moved_again(tmp_path, used):
    loader = partial(DataLoader, ROWS, sampler=(sampler := Positioned(range(7))))
    seen, weight = run(loader, tmp_path, max_epochs=1)
    sampler.load_state_dict({"used": used})
    resumed = run(loader, tmp_path, tmp_path / f"{used}.ckpt", max_epochs=1)
    assert resumed == (seen[used:], weight)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_sampler_that_counts_its_passes_beside_persistent_workers(tmp_path, is_lazy):
    class Counting(OwnOrder):
        passes = 0

        def shuffled(self):
            self.passes += 1
            return random.Random(self.passes).sample(self.order, len(self))

        def __iter__(self):
            return (x for _ in [0] for x in self.shuffled()) if is_lazy else iter(self.shuffled())

    def loader():
        return DataLoader(ROWS, sampler=Counting(range(7)), num_workers=1, persistent_workers=True)

    assert_resumes(loader, tmp_path, [7, 9, 14, 16])


def test_a_generator_that_the_first_read_makes(tmp_path):
    class Masking:
        random = None

        def __call__(self, rows):
            self.random = self.random or random.Random(0)
            return torch.stack(rows) + self.random.random()

    assert_resumes(lambda: shuffled(collate_fn=Masking()), tmp_path, [2, 4, 6])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_stream_that_changes_inside_a_wrapped_data_loader(tmp_path, options):
    class Pipeline(IterableDataset):
        def __init__(self, *steps):
            self.steps = list(steps)

        def __iter__(self):
            yield from self.steps[0]

    def loader():
        stream = Pipeline(Pipeline(Pipeline(Sharded())), *[abs, "stage"] * 8)
        return Pipeline(DataLoader(stream, **options))

    seen = assert_resumes(loader, tmp_path, [3] if options else [2, 3, 4])
    assert seen[0][0] != seen[2][0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_deep_inside_a_transform(tmp_path, workers):
    class Composed(Noisy):
        def __init__(self):
            steps = [SimpleNamespace(steps=[SimpleNamespace(random=random.Random(0))])]
            self.transform = SimpleNamespace(steps=steps)

        def __getitem__(self, index):
            return ROWS[index] + self.transform.steps[0].steps[0].random.random()

    def save_and_show(own, _):
        own.train_dataloader.dataset[0]
        own.save_checkpoint(tmp_path / f"{7 * own.current_epoch + 7}.ckpt")

    class Saver(pl.callbacks.Checkpoint):
        on_train_epoch_end = staticmethod(save_and_show)

    assert_resumes(
        lambda: DataLoader(Composed(), num_workers=workers), tmp_path, [7, 14], savers=[Saver()]
    )


class Settled(pl.LightningDataModule):
    """Its state is only for a log."""

    def __init__(self, loader):
        super().__init__()
        self.train_dataloader = lambda: loader

    def state_dict(self):
        return {"batches so far": self.trainer.fit_loop.total_batch_idx}


WITH_IDLE_STATES = {
    "data module": lambda rows, order: Settled(DataLoader(rows, sampler=OwnOrder(order))),
    "sampler": lambda rows, order: DataLoader(rows, sampler=Positioned(order)),
    "torchdata": lambda rows, order: StatefulDataLoader(rows, sampler=OwnOrder(order)),
}


@pytest.mark.parametrize("kind", WITH_IDLE_STATES)
def test_another_first_batch_does_not_show_that_a_loader_was_positioned(tmp_path, kind):
    def loader(noise, order=range(7)):
        return WITH_IDLE_STATES[kind]([[row, torch.tensor(noise)] for row in ROWS], order)

    run(partial(loader, 0.0), tmp_path, max_epochs=1)
    with pytest.warns(UserWarning, match="its order back, but not all its values"):
        seen, _ = run(partial(loader, 0.5), tmp_path, tmp_path / "3.ckpt", max_epochs=1)
    assert [row for row, _ in seen] == [4.5, 5.5, 6.5, 7.5]
    with pytest.raises(ValueError, match="batch 2 is not the one"):
        run(partial(loader, 0.0, [3, 0, 5, 1, 2, 6, 4]), tmp_path, tmp_path / "3.ckpt")


@pytest.mark.parametrize("used", [1, 3])
def test_a_sampler_that_the_data_module_positions(tmp_path, used):
    class Starting(OwnOrder):
        def __init__(self, order):
            self.order, self.start = order, 0

        def __iter__(self):
            start, self.start = self.start, 0
            yield from self.order[start:]

    class Data(Settled):
        def load_state_dict(self, state):
            self.train_dataloader().sampler.start = (state["batches so far"] + 1) % 7

    assert_resumes(lambda: Data(DataLoader(ROWS, sampler=Starting(range(7)))), tmp_path, [used, 9])


def test_a_count_that_the_program_has_loaded_into_torchdata_is_not_added(tmp_path):
    def loader(used=0):
        first, second = (StatefulDataLoader(ROWS, sampler=OwnOrder(range(7))) for _ in range(2))
        if used:
            list(itertools.islice(first, used))
            second.load_state_dict(first.state_dict())
        return second

    seen, weight = run(loader, tmp_path)
    assert run(partial(loader, 3), tmp_path, tmp_path / "3.ckpt") == (seen[3:], weight)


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


def _failing_on_a_rank(rank, folder, loader):
    options = {"devices": 2, "strategy": "ddp", "seed": rank, "loader": loader}
    stages.assert_failures_resume(folder, [("forward", 7)], **options)


@pytest.mark.parametrize("loader", ["stateful", "large stream"])
def test_ranks_that_all_fail_keep_their_own_random_numbers(two, tmp_path, loader):
    two.run(_failing_on_a_rank, tmp_path, loader)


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

    def __init__(self, rows, has_plateau, kind, estimates):
        super().__init__()
        self.w, self.seen = torch.nn.Parameter(torch.zeros(())), []
        self.rows, self.has_plateau = rows, has_plateau
        self.kind, self.estimates = kind, estimates

    def train_dataloader(self):
        return self.kind(self.rows(self.current_epoch), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(ROWS[:1])

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return (self.w - batch).square().mean()

    def validation_step(self, batch):
        self.log("flat", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        if self.estimates:
            updates = self.trainer.estimated_stepping_batches
            return [optimizer], [
                torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 / updates)
            ]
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
    "growing, estimated": {"rows": lambda e: torch.arange(8.0 + 4 * e), "estimates": 1, **RELOADS},
    "reloaded torchdata": {"kind": StatefulDataLoader, **RELOADS},
    "rare validation": {"limit_val_batches": 1, "check_val_every_n_epoch": 3},
}


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
@pytest.mark.parametrize("every", [None, 1], ids=["by epoch", "by update"])
@pytest.mark.parametrize("name", SET_UPS)
def test_the_trainers_own_ways_to_restart_change_nothing(tmp_path, name, every):
    options = {"max_epochs": 4, "limit_val_batches": 0, "num_sanity_val_steps": 0, **SET_UPS[name]}
    arguments = options.pop("rows", lambda _: ROWS), options.pop("has_plateau", False)
    arguments += options.pop("kind", DataLoader), options.pop("estimates", False)

    def fit(start=None):
        torch.manual_seed(start is None)
        saver = pl.callbacks.ModelCheckpoint(
            tmp_path / str(start is None), "{step}", save_top_k=-1, every_n_train_steps=every
        )
        own = trainer(GateCallback(accumulate=2), saver, **options)
        own.fit(module := Changing(*arguments), ckpt_path=start)
        return module.seen, module.w.item()

    seen, weight = fit()
    by_epoch = (6,) if name == "rare validation" else (2, 4 + ("growing" in name))
    for step in by_epoch if not every else (2, 3):
        rest, last = fit(tmp_path / f"True/step={step}.ckpt")
        assert (rest, last) == (seen[2 * step :], weight), step
