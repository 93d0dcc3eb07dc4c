"""Run `gradgate check` on the corpus, and print the last figures of docs/evidence/check.md."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from check_corpus import LOOPS, findings_of
from harness import header, row


def codes_found(ranks: int) -> dict[str, list[str]]:
    warnings.simplefilter("ignore")  # the hosts' advice on workers, devices and the like
    logging.disable(logging.WARNING)
    names = [name for name, loop in LOOPS.items() if loop.ranks == ranks]
    return {name: [finding.code for finding in findings_of(name)[0]] for name in names}


def on_rank(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(minutes=2), world_size=2, rank=rank)
    torch.save(codes_found(ranks=2), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def main() -> None:
    found = codes_found(ranks=1)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (folder,), nprocs=2)
        found |= torch.load(f"{folder}/0.pt")

    faulty = {name: loop for name, loop in LOOPS.items() if loop.codes}
    right = {name: loop for name, loop in LOOPS.items() if not loop.codes}
    hits = sum(set(loop.codes) <= set(found[name]) for name, loop in faulty.items())
    alarms = sum(bool(set(found[name]) - set(loop.codes)) for name, loop in LOOPS.items())
    print(f"Found: {hits} of {len(faulty)} faulty loops.", end=" ")
    print(f"False alarms: {alarms}, in those and in {len(right)} right loops.")

    header("Code", "Faulty loops found", "Public reports of such faults")
    for code in sorted({code for loop in faulty.values() for code in loop.codes}):
        own = {name: loop for name, loop in faulty.items() if code in loop.codes}
        reports = [loop.report.split() for loop in own.values() if loop.report]
        links = [f"[{name}](https://github.com/{name}/issues/{number})" for name, number in reports]
        row(
            f"`{code}`",
            f"{sum(code in found[name] for name in own)} of {len(own)}",
            ", ".join(links),
        )


if __name__ == "__main__":
    main()
