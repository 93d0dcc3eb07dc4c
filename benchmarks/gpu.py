"""Check and time gradgate on a GPU in under eight minutes, and print a section for the docs.

It needs no network and no build: only a checkout, torch, triton, numpy, array-api-compat, pytest
and hypothesis. Each part runs in a process of its own, so that a failure, a hang or a fault of the
device ends only that. The exit status is 1 if anything fails, and 2 with no GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch
from harness import header, machine, row, times

ROOT = Path(__file__).resolve().parents[1]
COLUMNS = ("Check", "Portable", "Triton", "Peer", "Target", "Verdict")
REHEARSED = "limit_of_zero or one_launch or without_a_warm_up or drop_ins_never_wait or underflow"
GRACE_SECONDS = 3

Line = Sequence[str]


class Part(NamedTuple):
    name: str
    seconds: int
    """Its share of the time. What it leaves goes to the later parts."""
    run: Callable[[str, str, Path, float], list[Line]]
    """Takes the name, the device, an empty folder, and the seconds that it may use."""


def python(arguments: Sequence[object], device: str, seconds: float) -> str | None:
    """Run Python with the checkout's gradgate. Returns what went wrong, if anything."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "benchmarks"), *sys.path[1:]]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "GRADGATE_TEST_DEVICE": device,
        "TRITON_INTERPRET": str(int(device == "cpu")),
    }
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=sys.stderr, start_new_session=True
    ) as process:
        try:
            status = process.wait(seconds - GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then writes down what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # with any ranks that it has started
                os.killpg(process.pid, signal.SIGKILL)
    return f"exit status {status}" if status else None


def tests(stems: Sequence[str], name: str, device: str, folder: Path, seconds: float) -> list[Line]:
    results, options = folder / "results.xml", folder / "pytest.ini"
    options.write_text("[pytest]\nmarkers = slow\n")  # the project's own need plug-ins
    arguments = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-c", options]
    arguments += [f"--rootdir={ROOT}", f"--confcutdir={ROOT}", f"--junitxml={results}"]
    arguments += ["--continue-on-collection-errors"]
    arguments += [next((ROOT / "tests").rglob(f"{stem}.py")) for stem in stems]
    problem = python([*arguments, *(["-k", REHEARSED] if device == "cpu" else [])], device, seconds)
    return [summary(name, results, problem)]


def summary(name: str, results: Path, problem: str | None) -> Line:
    """A skipped test is counted, and is no failure."""
    by_path: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        tags = {child.tag for child in case}
        failed = tags & {"failure", "error"}
        outcome = "failed" if failed else "skipped" if "skipped" in tags else "passed"
        by_path["triton" in case.attrib["classname"] + case.attrib["name"]][outcome] += 1
    cells = [", ".join(f"{n} {word}" for word, n in each.items()) for each in by_path.values()]
    return [name, *cells, "", "none fails", f"FAILED: {problem}" if problem else "passed"]


def script(function: str, name: str, device: str, folder: Path, seconds: float) -> list[Line]:
    """A ``module:function``. The lines that it finished are kept, whatever comes after them."""
    path = folder / "lines.jsonl"
    path.touch()
    program = f"import gpu_kit; gpu_kit.run({function!r}, {device!r}, {str(path)!r})"
    problem = python(["-c", program], device, seconds)
    lines = list(map(json.loads, path.read_text().splitlines()))
    return [*lines, failure(name, problem)] if problem else lines


def failure(name: str, problem: str) -> Line:
    return [name, "", "", "", "", f"FAILED: {problem}"]


# The most important come first.
PARTS = [
    Part("Training", 45, partial(script, "gpu_parts:training")),
    Part("CUDA graphs", 60, partial(script, "gpu_checks:graphs")),
    Part("Two ranks", 55, partial(script, "gpu_checks:two_ranks")),
    Part("Lack of memory", 15, partial(script, "gpu_checks:memory")),
    Part("16-bit weights and a recovery", 15, partial(script, "gpu_checks:weights")),
    Part("One rank", 25, partial(script, "gpu_parts:one_rank")),
    Part("Clips", 35, partial(script, "gpu_parts:clips")),
    Part("Steps", 40, partial(script, "gpu_parts:steps")),
    Part("Explanations", 35, partial(script, "gpu_checks:explanations")),
    Part("Native kernels", 10, partial(script, "gpu_parts:native")),
    Part(
        "Tests: no waits, CUDA graphs, streams, the fused steps",
        45,
        partial(
            tests, ["test_torch_waiting", "test_torch_waiting_graphs", "test_torch_optim_fused"]
        ),
    ),
    Part(
        "Tests: conformance", 45, partial(tests, ["test_conformance", "test_conformance_adaptive"])
    ),
    Part("Tests: Triton's tables, rounding and steps", 40, partial(tests, ["test_torch_triton"])),
]


def run_all(parts: Sequence[Part], device: str) -> list[Line]:
    lines: list[Line] = []
    deadline = time.monotonic()
    for name, seconds, run in parts:
        deadline += seconds
        print(f"{name} ...", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                lines += run(name, device, Path(folder), deadline - time.monotonic())
            except (ValueError, ElementTree.ParseError):  # stopped in the middle of writing them
                lines.append(failure(name, "its results are damaged"))
    return lines


def faster_path(lines: Sequence[Line]) -> str:
    """From the rows that have a time on both paths. Rows of one name share their times."""
    ms = {
        name: [float(cell.partition(" ms")[0].replace(",", "")) for cell in (portable, triton)]
        for name, portable, triton, *_, verdict in lines
        if verdict in ("met", "missed")
    }
    if not (ratios := [portable / triton for portable, triton in ms.values()]):
        return "Nothing was timed on both paths, so neither is known to be the faster."
    winner = "Triton's kernels"
    if statistics.geometric_mean(ratios) <= 1:
        winner, ratios = "PyTorch's operators", [1 / ratio for ratio in ratios]
    return (
        f"**{winner} are the faster path**: {times(statistics.geometric_mean(ratios))} the other's "
        f"speed in the geometric mean of {len(ratios)} timings, which range from "
        f"{times(min(ratios))} to {times(max(ratios))}."
    )


def version(package: str) -> str:
    found = next(iter(metadata.distributions(name=package)), None)
    return f"{package} {found.version}" if found else f"no {package}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="go through every part in miniature on the CPU, under Triton's interpreter",
    )
    rehearse, start = parser.parse_args().rehearse, time.monotonic()
    if not rehearse and not torch.cuda.is_available():
        print(
            f"No GPU: PyTorch {torch.__version__} finds no CUDA or ROCm device, so nothing was "
            "checked or timed. To try this script on the CPU, pass --rehearse.",
            file=sys.stderr,
        )
        return 2
    device_name = "no GPU" if rehearse else torch.cuda.get_device_name()
    lines = run_all(PARTS, "cpu" if rehearse else "cuda")

    if rehearse:
        print("A rehearsal on the CPU: none of this says anything about a GPU.\n")
    else:
        print("Paste what follows into docs/details/gpu.md.\n")
    print("## Measured\n\n`python benchmarks/gpu.py`, on ", end="")
    seconds = f"in {time.monotonic() - start:.0f} s."
    machine(device_name, f"torch {torch.__version__}", version("triton"), seconds)
    print("A speed is a multiple of the peer's. Triton's targets are for an H100.")
    header(*COLUMNS)
    for line in lines:
        row(*line)
    print(f"\n{faster_path(lines)}")
    return int(any(line[-1].startswith("FAILED") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
