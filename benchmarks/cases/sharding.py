"""The norm of [3, 4] spread over two ranks, as rank 0 gets it."""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from table import Answer, attempt, header, row
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard, distribute_tensor

from gradgate.torch import Clipper


def parameter(values: list[float], mesh: Any = None) -> torch.Tensor:
    tensor = torch.tensor(values)
    if mesh is not None:
        tensor = distribute_tensor(tensor, mesh, [Shard(0)] * mesh.ndim)
    made = torch.nn.Parameter(tensor)
    made.grad = tensor.clone()
    return made


def fsdp1() -> torch.nn.Module:
    model = FullyShardedDataParallel(
        torch.nn.Linear(2, 1, bias=False), device_id=torch.device("cpu")
    )
    model(torch.tensor([3.0, 4.0])).backward()
    return model


def with_torch(source: Any, group: Any) -> Answer:
    own = source.parameters() if isinstance(source, torch.nn.Module) else source
    norm = torch.nn.utils.clip_grad_norm_(own, 1.0)
    return [(norm.full_tensor() if hasattr(norm, "full_tensor") else norm).item()]


def with_gradgate(source: Any, group: Any) -> Answer:
    return [Clipper(1.0, pipeline_group=group)(source).norm]


def work(rank: int, folder: str) -> None:
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))
    cases = {
        "[3, 4] sharded on one mesh": lambda: [parameter([3.0, 4.0], line)],
        "[3] on one mesh, [4] on another": lambda: [parameter([3.0], line), parameter([4.0], grid)],
        "a DTensor beside a plain tensor": lambda: [parameter([3.0], line), parameter([4.0])],
        "FSDP1's shards": fsdp1,
        "pipeline stages hold [3] and [4]": lambda: [parameter([3.0 + rank])],
    }
    tools = {"PyTorch": with_torch, "gradgate": with_gradgate}
    if rank == 0:
        header("Across two ranks", "Norm", list(tools))
    for name, make in cases.items():
        group = dist.group.WORLD if name.startswith("pipeline") else None
        answers = {key: attempt(tool, make(), group) for key, tool in tools.items()}
        if rank == 0:
            row(name, [5], answers)
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder,), nprocs=2)
