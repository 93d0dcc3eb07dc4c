"""A long window of bfloat16 gradients stays within 1% of float64."""

import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from support import ranks
from support.hf_trainers import Rig, alone, sgd, shard  # noqa: F401
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import TrainerCallback

from gradgate.transformers import GateCallback

two = ranks.fixture(2)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1, bias=False, dtype=torch.bfloat16)
        torch.nn.init.zeros_(self.layer.weight)

    def forward(self, x):
        return {"loss": (self.layer(x).float() - 1).square().mean()}


def error_of(folder, window, *callbacks, replicas=1, gain=1, prepare=lambda rig: rig, part=None):
    """With zero weights the true gradient is -2 times the mean row."""
    rows = torch.rand(window * replicas, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": window}
    options |= {"data": [{"x": row} for row in rows], "ddp_find_unused_parameters": False}
    seen = []

    class Reading(TrainerCallback):
        def on_pre_optimizer_step(self, *_, optimizer, **__):
            grad = optimizer.param_groups[0]["params"][0].grad
            seen.append(grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone())

    prepare(Rig(folder, *callbacks, Reading(), model=Regression(), **options)).run()
    true = -2 * gain * rows.double().mean(0)
    true = true if part is None else true.chunk(replicas)[part]
    return ((seen[0].double() - true).norm() / true.norm()).item()


@pytest.mark.parametrize("window", [16, 17, 64, 256, 1024])
def test_any_window_is_within_one_percent(tmp_path, window):
    assert error_of(tmp_path, window, GateCallback()) < 0.01


def _on_a_rank(rank, folder, sharded):
    # On a CPU, FSDP2 in PyTorch 2.7 adds up the ranks' gradients where it should average them.
    gain = 2 if torch.__version__ < "2.8" else 1
    options = {"prepare": shard, "gain": gain} if sharded else {}
    return error_of(folder, 256, GateCallback(), replicas=2, **options)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_and_so_on_two_ranks(two, tmp_path, sharded):
    assert max(two.run(_on_a_rank, tmp_path, sharded)) < 0.01


def _under_fsdp1(rank, folder, own_parameters):
    def wrap(rig):
        options = {"device_id": torch.device("cpu"), "use_orig_params": own_parameters}
        rig.model_wrapped = rig.model = model = FullyShardedDataParallel(rig.model, **options)
        rig.args.remove_unused_columns = False
        rig.optimizer, rig.is_fsdp_enabled = sgd(model), True
        rig.accelerator.prepare_model = lambda *_, **__: model  # which shards only on a GPU
        rig.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin()
        return rig

    return error_of(folder, 256, GateCallback(), replicas=2, prepare=wrap, part=rank)


@pytest.mark.parametrize("own_parameters", [False, True])
def test_and_so_under_fsdp1(two, tmp_path, own_parameters):
    assert max(two.run(_under_fsdp1, tmp_path, own_parameters)) < 0.01


def test_a_short_window_adds_up_in_the_gradients_themselves(tmp_path):
    class Looking(TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            dtypes.append(model.layer.weight.grad.dtype)

    dtypes = []
    assert error_of(tmp_path, 16, GateCallback(), Looking()) == error_of(tmp_path, 16)
    assert dtypes == [torch.bfloat16] * 15


class Normed(torch.nn.BatchNorm1d):
    def forward(self, x):
        return {"loss": (super().forward(x) * x.pow(3)).mean()}


@pytest.mark.parametrize(("on_nonfinite", "kept"), [("skip", 2), ("drop", 3)])
def test_a_bad_batch_leaves_no_trace_in_batch_norm(tmp_path, on_nonfinite, kept):
    values, model, expected = torch.tensor([1, 3, 2, 3, 4, 3, 1e15, 3]), Normed(1), Normed(1)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    data = [{"x": value[None]} for value in values]
    Rig(
        tmp_path, GateCallback(on_nonfinite=on_nonfinite), model=model, data=data, **options
    ).train()
    list(map(expected, values.view(4, 2, 1)[:kept]))
    torch.testing.assert_close(list(model.buffers()), list(expected.buffers()), rtol=0, atol=0)
