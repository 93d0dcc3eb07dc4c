"""The clip of sharded DTensors beside PyTorch's, on two one-thread ranks over loopback."""

from __future__ import annotations

import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import header, in_turn, machine, row, times
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import gradgate.torch


def compare(rank: int, mesh: object, count: int) -> None:
    def sharded() -> DTensor:
        return DTensor.from_local(torch.randn(4, 64), mesh, [Shard(0)])

    parameters = [torch.nn.Parameter(sharded()) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = sharded()
    shards = [parameter.grad.to_local() for parameter in parameters]

    def prepare() -> None:
        torch._foreach_add_(shards, 1.0)  # so that the limit is reached again
        dist.barrier()

    contenders = {
        "ours": lambda: gradgate.torch.clip_grad_norm_(parameters, 1.0),
        "foreach": lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True),
    }
    if count > 2000:  # PyTorch then takes many minutes
        del contenders["foreach"]
    # A fixed number of rounds, as the ranks must make the same calls.
    ms = in_turn(contenders, prepare, seconds=0, least=max(3, 20_000 // count))
    if rank == 0:
        each = 1000 * ms["ours"] / count
        peer = ms.get("foreach")
        beside = (peer, times(peer / ms["ours"])) if peer else ("not run", "–")
        row(f"{count:,}", ms["ours"], each, *beside)


def work(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    if rank == 0:
        machine(f"torch {torch.__version__}", "2 ranks")
        header("DTensors of 8 × 64", "gradgate, ms", "µs a tensor", "PyTorch, ms", "Speed-up")
    for count in (200, 2000, 20_000):
        compare(rank, mesh, count)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(work, (temporary,), nprocs=2)
