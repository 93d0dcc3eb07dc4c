"""A gate in each of Ray Train's workers. The ranks' batches differ in size, and one holds NaN.

python examples/ray_train.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model

from gradgate.torch import Gate


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Linear(8, 1)


def batches(rank: int) -> list[torch.Tensor]:
    random = torch.Generator().manual_seed(rank)
    rows = [torch.randn(2 + index + 5 * rank, 8, generator=random) for index in range(6)]
    if rank == 1:
        rows[2][0, 0] = torch.nan
    return rows


def loss_of(model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def train(config: dict[str, Any]) -> None:
    model = prepare_model(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gate = Gate(model, optimizer, clip=config["clip"], accumulate=2)

    rank = ray.train.get_context().get_world_rank()
    reports = list(gate.train(batches(rank), lambda batch: loss_of(model, batch), weight=len))

    with tempfile.TemporaryDirectory() as folder:
        state = {"model": model.module.state_dict(), "gate": gate.state_dict()}
        torch.save(state, Path(folder, f"rank-{rank}.pt"))
        metrics = {"norm": reports[-1].norm, "reasons": [report.reason for report in reports]}
        ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(folder))


def fit(storage: str | None = None) -> ray.train.Result:
    return TorchTrainer(
        train,
        train_loop_config={"clip": "1.0"},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=storage),
    ).fit()


if __name__ == "__main__":
    print(fit().metrics)
