"""Whatever happens on one rank, which stays alive, every rank goes on rightly or raises."""

import math
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import failures, ranks
from support.failures import outcome, own_group, windows, wrapped
from support.gates import DOUBLE, sgd
from support.parallel import WRAPS, after_large_batches, data_of, gated, weights_of
from support.toy import Toy, loss_of, network, stored
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from gradgate.torch import Gate

two = ranks.fixture(2)
both_ways = pytest.mark.parametrize("way", ["train", "backward"])


@both_ways
@pytest.mark.parametrize(("setup", "goes_on"), [("DDP", False), ("DDP", True), ("FSDP2", True)])
def test_a_failure_at_any_step_of_an_update(two, setup, way, goes_on):
    failures.check_every_call(two, setup, way, goes_on, trials=8)


def _one_leaves(rank, setup, way, how):
    def loader():
        for index, batch in enumerate(data_of(rank, 6)):
            if rank and index == 2 and how == "loader":
                raise OSError("no such file")
            yield batch

    def hook(report):
        if rank and how == "hook":
            raise OSError("disk full")
        if rank and how == "signal":
            signal.raise_signal(signal.SIGINT)

    def run():
        if how == "load":
            gate.load_state_dict({} if rank else gate.state_dict())
        for _ in windows(gate, model, way, loader()):
            if rank and how == "break":
                break

    with own_group() as group:
        model, gate = wrapped(setup, network(DOUBLE), group, accumulate=2, on_update=hook)
        error = outcome(run)
        return error, outcome(gate.flush) if not rank or (how, way) == ("loader", "train") else None


@both_ways
@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
@pytest.mark.parametrize("how", ["loader", "hook", "signal", "load", "break"])
def test_the_others_do_not_wait_for_a_rank_that_has_left(two, setup, way, how):
    (error, afterwards), (own_error, _) = two.run(_one_leaves, setup, way, how)
    assert (own_error is None) == (how == "break")
    if (how, way) == ("loader", "train"):
        assert ("failed on another rank" in error, afterwards) == (True, None)
    else:
        assert "Rank 1 left its gate" in error
        assert ("disk full" in error) == (how == "hook")
        assert afterwards == error  # and no collective was started


def _leaves_a_named_loop(rank, setup, way):
    def run():
        for index, batch in enumerate(loop):
            if rank and index == 1:
                raise OSError("disk full")
            if way == "backward":
                gate.backward(loss_of(model, batch))
                gate.step()

    with own_group() as group, mock.patch("logging.Logger.error") as logged:
        (model, gate), data = wrapped(setup, network(DOUBLE), group), data_of(rank, 6)
        loop = gate.epoch(data) if way == "backward" else gate.train(data, partial(loss_of, model))
        return outcome(run), str(logged.call_args)


@both_ways
@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_a_loop_is_left_even_if_its_iterator_has_a_name(two, setup, way):
    (error, logged), (own_error, _) = two.run(_leaves_a_named_loop, setup, way)
    assert (error is not None, "Rank 1 left its gate" in logged) == (True, True)
    assert "disk full" in own_error


def _all_leave(rank, setup, way):
    with own_group(patience=0.2) as group:
        model, gate = wrapped(setup, network(DOUBLE), group, accumulate=2)
        data = iter(data_of(rank, 4))
        for _ in range(2):
            for _ in windows(gate, model, way, data):
                time.sleep(0.7 * rank)  # as in saving a checkpoint
                break
            time.sleep(0.7 * rank)
        return weights_of(model)


@both_ways
@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_ranks_that_all_leave_wait_for_a_slow_one(two, setup, way):
    expected = [data_of(0, 4)[i : i + 2] + data_of(1, 4)[i : i + 2] for i in (0, 2)]
    assert two.run(_all_leave, setup, way) == [after_large_batches(*expected)] * 2


def _ctrl_c(rank, way):
    def loader():
        yield from data_of(rank, 3)
        if rank:
            time.sleep(0.2)
            signal.raise_signal(signal.SIGINT)
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        yield from data_of(rank, 3)

    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    with own_group() as group:
        model, gate = wrapped("DDP", network(DOUBLE), group, accumulate=2)
        return outcome(lambda: list(windows(gate, model, way, loader())))


@both_ways
def test_ctrl_c_on_both_while_one_reads_its_loader(two, way):
    assert two.run(_ctrl_c, way) == ["KeyboardInterrupt: "] * 2


def _fsdp_fails_alone(rank):
    with own_group() as group:
        model, gate = wrapped("FSDP2", network(DOUBLE), group)
        (loss := loss_of(model, data_of(rank, 1)[0])).register_hook(
            lambda grad: grad * (1 // (1 - rank))
        )
        return outcome(lambda: gate.backward(loss))


def test_under_fsdp_a_failure_on_one_rank_is_fatal_on_all(two):
    for error in two.run(_fsdp_fails_alone):
        assert "Rank 1 failed among the collectives of an update, with ZeroDivisionError" in error


def _fail_after_unlike_collectives(rank):
    """As under NCCL, whose collectives do not block."""

    def fail(_):
        if rank:
            dist.all_reduce(torch.ones(1), group=group, async_op=True)
        raise ZeroDivisionError

    with own_group() as group:
        model, gate = wrapped("FSDP2", network(DOUBLE), group)
        (loss := loss_of(model, data_of(rank, 1)[0])).register_hook(fail)
        return outcome(lambda: gate.backward(loss))


def test_ranks_that_fail_after_different_numbers_of_collectives_do_not_recover(two):
    for error in two.run(_fail_after_unlike_collectives):
        assert "not all ranks failed there" in error


def _second_failure(rank):
    def run():
        loss = loss_of(model, data_of(rank, 1)[0])
        if rank:
            loss.register_hook(mock.Mock(side_effect=torch.OutOfMemoryError))
            model.module[0].weight.new_zeros = lambda _: FullMemory.apply(torch.zeros(()))
        gate.backward(loss)
        gate.step()

    with own_group() as group:
        model, gate = wrapped("DDP", network(DOUBLE), group)
        before, error = weights_of(model), outcome(run)
        return error, weights_of(model) == before


class FullMemory(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        raise torch.OutOfMemoryError("still full")


def test_a_failure_while_keeping_in_step_raises_on_all(two):
    for error, is_unchanged in two.run(_second_failure):
        assert ("still full" in error, is_unchanged) == (True, True)


def _empty_piece(rank):
    def loss(batch):
        inputs, labels = batch
        if len(inputs) > 2:
            raise torch.OutOfMemoryError
        return F.cross_entropy(model(inputs), labels)

    inputs = data_of(0, 2)[1][0][:4]
    good = [(inputs, torch.tensor([0, 1, -100, -100])), (inputs[:1], torch.tensor([2]))]
    other = [(inputs[:2] * math.nan, torch.tensor([0, 1])), (inputs[2:], torch.tensor([1, 1]))]
    model, gate = gated("DDP", network(DOUBLE), on_nonfinite="drop")
    report = gate.update((good, other)[rank], loss, weight=lambda b: (b[1] >= 0).sum(), split=True)
    expected = network(DOUBLE)
    rows, labels = (torch.cat(parts) for parts in zip(*good, other[1], strict=True))
    F.cross_entropy(expected(rows), labels).backward()
    sgd(expected, 0.1).step()
    assert weights_of(model) == pytest.approx(weights_of(expected), abs=1e-12)
    return report.weight


def test_a_piece_with_no_labels_is_not_dropped_for_another_ranks_bad_batch(two):
    assert two.run(_empty_piece) == [5, 5]


def _inside_a_wrapper(rank, setup, is_wrapped_later):
    model = network(DOUBLE)
    gate = Gate(model, sgd(model)) if is_wrapped_later else None
    outer = WRAPS[setup](model)
    part = model[2] if setup == "FSDP2" else model
    with pytest.raises(ValueError, match="pass it the wrapper"):
        (gate or Gate(part, sgd(part))).update(data_of(rank, 1), lambda b: loss_of(outer, b))


@pytest.mark.parametrize(("setup", "later"), [("DDP", False), ("DDP", True), ("FSDP2", False)])
def test_a_model_inside_a_wrapper_is_refused(two, setup, later):
    two.run(_inside_a_wrapper, setup, later)


class Tables(nn.Module):
    def __init__(self, beside):
        super().__init__()
        self.a, self.b = (nn.Embedding(2, 1, sparse=True) for _ in range(2))
        self.dense, self.beside = nn.Parameter(torch.zeros(1, 1)), beside
        (self.dense if beside == "table" else self.b).requires_grad_(False)

    def forward(self, ids, factor):
        return (
            (self.a(ids) + (self.b(ids) if self.beside == "table" else self.dense)) * factor
        ).sum()


def _sparse(rank, beside, length):
    model = DDP(Tables(beside))
    before = weights_of(model)
    gate = Gate(model, sgd(model), accumulate=length)
    for _ in range(length):
        gate.backward(model(torch.tensor([rank]), torch.tensor([[2.0 + 4 * rank]])))
        gate.step()
    return [round(then - now, 5) for then, now in zip(before, weights_of(model), strict=True)]


@pytest.mark.parametrize("length", [1, 2])
def test_sparse_gradients_that_share_their_values(two, length):
    assert two.run(_sparse, "table", length) == [[0, 1, 3, 1, 3]] * 2
    assert two.run(_sparse, "dense", length) == [[4, 1, 3, 0, 0]] * 2


def _joined(rank, way):
    model, gate = gated("DDP", network(DOUBLE), accumulate=2)
    with pytest.raises(RuntimeError, match="Remove it"), model.join():
        list(windows(gate, model, way, data_of(rank, 4 * rank)))


@both_ways
def test_join_is_refused_on_all_ranks(two, way):
    two.run(_joined, way)


def _static(rank, counts, capacities):
    def loss(batch):
        if len(batch[0]) > capacities[rank]:
            raise torch.OutOfMemoryError
        return loss_of(model, batch)

    model, gate = gated("static", network(DOUBLE), accumulate=2)
    list(gate.train(data_of(rank, counts[rank]), loss, split=min(capacities) < 9))
    return weights_of(model)


@pytest.mark.parametrize(("counts", "capacities"), [((4, 4), (9, 2)), ((4, 0), (9, 9))])
def test_a_static_graph_whose_ranks_make_different_passes(two, counts, capacities):
    data = [data_of(rank, count) for rank, count in enumerate(counts)]
    expected = after_large_batches(*(data[0][i : i + 2] + data[1][i : i + 2] for i in (0, 2)))
    assert two.run(_static, counts, capacities) == [expected] * 2


def _first_ranks_state(rank, way, kind):
    def loop(gate, resume):
        data = kind(map(float, range(2 + 6 * rank)))
        if way == "train":
            return gate.train(data, model, resume=resume)
        return (gate.backward(model(b)) or gate.step() for b in gate.epoch(data, resume=resume))

    def save(report):
        states.append(stored(gate.state_dict()))

    with own_group() as group:
        states = []
        model, gate = wrapped("DDP", Toy(), group, accumulate=2, on_update=save)
        list(loop(gate, None))
        dist.broadcast_object_list(states, 0)
        gate.load_state_dict(states[1])
        return outcome(lambda: list(loop(gate, "skip")))


@both_ways
@pytest.mark.parametrize("kind", [list, iter])
def test_one_ranks_state_is_refused_where_the_ranks_have_used_different_numbers(two, way, kind):
    for error in two.run(_first_ranks_state, way, kind):
        assert "a state for each rank" in error
