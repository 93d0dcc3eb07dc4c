"""What a log costs: its writing beside the demo's step, and the report of a million updates."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import GPT2, header, machine, row

from gradgate._log.format import HEADER, encode
from gradgate._log.writer import TENSORS_EVERY, GateLog


def writing(folder: Path, updates: int = 4 * TENSORS_EVERY) -> None:
    """Each line is written straight after a real update, so the caches are as cold as in a run."""
    # A child's peak memory starts from its parent's, so PyTorch is loaded only after `report`.
    import torch

    from gradgate.torch import Gate

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import demo
    from tiny_transformer import mean_loss, read_text, uneven_batches

    model, optimizer = demo.start()
    gate = Gate(model, optimizer, clip=demo.LIMIT, accumulate=demo.WINDOW)
    writer, steps, writes = GateLog(folder / "demo.jsonl", TENSORS_EVERY), 0.0, 0.0
    for batch in uneven_batches(read_text()[0], updates * demo.WINDOW):
        start = time.perf_counter()
        gate.backward(mean_loss(model, batch), weight=batch.tokens)
        report = gate.step()
        middle = time.perf_counter()
        steps += middle - start
        if report:
            writer.write(report)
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
                '"weight":4096.0,"loss_scale":65536.0,"nonfinite_batches":[]}\n'
            )
    return spikes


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
    listed = {line.partition("</td>")[0] for line in page.read_text("utf-8").split("<tr><td>")}
    found = sum(str(step) in listed for step in spikes)

    # The floor is the parsing alone, of every seventh line.
    with log.open() as file:
        lines = [line for number, line in enumerate(file) if number % 7 == 0]
    start = time.perf_counter()
    for line in lines:
        json.loads(line)
    floor = 7 * (time.perf_counter() - start)

    header("updates", "log, MB", "report, s", "json.loads, s", "memory, MB", "page, MB", "spikes")
    sizes = log.stat().st_size / 1e6, page.stat().st_size / 1e6
    row(f"{updates:,}", sizes[0], seconds, floor, peak, sizes[1], f"{found:,} of {len(spikes):,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1_000_000)
    arguments = parser.parse_args()
    machine()
    with tempfile.TemporaryDirectory() as folder:
        report(Path(folder), arguments.updates)
        writing(Path(folder))
