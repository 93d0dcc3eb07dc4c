"""``gradgate info``."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata
from typing import Any

from gradgate._kernels.choice import choice, default_threads

_PACKAGES = (
    "numpy torch triton lightning pytorch-lightning transformers accelerate jax optax "
    "paddlepaddle mxnet megengine"
)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("info", help="print versions, the kernels in use and the threads")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    chosen = choice()
    rows = {"gradgate": metadata.version("gradgate")}
    rows["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES.split():
        for found in metadata.distributions(name=package):
            rows.setdefault(package, found.version)
    rows["kernels"] = f"{chosen.path} ({chosen.why})"
    rows["instruction set"] = chosen.isa or "the framework's own"
    rows["threads"] = f"{default_threads()} (with PyTorch, torch.get_num_threads())"
    for name, value in rows.items():
        print(f"{name:<18} {value}")
