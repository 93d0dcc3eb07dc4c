"""Check and time gradgate on a GPU, and print one table.

It needs no network and no build: only a checkout, torch, triton, numpy, array-api-compat, pytest
and hypothesis. The exit status is 0 if every check passes, 1 if one fails, and 2 with no GPU.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch
from harness import TINY, Shapes, figure, header, in_turn, machine, row, times

ROOT = Path(__file__).resolve().parents[1]
PATHS = ("portable", "triton")

SUITES = {
    "Conformance suite": ["test_conformance", "test_conformance_adaptive"],
    "Triton's tables, rounding and steps": ["test_torch_triton"],
    "CUDA graphs, streams, several devices": ["test_torch_waiting_graphs"],
    'No wait under `set_sync_debug_mode("error")`': ["test_torch_waiting"],
}
REHEARSED = "limit_of_zero or one_launch or without_a_warm_up or drop_ins_never_wait"


class Setting(NamedTuple):
    device: str
    large: Shapes
    small: Shapes
    seconds: float
    rounds: int


class Line(NamedTuple):
    name: str
    portable: str
    triton: str
    peer: str = ""
    target: str = ""
    verdict: str = ""


def check(setting: Setting) -> Iterator[Line]:
    """Run the tests in a process of their own, so that a fault of the device ends only that."""
    stems = [name for names in SUITES.values() for name in names]
    files = [str(next((ROOT / "tests").rglob(f"{stem}.py"))) for stem in stems]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), *sys.path[1:]]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "GRADGATE_TEST_DEVICE": setting.device,
    }
    with tempfile.TemporaryDirectory() as folder:
        results, options = Path(folder, "results.xml"), Path(folder, "pytest.ini")
        options.write_text("[pytest]\nmarkers = slow\n")  # the project's own need plug-ins
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command += ["-c", str(options), f"--rootdir={ROOT}", f"--confcutdir={ROOT}"]
        command += [f"--junitxml={results}", *files]
        command += ["-k", REHEARSED] if setting.device == "cpu" else []
        try:
            subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr, timeout=330)
        except subprocess.TimeoutExpired:
            print("The tests ran out of time.", file=sys.stderr)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    for name, modules in SUITES.items():
        own = [case for case in cases if set(case.attrib["classname"].split(".")) & set(modules)]
        by_path: dict[str, list[bool]] = {path: [] for path in PATHS}
        for case in own:
            label = case.attrib["classname"] + case.attrib["name"]
            path = "triton" if "triton" in label else "portable"
            by_path[path].append(not {"failure", "error", "skipped"} & {part.tag for part in case})
        cells = [f"{sum(passed)} of {len(passed)}" if passed else "" for passed in by_path.values()]
        good = own and all(map(all, by_path.values()))
        yield Line(name, *cells, target="all pass", verdict="passed" if good else "FAILED")


def make_parameters(shapes: Shapes, device: str) -> list[torch.Tensor]:
    parameters = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    return parameters


def race(
    setting: Setting,
    parameters: list[torch.Tensor],
    ours: Callable[[], object],
    peers: Mapping[str, Callable[[], object]],
) -> dict[str, float]:
    """Times in ms for each path and each peer, from an idle device until it is idle again."""
    grads, sources = [p.grad for p in parameters], [p.detach() for p in parameters]

    def finished(work: Callable[[], object], path: str = "") -> Callable[[], None]:
        def run() -> None:
            os.environ["GRADGATE_KERNELS"] = path
            work()
            if setting.device == "cuda":
                torch.cuda.synchronize()

        return run

    contenders = {path: finished(ours, path) for path in PATHS}
    contenders |= {name: finished(work) for name, work in peers.items()}
    restore = finished(lambda: torch._foreach_copy_(grads, sources))
    return in_turn(contenders, restore, setting.seconds, setting.rounds)


def speed(name: str, ms: Mapping[str, float], peer: str, target: float | None = None) -> Line:
    """A line with each path's time, and its speed as a multiple of the peer's."""
    cells = [f"{figure(ms[path])} ms, {times(ms[peer] / ms[path])}" for path in PATHS]
    line = Line(name, *cells, peer=f"{peer}: {figure(ms[peer])} ms")
    if target is None:
        return line
    met = ms[peer] / ms["triton"] >= target
    return line._replace(target=times(target), verdict="met" if met else "missed")


def time_all(setting: Setting) -> Iterator[Line]:
    import gradgate.torch
    from gradgate.torch import optim

    def clip(
        own: list[torch.Tensor], limit: float, **more: Callable[[], object]
    ) -> dict[str, float]:
        peers = {
            "foreach": lambda: torch.nn.utils.clip_grad_norm_(own, limit, foreach=True),
            **more,
        }
        return race(setting, own, lambda: gradgate.torch.clip_grad_norm_(own, limit), peers)

    small = make_parameters(setting.small, setting.device)
    yield speed(f"Clip {len(small):,} small tensors", clip(small, 1.0), "foreach", 5)

    large = make_parameters(setting.large, setting.device)
    flat = torch.ones(sum(map(torch.numel, large)), device=setting.device)
    size = f"{len(flat):,} float32"
    ms = clip(large, 1e9, floor=flat.sum)
    yield speed(f"Clip {size}, limit not reached", ms, "floor", 1 / 1.1)
    yield speed(f"Clip {size}, limit not reached", ms, "foreach", 2.5)
    ms = clip(large, 1.0, floor=lambda: (flat.sum(), flat.mul_(-1)))
    yield speed(f"Clip {size}, limit reached", ms, "floor", 1 / 1.1)
    yield speed(f"Clip {size}, limit reached", ms, "foreach")

    ours, theirs = optim.AdamW(large, clip=1.0), torch.optim.AdamW(large, fused=True)
    ms = race(setting, large, ours.step, {"fused AdamW alone": theirs.step})
    yield speed(f"Clip and AdamW, {size}", ms, "fused AdamW alone", 0.9)


def on_the_gpu() -> Setting:
    """A billion elements, or as many as fit: with both optimizers, each takes 28 bytes."""
    size = 2000 * 2000
    count = max(1, min(250, torch.cuda.mem_get_info()[0] // (36 * size)))
    return Setting("cuda", [(2000, 2000)] * count, TINY, seconds=5.0, rounds=7)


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
    os.environ["TRITON_INTERPRET"] = str(int(rehearse))
    sys.path.insert(1, str(ROOT / "src"))
    setting = (
        Setting("cpu", [(50, 50)], TINY[:3], seconds=0, rounds=1) if rehearse else on_the_gpu()
    )

    lines = list(check(setting))
    passed = all(line.verdict == "passed" for line in lines)
    if passed:
        lines += time_all(setting)
    machine(
        "no GPU" if rehearse else torch.cuda.get_device_name(),
        f"torch {torch.__version__}",
        f"Triton {import_module('triton').__version__}",
        f"{time.monotonic() - start:.0f} s",
    )
    if rehearse:
        print("A rehearsal on the CPU: none of this says anything about a GPU.")
    print("Targets are Triton's speed on an H100, as a multiple of the peer's.")
    header("Check", "Portable", "Triton", "Peer", "Target", "Verdict")
    for line in lines:
        row(*line)
    if not passed:
        print("\nA check failed, so nothing was timed.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
