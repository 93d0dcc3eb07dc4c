"""A PyTorch that lacks a private name is refused at set-up, and not worked with in silence."""

import re

import pytest
import torch
from support import ranks
from support.toy import Rig, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradgate.torch import Gate
from gradgate.torch._private_ranks import fsdp2_units

one = ranks.fixture(1)


def refused(name):
    version = re.escape(torch.__version__)
    return pytest.raises(RuntimeError, match=rf"\.{name}, which PyTorch {version} .* 2\.7 to 2\.")


def test_the_scalers():
    scaler = torch.amp.GradScaler("cpu")
    del scaler._per_optimizer_states
    with refused("_per_optimizer_states"):
        Rig(scaler=scaler)


def _ddp():
    model = DistributedDataParallel(network())
    names = ["require_backward_grad_sync", "require_forward_param_sync", "parameters_to_ignore"]
    return model, [(model, name) for name in names]


def _fsdp1():
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    model.sharding_strategy = ShardingStrategy.HYBRID_SHARD  # which one rank cannot ask for
    model._inter_node_pg = model.process_group
    flat = model._handle.flat_param
    return model, [(flat, "_fsdp_flattened"), (model, "_inter_node_pg"), (model, "_handle")]


def _fsdp2():
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (1,)))
    (unit,) = [unit for _, unit in fsdp2_units(model)]
    first = unit.fsdp_params[0]
    return model, [
        (torch.distributed.fsdp.FSDPModule, "_get_fsdp_state"),
        (unit, "fsdp_params"),
        (unit, "mesh_info"),
        (first, "sharded_param"),
        (type(first), "unsharded_param"),
    ]


def _remove_each(rank, wrap):
    model, names = wrap()
    optimizer = torch.optim.SGD(model.parameters())
    for owner, name in names:
        with pytest.MonkeyPatch.context() as patch, refused(name):
            patch.delattr(owner, name)
            Gate(model, optimizer)
    Gate(model, optimizer)


@pytest.mark.parametrize("wrap", [_ddp, _fsdp1, _fsdp2])
def test_the_wrappers(one, wrap):
    one.run(_remove_each, wrap)


def _fail_without_reset(rank):
    model, _ = _fsdp2()
    gate = Gate(model, torch.optim.SGD(model.parameters()))
    loss = model(torch.ones(6)).sum()
    loss.register_hook(lambda _: 1 / 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state", raising=False)
        with pytest.raises(RuntimeError, match=r"cannot recover.*PyTorch 2\.13") as error:
            gate.backward(loss)
    assert isinstance(error.value.__context__, ZeroDivisionError)


def test_an_fsdp2_that_cannot_recover_from_a_failed_pass_says_so(one):
    one.run(_fail_without_reset)
