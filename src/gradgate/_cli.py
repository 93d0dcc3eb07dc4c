"""The ``gradgate`` command."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from gradgate._kernels.choice import choice, default_threads

_PACKAGES = (
    "numpy torch triton lightning pytorch-lightning transformers accelerate jax optax "
    "paddlepaddle mxnet megengine"
)


def _info(arguments: argparse.Namespace) -> None:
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


def _report(arguments: argparse.Namespace) -> None:
    from gradgate._log.command import report  # needs the [report] extra, which `info` does not

    report(arguments.log, arguments.output)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradgate")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="print versions, the kernels in use and the threads")
    info.set_defaults(run=_info)
    report = commands.add_parser("report", help="sum up a run's log, and draw it on one page")
    report.add_argument("log", type=Path, metavar="LOG", help="the file that log= wrote")
    report.add_argument(
        "-o", "--output", type=Path, default="report.html", help="the page (default: %(default)s)"
    )
    report.set_defaults(run=_report)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ImportError, OSError, ValueError) as error:
        print(f"gradgate: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT, as shells report it
    return 0
