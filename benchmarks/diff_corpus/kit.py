"""Runs loops under the real observer, in forks of one Python that has imported everything.

That leaves out only the shell and the launcher, and the seconds that each new Python costs.
"""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import warnings
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradgate._diff.comparison import Judgement
from gradgate._diff.plan import Live, judge
from gradgate._launch.child import LauncherLine, Stopped
from gradgate._launch.folder import Folder
from gradgate.torch._diff.observer import DiffObserver

UPDATES, SECONDS = 10, 240


class Job(NamedTuple):
    loop: str
    ranks: int
    options: tuple[tuple[str, Any], ...]


Command = tuple[Job, ...]
"""Jobs that run one after the other, in one folder."""


def run(loop: str = "loops:plain", ranks: int = 1, **options: Any) -> Command:
    return (Job(loop, ranks, tuple(sorted(options.items()))),)


def resumed(loop: str = "loops:plain", forgets: str = "", **options: Any) -> Command:
    return run(loop, save_at=4, **options) + run(loop, resumes=True, forgets=forgets, **options)


def verdict_of(a: Command, b: Command) -> Judgement:
    return judge(live(a), live(b), UPDATES)


@cache
def live(command: Command) -> Live:
    """Each run is made once, however many pairs it is in."""
    return Live(partial(_results, command), UPDATES)


def _results(command: Command, settings: dict[str, Any], purpose: str) -> list[Any]:
    context = multiprocessing.get_context("forkserver")
    os.environ["PYTHONPATH"], path = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    context.set_forkserver_preload(["diff_corpus.preload"])
    try:
        with tempfile.TemporaryDirectory() as place:
            folder = Folder(place)
            for index, job in enumerate(command):
                ranks = [
                    context.Process(target=_rank, args=(job, rank, index, place, settings))
                    for rank in range(job.ranks)
                ]
                for rank in ranks:
                    rank.start()
                for rank in ranks:
                    rank.join(SECONDS)
                    rank.kill()
                assert all(rank.exitcode == 0 for rank in ranks), (job, purpose)
            results = [folder.read(f"{name}.result") for name in folder.names("result")]
    finally:
        del os.environ["PYTHONPATH"]
        os.environ.update({"PYTHONPATH": path} if path is not None else {})
    assert not any(reasons := [result["gave_up"] for result in results]), (command, reasons)
    return results


def _rank(job: Job, rank: int, index: int, place: str, settings: dict[str, Any]) -> None:
    gc.freeze()  # or each search for the model would go through all that was imported
    os.chdir(place)
    warnings.simplefilter("ignore")  # the hosts' advice on workers, devices and the like
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if job.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store, limit = f"file://{place}/store{index}", timedelta(seconds=SECONDS)
        dist.init_process_group("gloo", store, limit, world_size=job.ranks, rank=rank)
    loop = pkgutil.resolve_name(f"diff_corpus.{job.loop}")
    observer = DiffObserver(channel := LauncherLine(Folder(place), settings))
    with open(os.devnull, "w") as sys.stdout, suppress(Stopped):
        loop(**dict(job.options))
    sys.stdout = sys.__stdout__
    observer.finish()
    channel.close(is_fork=False)
    if job.ranks > 1:
        dist.barrier()
        dist.destroy_process_group()
