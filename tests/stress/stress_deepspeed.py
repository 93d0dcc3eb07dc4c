"""DeepSpeed's ZeRO is refused. It is installed apart, since other hosts act on finding it."""

import sys

import pytest
from support.programs import run, run_python

PROGRAM = """
import deepspeed, pytest, torch
import torch.distributed as dist
import gradgate.torch as gg

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled, for minutes
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(4, 4)
config = {{"train_batch_size": 1, "zero_optimization": {{"stage": {stage}}}}}
optimizer = torch.optim.AdamW(model.parameters())
engine, zero, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.backward(engine(torch.ones(1, 4)).sum())
for refused in (
    lambda: gg.clip_grad_norm_(model.parameters(), 1.0),
    lambda: gg.clip_grad_value_(model.parameters(), 1.0),
    lambda: gg.Clipper(1.0)(engine),
    lambda: gg.Gate(engine, optimizer),
    lambda: gg.Gate(engine, zero),
):
    with pytest.raises(ValueError, match="gradient_clipping"):
        refused()
print("refused")
"""


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    install = [sys.executable, "-m", "pip", "install", "--target", folder]
    run(*install, "hjson", "msgpack", "py-cpuinfo", "pydantic", "einops", "ninja")
    run(*install, "--no-deps", "--no-build-isolation", "deepspeed==0.20.3")
    return str(folder)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_is_refused(deepspeed, stage):
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = run_python(PROGRAM.format(stage=stage), PYTHONPATH=deepspeed, **one_rank)
    assert output.endswith("refused\n")
