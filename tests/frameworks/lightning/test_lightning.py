"""GateCallback in a real Trainer, in one process."""

import csv
import json
import math
import pickle
from importlib import import_module

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import programs, toy, trainers
from support.trainers import PACKAGES, Batches, network_module, toy_module, trainer

import gradgate
from gradgate.lightning import GateCallback
from gradgate.torch import optim

pytestmark = pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
both_packages = pytest.mark.parametrize("package", PACKAGES)
NAN = math.nan


def fit(module, batches, *callbacks, **options):
    own = trainer(*callbacks, **options)
    own.fit(module, Batches(batches) if isinstance(batches, list) else batches)
    return own


def fp16(package=PACKAGES[0], scale=1024.0):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return import_module(package).plugins.MixedPrecision("16-mixed", "cpu", scaler)


def weighted(*pairs):
    return [{"gradient": gradient, "weight": weight} for gradient, weight in pairs]


@both_packages
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_the_norm_is_the_limit_when_the_optimizer_steps(package, precision, fused):
    norms = []

    def measure(optimizer, *_):
        grads = [p.grad.double().flatten() for p in optimizer.param_groups[0]["params"]]
        norms.append(torch.cat(grads).norm().item())

    module = network_module(
        package=package,
        fused=fused,
        on_train_start=lambda self: self.trainer.optimizers[0].register_step_pre_hook(measure),
    )
    gate = GateCallback(clip=1.0, accumulate=2)
    options = {"plugins": fp16(package)} if precision == "16-mixed" else {"precision": precision}
    batches = [(x, y + 3) for x, y in toy.batches([4, 2, 5, 3, 4])]
    fit(module, batches, gate, package=package, **options)
    assert norms == pytest.approx([1] * 3, rel=2**-8 if precision == "bf16-true" else 1e-6)
    reference, raw = trainers.large_batches([batches[:2], batches[2:4], batches[4:]], 1.0)
    assert gate.report.norm == pytest.approx(raw[-1], rel=0.02)
    assert gate.report.loss_scale == (1024 if precision == "16-mixed" else None)
    close = {"32-true": 1e-5, "16-mixed": 1e-3}.get(precision, 0.01)
    assert trainers.weights(module) == pytest.approx(reference, abs=close)


@settings(max_examples=15)
@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=9), length=st.integers(1, 4))
def test_accumulation_equals_the_large_batch(sizes, length):
    batches, module = toy.batches(sizes, torch.float64), network_module(torch.float64)
    fit(module, batches, GateCallback(clip=2.0, accumulate=length), max_epochs=2)
    windows = [batches[i : i + length] for i in range(0, len(batches), length)]
    reference, _ = trainers.large_batches(windows * 2, 2.0)
    assert trainers.weights(module) == pytest.approx(reference, abs=1e-11)


def test_a_loss_that_hides_its_count_counts_by_the_batchs_rows():
    def training_step(self, batch):
        return toy.loss_of(self.net, batch).sqrt().square()

    batches = toy.batches([32, 2, 7], torch.float64)
    module = network_module(torch.float64, training_step=training_step)
    fit(module, batches, gate := GateCallback(clip=2.0, accumulate=3), max_epochs=2)
    reference, _ = trainers.large_batches([batches] * 2, 2.0)
    assert trainers.weights(module) == pytest.approx(reference, abs=1e-11)
    assert gate.report.weight == 41


@both_packages
@pytest.mark.parametrize("sized", [True, False])
def test_a_short_last_window_has_its_full_weight(package, sized):
    module, batches = toy_module(package=package), [1.0, 1.0, 1.0, 1.0, 3.0]
    own = fit(
        module, batches if sized else iter(batches), GateCallback(accumulate=4), package=package
    )
    assert module.used == [[1], [3]]
    assert own.global_step == module.scheduler.last_epoch == 2


@pytest.mark.parametrize(
    ("accumulate", "lengths"),
    [
        (3, [3, 3, 3, 1] * 2),
        ({1: 4}, [1] * 10 + [4, 4, 2]),
        (gradgate.Schedule({1: 5, 2: 10}, start=1), [5, 5, 10]),
        (gradgate.Schedule({2: 4}, unit="update"), [1, 1, 4, 4, 4, 4, 2]),
    ],
)
@pytest.mark.parametrize("max_steps", [-1, 2, 1000])
def test_schedules_and_the_number_of_updates(accumulate, lengths, max_steps):
    gate, seen, estimates = GateCallback(accumulate=accumulate), {}, []

    def config(optimizer):
        estimates.append(module.trainer.estimated_stepping_batches)
        return {}

    def on_train_batch_end(self, *_):
        if gate.report:
            seen[gate.report.step] = gate.report.weight

    module = toy_module(config=config, on_train_batch_end=on_train_batch_end)
    own = fit(module, [1.0] * 10, gate, max_epochs=2, max_steps=max_steps)
    assert list(seen.values()) == (lengths[:2] if max_steps == 2 else lengths)
    assert estimates == [own.global_step] == [module.scheduler.last_epoch] == [len(seen)]


def test_the_estimate_for_an_endless_loader_is_max_steps():
    estimates = []
    module = toy_module(
        on_fit_start=lambda self: estimates.append(self.trainer.estimated_stepping_batches)
    )
    fit(module, iter(lambda: 1.0, None), GateCallback(accumulate=3), max_steps=4)
    assert estimates == [len(module.used)] == [4]


def test_weights():
    module, gate = toy_module(), GateCallback(accumulate=2)
    batches = weighted((4.0, 1), (0.0, torch.tensor(3)), (NAN, 0), (3.0, 2), (NAN, 0), (NAN, 0))
    assert fit(module, batches, gate).global_step == 2
    assert module.used == [[1], [3]]
    assert gate.report.reason == "empty"


def test_a_wider_sum():
    module = toy_module()
    gate = GateCallback(accumulate=300, accumulate_dtype=torch.float32)
    fit(module, [1.0] * 300, gate, precision="bf16-true")
    assert module.used == [[pytest.approx(1, rel=2**-7)]]


@both_packages
@pytest.mark.parametrize("scaled", [False, True])
def test_a_skip_holds_the_weights_the_scheduler_and_global_step(package, scaled):
    skipped = []
    module = toy_module(package=package, optimizer=lambda p: torch.optim.Adam(p, fused=True))
    options = {"plugins": fp16(package)} if scaled else {}
    gate = GateCallback(on_skip=skipped.append)
    own = fit(module, [NAN, 1.0, 1.0, 1.0], gate, package=package, max_steps=2, **options)
    assert module.used == [[1], [1]]
    assert own.global_step == module.scheduler.last_epoch == 2
    assert own.optimizers[0].state[module.toy.w]["step"] == 2
    assert [report.nonfinite for report in skipped] == [("toy.w",)]
    if scaled:
        assert own.precision_plugin.scaler.get_scale() == 1024  # the loss was NaN


def test_frequency_counts_updates():
    module = toy_module(config=lambda _: {"frequency": 2})
    fit(module, [NAN] + [1.0] * 14, GateCallback(accumulate={0: 3}))
    assert (len(module.used), module.scheduler.last_epoch) == (4, 2)


def test_an_epoch_scheduler_steps_after_the_short_window_and_after_a_skip():
    def config(optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"scheduler": scheduler, "interval": "epoch"}

    for last, moved in [(1.0, 3), (NAN, 1.5)]:
        module = toy_module(config=config)
        fit(module, [1.0, 1.0, last], GateCallback(accumulate=2), max_epochs=2)
        assert module.toy.w.item() == -moved


@pytest.mark.parametrize(("interval", "steps"), [("step", 4), ("epoch", 2)])
def test_reduce_on_plateau(interval, steps):
    def config(optimizer):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"scheduler": scheduler, "interval": interval, "monitor": "gate/norm"}

    batches = [1.0, 1.0, NAN, 1.0, 1.0]
    own = fit(toy_module(config=config), batches, GateCallback(accumulate=2), max_epochs=2)
    assert own.lr_scheduler_configs[0].scheduler.last_epoch == steps
    assert own.optimizers[0].param_groups[0]["lr"] == 0.5 ** (steps - 1)


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
@pytest.mark.parametrize("nothing", ["training_step returns None", None])
def test_a_batch_with_no_loss_is_passed_over(nothing):
    module = toy_module()
    batches = [1.0, nothing, 3.0, nothing, 5.0, nothing]
    own = fit(module, batches, GateCallback(accumulate=2), plugins=fp16())
    assert module.used == [[2], [5]]
    assert own.global_step == module.scheduler.last_epoch == 2


class Unsized:
    def __iter__(self):
        return iter([1.0, 3.0, 5.0])


class Overstated(Unsized):
    def __len__(self):
        return 4


def from_the_iterator(self, dataloader_iter):
    return self.toy(next(dataloader_iter)[0])


@pytest.mark.filterwarnings("ignore:.*dataloader_iter.*")
@pytest.mark.parametrize(
    ("loader", "members"),
    [
        (Overstated(), {}),
        ([1.0, 3.0, 5.0, 7.0], {"on_train_batch_start": lambda s, b, i: -1 if i == 3 else None}),
        ([1.0, 3.0, 5.0], {"training_step": from_the_iterator}),
        (Unsized(), {"training_step": from_the_iterator}),
    ],
)
def test_an_epoch_that_ends_unannounced_closes_its_window(loader, members):
    module = toy_module(**members)
    own = fit(module, loader, GateCallback(accumulate=2), max_epochs=2)
    assert module.used == [[2], [5]] * 2
    assert own.global_step == module.scheduler.last_epoch == 4


def test_validation_in_mid_window_keeps_the_gradients():
    module = toy_module(validation_step=lambda self, batch: None)
    trainer(GateCallback(accumulate=3), val_check_interval=1).fit(
        module, Batches([1.0, 2.0, 6.0]), Batches([0.0])
    )
    assert module.used == [[3]]


@both_packages
def test_the_hooks_come_in_lightnings_own_order(package):
    hooks = ["on_before_zero_grad", "on_before_backward", "on_after_backward"]
    hooks += ["on_before_optimizer_step", "on_train_batch_end", "lr_scheduler_step"]

    def calls(*callbacks, **options):
        seen = []
        members = {
            hook: lambda self, *_, hook=hook: seen.append((hook, self.global_step))
            for hook in hooks
        }
        module = toy_module(package=package, **members)
        fit(module, [1.0] * 5, *callbacks, package=package, max_epochs=2, **options)
        return seen

    assert calls(GateCallback(accumulate=2)) == calls(accumulate_grad_batches=2)


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
@pytest.mark.parametrize("watched", [False, True])
def test_on_before_optimizer_step_sees_the_gradients_that_are_used(kind, watched):
    seen = []
    hook = {"on_before_optimizer_step": lambda self, _: seen.append(self.toy.w.grad.tolist())}
    module = toy_module(2, optimizer=lambda p: kind(p, lr=1), **(hook if watched else {}))
    batches = [torch.tensor([NAN, 0.0]), torch.tensor([3.0, 4.0])]
    fit(module, batches, GateCallback(clip=1.0), plugins=fp16())
    assert seen == [pytest.approx([0.6, 0.8])] * watched
    assert module.toy.w.tolist() == pytest.approx([-0.6, -0.8])


def test_a_modules_own_optimizer_step_is_called_for_each_update():
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 10.0**self.global_step
        optimizer.step(closure=optimizer_closure)

    module = toy_module(optimizer_step=optimizer_step)
    fit(module, [1.0, NAN, 2.0], GateCallback(), plugins=fp16())
    assert module.toy.w.item() == -21


def test_optimizers_that_are_made_anew_are_followed():
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)
        self.trainer.optimizers[0].param_groups[0]["lr"] = 10.0**self.current_epoch

    module, gate = toy_module(on_train_epoch_start=on_train_epoch_start), GateCallback(accumulate=2)
    fit(module, [1.0, 3.0], gate, max_epochs=2)
    assert (module.toy.w.item(), gate.report.step) == (-22, 1)


def test_stochastic_weight_averaging_gives_what_it_gives_with_no_gate():
    def run(*callbacks, **options):
        module = network_module(
            torch.float64,
            training_step=lambda self, batch: toy.loss_of(self.net, batch),
            configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), lr=0.1),
            # Or Lightning alone would step on old gradients, in the pass that is for batch norm.
            on_train_epoch_start=lambda self: self.zero_grad(),
        )
        module.net.append(torch.nn.BatchNorm1d(3).double())
        swa = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)
        fit(module, toy.batches([4] * 4, torch.float64), swa, *callbacks, max_epochs=3, **options)
        return trainers.weights(module) + module.net[3].running_mean.tolist()

    assert run(GateCallback(accumulate=2)) == pytest.approx(run(accumulate_grad_batches=2))


@both_packages
def test_reports_reach_the_loggers_and_the_log(package, tmp_path):
    logger = import_module(package).loggers.CSVLogger(tmp_path)
    gate = GateCallback(clip=1.0, accumulate=2, log=tmp_path / "run.jsonl")
    batches = [4.0, 6.0, NAN, 1.0, 0.5]
    own = fit(
        toy_module(package=package),
        batches,
        gate,
        package=package,
        logger=logger,
        log_every_n_steps=1,
    )
    with open(f"{logger.log_dir}/metrics.csv") as file:
        keys = ["step", "gate/norm", "gate/norm_after", "gate/skipped", "gate/skips"]
        rows = [[float(row[key]) for key in keys] for row in csv.DictReader(file)]
    expected = [[0, 5, 1, 0, 0], [1, NAN, NAN, 1, 1], [1, 0.5, 0.5, 0, 1]]
    assert rows == [pytest.approx(row, nan_ok=True) for row in expected]
    assert own.callback_metrics["gate/norm"] == 0.5
    records = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()[1:]]
    assert [record["step"] for record in records] == [0, 1, 2]


def test_model_checkpoint_counts_updates(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(toy_module(), [1.0] * 4 + [NAN] + [1.0] * 5, GateCallback(accumulate=2), saver)
    saved = {path.stem: torch.load(path) for path in tmp_path.iterdir()}
    moved = {name: state["state_dict"]["toy.w"].item() for name, state in saved.items()}
    assert moved == {"step=2": -2, "step=4": -4}
    assert not any(state["callbacks"]["GateCallback"]["windows"] for state in saved.values())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_manual_optimization_gives_what_automatic_does(precision):
    batches = toy.batches([4, 2, 5, 3, 4, 1, 2])
    batches[2][0][0, 0] = NAN
    results = []
    for is_manual in (False, True):
        gate = GateCallback(clip=1.0, accumulate=2)
        module = network_module(validates=True, **(trainers.manual(gate) if is_manual else {}))
        options = {"plugins": fp16()} if precision == "16-mixed" else {"precision": precision}
        own = trainer(gate, max_epochs=2, val_check_interval=1, **options)
        own.fit(module, Batches(batches), Batches(batches[:1]))
        results.append((trainers.weights(module), own.global_step, gate.report.as_dict()))
    assert results[0] == results[1]
    assert results[0][1] == 6


def test_manual_optimization_clips_several_optimizers_under_one_norm():
    gate = GateCallback(clip=1.0)

    def training_step(self, batch):
        gate.backward(self.toy(3.0) + self.other(4.0))
        gate.step()

    module = toy_module(
        automatic_optimization=False,
        training_step=training_step,
        configure_optimizers=lambda self: [torch.optim.SGD([p], lr=1) for p in self.parameters()],
    )
    module.other = toy.Toy()
    assert fit(module, [0.0], gate).global_step == 2
    assert trainers.weights(module) == pytest.approx([-0.6, -0.8])


def test_manual_optimization_cannot_step_past_the_gate():
    def training_step(self, batch):
        self.manual_backward(self.toy(batch))
        self.optimizers().step()

    module = toy_module(automatic_optimization=False, training_step=training_step)
    with pytest.raises(RuntimeError, match=r"callback's backward\(loss\) and step\(\)"):
        fit(module, [5.0], GateCallback(clip=1.0))
    assert module.toy.w.item() == 0
    with pytest.raises(RuntimeError, match="automatic_optimization = False"):
        GateCallback().step()


def accumulate_later(self):
    self.trainer.accumulate_grad_batches = 3


@both_packages
@pytest.mark.parametrize(
    ("options", "members", "message"),
    [
        ({"gradient_clip_val": 0.5}, {}, r"gradient_clip_val=0.5.*GateCallback\(clip=\)"),
        ({"accumulate_grad_batches": 2}, {}, r"GateCallback\(accumulate=2\)"),
        ({}, {"on_train_epoch_start": accumulate_later}, r"GateCallback\(accumulate=3\)"),
        ({}, {"configure_gradient_clipping": lambda *_, **__: None}, "clip a second time"),
        ({}, {"backward": lambda *_: None}, "Module.backward would never be called"),
    ],
)
def test_the_trainers_own_clipping_and_accumulation_are_refused(package, options, members, message):
    module = toy_module(package=package, **members)
    with pytest.raises(ValueError, match=message):
        fit(module, [1.0], GateCallback(clip=1.0), package=package, **options)
    assert module.toy.w.grad is None


def test_other_refusals():
    with pytest.raises(ValueError, match="GradientAccumulationScheduler"):
        fit(toy_module(), [1.0], GateCallback(), pl.callbacks.GradientAccumulationScheduler({1: 2}))
    with pytest.raises(TypeError, match=r"LBFGS\.step"):
        fit(toy_module(optimizer=torch.optim.LBFGS), [1.0], GateCallback())
    with pytest.raises(ValueError, match="accumulate must be 1 or more"):
        GateCallback(accumulate=0)
    with pytest.raises((TypeError, ValueError), match="clip"):
        GateCallback(clip=0)


def test_a_strategy_with_an_engine_of_its_own_is_refused():
    """DeepSpeed's needs a GPU, so a strategy that runs here borrows what sets it apart."""

    class Engine(pl.strategies.SingleDeviceStrategy):
        handles_gradient_accumulation = (
            pl.strategies.DeepSpeedStrategy.handles_gradient_accumulation
        )

    with pytest.raises(ValueError, match=r"With DeepSpeed, remove the callback.*gradient_clip_val"):
        fit(toy_module(), [1.0], GateCallback(), strategy=Engine())


@both_packages
@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_is_put_back(package, fails):
    gate = GateCallback(accumulate=2, on_nonfinite="raise")
    own, module = trainer(gate, package=package, plugins=fp16(package)), toy_module(package=package)
    epoch, scaler = own.fit_loop.epoch_loop, own.precision_plugin.scaler
    if fails:
        with pytest.raises(gradgate.NonFiniteGradientError, match=r"toy\.w"):
            own.fit(module, Batches([1.0, 1.0, NAN]))
        assert module.toy.w.grad.isnan().all()
    else:
        own.fit(module, Batches([1.0, 1.0]))
    assert type(own) is import_module(package).Trainer
    assert own.precision_plugin.scaler is scaler
    for loop in (epoch, epoch.automatic_optimization):
        assert not [name for name in vars(loop) if callable(getattr(type(loop), name, None))]


def test_a_second_fit_goes_on_and_a_new_trainer_starts_afresh():
    gate = pickle.loads(pickle.dumps(GateCallback(clip=gradgate.AutoClip(50))))
    module = toy_module()
    own = fit(module, [1.0, 1.0], gate)
    own.fit_loop.max_epochs = 2
    own.fit(module, Batches([1.0, 1.0]))
    assert gate.report.step == 3
    fit(toy_module(), [9.0], gate)
    assert (gate.report.step, gate.report.clipped) == (0, False)


HIDING = """
import sys
class Hidden:
    def find_spec(self, name, *_):
        if name in {hidden}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Hidden())
try:
    from gradgate.lightning import GateCallback
    print(*{{base.__module__.split(".")[0] for base in GateCallback.__mro__}})
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "word"),
    [
        (["lightning"], "pytorch_lightning"),
        (["pytorch_lightning"], "lightning"),
        (["lightning", "pytorch_lightning"], "[lightning]"),
    ],
)
def test_either_package_is_enough(hidden, word):
    assert word in programs.run_python(HIDING.format(hidden=hidden)).split()


def test_without_a_weight_a_batch_counts_by_its_loss():
    batches = toy.batches([32, 5, 17, 1], torch.float64)
    module = network_module(torch.float64, training_step=lambda s, b: toy.loss_of(s.net, b))
    fit(module, batches, GateCallback(clip=2.0, accumulate=4))
    reference, _ = trainers.large_batches([batches], 2.0)
    assert trainers.weights(module) == pytest.approx(reference, abs=1e-11)


@pytest.mark.parametrize(("on_nonfinite", "kept"), [("skip", 2), ("drop", 3)])
def test_a_bad_batch_leaves_no_trace_in_batch_norm(on_nonfinite, kept):
    module = toy_module(training_step=lambda s, x: (s.norm(x) * x.pow(3)).mean())
    module.norm, expected = torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1)
    module.configure_optimizers = lambda: torch.optim.SGD(module.norm.parameters(), lr=0)
    module.toy.requires_grad_(False)
    batches = [torch.tensor([[value], [3.0]]) for value in (1, 2, 4, 1e15)]
    fit(module, batches, GateCallback(accumulate=2, on_nonfinite=on_nonfinite))
    list(map(expected, batches[:kept]))
    torch.testing.assert_close(module.norm.state_dict(), expected.state_dict(), rtol=0, atol=0)
