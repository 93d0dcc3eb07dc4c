"""PyTorch's examples, run as a user runs them."""

import re
import socket
import sys

import pytest
from support.programs import ROOT, run, run_example

pytestmark = pytest.mark.slow


def test_the_demo(tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes((ROOT / "LICENSE").read_bytes() * 2 + (ROOT / "README.md").read_bytes())
    output = run_example("demo.py", "--updates", 20, "--text", text, "--out", tmp_path)
    untrained = float(re.search(r"held-out loss is ([\d.]+\d)", output)[1])
    planted = re.findall(r"step (\d+), micro-batch (\d), row (\d+): its", output)
    found = re.findall(r"Step (\d+) .*\. Row (\d+) of micro-batch (\d)", output)
    assert len(planted) == 3
    assert [(step, batch, row) for step, row, batch in found] == planted
    assert "in the backward pass of `sqrt`, in `line` (demo_faults.py:" in output
    assert re.search(r"^by hand +nan", output, re.MULTILINE)
    assert float(re.search(r"^with Gate +(\S+)", output, re.MULTILINE)[1]) < untrained - 1
    assert (tmp_path / "report.html").stat().st_size > 0
    assert "The weights have diverged" in output
    lost, saved = map(float, re.findall(r"Its held-out loss is (\S+)\.(?:\s|$)", output))
    assert (lost < 5, saved < 3) == (False, True)


def test_accumulation_on_distilgpt2_matches_the_large_batch():
    output = run_example("finetune.py", "--updates", 1, timeout=550)
    by_hand, gated = map(float, re.findall(r"off the large batch by (\S+)", output))
    assert gated < 1e-5 < 0.1 < by_hand
    assert "Report(step=0" in output


def test_a_distributed_checkpoint_in_mid_window(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    output = run(*launcher, ROOT / "examples/sharded.py", tmp_path, GLOO_SOCKET_IFNAME=loopback)
    assert re.findall(r"step=(\d)", output) == list("0123123")
    assert "same bits: True" in output
