"""A Lightning Trainer with a gate: uneven batches, a growing window, and one batch of NaN.

python examples/lightning_trainer.py
gradgate report lightning_run.jsonl
"""

from __future__ import annotations

from typing import Any

import lightning.pytorch as pl
import torch

from gradgate.lightning import GateCallback

Batch = tuple[torch.Tensor, torch.Tensor]


class Regressor(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        )

    def training_step(self, batch: Batch, index: int) -> dict[str, Any]:
        inputs, targets = batch
        if (self.current_epoch, index) == (1, 5):
            inputs = inputs * torch.nan
        loss = torch.nn.functional.mse_loss(self.net(inputs), targets)
        return {"loss": loss, "weight": len(inputs)}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        updates = int(self.trainer.estimated_stepping_batches)  # which counts the gate's windows
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=updates)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main() -> None:
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 8) for rows in torch.randint(4, 64, (23,)).tolist()]
    batches = [(x, x[:, :3].sum(1, keepdim=True)) for x in inputs]

    skipped: list[Any] = []
    gate = GateCallback(
        clip=1.0, accumulate={0: 2, 1: 4}, on_skip=skipped.append, log="lightning_run.jsonl"
    )
    trainer = pl.Trainer(
        max_epochs=3, devices=1, callbacks=[gate], logger=False, enable_checkpointing=False
    )
    trainer.fit(Regressor(), torch.utils.data.DataLoader(batches, batch_size=None))
    print(f"{trainer.global_step} updates, {len(skipped)} skipped; the last: {gate.report}")


if __name__ == "__main__":
    main()
