"""``gradgate report``."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="sum up a run's log, and draw it on one page")
    parser.add_argument(
        "logs", type=Path, nargs="+", metavar="LOG", help="what log= wrote; several are compared"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default="report.html", help="the page (default: %(default)s)"
    )
    parser.add_argument(
        "--watch", action="store_true", help="keep the page up to date, until Ctrl-C"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from gradgate._log import command  # needs the [report] extra, which `info` does not

    (command.watch if arguments.watch else command.report)(arguments.logs, arguments.output)
