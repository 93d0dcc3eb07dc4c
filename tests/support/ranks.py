"""Real processes over gloo on loopback, kept between tests as they are slow to start."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

SECONDS = 120
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Importing these takes most of a rank's life. So ranks are forked from a process that has done so.
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "transformers.trainer"]
multiprocessing.set_forkserver_preload(["pytest", "hypothesis", *_PRELOADED])


def _serve(rank, size, store, pipe, environment):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    torch.seed()
    np.random.seed()
    # As in the tests' own process, a right program must get no warning from gradgate.
    warnings.filterwarnings("error", "The (gradients|ranks|weights) |No optimizer|A backward pass")
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=SECONDS), world_size=size, rank=rank
    )
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(rank, *arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    """`ranks.run(function, *arguments)` calls `function(rank, *arguments)` on every rank.

    The function is one at the top level of a test module. It returns plain values, not tensors.
    """

    def __init__(self, size, method="forkserver"):
        self._method = method
        self.size, self._processes, self._pipes = size, [], []

    def _start(self):
        context = multiprocessing.get_context(self._method)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (
                rank,
                self.size,
                Path(self._folder.name) / "store",
                theirs,
                dict(os.environ),
            )
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function, *arguments):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, 2 * SECONDS)
                assert ready, "the ranks hang"
                for pipe in ready:
                    done, results[pipe] = pipe.recv()
                    assert done, f"on rank {self._pipes.index(pipe)}:\n{results[pipe]}"
        except BaseException:
            self.stop()  # the others may be waiting in a collective
            raise
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []


def fixture(size, method="forkserver"):
    """In a test module: `two = ranks.fixture(2)`.

    Under "spawn" the ranks also hash differently, which shows any dependence on a set's order.
    """

    @pytest.fixture(scope="module")
    def pool():
        ranks = Ranks(size, method)
        yield ranks
        ranks.stop()

    return pool
