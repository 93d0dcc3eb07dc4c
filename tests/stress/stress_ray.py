"""The example for Ray Train, on two workers, against one large batch in float64."""

import runpy
import sys
import tempfile

import pytest
import torch
from support import loopback
from support.programs import ROOT, run

EXAMPLE = ROOT / "examples/ray_train.py"
PROGRAM = """
import ray, ray_train, sys

# With the counts of accelerators given, Ray asks no metadata server what kind they are.
ray.init(
    address="local", num_cpus=4, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
    object_store_memory=100 * 2**20, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[2],
)
result = ray_train.fit(sys.argv[1])
result.checkpoint.to_directory(sys.argv[1] + "/last")
ray.shutdown()
print(result.metrics["reasons"])
"""


def offline(home):
    """Ray's settings for one machine that talks to no other."""
    # Even with its statistics off, Ray asks the clouds' metadata servers unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is loopback
        "GLOO_SOCKET_IFNAME": "lo",
    }


@pytest.mark.filterwarnings("ignore:::ray")
def test_two_workers_step_as_one_large_batch_and_skip_together(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        command = loopback.confined(sys.executable, "-c", PROGRAM, tmp_path, short)
        output = run(*command, timeout=500, PYTHONPATH=str(EXAMPLE.parent), **offline(tmp_path))
    assert "[None, 'nonfinite', None]" in output

    example = runpy.run_path(str(EXAMPLE))
    model = example["network"]().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start in (0, 4):
        rows = [batch for rank in (0, 1) for batch in example["batches"](rank)[start : start + 2]]
        optimizer.zero_grad()
        example["loss_of"](model, torch.cat(rows).double()).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
    for rank in (0, 1):
        saved = torch.load(tmp_path / f"last/rank-{rank}.pt")
        assert saved["gate"]["updates"] == 2
        torch.testing.assert_close(saved["model"], model.float().state_dict())
