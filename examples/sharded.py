"""Train the demo's model under FSDP2, with a checkpoint in mid-window and a resume from it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded.py out/checkpoint
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny_transformer import Batch, TinyTransformer, mean_loss, read_text, uneven_batches
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gradgate.torch import Gate


class Run:
    def __init__(self) -> None:
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.model = TinyTransformer(width=32)
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.gate = Gate(self.model, self.optimizer, clip=1.0, accumulate=4)

    def train(self, loader: Sequence[Batch], save_to: Path | None = None) -> None:
        for batch in self.gate.epoch(loader, resume="skip"):
            self.gate.backward(mean_loss(self.model, batch), weight=batch.tokens)
            if (report := self.gate.step()) and dist.get_rank() == 0:
                print(report)
            if save_to and self.gate.batches == 6:
                dcp.save(self._state(), checkpoint_id=save_to)

    def load(self, folder: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "gate": self.gate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder to write it to")
    folder = parser.parse_args().checkpoint
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    loader = list(uneven_batches(read_text()[0], 14, seed=dist.get_rank()))

    whole, resumed = Run(), Run()
    whole.train(loader, save_to=folder)
    resumed.load(folder)
    resumed.train(loader)

    pairs = zip(whole.model.parameters(), resumed.model.parameters(), strict=True)
    same = all(torch.equal(a.full_tensor(), b.full_tensor()) for a, b in pairs)
    if dist.get_rank() == 0:
        print(f"The resumed run has the same bits: {same}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
