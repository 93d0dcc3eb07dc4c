"""GateCallback under Lightning's DDP and FSDP strategies, in two real processes."""

import math
from importlib import import_module
from unittest import mock

import pytest
import torch
from support import ranks, toy, trainers
from support.trainers import PACKAGES, Batches, network_module, trainer
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import gradgate
from gradgate.lightning import GateCallback, _checkpoint
from gradgate.torch._distributed import watch

pytestmark = pytest.mark.slow
two = ranks.fixture(2)

SIZES = [[4, 1, 3, 0, 2, 5, 1], [2, 6, 0, 0, 3, 1, 4]]
LIMIT = 1.0


def batches_of(rank):
    return toy.batches(SIZES[rank], torch.float64, seed=rank)


def strategy(name, package):
    strategies = import_module(package).strategies
    if name.startswith("ddp"):
        return strategies.DDPStrategy(**dict.fromkeys(name.split()[1:], True))
    if name == "fsdp2":
        return strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)

    class OnTheCPU(strategies.FSDPStrategy):
        """Lightning refuses its own class without a GPU, and gives FSDP no CPU device."""

        def _setup_model(self, model):
            return FSDP(model, device_id=self.root_device, **self.kwargs)

        # Offloading to the CPU copies nothing that is there already, so FSDP's buffers leak out.
        def lightning_module_state_dict(self):
            return self.model.state_dict()

        def optimizer_state(self, optimizer):
            config = FullOptimStateDictConfig(offload_to_cpu=False)
            with FSDP.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, None, config):
                return FSDP.optim_state_dict(self.model, optimizer)

    class InFloat64(import_module(package).plugins.FSDPPrecision):
        convert_module = convert_input = staticmethod(lambda found: found)

    options = {"auto_wrap_policy": {torch.nn.Linear}, "use_orig_params": name == "fsdp"}
    return OnTheCPU(precision_plugin=InFloat64("32-true"), **options)


def fit(rank, name, *, package=PACKAGES[0], manual=False, start=None, clip=LIMIT, **members):
    gate, reports = GateCallback(clip=clip, accumulate=3), {}
    batches = members.pop("batches", batches_of(rank))

    def on_train_batch_end(self, outputs, batch, index):
        if gate.report:
            reports[gate.report.step] = gate.report.norm
        after_batch(self, index)

    def on_train_end(self):
        with FSDP.summon_full_params(self.trainer.model):
            whole = [getattr(p, "full_tensor", p.clone)() for p in self.parameters()]
            self.final = torch.cat([p.detach().flatten() for p in whole]).tolist()

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    after_batch = members.pop("after_batch", lambda module, index: None)
    members |= trainers.manual(gate) if manual else {}
    members |= {"configure_model": configure_model} if name == "fsdp2" else {}
    members |= {"on_train_batch_end": on_train_batch_end, "on_train_end": on_train_end}
    module = network_module(torch.float64, package=package, **members)
    options = {"devices": 2, "max_epochs": 2, "strategy": strategy(name, package)}
    own = trainer(gate, package=package, use_distributed_sampler=False, **options)
    own.fit(module, Batches(batches), ckpt_path=start)
    return {"weights": module.final, "norms": list(reports.values()), "steps": own.global_step}


def _fit(rank, name, options):
    return fit(rank, name, **options)


def reference(leaving_out=()):
    spans = [span for span in [(0, 3), (3, 6), (6, 7)] if span not in leaving_out]
    windows = [batches_of(0)[a:b] + batches_of(1)[a:b] for a, b in spans]
    return trainers.large_batches(windows * 2, LIMIT)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ddp", {}),
        ("ddp", {"package": PACKAGES[1]}),
        ("ddp", {"manual": True}),
        ("ddp gradient_as_bucket_view", {}),
        ("ddp find_unused_parameters", {}),
        ("ddp static_graph", {}),
        ("fsdp", {}),
        ("fsdp", {"package": PACKAGES[1]}),
        ("fsdp flat", {}),
        ("fsdp2", {}),
        ("fsdp2", {"manual": True}),
    ],
    ids=str,
)
def test_two_ranks_equal_one_large_batch(two, name, options):
    first, second = two.run(_fit, name, options)
    weights, norms = reference()
    assert first == second
    assert min(norms) > LIMIT
    assert first["norms"] == pytest.approx(norms, rel=1e-11)
    assert first["weights"] == pytest.approx(weights, abs=1e-11)


def _manual_fsdp(rank):
    with pytest.raises(ValueError, match="inside FSDP's forward pass") as refusal:
        fit(rank, "fsdp", manual=True)
    return str(refusal.value)


def test_manual_optimization_inside_an_fsdp_wrapper_is_refused(two):
    assert all("Use automatic optimization" in message for message in two.run(_manual_fsdp))


def _reductions(rank, manual):
    at = []

    def on_fit_start(self):
        def hook(group, bucket):
            at.append(self.trainer.fit_loop.batch_idx)
            return allreduce_hook(group, bucket)

        self.trainer.model.register_comm_hook(None, hook)

    fit(rank, "ddp", manual=manual, on_fit_start=on_fit_start)
    return at


@pytest.mark.parametrize("manual", [False, True])
def test_ddp_reduces_once_a_window(two, manual):
    assert two.run(_reductions, manual) == [[2, 5, 6] * 2] * 2


def _nan_on_one_rank(rank, name):
    batches = batches_of(rank)
    if rank == 1:
        batches[4][0][0, 0] = math.nan
    result = fit(rank, name, batches=batches)
    return result["weights"], result["steps"]


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_nan_on_one_rank_is_skipped_by_both(two, name):
    first, second = two.run(_nan_on_one_rank, name)
    assert first == second
    assert first == (pytest.approx(reference(leaving_out=[(3, 6)])[0], abs=1e-11), 4)


def _resume(rank, name, folder, most_bytes):
    def save(module, index):
        if module.current_epoch == 0:
            module.trainer.save_checkpoint(folder / f"{index}.ckpt")

    usual, _checkpoint.MAX_BYTES = _checkpoint.MAX_BYTES, most_bytes
    clip = gradgate.AutoClip(30)
    try:
        runs = [fit(rank, name, clip=clip), fit(rank, name, clip=clip, after_batch=save)]
        runs += [fit(rank, name, clip=clip, start=folder / f"{i}.ckpt") for i in (2, 4)]
    finally:
        _checkpoint.MAX_BYTES = usual
    return [run["weights"] for run in runs]


@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp2"])
def test_a_resume_is_exact_between_windows_and_within_one(two, name, tmp_path):
    first, second = two.run(_resume, name, tmp_path, _checkpoint.MAX_BYTES)
    assert first == second == [first[0]] * 4


def test_a_large_model_saves_one_copy_of_its_open_sums(two, tmp_path):
    first, second = two.run(_resume, "ddp", tmp_path, 0)
    assert first == second
    unsaved, saving, _, resumed = first
    assert resumed == saving == pytest.approx(unsaved, abs=1e-12)
    windows = torch.load(tmp_path / "4.ckpt")["callbacks"]["GateCallback"]["windows"]
    assert [window["gradients"] is None for window in windows] == [False, True]


@pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
def test_another_number_of_ranks_is_refused_in_mid_epoch(two, tmp_path):
    two.run(_resume, "ddp", tmp_path, _checkpoint.MAX_BYTES)
    for index, reason in [(2, "number of ranks"), (4, "window of 2 ranks, and this run has 1")]:
        own = trainer(GateCallback(clip=gradgate.AutoClip(30), accumulate=3))
        module = network_module(torch.float64)
        with pytest.raises(ValueError, match=reason):
            own.fit(module, Batches(batches_of(0)), ckpt_path=tmp_path / f"{index}.ckpt")


def _failing_to_save(rank, folder):
    def save(module, index):
        if rank == 1:
            module.trainer.callbacks[0]._gate.save = mock.Mock(side_effect=MemoryError("no room"))
        module.trainer.save_checkpoint(folder / "open.ckpt")

    impatient = mock.patch.object(watch, "PATIENCE_SECONDS", 0.5)
    with impatient, pytest.raises((RuntimeError, MemoryError), match="no room") as caught:
        fit(rank, "ddp", after_batch=save)
    return caught.typename


def test_a_rank_that_cannot_save_its_open_window_does_not_leave_the_other_waiting(two, tmp_path):
    try:
        assert two.run(_failing_to_save, tmp_path) == ["RuntimeError", "MemoryError"]
    finally:
        two.stop()  # their group is broken
