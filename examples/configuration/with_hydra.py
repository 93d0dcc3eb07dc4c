"""The gate from Hydra's configuration, which is with_hydra.yaml.

python examples/configuration/with_hydra.py gate.clip.1.max_norm=0.5
"""

from __future__ import annotations

import hydra
import torch
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="with_hydra", version_base=None)
def main(config: DictConfig) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=config.lr)
    gate = hydra.utils.instantiate(config.gate, model, optimizer)

    def loss_of(inputs: torch.Tensor) -> torch.Tensor:
        return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()

    for report in gate.train(torch.randn(8, 16, 8), loss_of, weight=len):
        print(f"{report.weight:.0f} rows: {report}")


if __name__ == "__main__":
    main()
