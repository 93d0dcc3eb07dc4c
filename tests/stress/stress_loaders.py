"""Resuming with the loaders of litdata and WebDataset, which keep their places oddly."""

import lightning.pytorch as pl
import litdata
import numpy as np
import pytest
import torch
import webdataset
from litdata.streaming import Cache
from support import ranks, stages
from support.trainers import trainer

from gradgate.lightning import GateCallback
from gradgate.torch import Gate

pytestmark = pytest.mark.filterwarnings(
    *stages.WARNINGS,
    "ignore:Your `IterableDataset`",
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)
two = ranks.fixture(2)
ROWS, EPOCHS = 24, 3


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, first in (("a", 0), ("b", 100)):
        cache = Cache(str(folder / name), chunk_size=4)
        for index in range(ROWS):
            cache[index] = first + index
        cache.done()
        cache.merge()
    for shard in range(3):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for row in range(8 * shard, 8 * shard + 8):
                writer.write({"__key__": f"row{row}", "npy": np.array(row)})
    return folder


def streaming(data, **options):
    dataset = litdata.StreamingDataset(str(data / "a"), shuffle=True, drop_last=True)
    return litdata.StreamingDataLoader(dataset, batch_size=4, **options)


def combined(data):
    parts = [litdata.StreamingDataset(str(data / name), shuffle=True) for name in "ab"]
    return litdata.StreamingDataLoader(litdata.CombinedStreamingDataset(parts), batch_size=8)


def web(data, **options):
    shards = webdataset.WebDataset(f"{data}/{{0..2}}.tar", shardshuffle=False)
    shards = shards.compose(webdataset.detshuffle(8, 4, seed=1))
    rows = shards.decode().to_tuple("npy").batched(4).map(lambda batch: batch[0])
    return webdataset.WebLoader(rows, batch_size=None, **options)


LOADERS = {
    "litdata": streaming,
    "litdata with workers": lambda data: streaming(data, num_workers=2),
    "litdata combined": combined,
    "webdataset": web,
    "webdataset with a persistent worker": lambda x: web(x, num_workers=1, persistent_workers=True),
}


def fit(loader, folder, start=None, **options):
    """The rows of each batch. It saves after each, and at each epoch's end."""
    seen = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def train_dataloader(self):
            return loader()

        def training_step(self, batch):
            seen.append(batch.tolist())
            return (self.w - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["callbacks"]["GateCallback"]
            if state["places"][0]["ranks"] != self.trainer.world_size:
                state["places"] = []

    class Saver(pl.callbacks.Checkpoint):
        def on_train_batch_end(self, own, *_):
            own.save_checkpoint(folder / f"{len(seen)}.ckpt")

        def on_train_epoch_end(self, own, _):
            own.save_checkpoint(folder / f"{len(seen)}.end")

    savers = [Saver()] * (start is None)
    trainer(GateCallback(), *savers, max_epochs=EPOCHS, **options).fit(Module(), ckpt_path=start)
    return seen


@pytest.mark.parametrize("name", LOADERS)
def test_under_lightning(data, tmp_path, name):
    seen = fit(lambda: LOADERS[name](data), tmp_path)
    assert seen[:6] != seen[6:12]
    for stop in ("1.ckpt", "3.ckpt", "6.ckpt", "6.end", "7.ckpt", "9.ckpt", "12.end"):
        resumed = fit(lambda: LOADERS[name](data), tmp_path, tmp_path / stop)
        assert resumed == seen[int(stop.partition(".")[0]) :], stop


def _on_two_ranks(rank, data, folder):
    return fit(lambda: streaming(data), folder, devices=2, strategy="ddp")


def test_the_guides_recipe_for_another_number_of_ranks(two, data, tmp_path):
    used = [row for seen in two.run(_on_two_ranks, data, tmp_path) for row in seen[0]]
    with pytest.warns(UserWarning, match="holds neither"):
        later = fit(lambda: streaming(data), tmp_path, tmp_path / "1.ckpt")
    rows = [row for batch in later for row in batch]
    assert sorted(used + rows) == sorted([*range(ROWS)] * EPOCHS)


def train(loader, state=None, resume=None):
    """The rows of each batch, and the state after each update."""
    model, seen, states = torch.nn.Linear(1, 1), [], []
    gate = Gate(model, torch.optim.SGD(model.parameters()))

    def loss_of(batch):
        seen.append(batch.tolist())
        return model(batch[:, None].float()).mean()

    if state:
        gate.load_state_dict(state)
    for _ in range(gate.epochs, EPOCHS):
        states += (gate.state_dict() for _ in gate.train(loader, loss_of, resume=resume))
    return seen, states


@pytest.mark.parametrize("resume", ["skip", "positioned"])
@pytest.mark.parametrize("name", [name for name in LOADERS if "litdata" in name])
def test_under_a_gate(data, name, resume):
    seen, states = train(LOADERS[name](data))
    for stop in (1, 3, 6, 7, 9, 12):
        assert train(LOADERS[name](data), states[stop - 1], resume)[0] == seen[stop:], stop
