"""Sizes, counts and mishaps that are too slow for every run of the tests."""

import os
import random
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
import torch
from support.hosts.on_torch import parameter
from support.programs import run
from support.reference import close
from support.toy import Rig

import gradgate.torch as gg
from gradgate import AdaGC, AutoClip, SkipSpikes, ZClip


def test_a_tensor_of_more_than_two_billion_elements():
    count = 2**31 + 2**20
    own = torch.nn.Parameter(torch.empty(count, dtype=torch.bfloat16))
    own.grad = torch.ones(count, dtype=torch.bfloat16)
    own.grad[-1] = 2.0**15
    norm = (count - 1 + 2.0**30) ** 0.5
    assert gg.Clipper(norm / 2)(own).norm == close(norm)
    assert own.grad[[0, 2**31 - 1, 2**31, -2, -1]].tolist() == [0.5] * 4 + [2.0**14]


def test_memory_is_linear_up_to_200_000_tensors():
    """benchmarks/scaling.py has the times."""
    peaks = []
    for count in (20_000, 200_000):
        own = [parameter(torch.ones(4)) for _ in range(count)]
        tracemalloc.start()
        assert gg.Clipper(count**0.5)(own).norm == close(2 * count**0.5)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert own[-1].grad.tolist() == close([0.5] * 4)
    assert peaks[1] < 15 * peaks[0]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_memory_is_flat_over_100_000_updates(tmp_path):
    rules = [SkipSpikes(), AdaGC(), ZClip(), AutoClip(history=100)]
    rig = Rig(clip=rules, scaler=torch.amp.GradScaler("cpu"), log=tmp_path / "run.jsonl")
    draw = random.Random(0)
    for step in range(100_000):
        rig.feed(draw.random(), weight=draw.randint(1, 9))
        rig.used.clear()
        if step == 10_000:
            settled = resident_bytes()
    rig.gate.close()
    assert rig.gate.updates > 99_000
    assert resident_bytes() - settled < 2 << 20


class Clipping(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return gg.get_total_norm(torch.full((1 << 20,), float(index)))


def test_beside_and_inside_data_loader_workers():
    gradient = torch.ones(1 << 22)
    assert gg.get_total_norm(gradient) == 2048
    loader = torch.utils.data.DataLoader(Clipping(), num_workers=2, timeout=60)
    for index, norm in enumerate(loader):
        assert (norm.item(), gg.get_total_norm(gradient).item()) == (1024 * index, 2048)


@pytest.mark.parametrize("script", ["checkpointing_run.py", "training_run.py"])
def test_a_run_killed_at_random_moments_resumes_to_the_same_bits(tmp_path, script):
    command = [sys.executable, Path(__file__).with_name(script)]
    expected = run(*command, tmp_path / "whole").splitlines()[-1]
    draw = random.Random(0)
    for _ in range(8):
        with subprocess.Popen([*command, tmp_path / "killed"], stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"started\n"
            time.sleep(draw.uniform(0.02, 0.25))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert run(*command, tmp_path / "killed").splitlines()[-1] == expected
    summaries = [
        run(sys.executable, "-m", "gradgate", "report", "run.jsonl", "-o", "page.html", cwd=folder)
        for folder in (tmp_path / "whole", tmp_path / "killed")
    ]
    assert summaries[0].splitlines()[0] == summaries[1].splitlines()[0]
