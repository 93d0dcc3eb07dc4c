"""A Lightning fit that can save, fail or stop at any moment, with all that a resume can spoil."""

import signal
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from gradgate.lightning import GateCallback
from support.trainers import HOST_WARNINGS, Batches, trainer

WARNINGS = (*HOST_WARNINGS, "ignore:'set_vital'", "ignore:`?.fit.ckpt_path=", "ignore:Be aware")
ROWS = torch.randn(14, 2, generator=torch.Generator().manual_seed(0))
LARGE = [0] * 30_000


class Stream(IterableDataset):
    def __iter__(self):
        yield from ROWS[torch.randperm(len(ROWS))]


class Uncopyable(Batches):
    def state_dict(self):
        return {**super().state_dict(), "buffer": LARGE}


class Buffering:
    """A stream with no length, whose state holds a shuffle buffer that it changes in place."""

    def __init__(self, batches, collate=lambda batch: batch, ballast=0):
        self.batches, self.collate, self.ballast = batches, collate, ballast
        self.state, self.loaded = {"read": 0, "buffer": []}, None

    def __iter__(self):
        self.state, self.loaded = self.loaded or {"read": 0, "buffer": []}, None
        return self._shuffled(self.state, self.state["buffer"])

    def _shuffled(self, state, buffer):
        while buffer or state["read"] < len(self.batches):
            while len(buffer) < 3 and state["read"] < len(self.batches):
                buffer.append(self.batches[state["read"]])
                state["read"] += 1
            yield self.collate(buffer.pop(int(torch.randint(len(buffer), ()))))

    def state_dict(self):
        return {**self.state, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.loaded = state


LOADERS = {
    "shuffled": lambda collate: DataLoader(ROWS, 3, True, collate_fn=collate),
    "generator": lambda collate: DataLoader(
        ROWS, 3, True, collate_fn=collate, generator=torch.Generator().manual_seed(1)
    ),
    "stream": lambda collate: DataLoader(Stream(), 3, collate_fn=collate),
    "torchdata": lambda collate: StatefulDataLoader(ROWS, 3, True, collate_fn=collate),
    "stateful": lambda _: Batches(ROWS.split(3)),
    "large state": lambda _: Uncopyable(ROWS.split(3)),
    "stateful stream": lambda collate: Buffering(list(map(list, ROWS.split(3))), collate),
    "large stream": lambda collate: Buffering(list(map(list, ROWS.split(3))), collate, LARGE),
}


class Module(pl.LightningModule):
    """An epoch has 5 batches and 3 updates. `act` is called at each place, with a count for it."""

    def __init__(self, act, is_manual):
        super().__init__()
        layers = torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
        self.net = torch.nn.Sequential(*layers, torch.nn.Linear(4, 1))
        self.net[0].bias.register_hook(lambda _: self.at("backward"))
        self.act, self.calls, self.automatic_optimization = act, Counter(), not is_manual
        self.gate = GateCallback(clip=1.0, accumulate=2, on_update=lambda _: self.at("update"))

    def at(self, place):
        self.calls[place] += 1
        self.act(self, (place, self.calls[place]))

    def collate(self, rows):
        batch = torch.stack(rows) + torch.rand(())
        self.at("loader")
        return batch

    def training_step(self, batch):
        loss = (self.net(batch) - 1).square().mean()
        self.at("forward")
        if self.automatic_optimization:
            return loss
        self.gate.backward(loss)
        self.at("before step")
        return self.gate.step() and None

    def validation_step(self, batch):
        self.log("noise", torch.rand(()), sync_dist=True)
        self.at("validation")

    def on_train_epoch_start(self):
        torch.rand(())
        self.at("epoch start")

    def on_after_backward(self):
        self.at("after backward")

    def on_before_optimizer_step(self, optimizer):
        self.at("step")

    def on_train_batch_end(self, *_):
        self.at("batch end")

    def on_validation_end(self):
        self.at("validation end")

    def on_train_epoch_end(self):
        torch.rand(())
        self.at("epoch end")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        if not self.automatic_optimization:
            return optimizer
        watching = {"monitor": "noise", "strict": False}
        return [optimizer], [
            {"scheduler": ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": ExponentialLR(optimizer, 0.8)},
            {"scheduler": ReduceLROnPlateau(optimizer, factor=0.7, patience=0), **watching},
            {"scheduler": ReduceLROnPlateau(optimizer, factor=0.6, patience=0), **watching}
            | {"interval": "step"},
        ]


def fit(act=lambda *_: None, start=None, *savers, loader="shuffled", is_manual=False, **options):
    torch.manual_seed(options.pop("seed", 0) + 99 * bool(start))
    module = Module(act, is_manual)
    validation = DataLoader(ROWS[:2], 2, **options.pop("validation", {}))
    own = trainer(module.gate, *savers, **{"max_epochs": 2, "val_check_interval": 1, **options})
    own.fit(module, LOADERS[loader](module.collate), validation, ckpt_path=start)
    return {
        "model": {name: value.tolist() for name, value in module.state_dict().items()},
        "schedulers": [config.scheduler.state_dict() for config in own.lr_scheduler_configs],
        "counts": (own.global_step, own.current_epoch, own.fit_loop.total_batch_idx),
        "logged": own.fit_loop.epoch_loop._batches_that_stepped,
        "batches": module.gate.state_dict()["gate"]["batches"],
    }


def saving(folder, moments):
    def act(module, moment):
        if moment in moments:
            module.trainer.save_checkpoint(folder / f"{moment}.ckpt")

    return act


def failing(when, how=None):
    def act(module, moment):
        if moment == when and how is None:
            raise OSError("It broke.")
        if moment == when:
            signal.raise_signal(how)

    return act


def fail(folder, when, how=None, start=None, **options):
    saver = pl.callbacks.OnExceptionCheckpoint(folder, str(when))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with pytest.raises(OSError if how is None else SystemExit):
            fit(failing(when, how), start, saver, **options)
    finally:  # Lightning ignores Ctrl-C from then on
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return saver.ckpt_path


def assert_saves_resume(folder, moments, **options):
    whole = fit(saving(folder, moments), **options)
    for moment in moments:
        assert fit(start=folder / f"{moment}.ckpt", **options) == whole, moment


def assert_failures_resume(folder, moments, how=None, **options):
    whole = fit(**options)
    for moment in moments:
        assert fit(start=fail(folder, moment, how, **options), **options) == whole, moment
