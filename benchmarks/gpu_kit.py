"""What the parts of gpu.py share, and how one is run.

A part is a function from a ``Setting`` to ``Line``s. To add one, list it in gpu.py's ``PARTS``.
"""

from __future__ import annotations

import json
import os
import pkgutil
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from harness import ADAPTERS, GPT2, TINY, Shapes

PATHS = ("portable", "triton")
Work = Callable[[], object]


class Setting(NamedTuple):
    device: str
    models: Mapping[str, Shapes]
    tiny: Shapes
    seconds: float
    """For each line that is timed."""
    rounds: int
    width: int
    """Of the model that is trained."""
    updates: int


class Line(NamedTuple):
    name: str
    portable: str = ""
    triton: str = ""
    peer: str = ""
    target: str = ""
    verdict: str = ""


SETTINGS = {
    "cuda": Setting("cuda", {"GPT-2": GPT2, "400 × (8, 768)": ADAPTERS}, TINY, 0.5, 7, 256, 60),
    "cpu": Setting("cpu", {"2 × (8, 8)": [(8, 8)] * 2}, TINY[:3], 0, 1, 4, 2),
}


def on_each_path(work: Callable[[], object]) -> dict[str, object]:
    """The results on the paths that do not fail."""
    results = {}
    for path in PATHS:
        os.environ["GRADGATE_KERNELS"] = path
        try:
            results[path] = work()
        except Exception:
            traceback.print_exc()
    return results


class Unavailable(Exception):
    """PyTorch itself cannot do on this machine what a check needs."""


def checked(name: str, target: str, work: Work) -> Line:
    """A check on the default path. ``work`` raises if it fails, and may return text to show."""
    try:
        return Line(name, str(work() or ""), target=target, verdict="passed")
    except Unavailable as error:
        return Line(name, str(error), verdict="skipped")
    except Exception as error:
        traceback.print_exc()
        return Line(name, target=target, verdict=f"FAILED: {type(error).__name__}")


def process_group(setting: Setting, folder: str, rank: int, size: int) -> str:
    """Join the default group, on loopback. Returns its back end."""
    backend = "nccl" if setting.device == "cuda" else "gloo"
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(minutes=2), size, rank)
    return backend


def run(part: str, device: str, path: str) -> None:
    with Path(path).open("w", buffering=1) as file:  # line by line, in case the process is stopped
        for line in pkgutil.resolve_name(part)(SETTINGS[device]):
            print(json.dumps(line), file=file)
