"""A run that saves after every batch and continues from what it finds. It prints its weights."""

import math
import sys
from pathlib import Path

import torch

from gradgate import ZClip
from gradgate.torch import Gate

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
data = [torch.randn(1 + i % 5, 4) * (math.nan if i == 37 else 1) for i in range(100)]
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu", growth_interval=20)
gate = Gate(model, optimizer, clip=ZClip(), accumulate=3, scaler=scaler, log=folder / "run.jsonl")
parts = [model, optimizer, scaler, gate]
if (folder / "state.pt").exists():
    for part, state in zip(parts, torch.load(folder / "state.pt"), strict=True):
        part.load_state_dict(state)

print("started", flush=True)
for _ in range(gate.epochs, 30):
    for batch in gate.epoch(data, resume="skip"):
        gate.backward((model(batch) - 1).square().mean(), weight=len(batch))
        gate.step()
        torch.save([part.state_dict() for part in parts], folder / "next.pt")
        (folder / "next.pt").replace(folder / "state.pt")
gate.close()
print([parameter.tolist() for parameter in model.parameters()], gate.updates, gate.skips)
