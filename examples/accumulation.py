"""A loop with one bug, which shows only beside a run with another --window: see docs/diff.md."""

from __future__ import annotations

import argparse

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=1, help="micro-batches to an update")
    window = parser.parse_args().window
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    for batch in torch.randn(100, 8, 16):
        for rows in batch.chunk(window):
            loss = torch.nn.functional.mse_loss(model(rows), rows.sum(1, keepdim=True))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
