"""Corners of running held batches again: probing, cutting, and what stays between the tries."""

import collections
import gc
import math
import weakref

import pytest
import torch
from support.toy import Rig, Toy

from gradgate.torch import Gate

OOM = torch.OutOfMemoryError


@pytest.mark.parametrize("scaled", [False, True])
def test_a_gradient_that_overflows_is_a_bad_batch_only_without_a_scaler(scaled):
    rig = Rig(on_nonfinite="drop", scaler=torch.amp.GradScaler("cpu") if scaled else None)
    report = rig.gate.update([2.0, 1e30], lambda value: rig.toy(value) * value)
    expected = (True, (), 0) if scaled else (False, (1,), -4)
    assert (report.skipped, report.dropped, rig.toy.w.item()) == expected


def test_the_random_numbers_after_a_window_do_not_depend_on_a_drop_of_its_last_batch():
    def after(last):
        torch.manual_seed(0)
        rig = Rig(on_nonfinite="drop")
        rig.gate.update([1.0, last], lambda value: rig.toy(value * torch.rand(1)))
        return torch.rand(1).item()

    assert after(math.nan) == after(1.0)


def test_a_loss_that_writes_to_its_batches_gets_one_warning():
    rig = Rig(on_nonfinite="drop")
    with pytest.warns(UserWarning, match="writes to its batch") as warned:
        rig.gate.update([torch.ones(1), torch.ones(1)], lambda batch: rig.toy(batch.mul_(2)))
    assert len(warned) == 1


def test_a_loader_may_write_to_a_batch_that_no_later_one_shares():
    def loader():
        yield (first := torch.ones(1))
        first.mul_(3)
        yield torch.ones(1)

    rig = Rig()
    rig.gate.update(loader(), rig.toy)
    assert rig.toy.w.item() == -2


def test_update_after_a_failed_step_gives_up_that_window():
    def fail(*_):
        handle.remove()
        raise OOM

    rig = Rig()
    handle = rig.optimizer.register_step_pre_hook(fail)
    with pytest.raises(OOM):
        rig.gate.update([100.0], rig.toy)
    report = rig.gate.update([2.0], rig.toy)
    assert (report.step, rig.gate.updates, rig.toy.w.item()) == (0, 1, -2)


def test_train_refuses_a_window_that_its_loops_body_has_opened():
    rig = Rig(accumulate=2)
    reports = rig.gate.train([1.0] * 4, rig.toy)
    next(reports)
    rig.feed(1.0)
    with pytest.raises(RuntimeError, match="still open"):
        next(reports)


def test_train_renews_the_copies_of_the_buffers():
    def loss_of(value):
        toy.mean.add_(value)
        return toy(value)

    toy = Toy()
    toy.register_buffer("mean", torch.zeros(1))
    gate = Gate(toy, torch.optim.SGD(toy.parameters()))
    toy.mean.fill_(5)
    list(gate.train([math.nan], loss_of))
    assert toy.mean.item() == 5


@pytest.mark.parametrize("weight", [{}, {"a": 1, "b": None}])
def test_a_weight_that_is_empty_or_has_a_hole_is_refused(weight):
    rig = Rig()
    with pytest.raises(TypeError, match=r"weight\(batch\) returned"):
        rig.gate.update(
            [1.0], lambda x: {"a": rig.toy(x), "b": rig.toy(x)}, weight=lambda _: weight
        )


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


def test_a_batch_may_be_made_in_inference_mode():
    with torch.inference_mode():
        batch = torch.tensor([2.0])
    rig = Rig()
    rig.gate.update([batch], lambda rows: rig.toy(rows.clone()))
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
