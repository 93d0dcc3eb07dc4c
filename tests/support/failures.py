"""Two ranks, of which one fails at a chosen call inside gradgate, and then stays alive."""

import faulthandler
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradgate
from gradgate.torch import Gate
from gradgate.torch._distributed import watch
from support.parallel import data_of
from support.toy import loss_of, network

HANG_SECONDS = 20
SOURCE = str(Path(gradgate.__file__).parent)
# What reports a failure, or hands it on, must itself work.
_FILES = ("watch.py", "channel.py", "signals.py", "errors.py")
_NAMES = {"enter", "leave", "together", "_together", "attending", "in_pass", "passes_meet"}
_NAMES |= {"in_lockstep", "_run", "require_open", "announcing_failure", "__bool__"}
_ENTRIES = {"operate", "backward", "_backward", "step", "flush", "_update"}


class Injected(Exception):
    pass


@contextmanager
def own_group(patience=0.5):
    """A group that may be ended. No rank leaves the block, or ends, before the other is done."""
    group = dist.new_group(timeout=timedelta(seconds=HANG_SECONDS))
    start = time.monotonic()
    with mock.patch.multiple(watch, PATIENCE_SECONDS=patience, TICK_SECONDS=0.05):
        faulthandler.dump_traceback_later(HANG_SECONDS - 2, file=sys.__stderr__)  # where it waits
        try:
            yield group
        finally:
            faulthandler.cancel_dump_traceback_later()
        assert time.monotonic() - start < HANG_SECONDS, "this rank has waited for the time-out"
        dist.barrier()
    # The watcher looks at every group, and hundreds of them would starve the test's own thread.
    # The group itself stays: gloo can deadlock if a DDP module is the last to let go of it.
    watch._channels.pop(group, None)


def wrapped(setup, model, group, **options):
    if setup == "FSDP2":
        mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=(group.group_name,))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    elif setup != "no wrapper":
        model = DDP(model, process_group=group, static_graph=setup == "static")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data_group = group if setup == "no wrapper" else None
    return model, Gate(model, optimizer, data_group=data_group, **options)


def windows(gate, model, way, data):
    if way == "train":
        yield from gate.train(data, lambda batch: loss_of(model, batch))
        return
    for batch in gate.epoch(data):
        gate.backward(loss_of(model, batch))
        if report := gate.step():
            yield report


def outcome(work):
    try:
        work()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return None


def fail_at_call(rank, setup, way, number, goes_on):
    """Returns the calls in an update, the failed one's name, the last error, and the weights."""
    calls, failed = [0], [None]

    def count(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(SOURCE) and not code.co_filename.endswith(_FILES)
        is_ours &= not (code.co_filename.endswith("stepwise.py") and code.co_name in _ENTRIES)
        if event == "call" and is_ours and code.co_name not in _NAMES and frame.f_lasti <= 2:
            calls[0] += 1
            if calls[0] == number:
                failed[0] = f"{Path(code.co_filename).name}:{code.co_name}"
                raise Injected

    def first_epoch():
        try:
            for index, _ in enumerate(windows(gate, model, way, data_of(rank, 6))):
                sys.setprofile(count if rank == 1 and index == 0 else None)
        finally:
            sys.setprofile(None)

    def both_epochs():
        with suppress(Exception if goes_on else ()):
            first_epoch()
        list(windows(gate, model, way, data_of(rank, 4)))

    with own_group() as group, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = network(torch.float64)
        model.insert(1, torch.nn.BatchNorm1d(8, dtype=torch.float64).eval())
        model, gate = wrapped(setup, model, group, accumulate=2, clip=1.0, health=1)
        error = outcome(both_epochs)
        weights = [p.tolist() for p in model.parameters()] if setup != "FSDP2" else gate.updates
        if goes_on:
            gate.close()
    return calls[0], failed[0], error, weights


def check_every_call(pool, setup, way, goes_on, trials):
    """Both ranks must end with the same weights, or both raise."""
    calls = pool.run(fail_at_call, setup, way, 0, goes_on)[1][0]
    assert calls > 100
    for number in range(1, calls, max(1, calls // trials)):
        (_, _, error, weights), (_, name, other_error, others) = pool.run(
            fail_at_call, setup, way, number, goes_on
        )
        assert name is not None
        # A rank that goes on with its next epoch may be done one epoch before the other.
        have_gone_on = other_error is None and weights == others
        assert (have_gone_on and (goes_on or not error)) or (error and other_error), (
            number,
            name,
            error,
            other_error,
        )
