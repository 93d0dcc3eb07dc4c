"""In a loop of backward and step, a rank that cannot come is told from one that is only slow."""

import sys
import textwrap
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.failures import HANG_SECONDS, outcome, own_group, wrapped
from support.parallel import DOUBLE, after_large_batches, data_of, weights_of
from support.programs import run
from support.toy import loss_of, network
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from gradgate.torch import Gate
from gradgate.torch._distributed import status
from gradgate.torch._distributed.places import EXCHANGE, RankPlace, why_stuck

two, three = ranks.fixture(2), ranks.fixture(3)
PATIENCE, SLOW = 0.2, 1.0


class Norm(torch.nn.SyncBatchNorm):
    """PyTorch's own runs only on a GPU. This makes its collective, and changes no value."""

    def forward(self, x):
        if self.training:
            every = [torch.zeros(17) for _ in range(2)]
            dist.all_gather(every, torch.zeros(17), self.process_group)
        else:
            time.sleep(SLOW)
        return x


def model_of(setup, group):
    model = network(DOUBLE)
    if setup == "FSDP1":
        model[0] = FullyShardedDataParallel(model[0], group, device_id=torch.device("cpu"))
        return FullyShardedDataParallel(model, group, device_id=torch.device("cpu"))
    if setup == "FSDP2":
        model, gate = wrapped(setup, model, group)
        gate.close()
        return model
    model = DistributedDataParallel(model, process_group=group)
    if setup == "SyncBatchNorm":  # which DDP would refuse on a CPU
        model.module.append(Norm(3, affine=False, track_running_stats=False, process_group=group))
    return model


def gate_of(model, **options):
    return Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)


def feed(gate, model, data):
    for batch in data:
        gate.backward(loss_of(model, batch))
        gate.step()


def held(model):
    return [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]


def linger():
    """Stay alive, in no collective, until rank 0 has called ``release``."""
    store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + HANG_SECONDS
    while not store.add("released", 0) and time.monotonic() < deadline:
        time.sleep(0.02)
    store.add("released", -1)


def release():
    dist.distributed_c10d._get_default_store().add("released", 1)


def _short(rank, setup, then):
    def loop():
        feed(gate, model, data_of(rank, 6 if rank == 0 else 3))
        if then == "flush":
            gate.flush()
        elif then == "close":
            gate.close()
            linger()
        elif then == "barrier":
            dist.barrier(group)
        elif then == "gather":
            dist.gather(torch.ones(1), dst=0, group=group)
        elif then == "all_reduce":
            dist.all_reduce(torch.ones(3), group=group)

    with mock.patch("logging.Logger.error") as logged, own_group(PATIENCE) as group:
        model, seen = model_of(setup, group), []
        gate = gate_of(model, accumulate=3, on_update=lambda _: seen.append(held(model)))
        error = outcome(loop)
        if (rank, then) == (0, "close"):
            release()
        refusal = outcome(gate.flush) if rank == 0 else None
        is_unchanged = setup == "FSDP1" or [held(model)] == seen
    return error, refusal, str(logged.call_args), gate.updates, is_unchanged


LOCKSTEP = ["FSDP2", "FSDP1", "SyncBatchNorm"]


@pytest.mark.parametrize(
    ("setup", "then"),
    [(setup, then) for setup in LOCKSTEP for then in ("flush", "close", "barrier")]
    + [(setup, then) for setup in ("FSDP2", "DDP") for then in ("gather", "all_reduce", "world")],
)
def test_a_rank_that_runs_out_of_batches_ends_the_wait(two, setup, then):
    (error, refusal, logged, *state), (own, _, own_logged, *own_state) = two.run(
        _short, setup, then
    )
    assert state == own_state == [1, True]
    assert "give each rank as many" in refusal
    assert "give each rank as many" in logged + own_logged
    assert error == refusal or (setup == "SyncBatchNorm" and error)
    assert (own is None) == (then in ("close", "world"))
    assert then != "flush" or own == refusal


def _paired_with_weights(rank):
    """As under NCCL, which pairs the gate's all-gather with any other."""
    with own_group(PATIENCE) as group, mock.patch.object(status, "_is_gloo", return_value=False):
        gate = gate_of(model_of("DDP", group))
        if rank:
            return outcome(gate.flush)
        size = len(status.Status._fields) - len(status._FLAGS) + 1
        dist.all_gather(list(torch.zeros(2, size, dtype=DOUBLE)), torch.randn(size).double(), group)
        return None


def test_weights_are_not_taken_for_a_status(two):
    assert "has met another rank's collective" in two.run(_paired_with_weights)[1]


def _fails(rank, setup, how):
    def train():
        gate = Gate(model, torch.optim.SGD(model.parameters()), on_update=lambda _: gate)
        feed(gate, model, data_of(rank, 2))
        if rank:
            raise OSError("disk full")
        feed(gate, model, data_of(rank, 2))

    with own_group(PATIENCE) as group:
        model = model_of(setup, group)
        if rank == 0:
            error = outcome(train)
            release()
            return error
        try:
            train()
        except OSError:
            if how == "destroys":
                dist.destroy_process_group(group)
            if how != "afterwards":
                linger()
        return linger() if how == "afterwards" else None


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("in the handler", "Rank 1 left its gate with OSError('disk full')"),
        ("afterwards", "Rank 1 has let go of its gate"),
        ("destroys", "Rank 1 has destroyed its group"),
    ],
)
def test_a_rank_that_has_caught_its_error_outside_the_loop(two, setup, how, cause):
    assert cause in two.run(_fails, setup, how)[0]


def _slow(rank, setup):
    def pause():
        time.sleep(SLOW * (rank == 0))

    def step(gate, batch, fails=False):
        loss = sum(loss_of(model, batch) for _ in range(2)) / 2
        gate.backward(loss, weight=len(batch[0]))
        gate.step()
        if fails:
            raise OSError

    def first_phase():
        gate = Gate(model, optimizer)
        gate.cycle = gate
        step(gate, data[0], fails=True)

    def evaluate():
        with torch.no_grad():
            for batch in data:
                loss_of(model, batch)

    with own_group(PATIENCE) as group:
        model, data = model_of(setup, group), data_of(rank, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        try:
            first_phase()
        except OSError:
            pause()  # all ranks save a checkpoint
        evaluate()
        pause()
        gate = Gate(model, optimizer, accumulate=2)
        try:
            step(gate, data[1], fails=rank == 0)
        except OSError:
            pause()  # and the loop goes on
        step(gate, data[2])
        pause()
        dist.barrier()
        step(gate, data[3])
        pause()
        gate.flush()
        return weights_of(model)


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_a_slow_rank_is_waited_for(two, setup):
    parts = [slice(0, 1), slice(1, 3), slice(3, 4)]
    expected = after_large_batches(*(data_of(0, 4)[p] + data_of(1, 4)[p] for p in parts))
    assert two.run(_slow, setup) == [expected] * 2


def _evaluated_before_the_optimizer(rank):
    with own_group() as group:
        model = model_of("FSDP2", group)
        loss_of(model, data_of(rank, 1)[0])
        with pytest.raises(ValueError, match=r"model\.reshard\(\)"):
            gate_of(model)
        model.reshard()
        gate_of(model)


def test_an_optimizer_of_fsdp2s_gathered_parameters_is_refused(two):
    two.run(_evaluated_before_the_optimizer)


def _freezes_alone(rank, setup):
    with own_group() as group:
        model, gate = wrapped(setup, network(DOUBLE), group)
        feed(gate, model, data_of(rank, 1))
        before = weights_of(model)
        next(model.parameters()).requires_grad_(rank == 0)
        with pytest.raises(ValueError, match="frozen on some ranks"):
            feed(gate, model, data_of(rank, 1))
        return weights_of(model) == before


@pytest.mark.parametrize("setup", ["DDP", "no wrapper"])
def test_a_parameter_that_only_one_rank_freezes_is_an_error_on_all(two, setup):
    assert two.run(_freezes_alone, setup) == [True, True]


def _evaluates_alone(rank):
    with own_group(PATIENCE) as group:
        model = model_of("SyncBatchNorm", group)
        with gate_of(model) as gate:
            feed(gate, model, data_of(rank, 1))
            if rank == 0:
                loss_of(model.eval(), data_of(0, 1)[0])
                gate.clip = 1.0  # which would raise if the group had been given up
        dist.barrier(group)


def test_one_rank_may_evaluate_sync_batch_norm_after_the_others_have_closed(two):
    two.run(_evaluates_alone)


def _sends(rank):
    with own_group(PATIENCE) as group:
        model = model_of("DDP", group)
        gate = gate_of(model)
        for slow in (0, 2):
            for source in (1, 2) if rank == 0 else ():
                dist.recv(torch.ones(1), source, group)
            if rank:
                dist.send(torch.ones(1), 0, group)
            time.sleep(SLOW * (rank == slow))
            feed(gate, model, data_of(rank, 1))
        time.sleep(SLOW * (rank == 2))  # rank 1 is done with this gather before rank 0
        dist.gather_object(rank, [None] * 3 if rank == 0 else None, 0, group)
        gate.flush()
        return gate.updates


def test_sends_and_gathers_do_not_make_a_slow_rank_look_lost(three):
    assert three.run(_sends) == [2] * 3


PROGRAM = """
    import atexit, os, signal, sys, threading, time
    from datetime import timedelta

    import torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    torch.optim.SGD([torch.ones(1)])  # which imports much, so it comes before the fork
    how, child = sys.argv[1], os.fork()
    if (how, rank := int(not child)) == ("at exit", 1):
        atexit.register(time.sleep, 60)

    from gradgate.torch import Gate
    from gradgate.torch._distributed import watch

    watch.PATIENCE_SECONDS, watch.TICK_SECONDS = 0.2, 0.05
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(seconds=30), 2, rank)
    model = fully_shard(torch.nn.Linear(2, 2))
    gate = Gate(model, torch.optim.SGD(model.parameters()))
    if (how, rank) == ("thread", 1):
        threading.Thread(target=time.sleep, args=[60]).start()
    gate.backward(model(torch.ones(2)).sum())
    gate.step()
    if rank == 0:
        try:
            model(torch.ones(2))
        except RuntimeError as error:
            print(error)
        finally:
            os.kill(child, signal.SIGKILL)
    elif how == "killed":
        os._exit(1)
    elif how == "at exit":
        raise OSError("disk full")
"""


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("thread", "Rank 1 has ended its program, while rank 0 waits for it. If a rank has run"),
        ("at exit", "Rank 1 has ended its program with OSError('disk full')"),
        ("killed", "Another rank has ended"),
    ],
)
def test_a_rank_whose_program_has_ended(tmp_path, how, cause):
    command = sys.executable, "-c", textwrap.dedent(PROGRAM), how, tmp_path / "store"
    assert run(*command, GLOO_SOCKET_IFNAME=ranks.LOOPBACK).startswith(cause)


def on_nccl(rank, count, world=0, **fields):
    return RankPlace(rank, [count], {"data": [count], "world": [world]}, **fields)


IN_FLUSH = {"may_wait": True, "call": EXCHANGE, "group": "data"}


@pytest.mark.parametrize(
    ("one", "other", "is_stuck"),
    [
        (on_nccl(0, 5, **IN_FLUSH), on_nccl(1, 9), True),
        (on_nccl(0, 5, **IN_FLUSH), on_nccl(1, 5, may_wait=True), True),
        (on_nccl(0, 5, **IN_FLUSH), on_nccl(1, 5, **IN_FLUSH), False),
        (on_nccl(0, 5, **IN_FLUSH), on_nccl(1, 4), False),
        (on_nccl(0, 9, may_wait=True), on_nccl(1, 4), False),
        (on_nccl(0, 9, may_wait=True), on_nccl(1, 4, end="has ended"), True),
        (on_nccl(0, 9, may_wait=True), on_nccl(1, 9, end="has ended"), False),
        (on_nccl(0, 9, may_wait=True), on_nccl(1, 4, 1, call="barrier()", group="world"), True),
        (on_nccl(0, 9, may_wait=True), on_nccl(1, 9, 1, call="barrier()", group="world"), False),
        (on_nccl(0, 9, may_wait=True), on_nccl(1, 4, call="barrier()", group="stages"), False),
    ],
)
def test_where_collectives_are_only_enqueued_their_counts_decide(one, other, is_stuck):
    assert bool(why_stuck(one, other, "data")) == bool(why_stuck(other, one, "data")) == is_stuck
