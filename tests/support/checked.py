"""Running `gradgate check` as a user does."""

import os
import re
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from support.ranks import LOOPBACK

START = """\
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""


def check(folder, program, *words, before=(), joined=False):
    """Write train.py, and run the command in its folder. `joined` puts stderr into stdout."""
    (folder / "train.py").write_text(program)
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run(
        [sys.executable, *map(str, [*(before or ["-m"]), "gradgate", "check", *words])],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if joined else subprocess.PIPE,
        text=True,
        timeout=200,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun():
    """The arguments of Python that start two ranks."""
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", 2, *address]


def processes_with(folder):
    """The commands of those, other than this one, that run in the folder."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.cwd() == str(folder):
                found.append(process.cmdline())
    return found


DRIFTING = """
import os, sys, torch

def train(rank):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    while True:
        model(torch.ones(3) + rank).mean().backward()
        optimizer.step(), optimizer.zero_grad()

if __name__ == "__main__":
    if sys.argv[1:]:
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[1])
    else:
        train(int(os.environ["RANK"]))
    print("went on")
"""

LIGHTNING = """
import sys, torch, lightning.pytorch as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)
    def training_step(self, batch):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1 * (1 + self.global_rank))

if __name__ == "__main__":
    options = dict(accelerator="cpu", devices=2, strategy=sys.argv[1], barebones=True)
    trainer = pl.Trainer(max_steps=6, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.arange(144.0).view(48, 3) / 100, 4))
"""


def assert_drift_is_found(done, folder):
    """For a run of six updates of one of the two programs above, with its output joined."""
    before, _, summary = done.stdout.partition("gradgate check: 1 finding in 6 updates.\n")
    assert done.returncode == 1, done.stdout
    assert re.search(r"\ntrain.py:\d+: replicas-differ\n", before), done.stdout
    assert summary.startswith("  Update: 1 micro-batch on each of 2 ranks."), done.stdout
    assert summary.count("\n") == 2, done.stdout
    assert not re.search("Traceback|went on|leaked", before), done.stdout
    assert not processes_with(folder)
