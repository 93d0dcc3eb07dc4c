"""A batch that the gate holds is its own, whatever the loader does with its memory."""

import array
import dataclasses
import gc
import io
import math
import queue
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.programs import run_python
from support.reference import close
from support.toy import Rig
from torch.utils.data import DataLoader


@pytest.mark.parametrize("drops", [False, True])
def test_a_loss_that_takes_its_batch_apart(drops):
    rig = Rig(on_nonfinite="drop" if drops else "skip")
    data = [{"x": torch.tensor([value])} for value in (2.0, math.nan if drops else 2.0)]
    rig.gate.update(data, lambda batch: rig.toy(batch.pop("x")))
    assert rig.used == [[2]]


def test_a_batch_may_be_made_in_inference_mode():
    with torch.inference_mode():
        batch = torch.tensor([2.0])
    rig = Rig()
    rig.gate.update([batch], lambda rows: rig.toy(rows.clone()))
    assert rig.toy.w.item() == -2


VALUES = [1.0, 2.0, 9.0, 4.0, 4.0, 4.0, 7.0, 1.0, 3.0, 8.0, 5.0, 2.0, 6.0, 6.0, 9.0, 1.0, 5.0]


LARGE = 20_000
"""Elements of an array that is too large to be recorded whole."""


@dataclasses.dataclass
class Sample:
    x: object = None


class Slotted:
    __slots__ = ("x",)


def in_place(make, read=lambda slot: slot):
    def fill(slot, value):
        read(slot)[:] = value

    return make, fill, read


def assigned(make):
    return make, lambda slot, v: setattr(slot, "x", torch.full((2,), v)), lambda slot: slot.x


def tensor_dict(size):
    from tensordict import TensorDict

    return TensorDict(x=torch.zeros(size), batch_size=[size])


def graph(size):
    from torch_geometric.data import Data

    return Data(x=torch.zeros(size))


class Fields(dict):
    """It keeps an array beside its items."""


def beside(holder, size):
    holder.x = torch.zeros(size)
    return holder


def over_numpy(wrap, read):
    """A new object each time, over the same memory."""
    return np.zeros, lambda slot, value: slot.fill(value) or wrap(slot), read


SLOTS = {
    "memoryview": in_place(lambda n: np.zeros(n).data, np.asarray),
    "array.array": in_place(lambda n: array.array("d", [0] * n), np.asarray),
    "ctypes": in_place(lambda n: np.ctypeslib.as_ctypes(np.zeros(n)), np.asarray),
    "BytesIO": in_place(lambda n: io.BytesIO(bytes(n)), lambda s: np.asarray(s.getbuffer())),
    "a dict's values": in_place(lambda n: {0: np.zeros(n)}.values(), lambda s: next(iter(s))),
    "a dict's attribute": in_place(lambda n: beside(Fields(), n), lambda slot: slot.x),
    "a tensor's attribute": in_place(lambda n: beside(torch.zeros(1), n), lambda slot: slot.x),
    "sparse": over_numpy(
        lambda a: torch.sparse_coo_tensor(
            torch.arange(len(a))[None], torch.from_numpy(a), check_invariants=False
        ),
        torch.Tensor.to_dense,
    ),
    "jagged": over_numpy(
        lambda a: torch.nested.nested_tensor_from_jagged(
            torch.from_numpy(a), torch.tensor([0, len(a)])
        ),
        lambda batch: batch.values(),
    ),
    "array": in_place(np.zeros),
    "tensor": in_place(torch.zeros),
    "through .data": in_place(torch.zeros, lambda slot: slot.data),
    "bfloat16": in_place(lambda n: torch.zeros(n, dtype=torch.bfloat16)),
    "strided": in_place(lambda n: torch.zeros(n, 2)[:, 0]),
    "nested": in_place(lambda n: ({"x": [Sample(torch.zeros(n))]},), lambda s: s[0]["x"][0].x),
    "bytes": in_place(bytearray, lambda slot: np.frombuffer(slot, np.uint8)),
    "TensorDict": in_place(tensor_dict, lambda slot: slot["x"]),
    "graph": in_place(graph, lambda slot: slot.x),
    "dict": (lambda _: {}, lambda slot, v: slot.update(x=[v]), lambda slot: slot["x"]),
    "list": (lambda _: [0], lambda slot, v: slot.__setitem__(0, v), lambda slot: slot),
    "dataclass": assigned(lambda _: Sample()),
    "object": assigned(lambda _: SimpleNamespace()),
    "slots": assigned(lambda _: Slotted()),
    "graph's field": assigned(graph),
}


def means(length, values=VALUES):
    return [close([np.mean(values[i : i + length])]) for i in range(0, len(values), length)]


def run(rig, way, loader, read):
    def loss_of(batch):
        return rig.toy(float(read(batch)[-1]))

    if way == "train":
        list(rig.gate.train(loader, loss_of))
    for batch in rig.gate.epoch(loader) if way == "epoch" else ():
        rig.gate.backward(loss_of(batch))
        rig.gate.step()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", SLOTS)
@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize(("way", "ring"), [("train", 1), ("train", 2), ("epoch", 1)])
def test_a_loader_that_refills_its_batches(kind, size, way, ring):
    make, fill, read = SLOTS[kind]

    def loader():
        slots = [make(size) for _ in range(ring)]
        for index, value in enumerate(VALUES):
            wrapped = fill(slots[index % ring], value)
            yield slots[index % ring] if wrapped is None else wrapped

    rig = Rig(accumulate=3)
    run(rig, way, loader(), read)
    assert rig.used == means(3)


@pytest.mark.parametrize("way", ["train", "epoch"])
@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize("pool", [2, 4, 8])
def test_a_thread_that_refills_a_buffer_once_the_next_is_asked_for(way, size, pool):
    free, full, values = queue.Queue(), queue.Queue(), VALUES * 3

    def fill():
        for value in values:
            buffer = free.get(timeout=30)
            time.sleep(0.001)
            full.put(buffer.fill_(value))

    def loader():
        for _ in range(pool):
            free.put(torch.zeros(size))
        threading.Thread(target=fill, daemon=True).start()
        for _ in values:
            yield (buffer := full.get(timeout=30))
            free.put(buffer)

    rig = Rig(accumulate=4)
    run(rig, way, loader(), lambda batch: time.sleep(0.003) or batch)
    assert rig.used == means(4, values)


def test_a_collate_function_with_out():
    buffer, rig = torch.zeros(1, 1), Rig(accumulate=3)
    rows = torch.tensor(VALUES)[:, None]
    run(rig, "train", DataLoader(rows, collate_fn=lambda r: torch.stack(r, out=buffer)), sum)
    assert rig.used == means(3)


def refilled(values, ring=1, size=LARGE):
    slots = [np.zeros(size) for _ in range(ring)]
    for index, value in enumerate(values):
        slots[index % ring][-1] = value  # which a sample of the array would miss
        yield torch.from_numpy(slots[index % ring])


def test_a_ring_that_the_windows_outgrow():
    rig = Rig(accumulate={0: 2})
    reports = rig.gate.train(refilled(VALUES, ring=4), lambda batch: rig.toy(batch[-1]))
    for _ in range(5):
        next(reports)
    rig.gate.accumulate = 7
    list(reports)
    assert rig.used == means(2, VALUES[:10]) + means(7, VALUES[10:])


def test_a_first_window_of_equal_values_proves_nothing():
    values, rig = [4.0] * 3 + VALUES, Rig(accumulate=3)
    run(rig, "train", refilled(values), lambda batch: batch)
    assert rig.used == means(3, values)


@pytest.mark.parametrize("size", [2, LARGE])
def test_a_loader_that_begins_to_refill_late_is_right_or_refused(size, alone):
    class Late:
        def __iter__(self):
            buffer = torch.zeros(size)
            for index, value in enumerate(VALUES):
                yield (buffer if index >= 9 else buffer.clone()).fill_(value)

    rig, loader = Rig(accumulate=3), Late()
    if size == LARGE:
        with pytest.raises(RuntimeError, match="write new batches into the memory"):
            run(rig, "train", loader, lambda batch: batch)
        assert rig.used == means(3)[:3]
    list(rig.gate.train(loader, lambda batch: rig.toy(batch[0]), resume="skip"))
    assert rig.used == means(3)


def test_update_holds_a_generators_batches_too():
    rig = Rig()
    rig.gate.update(refilled(VALUES[:3]), lambda batch: rig.toy(batch[-1]))
    assert rig.used == [[4]]


@pytest.fixture
def alone(monkeypatch):
    """Other tests leave threads and processes behind, beside which a trial lasts longer."""
    monkeypatch.setattr("gradgate.torch._passes.holding._has_company", bool)


def test_a_loader_that_reuses_nothing_is_soon_copied_no_more(monkeypatch, alone):
    given, seen, copies = [], [], []
    clone = torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda t: copies.append(t.numel()) or clone(t))

    def loader():
        for _ in range(80):
            given.append({"x": torch.ones(LARGE)})
            yield given[-1]

    rig = Rig(accumulate=8)
    list(rig.gate.train(loader(), lambda batch: seen.append(batch) or rig.toy(batch["x"][0])))
    assert all(ours is theirs for ours, theirs in zip(seen, given, strict=True))
    assert copies.count(LARGE) == 7


def test_a_constant_in_every_batch_is_copied_once(monkeypatch, alone):
    constant, copies, clone = torch.ones(LARGE), [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda t: copies.append(t.numel()) or clone(t))
    rig = Rig(accumulate=8)
    list(rig.gate.train(((constant, v) for v in VALUES), lambda batch: rig.toy(batch[1])))
    assert (rig.used, copies.count(LARGE)) == (means(8), 1)


def test_an_object_that_all_batches_share_stays_the_users():
    def loss_of(batch):
        batch[1].count += 1
        return rig.toy(batch[1].count)

    rig, meter = Rig(accumulate=3), SimpleNamespace(count=0)
    list(rig.gate.train(((value, meter) for value in VALUES[:3]), loss_of))
    assert (rig.used, meter.count) == ([[2]], 3)


def test_pinned_memory_stays_pinned(monkeypatch):
    """Memory cannot be pinned without a GPU, so only the request for it is seen."""
    asked, empty_like = [], torch.empty_like
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    monkeypatch.setattr(
        torch, "empty_like", lambda t, pin_memory: asked.append(pin_memory) or empty_like(t)
    )
    rig = Rig(accumulate=3)
    run(rig, "train", refilled(VALUES[:3]), lambda batch: batch)
    assert (rig.used, asked) == ([[4]], [True, True])


@pytest.mark.parametrize("options", [{}, {"on_nonfinite": "drop", "explain": True}], ids=str)
def test_only_one_windows_batches_are_alive(options):
    alive, counts = [], []

    def loader():
        for _ in range(40):
            counts.append(sum(each() is not None for each in alive) + 1)
            batch = torch.ones(2)
            alive.append(weakref.ref(batch))
            yield batch

    rig = Rig(accumulate=8, **options)
    reports = rig.gate.train(loader(), lambda batch: rig.toy(batch[0] + 0))
    gc.disable()
    try:
        for _ in range(3):
            next(reports)
        rig.gate.close()
        assert max(counts) == 8
        assert sum(each() is not None for each in alive[:-1]) == 0  # the generator has the last
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the workers are forked")
def test_a_long_window_gives_a_workers_shared_memory_back():
    output = run_python("""
        import resource, torch
        from gradgate.torch import Gate

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = torch.utils.data.TensorDataset(*torch.ones(4, 256, 1))
        loader = torch.utils.data.DataLoader(data, num_workers=1)
        model = torch.nn.Linear(1, 1)
        gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=128)
        print(len(list(gate.train(loader, lambda batch: model(sum(batch)).mean()))))
    """)
    assert output.split() == ["2"]


@pytest.mark.parametrize("way", ["assign", "div_", "pop", "NumPy"])
@pytest.mark.parametrize("bad", [0, 1, 5, 11])
def test_a_loss_that_changes_its_batch(way, bad):
    def loss_of(batch):
        if way == "assign":
            batch[0] = batch[0] / 255
        elif way == "pop":
            return rig.toy(batch.pop() / 255)
        else:
            batch[0] /= 255
        return rig.toy(batch[0])

    values = [math.nan if index == bad else 255 * value for index, value in enumerate(VALUES[:12])]
    make = np.array if way == "NumPy" else torch.tensor
    rig = Rig(accumulate=4, on_nonfinite="drop")
    list(rig.gate.train([[make([value])] for value in values], loss_of))
    assert rig.used == [close([np.nanmean(values[i : i + 4]) / 255]) for i in (0, 4, 8)]
