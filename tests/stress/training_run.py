"""As checkpointing_run.py, under gate.train: with a shuffling loader, dropout and bad rows."""

import math
import sys
from pathlib import Path

import torch
from torch import nn

from gradgate import ZClip
from gradgate.torch import Gate

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))
rows = torch.randn(400, 4)
rows[37, 0] = math.nan
loader = torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True)
optimizer = torch.optim.Adam(model.parameters())
options = {"on_nonfinite": "drop", "explain": True, "health": 5, "log": folder / "run.jsonl"}
gate = Gate(model, optimizer, clip=ZClip(), accumulate=3, **options)
parts = [model, optimizer, gate]
if (folder / "state.pt").exists():
    *states, random_state = torch.load(folder / "state.pt")
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(random_state)

print("started", flush=True)
for _ in range(gate.epochs, 12):
    for _ in gate.train(
        loader, lambda x: (model(x) - 1).square().mean(), weight=len, resume="skip"
    ):
        torch.save([*(p.state_dict() for p in parts), torch.get_rng_state()], folder / "next.pt")
        (folder / "next.pt").replace(folder / "state.pt")
gate.close()
state = [tensor.tolist() for tensor in model.state_dict().values()]
print(state, gate.updates, gate.drops, gate.state_dict()["noise"])
