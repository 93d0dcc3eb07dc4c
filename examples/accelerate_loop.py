"""A Gate on what Accelerate prepares. Run it with `python`, or with `accelerate launch`."""

from __future__ import annotations

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from gradgate.torch import Gate

EPOCHS, WINDOW = 8, 2


def real_rows(accelerator: Accelerator, rows: int) -> int:
    """How many of this batch's first rows are data. The rest are repeats, to fill up the ranks."""
    state = accelerator.gradient_state
    if not state.end_of_dataloader or state.remainder <= 0:
        return rows
    return min(max(state.remainder - accelerator.process_index * rows, 0), rows)


def main() -> None:
    # The gate accumulates and steps the schedule, so the Accelerator does neither.
    accelerator = Accelerator(step_scheduler_with_optimizer=False)
    torch.manual_seed(0)
    inputs = torch.randn(203, 8)
    loader = DataLoader(TensorDataset(inputs, inputs @ torch.randn(8, 1)), 8, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    # The schedule is as long as the run has updates, counted on this rank's share of the data.
    updates = EPOCHS * -(-len(loader) // WINDOW)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates))
    gate = Gate(model, optimizer, clip=1.0, accumulate=WINDOW, scheduler=scheduler)

    for epoch in range(EPOCHS):
        total = weight = 0.0
        for inputs, targets in gate.epoch(loader):
            real = real_rows(accelerator, len(inputs))
            gate.backward((model(inputs) - targets)[:real].square().mean(), weight=real)
            if (report := gate.step()) and not report.skipped:
                total, weight = total + report.loss * report.weight, weight + report.weight
        accelerator.print(f"epoch {epoch}: loss {total / weight:.4f} over {weight:.0f} rows")
    accelerator.end_training()


if __name__ == "__main__":
    main()
