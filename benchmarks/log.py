"""What a log costs: its writing beside the demo's step, and the report of a million updates."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import GPT2, header, machine, row
from playwright.sync_api import sync_playwright

from gradgate._log.format import HEADER, encode
from gradgate._log.writer import TENSORS_EVERY, GateLog


def writing(folder: Path, updates: int = 4 * TENSORS_EVERY) -> None:
    """Each line is written straight after a real update, so the caches are as cold as in a run."""
    # A child's peak memory starts from its parent's, so PyTorch is loaded only after `report`.
    import torch

    from gradgate.torch import Gate

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import demo
    from demo_faults import tokens_in, with_features
    from tiny_transformer import read_text, uneven_batches

    model, optimizer = demo.start()
    gate = Gate(model, optimizer, clip=demo.LIMIT, accumulate=demo.WINDOW)
    writer, steps, writes = GateLog(folder / "demo.jsonl", TENSORS_EVERY), 0.0, 0.0
    for batch in map(with_features, uneven_batches(read_text()[0], updates * demo.WINDOW)):
        start = time.perf_counter()
        gate.backward(model.loss(batch), weight=tokens_in(batch))
        report = gate.step()
        middle = time.perf_counter()
        steps += middle - start
        if report:
            writer.write(report, epoch=0, lr=optimizer.param_groups[0]["lr"])
            writes += time.perf_counter() - middle
    header("threads", "the demo's update, ms", "its line of the log, ms", "share")
    means = 1000 * steps / updates, 1000 * writes / updates
    row(str(torch.get_num_threads()), *means, f"{writes / steps:.2%}")


def write_long_log(path: Path, updates: int) -> list[int]:
    """A log with GPT-2's number of tensors, and a spike every 997 updates. Returns the spikes."""
    random = np.random.default_rng(0)
    names = [f"transformer.h.{i // 12}.part_{i % 12}.weight" for i in range(len(GPT2))]
    usual = random.lognormal(-3, 1, len(names))
    norms = random.lognormal(0, 0.1, updates)
    spikes = list(range(500, updates, 997))
    norms[spikes] *= random.uniform(3, 30, len(spikes))
    # Most of the time would go into printing these, so a few rows serve in turn.
    rows = [usual * random.lognormal(0, 0.2, len(names)) for _ in range(101)]
    texts = [encode(dict(zip(names, own.tolist(), strict=True))).decode().strip() for own in rows]
    with path.open("w") as file:
        file.write(HEADER.decode())
        for step, norm in enumerate(norms.tolist()):
            due = step % TENSORS_EVERY == 0 or norm > 2
            tensors = f'"tensor_norms":{texts[step % len(texts)]},' if due else ""
            file.write(
                f'{{"step":{step},"norm":{norm},"norm_after":{min(norm, 1.2)},'
                f'"clipped":{"true" if norm > 1.2 else "false"},"skipped":false,"reason":null,'
                f'{tensors}"nonfinite":[],"loss":{2 + norm / 10 + 8 / (1 + step / 9999)},'
                '"weight":4096.0,"loss_scale":65536.0,"nonfinite_batches":[],'
                f'"time":{1.8e9 + step / 3:.3f},"epoch":{step // 50_000},'
                f'"lr":{6e-4 * (1 - step / updates)}}}\n'
            )
    return spikes


def seconds_to_open(page: Path) -> float:
    """From asking a running Chromium for the page until its last chart is drawn."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("body[aria-busy=false]")
        return time.perf_counter() - start


def report(folder: Path, updates: int) -> None:
    log, page = folder / "long.jsonl", folder / "long.html"
    spikes = write_long_log(log, updates)
    start = time.perf_counter()
    command = [sys.executable, "-m", "gradgate", "report", log, "-o", page]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    assert status == 0
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    data = re.findall('id="data">(.*?)</script>', page.read_text("utf-8"))[0]
    marked = {step for step, *_ in json.loads(data)["runs"][0]["events"]["marks"]}
    found = len(marked.intersection(spikes))

    # The floor is the parsing alone, of every seventh line.
    with log.open() as file:
        lines = [line for number, line in enumerate(file) if number % 7 == 0]
    start = time.perf_counter()
    for line in lines:
        json.loads(line)
    floor = 7 * (time.perf_counter() - start)

    columns = {
        "log, MB": log.stat().st_size / 1e6,
        "report, s": seconds,
        "json.loads, s": floor,
        "memory, MB": peak,
        "page, MB": page.stat().st_size / 1e6,
        "opens in, s": seconds_to_open(page),
        "spikes": f"{found:,} of {len(spikes):,}",
    }
    header("updates", *columns)
    row(f"{updates:,}", *columns.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1_000_000)
    arguments = parser.parse_args()
    machine()
    with tempfile.TemporaryDirectory() as folder:
        report(Path(folder), arguments.updates)
        writing(Path(folder))
