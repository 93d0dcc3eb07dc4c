"""Optimizers that take turns under manual optimization, each with a Gate, as the docs have it."""

import math
from importlib import import_module

import pytest
import torch
from support import ranks, trainers
from support.trainers import PACKAGES, Batches, trainer

import gradgate
from gradgate.lightning import GateCallback
from gradgate.torch import Gate

pytestmark = pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
two = ranks.fixture(2)

LIMIT, SIZES = 0.5, [[4, 2, 5, 3, 1], [1, 6, 2, 2, 3]]


def players():
    torch.manual_seed(0)
    critic = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    return critic, torch.nn.Linear(2, 4)


def optimizers_of(*nets):
    return [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9) for net in nets]


def critic_loss(critic, generator, batch):
    real, noise = batch
    return (critic(generator(noise).detach()).square() + (critic(real) - 1).square()).mean()


def generator_loss(critic, generator, batch):
    return (critic(generator(batch[1])) - 1).square().mean()


def batches_of(rank):
    random = torch.Generator().manual_seed(rank)
    return [[torch.randn(n, d, generator=random) for d in (4, 2)] for n in SIZES[rank]]


def gan(package=PACKAGES[0], folder=None, toggles=False, **members):
    class GAN(import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.saved = False, []
            self.critic, self.generator = players()

        def configure_optimizers(self):
            return optimizers_of(self.critic, self.generator)

        def on_train_start(self):
            self.gates = [
                Gate(net, optimizer, clip=LIMIT, accumulate=2, log=folder and folder / name)
                for (name, net), optimizer in zip(
                    self.named_children(), self.optimizers(), strict=True
                )
            ]
            for gate, state in zip(self.gates, self.saved, strict=False):
                gate.load_state_dict(state)

        def training_step(self, batch):
            turns = zip(self.gates, self.optimizers(), (critic_loss, generator_loss), strict=True)
            for gate, optimizer, loss_of in turns:
                own = {} if toggles else {"inputs": optimizer.param_groups[0]["params"]}
                if toggles:
                    self.toggle_optimizer(optimizer)
                loss = loss_of(self.critic, self.generator, batch)
                gate.backward(loss, weight=len(batch[0]), **own)
                if toggles:
                    self.untoggle_optimizer(optimizer)
            for gate in self.gates:
                gate.flush() if self.trainer.is_last_batch else gate.step()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["gates"] = [gate.state_dict() for gate in self.gates]

        def on_load_checkpoint(self, checkpoint):
            self.saved = checkpoint["gates"]

        def on_train_end(self):
            for gate in self.gates:
                gate.close()

    return type("Module", (GAN,), members)()


def reference(ranks=1, skipped=()):
    """In float64, with one large batch for each window. `skipped` are windows of the critic's."""
    nets = [net.double() for net in players()]
    optimizers = optimizers_of(*nets)
    for start in (0, 2, 4):
        window = [batch for rank in range(ranks) for batch in batches_of(rank)[start : start + 2]]
        batch = [torch.cat(parts).double() for parts in zip(*window, strict=True)]
        for net, loss_of in zip(nets, (critic_loss, generator_loss), strict=True):
            net.zero_grad()
            loss_of(*nets, batch).backward(inputs=list(net.parameters()))
            assert torch.nn.utils.clip_grad_norm_(net.parameters(), LIMIT) > LIMIT / 2
        for optimizer in optimizers[start // 2 in skipped :]:
            optimizer.step()
    return trainers.weights(torch.nn.ModuleList(nets))


def precision_options(precision, package=PACKAGES[0]):
    if precision != "16-mixed":
        return {"precision": precision}
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    return {"plugins": import_module(package).plugins.MixedPrecision(precision, "cpu", scaler)}


CLOSE = {"32-true": 1e-6, "16-mixed": 5e-4, "bf16-mixed": 5e-3}


@pytest.mark.parametrize(("package", "toggles"), [(PACKAGES[0], False), (PACKAGES[1], True)])
@pytest.mark.parametrize("precision", CLOSE)
def test_each_player_gets_its_large_batch_and_its_log(tmp_path, precision, package, toggles):
    module = gan(package, tmp_path, toggles)
    own = trainer(package=package, **precision_options(precision, package))
    own.fit(module, Batches(batches_of(0)))
    assert trainers.weights(module) == pytest.approx(reference(), abs=CLOSE[precision])
    assert own.global_step == 6
    for name in ("critic", "generator"):
        assert [row["weight"] for row in gradgate.read_log(tmp_path / name)] == [6, 8, 1]


def test_an_overflow_skips_one_player_and_lowers_the_shared_scale():
    module, own = gan(), trainer(**precision_options("16-mixed"))
    module.critic[0].bias.register_hook(
        lambda grad: grad * (math.inf if own.fit_loop.batch_idx == 2 else 1)
    )
    own.fit(module, Batches(batches_of(0)))
    assert trainers.weights(module) == pytest.approx(reference(skipped=[1]), abs=5e-4)
    assert (own.global_step, own.precision_plugin.scaler.get_scale()) == (5, 512)


def test_the_modules_hooks_are_called():
    seen, hooks = [], ["on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    module = gan(**{hook: lambda *_, hook=hook: seen.append(hook) for hook in hooks})
    trainer().fit(module, Batches(batches_of(0)[:1]))
    assert seen == hooks[:2] * 2 + hooks[2:] * 2


def test_a_checkpoint_in_mid_window_resumes_exactly(tmp_path):
    def on_train_batch_end(self, outputs, batch, index):
        if index == 2:
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")

    whole, resumed = gan(on_train_batch_end=on_train_batch_end), gan()
    for module, start in ((whole, None), (resumed, tmp_path / "last.ckpt")):
        own = trainer(**precision_options("16-mixed"))
        own.fit(module, Batches(batches_of(0)), ckpt_path=start)
    assert trainers.weights(resumed) == trainers.weights(whole)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_a_resume_that_would_lose_the_epochs_last_batches_is_refused(tmp_path):
    def on_train_batch_end(self, outputs, batch, index):
        self.trainer.save_checkpoint(tmp_path / f"{self.current_epoch}-{index}.ckpt")

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint(tmp_path / f"{self.current_epoch}.ckpt")

    def fit(start=None, **hooks):
        loader = torch.utils.data.DataLoader(batches_of(0), None)
        trainer(max_epochs=2).fit(module := gan(**hooks), loader, ckpt_path=start)
        return trainers.weights(module)

    whole = fit(on_train_batch_end=on_train_batch_end, on_train_epoch_end=on_train_epoch_end)
    with pytest.raises(ValueError, match=r"2 batches into an epoch.*StatefulDataLoader"):
        fit(tmp_path / "0-1.ckpt")
    assert fit(tmp_path / "0.ckpt") == whole
    assert fit(tmp_path / f"0-{len(batches_of(0)) - 1}.ckpt") == whole


def _under_ddp(rank, precision):
    module, options = gan(), {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    trainer(**options, **precision_options(precision)).fit(module, Batches(batches_of(rank)))
    return trainers.weights(module)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_two_ranks_equal_the_large_batch(two, precision):
    first, second = two.run(_under_ddp, precision)
    assert first == second == pytest.approx(reference(ranks=2), abs=CLOSE[precision])


def test_a_gate_under_automatic_optimization_names_the_switch():
    def on_train_start(self):
        self.gate = Gate(self.toy, self.optimizers(), accumulate=2)

    def training_step(self, batch):
        self.gate.backward(self.toy(batch))
        self.gate.step()

    module = trainers.toy_module(on_train_start=on_train_start, training_step=training_step)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=1)
    with pytest.warns(UserWarning, match="automatic_optimization|`None`|changed") as caught:
        trainer().fit(module, Batches([1.0, 3.0]))
    assert sum("automatic_optimization = False" in str(w.message) for w in caught) == 1


def test_the_callback_beside_the_gates_is_to_be_removed():
    with pytest.raises(RuntimeError, match="a Gate of its own, remove the callback"):
        trainer(GateCallback()).fit(gan(), torch.utils.data.DataLoader(batches_of(0), None))
