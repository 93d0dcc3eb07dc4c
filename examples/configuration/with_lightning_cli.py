"""The gate from LightningCLI's YAML. The program itself never imports gradgate.

cd examples/configuration
python with_lightning_cli.py fit --config with_lightning_cli.yaml --trainer.callbacks.clip "0.5"
"""

from __future__ import annotations

from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI


class Regressor(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, inputs: torch.Tensor) -> dict[str, Any]:
        loss = (self.linear(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        return {"loss": loss, "weight": len(inputs)}

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(torch.randn(128, 8), batch_size=16)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def show(report: Any) -> None:
    print(f"{report.weight:.0f} rows: {report}")


if __name__ == "__main__":
    LightningCLI(Regressor, save_config_kwargs={"overwrite": True})
