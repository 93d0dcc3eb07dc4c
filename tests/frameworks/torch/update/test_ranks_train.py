"""Gate.train on two ranks, each of which drops, splits and runs out of batches on its own."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.parallel import WRAPS, after_large_batches, data_of, gated, weights_of
from support.reference import close
from support.toy import Rig, Toy, loss_of, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from gradgate import Budget
from gradgate.torch import Gate

two = ranks.fixture(2)
DOUBLE = torch.float64
MARK = 7.0


def rows(batch):
    return len(batch[0])


def marked_loss(model, batch):
    """A batch that starts with the mark has a finite loss, and NaN in its gradients."""
    inputs, targets = batch
    outputs = model(inputs)
    trap = (outputs.sum() * 0 + (inputs[:, 0] != MARK).all()).sqrt()
    return (outputs - targets).square().sum() / len(inputs) + trap


def spoiled(rank, count, faults):
    data = data_of(rank, count)
    for (faulty_rank, index), value in faults.items():
        if faulty_rank == rank:
            data[index][0][0, 0] = value
    return data


def good_windows(counts, faults):
    return [
        [
            b
            for rank in range(2)
            for i, b in enumerate(data_of(rank, counts[rank]))
            if i // 2 == window and (rank, i) not in faults
        ]
        for window in range((max(counts) + 1) // 2)
    ]


def _train(rank, setup, counts, faults, capacities=(9, 9)):
    def loss(batch):
        if rows(batch) > capacities[rank]:
            model(batch[0])
            raise torch.OutOfMemoryError
        return marked_loss(model, batch)

    model, gate = gated(setup, network(DOUBLE), accumulate=2, on_nonfinite="drop")
    split = min(capacities) < 9
    reports = list(gate.train(spoiled(rank, counts[rank], faults), loss, weight=rows, split=split))
    dropped = [2 * report.step + position for report in reports for position in report.dropped]
    assert dropped == sorted(index for faulty_rank, index in faults if faulty_rank == rank)
    return weights_of(model), gate.drops, [report.norm for report in reports]


FAULTS = {
    "none": {},
    "data": {(1, 1): math.nan},
    "backward": {(0, 2): MARK},
    "a rank's whole window": {(1, 0): math.nan, (1, 1): MARK, (0, 0): MARK},
}


@pytest.mark.parametrize("setup", WRAPS)
@pytest.mark.parametrize("counts", [(4, 4), (5, 2)])
@pytest.mark.parametrize("faults", FAULTS.values(), ids=list(FAULTS))
def test_ranks_drop_and_run_out_on_their_own(two, setup, counts, faults):
    first, second = two.run(_train, setup, counts, faults)
    assert first == second
    assert first[:2] == (after_large_batches(*good_windows(counts, faults)), len(faults))


@pytest.mark.parametrize("setup", WRAPS)
def test_a_rank_with_no_batch_at_all(two, setup):
    first, second = two.run(_train, setup, (0, 3), {})
    assert first == second
    assert first[0] == after_large_batches(*good_windows((0, 3), {}))


@pytest.mark.parametrize("setup", ["DDP", "bucket views", "no wrapper"])
@pytest.mark.parametrize("capacities", [(9, 1), (2, 3)])
def test_ranks_split_on_their_own(two, setup, capacities):
    first, second = two.run(_train, setup, (5, 4), FAULTS["backward"], capacities)
    assert first == second
    assert first[0] == after_large_batches(*good_windows((5, 4), FAULTS["backward"]))


def _split_under_fsdp(rank):
    model, gate = gated("FSDP2", Toy(2))
    with pytest.raises(ValueError, match="split= cannot be right under FSDP"):
        gate.train([1.0], model, split=True)


def test_split_is_refused_under_fsdp(two):
    two.run(_split_under_fsdp)


def _reductions(rank, split, log):
    rig, seen, passes = Rig(wrap=DDP, accumulate=3, on_nonfinite="drop", log=log), [], []

    def hook(state, bucket):
        seen.append(len(passes))
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    rig.model.register_comm_hook(None, hook)
    data = [2.0 * rank] * 7
    list(rig.gate.train(data, lambda x: passes.append(x) or rig.model(x), split=split))
    healthy = list(seen)
    rig.gate.update([math.nan if rank else 1.0], rig.model)
    return healthy, rig.used


@pytest.mark.parametrize(("split", "passes"), [(False, [3, 6, 7]), (True, [])])
def test_ddp_reduces_in_a_healthy_windows_last_backward_pass(two, tmp_path, split, passes):
    assert two.run(_reductions, split, tmp_path / "log") == [(passes, [close([1])] * 4)] * 2
    assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["drops"] == 1


def _budget(rank, setup, way, counts):
    model, gate = gated(setup, network(DOUBLE), accumulate=Budget(12))
    data = data_of(rank, counts[rank])
    if way == "train":
        list(gate.train(data, lambda batch: loss_of(model, batch), weight=rows))
    for batch in gate.epoch(data) if way == "backward" else ():
        gate.backward(loss_of(model, batch), weight=rows(batch))
        gate.step()
    return weights_of(model)


@pytest.mark.parametrize(
    ("setup", "way", "counts"),
    [(setup, way, (7, 7)) for setup in ("DDP", "FSDP2") for way in ("train", "backward")]
    + [("DDP", "train", (7, 3)), ("DDP", "backward", (7, 3)), ("FSDP2", "train", (7, 3))],
)
def test_a_budget_counts_over_all_ranks(two, setup, way, counts):
    windows = [[]]
    for index in range(7):
        if sum(map(rows, windows[-1])) >= 12:
            windows.append([])
        windows[-1] += [data_of(rank, 7)[index] for rank in range(2) if index < counts[rank]]
    first, second = two.run(_budget, setup, way, counts)
    assert first == second == after_large_batches(*windows)


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b = Toy(2), Toy(2), Toy(2)

    def forward(self, batch):
        shared = self.trunk(1.0)
        pairs = ("a", self.a), ("b", self.b)
        return {key: (toy(batch["x"]) + shared) * batch[key] / batch[key] for key, toy in pairs}


def _heads(rank, setup, weighted):
    heads = Heads()
    if setup == "FSDP2":
        fully_shard(heads.b, mesh=init_device_mesh("cpu", (2,)))
    model, gate = gated(setup, heads, rate=1)
    counts = [(2, 1), (4, 0)] if rank and weighted else [(1, 3)] if weighted or rank else []
    data = [{"x": 6.0 * rank + 1, "a": torch.tensor(a), "b": torch.tensor(b)} for a, b in counts]
    weight = (lambda batch: {key: batch[key] for key in "ab"}) if weighted else None
    report = gate.update(data, model, weight=weight)
    return weights_of(model)[::2], report.skipped


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_several_losses_of_which_one_has_no_weight_in_a_batch(two, setup):
    assert two.run(_heads, setup, True) == [(close([-2, -43 / 7, -2.5]), False)] * 2
    assert two.run(_heads, setup, False) == [([-2, -7, -7], False)] * 2


def _error(rank, setup, where, at):
    def maybe_fail(place, index=at):
        if place == where and index == at and armed and (rank or setup == "FSDP2"):
            raise KeyError(place)

    def loader():
        for index, batch in enumerate(data):
            maybe_fail("loader", index)
            yield index, batch

    def loss(item):
        maybe_fail("forward", item[0])
        result = loss_of(model, item[1])
        maybe_fail("after forward", item[0])
        result.register_hook(lambda _: maybe_fail("backward", item[0]))
        return result

    model, gate = gated(setup, network(DOUBLE), accumulate=2)
    data, armed = data_of(rank, 2), True
    expected = (KeyError, where) if rank or setup == "FSDP2" else (RuntimeError, "on another rank")
    with pytest.raises(expected[0], match=expected[1]):
        list(gate.train(loader(), loss, weight=lambda item: rows(item[1])))
    armed = False
    (report,) = gate.train(loader(), loss, weight=lambda item: rows(item[1]), resume="skip")
    return weights_of(model), report.step


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
@pytest.mark.parametrize("where", ["loader", "forward", "after forward", "backward"])
@pytest.mark.parametrize("at", [0, 1])
def test_an_error_is_raised_on_all_ranks_and_changes_nothing(two, setup, where, at):
    expected = after_large_batches(data_of(0, 2) + data_of(1, 2))
    assert two.run(_error, setup, where, at) == [(expected, 0)] * 2


def _tensor_parallel(rank):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(DOUBLE), init_device_mesh("cpu", (2,)), plan)
    data, current = data_of(0, 3), []
    model[0].weight.register_hook(lambda g: g * (math.nan if rank and current[-1] == 5 else 1))
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), on_nonfinite="drop")
    report = gate.update(data, lambda b: current.append(rows(b)) or loss_of(model, b), weight=rows)
    return weights_of(model), report.dropped


def test_ranks_that_share_a_model_drop_the_same_batch(two):
    assert two.run(_tensor_parallel) == [(after_large_batches(data_of(0, 3)[::2]), (1,))] * 2


def _dropping_in_backward(rank, setup):
    model, gate = gated(setup, network(DOUBLE), accumulate=2, on_nonfinite="drop")
    for batch in gate.epoch(spoiled(rank, 4, FAULTS["data"])):
        gate.backward(loss_of(model, batch), weight=rows(batch))
        gate.step()
    return weights_of(model), gate.drops


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_backward_drops_a_bad_loss_on_one_rank(two, setup):
    expected = after_large_batches(*good_windows((4, 4), FAULTS["data"]))
    assert two.run(_dropping_in_backward, setup) == [(expected, 1)] * 2


def _named_losses(rank, weighted):
    model, gate = gated("DDP", network(DOUBLE))

    def losses_of(batch):
        loss = loss_of(model, batch)
        return {"whole": loss, "half": loss / 2}

    weight = (lambda batch: {"whole": rows(batch), "half": 1}) if weighted else None
    reports = gate.train(data_of(rank, 2 * rank), losses_of, weight=weight)
    return [dict(report.losses) for report in reports]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_rank_without_batches_reports_the_losses_by_name(two, weighted):
    first, second = two.run(_named_losses, weighted)
    assert first == second
    assert [losses["whole"] / losses["half"] for losses in first] == [close(2, 1e-12)] * 2
