"""A Gate on what Fabric's set-up returns, in one process and in two."""

import math
from importlib import import_module

import lightning.fabric
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from support import ranks, toy, trainers
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from tqdm import tqdm

from gradgate.torch import Gate, optim

two = ranks.fixture(2)
pytestmark = pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)

PACKAGES = ("lightning.fabric", "lightning_fabric")
CLOSE = {"32-true": 1e-5, "16-mixed": 1e-3, "bf16-mixed": 0.01, "bf16-true": 0.01}
SIZES = [[4, 2, 5, 3, 4], [1, 6, 2, 2, 3]]


def fabric_for(precision="32-true", package=PACKAGES[0], **options):
    """On a CPU, Fabric turns "16-mixed" into bfloat16, unless it is given the plugin."""
    module = import_module(package)
    if precision == "16-mixed":
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        options["plugins"] = module.plugins.MixedPrecision(precision, "cpu", scaler)
    else:
        options["precision"] = precision
    return module.Fabric(accelerator="cpu", **options)


def toy_under(fabric, kind=torch.optim.SGD):
    model = toy.Toy()
    return fabric.setup(model, kind(model.parameters(), lr=1))


def batches_of(rank):
    return [(x, y + 3) for x, y in toy.batches(SIZES[rank], seed=rank)]


def epoch(gate, model, batches, held):
    def loss_of(batch):
        return toy.loss_of(model, batch)

    if held:
        return list(gate.train(batches, loss_of, weight=lambda batch: len(batch[0])))
    reports = []
    for batch in gate.epoch(batches):
        gate.backward(loss_of(batch), weight=len(batch[0]))
        reports.append(gate.step())
    return list(filter(None, reports))


def trained(fabric, batches, held, prepare=lambda model: None, **options):
    net = toy.network()
    optimizer, scheduler = trainers.adam(net.parameters())
    model, optimizer = fabric.setup(net, optimizer)
    prepare(model)
    gate = Gate(model, optimizer, clip=1.0, accumulate=2, scheduler=scheduler, **options)
    reports = epoch(gate, model, batches, held)
    return trainers.weights(net), reports


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("precision", CLOSE)
def test_a_window_equals_the_large_batch(precision, held, package):
    batches = batches_of(0)
    weights, reports = trained(fabric_for(precision, package), batches, held)
    expected, norms = trainers.large_batches([batches[:2], batches[2:4], batches[4:]], 1.0)
    assert weights == pytest.approx(expected, abs=CLOSE[precision])
    assert [report.norm for report in reports] == pytest.approx(norms, rel=2 * CLOSE[precision])
    assert reports[-1].loss_scale == (1024 if precision == "16-mixed" else None)
    assert list(reports[-1].tensor_norms) == ["0.weight", "0.bias", "2.weight", "2.bias"]


def _two_ranks(rank, precision, held):
    fabric, reductions = fabric_for(precision, devices=2, strategy=DDPStrategy()), []
    fabric.launch()

    def count(group, bucket):
        reductions.append(1)
        return allreduce_hook(group, bucket)

    weights, reports = trained(
        fabric, batches_of(rank), held, lambda m: m._forward_module.register_comm_hook(None, count)
    )
    return weights, [report.norm for report in reports], len(reductions)


def two_ranks_reference():
    return trainers.large_batches(
        [batches_of(0)[i : i + 2] + batches_of(1)[i : i + 2] for i in (0, 2, 4)], 1.0
    )


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_two_ranks_equal_the_large_batch_and_reduce_once_a_window(two, precision, held):
    first, second = two.run(_two_ranks, precision, held)
    expected, norms = two_ranks_reference()
    assert first == second
    assert first[0] == pytest.approx(expected, abs=CLOSE[precision])
    assert first[1:] == (pytest.approx(norms, rel=2 * CLOSE[precision]), 3)


def _sharded(rank):
    def shard(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    fabric = fabric_for(devices=2, strategy=ModelParallelStrategy(shard, 2, 1))
    fabric.launch()
    model = fabric.setup(toy.network())
    optimizer, scheduler = trainers.adam(model.parameters())
    gate = Gate(
        model, fabric.setup_optimizers(optimizer), clip=1.0, accumulate=2, scheduler=scheduler
    )
    norms = [report.norm for report in epoch(gate, model, batches_of(rank), held=True)]
    return torch.cat([p.full_tensor().flatten() for p in model.parameters()]).tolist(), norms


def test_two_ranks_under_fsdp2(two):
    weights, norms = two_ranks_reference()
    assert two.run(_sharded) == [(pytest.approx(weights, abs=1e-5), pytest.approx(norms))] * 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_an_overflow_lowers_fabrics_scale_and_changes_nothing_else(kind):
    fabric = fabric_for("16-mixed")
    model, optimizer = toy_under(fabric, kind)
    gate = Gate(model, optimizer, clip=2.0)
    reports = [gate.update([gradient], model) for gradient in (0.5, 1e37, 3.0)]
    assert [(r.reason, r.loss_scale) for r in reports] == [
        (None, 1024),
        ("nonfinite", 1024),
        (None, 512),
    ]
    assert model.w.item() == pytest.approx(-2.5)
    assert fabric.strategy.precision.scaler.get_scale() == 512


def test_a_batch_is_dropped_for_a_nan_that_is_born_in_the_backward_pass():
    model, optimizer = toy_under(fabric_for("16-mixed"))
    gate = Gate(model, optimizer, on_nonfinite="drop")
    report = gate.update([1.0, 0.0, 3.0], lambda x: model(x) if x else model(1.0).abs().sqrt())
    assert (report.dropped, model.w.item()) == ((1,), -2)


def test_a_bad_step_is_explained_and_a_good_one_measured():
    model, optimizer = toy_under(fabric_for("16-mixed"))
    gate = Gate(model, optimizer, explain=True, health=1)
    report = gate.update([1.0], lambda x: model(x).abs().sqrt())
    assert (report.explanation.cause, report.explanation.operator) == ("backward", "sqrt")
    assert gate.update([1.0, 3.0], model).batch_norms == pytest.approx((1, 3))


def test_two_gates_share_fabrics_scaler_and_each_others_modules():
    fabric = fabric_for("16-mixed")
    (first, one), (second, other) = toy_under(fabric), toy_under(fabric)
    gates = Gate(first, one, accumulate=2), Gate(second, other)
    for gradient in (1e37, 4.0):  # the scale falls in the middle of the first gate's window
        gates[0].backward(first(3.0) + second(1.0), inputs=[first.w])
        gates[0].step()
        gates[1].backward(second(gradient))
        gates[1].step()
    assert (first.w.item(), second.w.item(), gates[1].report.loss_scale) == (-3, -4, 512)


def test_the_optimizer_may_be_left_unwrapped():
    fabric = fabric_for("16-mixed")
    model = fabric.setup(toy.Toy())
    report = Gate(model, torch.optim.SGD(model.parameters(), lr=1)).update([3.0], model)
    assert (model.w.item(), report.loss_scale) == (-3, 1024)


def test_fabrics_callback_sees_the_gradients_that_were_used():
    class Watch:
        def on_after_optimizer_step(self, strategy, optimizer):
            seen.append(model.w.grad.item())

    seen = []
    model, optimizer = toy_under(fabric_for("16-mixed", callbacks=Watch()), optim.SGD)
    gate = Gate(model, optimizer, clip=1.0)
    for gradient in (math.nan, 5.0):
        gate.update([gradient], model)
    assert seen == [pytest.approx(1)]


def test_outside_the_gate_fabric_still_guards_the_backward_pass():
    model, optimizer = toy_under(fabric_for("bf16-mixed"))
    Gate(model, optimizer).update([1.0], model)
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        model(1.0).backward()


def test_what_is_left_of_fabrics_own_loop_is_refused():
    fabric = fabric_for("16-mixed")
    model, optimizer = toy_under(fabric)
    with pytest.raises(ValueError, match="Leave scaler= out"):
        Gate(model, optimizer, scaler=torch.amp.GradScaler("cpu"))
    gate = Gate(model, optimizer, scaler=fabric.strategy.precision.scaler)
    gate.backward(model(5.0))
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    with pytest.raises(RuntimeError, match=r"Remove fabric\.clip_gradients"):
        gate.step()
    assert model.w.item() == 0


@pytest.mark.parametrize("base", [Precision, MixedPrecision])
@pytest.mark.parametrize("hook", ["pre_backward", "backward", "post_backward"])
def test_a_plugins_own_backward_hook_is_refused_by_name(base, hook):
    arguments = ("bf16-mixed", "cpu") if base is MixedPrecision else ()
    plugin = type("Mine", (base,), {hook: lambda *_: None})(*arguments)
    with pytest.raises(ValueError, match=rf"Mine\.{hook} would never be called"):
        Gate(*toy_under(Fabric(accelerator="cpu", plugins=plugin)))


def test_a_strategys_own_backward_is_refused_by_name():
    strategy = type("Mine", (SingleDeviceStrategy,), {"backward": lambda *_: None})()
    with pytest.raises(ValueError, match=r"Mine\.backward would never be called"):
        Gate(*toy_under(fabric_for(strategy=strategy)))


def test_a_missing_private_name_is_an_error_at_set_up(monkeypatch):
    model, optimizer = toy_under(fabric_for())
    monkeypatch.delattr(lightning.fabric.wrappers, "_in_fabric_backward")
    with pytest.raises(RuntimeError, match="_in_fabric_backward, which Lightning 2"):
        Gate(model, optimizer)


def _rows_seen(rank, folder, held, bar):
    """The rows of three epochs, and those of new runs from the end of one and from its middle."""

    def run(resume=None):
        fabric = fabric_for(devices=2, strategy=DDPStrategy())
        fabric.launch()
        model, optimizer = toy_under(fabric)
        loader = fabric.setup_dataloaders(DataLoader(torch.arange(12.0), shuffle=True))
        gate, seen = Gate(model, optimizer), []
        state = {"model": model, "optimizer": optimizer, "gate": gate}
        if resume:
            fabric.load(folder / resume, state)

        def loss_of(row):
            seen.append(row.item())
            return model(row)

        def updates(batches):
            if held:
                yield from gate.train(batches, loss_of, resume="skip")
                return
            for row in gate.epoch(batches, resume="skip"):
                gate.backward(loss_of(row))
                yield gate.step()

        while gate.epochs < 3:
            for _ in updates(tqdm(loader, disable=True) if bar else loader):
                if gate.updates == 8 and not resume:
                    fabric.save(folder / "middle", state)
            if gate.epochs == 2 and not resume:
                fabric.save(folder / "end", state)
        return seen, model.w.item()

    return run(), run("middle"), run("end")


@pytest.mark.parametrize(("held", "bar"), [(False, False), (True, True)])
def test_a_resumed_run_gets_the_order_of_fabrics_loader_back(two, tmp_path, held, bar):
    for (whole, weight), middle, end in two.run(_rows_seen, tmp_path, held, bar):
        assert len({tuple(whole[i : i + 6]) for i in (0, 6, 12)}) == 3
        assert (middle, end) == ((whole[8:], weight), (whole[12:], weight))
