"""Running out of memory under Gate.train."""

import collections
import copy
import gc
import math
import sys
import weakref

import numpy as np
import pytest
import torch
from support.gates import rows
from support.programs import run_python
from support.toy import Rig, batches, large_batch_step, network, stored

from gradgate.torch import Gate

DOUBLE, OOM = torch.float64, torch.OutOfMemoryError


def test_a_state_with_no_limit_on_pieces_takes_the_gates_away():
    def loss_of(batch):
        rows.append(len(batch))
        if len(rows) == 1:
            raise torch.OutOfMemoryError
        return rig.toy(batch.mean())

    rig, rows = Rig(), []
    start = rig.gate.state_dict()
    rig.gate.update([torch.ones(4)], loss_of, split=True)
    rig.gate.load_state_dict(start)
    rig.gate.update([torch.ones(4)], loss_of, split=True)
    assert rows == [4, 2, 2, 4]


@pytest.mark.parametrize(
    ("error", "rows"),
    [
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), [2, 1, 1]),
        (MemoryError(), [2, 1, 1]),
        (RuntimeError("shapes cannot be multiplied"), None),
        (ValueError("not enough memory"), None),
    ],
)
def test_only_running_out_of_memory_cuts_a_batch(error, rows):
    def loss_of(batch):
        tried.append(len(batch))
        if len(batch) > 1:
            raise error
        return rig.toy(batch)

    rig, tried = Rig(), []
    if rows:
        rig.gate.update([torch.ones(2)], loss_of, split=True)
    else:
        with pytest.raises(type(error)):
            rig.gate.update([torch.ones(2)], loss_of, split=True)
    assert tried == (rows or [2])


def test_what_a_failed_pass_held_is_freed_before_the_next_try():
    def loss_of(batch):
        if len(batch) > 1:
            cycle = [torch.ones(1)]
            cycle.append(cycle)
            held.append(weakref.ref(cycle[0]))
            raise error
        assert held[0]() is None
        return rig.toy(batch)

    rig, held, error = Rig(), [], OOM()
    gc.disable()
    try:
        rig.gate.update([torch.ones(2)], loss_of, split=True)
    finally:
        gc.enable()


def test_a_batch_with_no_size_is_halved_ten_times_at_most():
    def loss_of(depth):
        tried.append(depth)
        raise OOM

    rig, tried = Rig(), []
    with pytest.raises(OOM):
        rig.gate.update(
            [0], loss_of, weight=lambda depth: 2**-depth, split=lambda depth: (depth + 1,) * 2
        )
    assert tried == list(range(11))


def test_a_cut_that_makes_nothing_smaller_is_not_tried():
    def loss_of(batch):
        tried.append(batch)
        assert len(tried) == 1
        raise OOM

    rig, tried = Rig(), []
    with pytest.raises(OOM):
        rig.gate.update([torch.ones(2)], loss_of, split=lambda batch: (batch, batch))


def test_halves_that_both_weigh_nothing_share_their_batchs_weight():
    def loss_of(batch):
        if len(batch) > 1:
            raise OOM
        return rig.toy(batch)

    rig, batch = Rig(), torch.tensor([1.0, 3.0])
    report = rig.gate.update([batch], loss_of, weight=lambda rows: len(rows) - 1, split=True)
    assert (report.weight, rig.toy.w.item()) == (1, -2)


def test_a_mapping_that_is_cut_keeps_its_class():
    def loss_of(batch):
        assert type(batch) is collections.UserDict
        if len(batch["x"]) > 1:
            raise OOM
        return rig.toy(batch["x"])

    rig = Rig()
    rig.gate.update([collections.UserDict(x=torch.tensor([1.0, 3.0]))], loss_of, split=True)
    assert rig.toy.w.item() == -2


def test_windows_that_need_no_cut_do_not_bring_a_larger_try_nearer():
    def loss_of(batch):
        rows.append(len(batch))
        if len(batch) > 1:
            raise OOM
        return rig.toy(batch)

    rig, rows = Rig(), []
    for size in [2] + [1] * 16 + [2]:
        rig.gate.update([torch.ones(size)], loss_of, split=True)
    assert rows.count(2) == 1


class Tight:
    """A network on a device that holds so many rows."""

    def __init__(self, capacity, where="forward", **options):
        self.capacity, self.where, self.tried = capacity, where, []
        self.model = network(DOUBLE)
        self.model.register_buffer("rows", torch.tensor(0))
        self.gate = Gate(self.model, torch.optim.SGD(self.model.parameters(), lr=0.1), **options)
        self.activation = lambda: None

    def loss(self, batch):
        assert self.activation() is None, "the last pass is still in memory"
        inputs, targets = batch
        self.tried.append(len(inputs))
        self.model.rows += len(inputs)
        hidden = self.model[0](inputs)
        if len(inputs) > self.capacity:
            self.activation = weakref.ref(hidden)
            self.fail() if self.where == "forward" else hidden.register_hook(self.fail)
        return (self.model[1:](hidden) - targets).square().sum() / len(inputs)

    @staticmethod
    def fail(*_):
        raise OOM

    def assert_equals_large_batches(self, *windows):
        expected = network(DOUBLE)
        for window in windows:
            large_batch_step(
                expected, torch.optim.SGD(expected.parameters(), lr=0.1), window, math.inf
            )
        torch.testing.assert_close(
            list(self.model.parameters()), list(expected.parameters()), rtol=1e-12, atol=1e-12
        )
        assert self.model.rows == sum(len(batch[0]) for window in windows for batch in window)


def by_rows(batch):
    return tuple(zip(*(part.tensor_split(2) for part in batch), strict=True))


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("split", [True, by_rows])
def test_out_of_memory_in_the_seventh_of_eight(caplog, where, split):
    tight, data = Tight(3, where), batches([2, 3, 1, 2, 3, 2, 11, 2], DOUBLE)
    report = tight.gate.update(data, tight.loss, weight=rows, split=split)
    tight.assert_equals_large_batches(data)
    assert (report.weight, tight.gate.batches) == (26, 8)
    assert "Memory ran out in step 0" in caplog.text
    assert "dropped" not in caplog.text


@pytest.mark.parametrize("split", [True, by_rows])
@pytest.mark.parametrize(("weight", "total"), [(None, 10), (1, 2)])
def test_without_weight_a_piece_counts_by_its_rows(split, weight, total):
    tight, data = Tight(2), batches([5, 5], DOUBLE)
    assert tight.gate.update(data, tight.loss, weight=weight, split=split).weight == pytest.approx(
        total
    )
    tight.assert_equals_large_batches(data)


@pytest.mark.parametrize("fault", ["data", "backward"])
def test_a_bad_piece_drops_its_whole_batch(fault):
    def loss(batch):
        zero = tight.model[2].bias.sum() * 0 + (batch[0][:, 0] != 7).all()
        return tight.loss(batch) + zero.sqrt()

    tight, data = Tight(2, on_nonfinite="drop"), batches([4, 5, 3], DOUBLE)
    data[1][0][4, 0] = math.nan if fault == "data" else 7
    assert tight.gate.update(data, loss, weight=rows, split=True).dropped == (1,)
    tight.assert_equals_large_batches(data[::2])


def test_the_size_is_remembered_and_a_larger_one_tried_now_and_then():
    tight, data = Tight(4), batches([8], DOUBLE)

    def tries(windows):
        tight.tried = []
        list(tight.gate.train(data * windows, tight.loss, split=True))
        return tight.tried.count(8)

    assert (tries(16), tries(32), tries(64)) == (1, 1, 1)
    resumed = Tight(4)
    resumed.gate.load_state_dict(stored(tight.gate.state_dict()))
    assert resumed.gate.state_dict() == tight.gate.state_dict()
    tight.capacity = 8
    assert (tries(4), tight.tried) == (4, [8] * 4)


@pytest.mark.parametrize("split", [True, by_rows, False])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_if_one_row_does_not_fit_nothing_has_changed(split, where):
    tight = Tight(0, where)
    before = copy.deepcopy([tight.model.state_dict(), tight.gate.state_dict()])
    with pytest.raises(OOM):
        tight.gate.update(batches([4], DOUBLE), tight.loss, split=split)
    assert tight.tried == ([4, 2, 1] if split else [4])
    torch.testing.assert_close(tight.model.state_dict(), before[0], rtol=0, atol=0)
    assert tight.gate.state_dict() == before[1]


Pair = collections.namedtuple("Pair", "inputs targets")


def encoding(inputs, targets):
    from transformers import BatchEncoding

    return BatchEncoding({"x": inputs, "y": targets})


def nested(inputs, targets):
    extras = {"text": list("abcde"), "ids": np.arange(5), "step": 3, "scale": torch.tensor(2)}
    return {"x": inputs, "y": [targets], **extras}


def from_nested(batch):
    assert batch["text"] == [chr(97 + i) for i in batch["ids"]]
    assert len(batch["text"]) == len(batch["x"])
    return batch["x"], batch["y"][0]


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda *parts: list(parts), tuple),
        (Pair, lambda batch: (batch.inputs, batch.targets)),
        (nested, from_nested),
        (encoding, lambda batch: (batch.to("cpu").x, batch.y)),
        (lambda *parts: torch.cat(parts, 1), lambda batch: batch.split(6, 1)),
    ],
)
def test_kinds_of_batch(pack, unpack):
    tight, data = Tight(2), batches([5], DOUBLE)
    tight.gate.update([pack(*data[0])], lambda batch: tight.loss(unpack(batch)), split=True)
    tight.assert_equals_large_batches(data)


@pytest.mark.parametrize(
    ("batch", "why"),
    [
        ((torch.ones(4), torch.ones(3)), r"its tensors have \[3, 4\] rows"),
        ((torch.ones(4), object()), "it holds a object"),
        ((torch.ones(4), np.ones(3)), "arrays of 4 and of 3 rows"),
        (["some", "text"], "it has no tensor"),
    ],
)
def test_a_batch_that_cannot_be_cut_asks_for_a_function(batch, why):
    tight = Tight(9)
    tight.gate.update([batch], lambda _: tight.loss(batches([1], DOUBLE)[0]), split=True)
    with pytest.raises(TypeError, match=f"{why}.* Pass split=f"):
        tight.gate.update([batch], tight.fail, split=True)


def test_a_function_cuts_what_has_no_tensors():
    tight, (batch,) = Tight(2), batches([7], DOUBLE)

    def loss(indices):
        return tight.loss(tuple(part[indices] for part in batch))

    tight.gate.update([list(range(7))], loss, split=lambda items: (items[::2], items[1::2]))
    tight.assert_equals_large_batches([batch])
    with pytest.raises(TypeError, match="must return two batches"):
        Tight(2).gate.update([[1, 2]], tight.fail, split=lambda items: items[0])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set from /proc")
def test_a_real_limit_on_memory():
    output = run_python("""
        import copy, resource, torch
        from gradgate.torch import Gate

        torch.set_num_threads(1)
        layers = [torch.nn.Linear(2, 2**15), torch.nn.Tanh(), torch.nn.Linear(2**15, 1)]
        model = torch.nn.Sequential(*layers).double()
        expected, inputs, sizes = copy.deepcopy(model), torch.randn(2048, 2).double(), []
        for part in inputs.split(64):
            (expected(part).square().sum() / 2048).backward()
        torch.optim.SGD(expected.parameters(), lr=0.1).step()

        def loss(batch):
            sizes.append(len(batch))
            return model(batch).square().mean()

        gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1))
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28 + 2**25, resource.RLIM_INFINITY))
        gate.update([inputs], loss, weight=len, split=True)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-9)
        print(sizes[0], sizes[-1])
    """)
    first, last = map(int, output.split())
    assert last <= 256 < first


@pytest.mark.parametrize(
    ("batch", "weight"),
    [
        ([torch.ones(6, 3) for _ in range(4)], lambda batch: len(batch)),
        ({"inputs": torch.ones(6, 3), "count": 6}, lambda batch: batch["count"]),
    ],
)
def test_halves_that_each_claim_the_whole_weight_are_refused(batch, weight):
    def too_large(_):
        raise OOM

    with pytest.raises(ValueError, match="each half the count of the whole"):
        Tight(0).gate.update([batch], too_large, weight=weight, split=True)


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_loss_that_takes_a_key_out_of_the_piece_that_fails(make):
    def loss_of(batch):
        if len(values := batch.pop("x")) > 1:
            raise torch.OutOfMemoryError
        return rig.toy(float(values[0]))

    rig, batch = Rig(), {"x": make([1.0, 2.0, 3.0, 6.0])}
    rig.gate.update([batch], loss_of, weight=lambda batch: len(batch["x"]), split=True)
    assert rig.used == [[3]]
