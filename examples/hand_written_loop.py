"""A loop that trains, and has three silent bugs: gradgate check examples/hand_written_loop.py"""

from __future__ import annotations

import torch
from tiny_transformer import TinyTransformer, held_out_loss, mean_loss, read_text, uneven_batches

UPDATES, WINDOW = 40, 4


def main() -> None:
    torch.manual_seed(0)
    lines, held_out = read_text()
    model = TinyTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model.head = torch.nn.Linear(96, 256, bias=False)  # a fresh head, as for fine-tuning

    for index, batch in enumerate(uneven_batches(lines, UPDATES * WINDOW), start=1):
        loss = mean_loss(model, batch) / WINDOW
        loss.backward()
        if index % WINDOW == 0:
            optimizer.step()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.zero_grad()
    print(f"held-out loss {held_out_loss(model, held_out):.3f}")


if __name__ == "__main__":
    main()
