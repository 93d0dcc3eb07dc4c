"""What no state_dict holds: shared generators, splits, frozen layers, plain values and so on."""

import pickle
import warnings

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from support import stages
from support.trainers import trainer
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    random_split,
)

from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(*stages.WARNINGS)
ROWS = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(
            torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
        )
        self.head = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.head(self.body(batch)) - 1).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters(), lr=0.1)
        if self.body[0].weight.requires_grad:
            optimizer.add_param_group({"params": self.body.parameters()})
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Saver(pl.callbacks.Checkpoint):
    def __init__(self, folder):
        self.folder, self.files = folder, []

    def save(self, own, *_):
        if not own.sanity_checking:
            self.files.append(self.folder / f"{len(self.files)}.ckpt")
            own.save_checkpoint(self.files[-1])

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def fit(data, callbacks, *savers, start=None, kind=Module, **options):
    torch.manual_seed(99 * bool(start))
    own = trainer(GateCallback(accumulate=2), *callbacks(), *savers, **{"max_epochs": 3, **options})
    own.fit(module := kind(), *data(), ckpt_path=start)
    return {name: value.tolist() for name, value in module.state_dict().items()}


def assert_resumes(folder, data, callbacks=tuple, stops=slice(0, 11), **options):
    """An epoch has three batches."""
    whole = fit(data, callbacks, saver := Saver(folder), **options)
    for file in saver.files[stops]:
        assert fit(data, callbacks, start=file, **options) == whole, file.name


def plain():
    return DataLoader(ROWS[:12], 4, shuffle=True), DataLoader(ROWS[12:], 4)


def with_one_generator():
    shared = torch.Generator().manual_seed(1)
    return [DataLoader(rows, 4, len(rows) > 4, generator=shared) for rows in ROWS.split(12)]


class Noisy(Dataset):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + self.random.random()


def split(seed=1):
    parts = random_split(Noisy(), [12, 4], torch.Generator().manual_seed(seed))
    return [DataLoader(part, 4, shuffle=len(part) > 4) for part in parts]


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("data", [with_one_generator, split])
def test_a_generator_from_which_the_validation_draws_too(tmp_path, data, every):
    assert_resumes(tmp_path, data, val_check_interval=every)


def test_another_random_split_is_refused_in_mid_epoch(tmp_path):
    fit(split, tuple, saver := Saver(tmp_path))
    with pytest.raises(ValueError, match=r"middle of an epoch.*Seed any random_split"):
        fit(lambda: split(seed=2), tuple, start=saver.files[6])


def joined(seed=1):
    train, validation = split(seed)
    return DataLoader(ConcatDataset([train.dataset]), 4), validation


def sampled(seed=1):
    train, validation = split(seed)
    return DataLoader(ROWS, 4, sampler=SubsetRandomSampler(train.dataset.indices)), validation


@pytest.mark.parametrize(("data", "stop"), [(split, 3), (split, 4), (joined, 9), (sampled, 4)])
def test_and_between_epochs_until_the_program_vouches_for_it(tmp_path, data, stop):
    class Vouches(pl.Callback):
        def on_load_checkpoint(self, own, module, checkpoint):
            for place in checkpoint["callbacks"]["GateCallback"]["places"]:
                place.pop("splits", None)

    whole = fit(data, tuple, saver := Saver(tmp_path))
    with pytest.raises(ValueError, match=r"rows that were held out.*seeded generator"):
        fit(lambda: data(seed=2), tuple, start=saver.files[stop])
    assert fit(lambda: data(seed=2), lambda: [Vouches()], start=saver.files[stop]) != whole
    assert fit(data, lambda: [Vouches()], start=saver.files[stop]) == whole


def test_other_data_may_follow_an_epoch(tmp_path):
    def smaller():
        return DataLoader(Subset(ROWS, range(15, 7, -1)), 4), DataLoader(ROWS[:4], 4)

    def reordered():
        train, validation = split()
        train.dataset.indices.sort()
        return train, validation

    whole = fit(split, tuple, saver := Saver(tmp_path))
    for data in (plain, smaller, reordered):
        assert fit(data, tuple, start=saver.files[4]) != whole


def test_a_subset_that_each_epoch_draws_anew(tmp_path):
    def draw(own, _):
        own.train_dataloader.dataset.indices = torch.randperm(16)[:12].tolist()

    hook = lambda: [pl.callbacks.LambdaCallback(on_train_epoch_start=draw)]  # noqa: E731
    assert_resumes(tmp_path, split, hook, slice(4, 10, 5))


class Finetuning(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body, train_bn=False)
        module.body.eval()

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)
            module.body.train()


@pytest.mark.filterwarnings("ignore:Found .* module.s. in eval mode")
def test_layers_that_were_thawed_stay_so(tmp_path):
    assert_resumes(tmp_path, plain, lambda: [Finetuning()], slice(3, 13))


def freeze(own, module):
    if own.current_epoch == 0:
        module.body.requires_grad_(False)


def test_layers_that_were_frozen_stay_so_through_two_resumes(tmp_path):
    def callbacks():
        return [pl.callbacks.LambdaCallback(on_train_epoch_end=freeze)]

    whole = fit(plain, callbacks, first := Saver(tmp_path))
    fit(plain, callbacks, second := Saver(tmp_path / "second"), start=first.files[4])
    assert fit(plain, callbacks, start=second.files[1]) == whole


def test_a_hook_that_saves_while_it_evaluates_leaves_no_mode(tmp_path):
    def evaluate(own, module):
        module.eval()
        own.save_checkpoint(tmp_path / f"{own.current_epoch}.ckpt")
        module.train()

    whole = fit(plain, lambda: [pl.callbacks.LambdaCallback(on_validation_end=evaluate)])
    assert fit(plain, tuple, start=tmp_path / "0.ckpt") == whole


def test_weight_averaging_keeps_its_schedule(tmp_path):
    def callbacks():
        return [pl.callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=3)]

    assert_resumes(tmp_path, plain, callbacks, slice(4, 12), max_epochs=4)


class Annealed(Module):
    """Its hooks set a loss's weight and a rate in each epoch, and two more numbers once."""

    beta, late, scale = 0.0, 0.0, 1.0

    def on_train_epoch_start(self):
        self.beta = np.cos(self.current_epoch)
        self.body[2].p = 0.1 * self.current_epoch
        if self.current_epoch == 1:
            self.late = 0.5
        self._ramp = min(1.0, 0.6 * self.current_epoch)
        self.hparams.gamma = min(1, 0.6 * self.current_epoch + 0.1)

    def on_train_batch_start(self, *_):
        if self.trainer.fit_loop.total_batch_idx == 1:
            self.shift = 3.0

    def on_validation_start(self):
        self.scale = 2.0

    def on_validation_end(self):
        self.scale = 1.0

    def training_step(self, batch):
        factor = float(self.beta) + self.late + self.scale + self._ramp + self.hparams.gamma
        return factor * super().training_step(batch + getattr(self, "shift", 0))


def test_plain_values_that_hooks_have_set_on_the_model(tmp_path):
    assert_resumes(tmp_path, plain, stops=slice(0, 14), kind=Annealed)


def test_a_flag_is_left_for_its_hook_to_set_and_named_until_then(tmp_path, caplog):
    class Switching(Module):
        has_switched, activation = False, staticmethod(torch.tanh)

        def on_train_epoch_start(self):
            if self.current_epoch and not self.has_switched:
                self.switch()

        def switch(self):
            self.has_switched, self.activation = True, torch.sin

        def training_step(self, batch):
            return super().training_step(self.activation(batch))

    assert_resumes(tmp_path, plain, stops=slice(4, 10, 5), kind=Switching)
    assert "has_switched" not in caplog.text
    fit(plain, tuple, start=tmp_path / "5.ckpt", kind=Switching)
    assert caplog.text.count("changed the model's 'has_switched'") == 1


def test_a_record_is_left_to_the_program(tmp_path):
    class Recording(Module):
        best, kept = 0.0, None

        def on_train_epoch_end(self):
            if 1 / (1 + self.current_epoch) > self.best:
                self.keep()

        def keep(self):
            self.best, self.kept = 1 / (1 + self.current_epoch), self.head.bias.clone()

        def on_train_end(self):
            assert self.kept is not None

    assert_resumes(tmp_path, plain, stops=slice(4, 5), kind=Recording)


class Averaged(Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(1))

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.head.bias.detach(), 0.5)
        for saver in pickle.loads(pickle.dumps(self.trainer.checkpoint_callbacks)):
            assert saver.on_train_batch_end.args == (saver,)


def test_a_checkpoint_has_what_the_modules_last_hook_of_the_batch_has_done(tmp_path):
    assert_resumes(tmp_path, plain, stops=slice(0, 7), kind=Averaged)


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("stop", [4, 6])
def test_persistent_workers_do_not_repeat_the_runs_first_noise(tmp_path, stop, has_generator):
    class Crops(Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, _):
            return torch.rand(2)

    class Recording(Module):
        def training_step(self, batch):
            seen[-1].update(batch.flatten().tolist())
            return super().training_step(batch)

    def data():
        seen.append(set())
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(0) if has_generator else None
        workers = {"num_workers": 1, "persistent_workers": True, "generator": generator}
        return DataLoader(Crops(), 4, True, **workers), plain()[1]

    seen = []
    fit(data, tuple, saver := Saver(tmp_path), kind=Recording)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loader has its order back")
        fit(data, tuple, start=saver.files[stop], kind=Recording)
    assert seen[1]
    assert seen[0].isdisjoint(seen[1])
