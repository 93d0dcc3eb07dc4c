"""A gate's place in its loader, under `epoch`, `train` and `update`."""

import pytest
import torch
from support.toy import Rig, stored


def resumed(rig, **options):
    fresh = Rig(**options)
    fresh.gate.load_state_dict(stored(rig.gate.state_dict()))
    return fresh


def test_a_batch_that_the_loop_passes_over_counts_as_used():
    rig, loader = Rig(), [1.0, 2.0, 3.0]
    epoch = rig.gate.epoch(loader)
    assert (next(epoch), next(epoch)) == (1, 2)
    assert list(resumed(rig).gate.epoch(loader, resume="skip")) == [2, 3]


def test_update_does_not_move_the_place_in_the_epoch():
    rig = Rig()
    rig.gate.update([1.0, 2.0], rig.toy)
    assert list(resumed(rig).gate.epoch([1.0, 2.0, 3.0])) == [1, 2, 3]


def test_train_needs_resume_only_for_the_epoch_that_was_loaded():
    rig, loader = Rig(), [1.0, 2.0, 4.0]
    next(rig.gate.train(loader, rig.toy))
    rig = resumed(rig)
    assert len(list(rig.gate.train(loader, rig.toy, resume="skip"))) == 2
    assert len(list(rig.gate.train(loader, rig.toy))) == 3


def test_train_notices_a_loader_of_another_length():
    rig = Rig()
    next(rig.gate.train([1.0] * 3, rig.toy))
    rig = resumed(rig)
    with pytest.raises(ValueError, match="had 3 batches"):
        rig.gate.train([1.0] * 4, rig.toy, resume="skip")


def test_a_loader_with_no_length_that_is_one_batch_short_of_the_place():
    rig = Rig()
    reports = rig.gate.train(iter([1.0] * 5), rig.toy)
    for _ in range(3):
        next(reports)
    with pytest.raises(ValueError, match="pass over 3 batches, but the loader has 2"):
        resumed(rig).epoch(iter([1.0] * 2), resume="skip")


def nested_and_stopped(loader):
    outer, inner = Rig(), Rig()
    for batch in outer.gate.epoch(inner.gate.epoch(loader)):
        outer.feed(batch)
        inner.feed(batch)
        if batch == 2:
            return resumed(outer), resumed(inner)


def test_nested_epochs_must_resume_at_the_same_place():
    loader = [1.0, 2.0, 3.0]
    outer, _ = nested_and_stopped(loader)
    with pytest.raises(ValueError, match="inner gate has used 0, not 2"):
        outer.gate.epoch(Rig().gate.epoch(loader), resume="skip")


def test_nested_epochs_keep_the_whole_epochs_length_across_a_resume():
    loader = [1.0, 2.0, 3.0, 4.0, 5.0]
    outer, inner = nested_and_stopped(loader)
    epoch = outer.gate.epoch(inner.gate.epoch(loader, resume="skip"), resume="skip")
    outer.feed(next(epoch))
    assert list(resumed(outer).gate.epoch(loader, resume="skip")) == [4, 5]


def test_an_epoch_inside_a_progress_bar_is_not_read_ahead():
    class Bar:
        def __init__(self, iterable):
            self.iterable = iterable

        def __iter__(self):
            yield from self.iterable

    outer, inner = Rig(accumulate=2), Rig(accumulate=2)
    for batch in outer.gate.epoch(Bar(inner.gate.epoch([1.0, 3.0, 8.0]))):
        outer.feed(batch)
        inner.feed(batch)
    assert outer.used == inner.used == [[2], [8]]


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
