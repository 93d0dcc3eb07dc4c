"""What others add to a Trainer: the hooks of plugins and strategies, searches, and spawning."""

import json
import math
import sys
from importlib import import_module

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from support import programs, ranks, toy, trainers
from support.trainers import PACKAGES, Batches, network_module, toy_module, trainer
from torch.utils.data import DataLoader

import gradgate
from gradgate.lightning import GateCallback
from gradgate.torch import optim

pytestmark = pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("scaled", [False, True])
def test_hooks_that_watch_are_called_as_without_the_callback(package, scaled):
    lightning = import_module(package)

    def calls(*callbacks, **options):
        seen = []

        def watching(base, label):
            def hook(name):
                def method(self, loss, *rest):
                    seen.append(f"{label}.{name}")
                    return getattr(base, name)(self, loss, *rest)

                return method

            return type(label, (base,), {n: hook(n) for n in ("pre_backward", "post_backward")})

        base = lightning.plugins.MixedPrecision if scaled else lightning.plugins.Precision
        arguments = ("16-mixed", "cpu", torch.amp.GradScaler("cpu")) if scaled else ()
        options["plugins"] = watching(base, "plugin")(*arguments)
        options["strategy"] = watching(lightning.strategies.SingleDeviceStrategy, "strategy")()
        module = toy_module(package=package, on_after_backward=lambda _: seen.append("module"))
        trainer(*callbacks, package=package, **options).fit(module, Batches([1.0, 3.0]))
        return seen, module.used

    ours = calls(GateCallback(accumulate=2))
    assert ours == calls(accumulate_grad_batches=2)
    assert (len(ours[0]), ours[1]) == (10, [[2]])


@pytest.mark.parametrize("times", [torch.mul, torch.Tensor.mul_])
def test_a_plugin_that_scales_the_loss_by_itself_is_refused_by_name(times):
    class TimesEight(pl.plugins.Precision):
        def pre_backward(self, tensor, module):
            return super().pre_backward(times(tensor, 8), module)

        def _after_closure(self, model, optimizer):
            model.toy.w.grad /= 8
            super()._after_closure(model, optimizer)

    alone, module = toy_module(), toy_module()
    trainer(plugins=TimesEight()).fit(alone, Batches([3.0]))
    assert alone.used == [[3]]
    with pytest.raises(ValueError, match=r"TimesEight\.pre_backward changes the loss"):
        trainer(GateCallback(), plugins=TimesEight()).fit(module, Batches([3.0]))
    assert (module.toy.w.item(), module.toy.w.grad) == (0, None)


@pytest.mark.parametrize(
    ("option", "base"),
    [("plugins", pl.plugins.Precision), ("strategy", pl.strategies.SingleDeviceStrategy)],
)
def test_a_backward_of_ones_own_is_refused_by_name(option, base):
    mine = type("Mine", (base,), {"backward": lambda *_: None})()
    with pytest.raises(ValueError, match=r"Mine\.backward would never be called"):
        trainer(GateCallback(), **{option: mine}).fit(toy_module(), Batches([3.0]))


def test_a_plugin_that_changes_the_gradients_after_backward_gets_a_warning():
    class Halving(pl.plugins.Precision):
        def post_backward(self, tensor, module):
            module.toy.w.grad /= 2
            return super().post_backward(tensor, module)

    with pytest.warns(UserWarning, match="The gradients changed"):
        trainer(GateCallback(), plugins=Halving()).fit(toy_module(), Batches([3.0]))


def test_a_plugins_own_step_sees_the_clipped_gradients():
    class Watching(pl.plugins.Precision):
        def optimizer_step(self, optimizer, model, closure):
            seen.append(model.toy.w.grad.item())
            return super().optimizer_step(optimizer, model, closure)

    seen, module = [], toy_module(optimizer=lambda p: optim.SGD(p, lr=1))
    trainer(GateCallback(clip=1.0), plugins=Watching()).fit(module, Batches([3.0]))
    assert seen == [pytest.approx(1)] == [-module.toy.w.item()]


BATCHES = toy.batches([4, 2, 5, 3], torch.float64)
SEARCH = "learning-rate search runs without GateCallback"


def plain_module():
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    return network_module(torch.float64, configure_optimizers=configure_optimizers)


def fitted(folder, *callbacks, before=lambda own, module: None):
    updates, module = [], plain_module()
    gate = GateCallback(clip=1.0, accumulate=2, on_update=lambda r: updates.append(r.step))
    own = trainer(gate, *callbacks, max_epochs=2, default_root_dir=folder)
    before(own, module)
    own.fit(module, DataLoader(BATCHES, batch_size=None))
    return trainers.weights(module), updates


def test_the_tuners_search_warns_and_leaves_the_run_as_it_would_have_been(tmp_path):
    def search(own, module):
        with pytest.warns(UserWarning, match=SEARCH):
            found = Tuner(own).lr_find(
                module, DataLoader(BATCHES, batch_size=None), num_training=3, update_attr=False
            )
        assert len(found.results["loss"]) == 3

    assert fitted(tmp_path, before=search) == fitted(tmp_path)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_start"])
def test_the_steps_of_a_search_within_a_fit_are_not_updates(tmp_path, hook):
    def search(self, trainer, module):
        if trainer.current_epoch == (hook == "on_train_epoch_start"):
            self.lr_find(trainer, module)

    def fit(*callbacks):
        members = {"on_fit_start": lambda *_: None, hook: search}
        finder = type("Finder", (pl.callbacks.LearningRateFinder,), members)(
            num_training_steps=3, update_attr=False
        )
        module, own = (
            plain_module(),
            trainer(*callbacks, finder, max_epochs=2, default_root_dir=tmp_path),
        )
        own.fit(module, DataLoader(BATCHES, batch_size=None))
        assert "lr_find" not in vars(finder)
        return trainers.weights(module), list(range(own.global_step))

    updates = []
    with pytest.warns(UserWarning, match=SEARCH):
        weights, _ = fit(GateCallback(on_update=lambda report: updates.append(report.step)))
    assert (pytest.approx(weights, abs=1e-12), updates) == fit()


def test_the_search_for_a_batch_size_needs_no_warning(tmp_path):
    def train_dataloader(self):
        return DataLoader(torch.ones(8), batch_size=self.batch_size)

    module = toy_module(batch_size=1, train_dataloader=train_dataloader)
    own = trainer(GateCallback(clip=0.5), default_root_dir=tmp_path)
    Tuner(own).scale_batch_size(module, max_trials=1, steps_per_trial=1)
    own.fit(module)
    assert module.toy.w.item() == pytest.approx(-0.5 * math.ceil(8 / module.batch_size))


SPAWNING = """
import json
import lightning.pytorch as pl
import torch
from support import toy, trainers
from gradgate.lightning import GateCallback

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toy.network(torch.float64)

    def train_dataloader(self):
        sizes = [[4, 1, 3], [2, 6, 1]][self.global_rank]
        return trainers.Batches(toy.batches(sizes, torch.float64, seed=self.global_rank))

    def training_step(self, batch):
        return {"loss": toy.loss_of(self.net, batch), "weight": len(batch[0])}

    def configure_optimizers(self):
        optimizer, scheduler = trainers.adam(self.parameters())
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

if __name__ == "__main__":
    module, gate = Module(), GateCallback(clip=1.0, accumulate=2, log="run.jsonl")
    own = trainers.trainer(gate, strategy="ddp_spawn", devices=2)
    own.fit(module)
    print(json.dumps([trainers.weights(module), own.callback_metrics["gate/norm"].item()]))
"""


@pytest.mark.slow
def test_ddp_spawn_equals_the_large_batch(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    environment = {
        "PYTHONPATH": str(programs.ROOT / "tests"),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": ranks.LOOPBACK,
    }
    output = programs.run(sys.executable, "train.py", cwd=tmp_path, **environment)
    weights, norm = json.loads(output.splitlines()[-1])
    first, second = (
        toy.batches(sizes, torch.float64, seed=rank)
        for rank, sizes in enumerate([[4, 1, 3], [2, 6, 1]])
    )
    expected, norms = trainers.large_batches([first[:2] + second[:2], first[2:] + second[2:]], 1.0)
    assert weights == pytest.approx(expected, abs=1e-11)
    assert norm == pytest.approx(norms[-1])
    assert [row["norm"] for row in gradgate.read_log(tmp_path / "run.jsonl")] == pytest.approx(
        norms, rel=1e-3
    )
