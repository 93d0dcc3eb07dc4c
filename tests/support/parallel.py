"""The toy network under each kind of data parallelism on two ranks, and its reference."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from gradgate.torch import Gate
from support.sharding import full
from support.toy import batches, large_batch_step, network

DOUBLE = torch.float64


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    if isinstance(model, torch.nn.Sequential):
        fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPS = {
    "DDP": DDP,
    "bucket views": lambda m: DDP(m, gradient_as_bucket_view=True, bucket_cap_mb=1e-5),
    "unused": lambda m: DDP(m, find_unused_parameters=True),
    "no wrapper": lambda m: m,
    "FSDP2": sharded,
}
REPLICATED = list(WRAPS)[:-1]


def gated(setup, model, rate=0.1, **options):
    model = DDP(model, static_graph=True) if setup == "static" else WRAPS[setup](model)
    group = dist.group.WORLD if setup == "no wrapper" else None
    return model, Gate(
        model, torch.optim.SGD(model.parameters(), lr=rate), data_group=group, **options
    )


def weights_of(model):
    return torch.cat([full(p.detach()).flatten() for p in model.parameters()]).tolist()


def after_large_batches(*windows):
    model = network(DOUBLE)
    for window in windows:
        large_batch_step(model, torch.optim.SGD(model.parameters(), lr=0.1), window, math.inf)
    return pytest.approx(weights_of(model), abs=1e-12)


def data_of(rank, count):
    return batches([2 + rank, 5, 1, 3, 4, 2, 6][:count], DOUBLE, seed=rank)
