"""A gate's place in its loader, under `epoch`, `train` and `update`."""

import math

import pytest
import torch
from support.gates import LOADERS, Faulty, around, assert_same, midway, rows, seed_all
from support.toy import Rig, batches, loss_of, stored
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from gradgate import AutoClip
from gradgate.torch import Gate

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROWS = torch.arange(20.0)
DOUBLE = torch.float64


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


def two_epochs(loader, saved=None, stop=None, restore_random_state=True):
    """Two epochs, with a random number drawn at each batch as dropout would."""
    rig, seen = Rig(accumulate=2), []
    if saved:
        rig.gate.load_state_dict(saved[0])
        torch.set_rng_state(saved[1]) if restore_random_state else torch.manual_seed(99)
    while rig.gate.epochs < 2:
        for batch in rig.gate.epoch(loader, resume="skip"):
            seen.append((batch.tolist(), torch.rand(()).item()))
            rig.feed(batch.mean())
            if rig.gate.batches == stop:
                return seen, stored([rig.gate.state_dict(), torch.get_rng_state()])
    return seen, None


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("stop", [5, 10, 13])
def test_a_shuffling_loader_resumes_in_its_order(kind, stop):
    torch.manual_seed(0)
    whole, _ = two_epochs(LOADERS[kind]())
    torch.manual_seed(0)
    before, saved = two_epochs(LOADERS[kind](), stop=stop)
    assert before + two_epochs(LOADERS[kind](), saved)[0] == whole
    after, _ = two_epochs(LOADERS[kind](), saved, restore_random_state=False)
    rows = [row for batch, _ in before + after for row in batch]
    assert sorted(rows[:20]) == sorted(rows[20:]) == ROWS.tolist()


def test_a_sampler_gets_its_epoch_back():
    def loader(epoch=0):
        sampler = DistributedSampler(ROWS, 1, 0)
        sampler.set_epoch(epoch)
        return DataLoader(ROWS, 2, sampler=sampler)

    before, saved = two_epochs(loader(7), stop=3)
    rows = [row for batch, _ in (before + two_epochs(loader(), saved)[0])[:10] for row in batch]
    assert rows == torch.cat(list(loader(7))).tolist()


def test_a_stop_before_the_first_backward_pass_keeps_the_order():
    first, second = Rig(), Rig()
    batch = next(first.gate.epoch(LOADERS["shuffle"]()))
    second.gate.load_state_dict(first.gate.state_dict())
    assert next(second.gate.epoch(LOADERS["shuffle"](), resume="skip")).equal(batch)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (list(ROWS[:8].split(1)), list(ROWS[:8].split(2)), "had 8 batches, and the loader has 4"),
        (DataLoader(Stream(), 1), DataLoader(Stream(), 2), "batch size was 1, and is now 2"),
    ],
)
def test_another_loader_is_noticed(before, after, message):
    with pytest.raises(ValueError, match=f"{message}.*resume='positioned'"):
        two_epochs(after, two_epochs(before, stop=4)[1])


def test_another_random_split_is_refused_and_the_same_one_goes_on():
    def loader(seed):
        part, _ = torch.utils.data.random_split(ROWS, [16, 4], torch.Generator().manual_seed(seed))
        return DataLoader(part, 2)

    before, saved = two_epochs(loader(0), stop=3)
    rows = [batch for batch, _ in (before + two_epochs(loader(0), saved)[0])[:8]]
    assert rows == [batch.tolist() for batch in loader(0)]
    with pytest.raises(ValueError, match="random_split with no seed"):
        two_epochs(loader(1), saved)


@pytest.mark.parametrize("way", ["nested", "zip", "zip of variables"])
@pytest.mark.parametrize("sized", [True, False])
def test_two_gates_on_one_loader(way, sized):
    rigs, data = [Rig(accumulate=2), Rig(accumulate=2)], [1.0, 3.0, 5.0, 7.0, 9.0]
    for _ in range(2):
        first, second = (data if sized else iter(data) for _ in rigs)
        if way == "nested":
            epoch = rigs[0].gate.epoch(rigs[1].gate.epoch(first))
        else:
            kept = rigs[0].gate.epoch(first), rigs[1].gate.epoch(second)
            epoch = (batch for batch, _ in zip(*kept, strict=False))
            kept = kept if "variables" in way else None
        reports = [[rig.feed(batch) is not None for rig in rigs] for batch in epoch]
        assert reports == [[closes] * 2 for closes in (False, True, False, True, True)]
    for rig in rigs:
        assert (rig.used, rig.gate.epochs) == ([[2], [6], [9]] * 2, 2)


def test_an_inner_loops_epoch_does_not_end_the_outer_gates():
    outer, inner = Rig(), Rig()
    for batch in outer.gate.epoch([1.0]):
        outer.feed(batch)
        inner.epoch([1.0])
        assert (outer.gate.epochs, inner.gate.epochs) == (0, 1)


def test_nested_epochs_resume():
    def start():
        rigs = [Rig(accumulate=2), Rig(accumulate=2)]
        return rigs, lambda: rigs[0].gate.epoch(
            rigs[1].gate.epoch([1.0, 3.0, 5.0], resume="skip"), resume="skip"
        )

    (before, epoch), (after, resumed) = start(), start()
    running = epoch()
    batch = next(running)
    for old, new in zip(before, after, strict=True):
        old.feed(batch)
        new.gate.load_state_dict(old.gate.state_dict())
    for batch in resumed():
        for rig in after:
            rig.feed(batch)
    assert [rig.used for rig in after] == [[[2], [5]]] * 2


class Augmented(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index / 16 + torch.randn(4)


@pytest.mark.parametrize("where", ["loss_of", "weight"])
@pytest.mark.parametrize("at", [0, 2])
def test_after_an_error_the_loader_draws_the_same_numbers_again(where, at):
    def run(failing):
        torch.manual_seed(0)
        model = around(nn.Dropout())
        gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), accumulate=2)
        loader = DataLoader(Augmented(), 2, shuffle=True)
        calls = {"loss_of": lambda batch: model(batch).square().mean(), "weight": len}

        def broken(batch):
            return 1 / 0 if gate.updates == at else calls[where](batch)

        if failing:
            with pytest.raises(ZeroDivisionError):
                list(gate.train(loader, **{**calls, where: broken}))
        list(gate.train(loader, **calls, resume="skip"))
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_an_endless_loop_and_flush():
    rig = Rig(accumulate=2)
    assert rig.gate.flush() is None
    for gradient in (1.0, 3.0, 7.0):
        rig.feed(gradient)
    assert rig.gate.flush().weight == 1
    assert rig.gate.flush() is None
    assert (rig.used, rig.gate.epochs) == ([[2], [7]], 0)


def test_only_running_to_the_end_ends_an_epoch():
    rig = Rig(accumulate=3)
    for gradient in rig.gate.epoch([1.0]):
        assert gradient == 1
        break
    assert rig.feed(1.0) is None
    assert rig.gate.epochs == 0
    rig.epoch([2.0, 3.0, 4.0])
    assert (rig.used, rig.gate.epochs) == ([[2], [4]], 1)


def test_an_epoch_whose_last_batch_is_passed_over_still_closes_its_window():
    rig = Rig(accumulate=4)
    for gradient in rig.gate.epoch([1.0, 3.0, None]):
        if gradient is not None:
            rig.feed(gradient)
    assert rig.used == [[2]]


@pytest.mark.parametrize(("claimed", "used"), [(None, [[2]]), (9, [[2]]), (2, [[1.5], [3]])])
def test_data_loaders_with_no_length_or_a_wrong_one(claimed, used):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1.0, 2.0, 3.0])

    if claimed:
        Stream.__len__ = lambda self: claimed
    rig = Rig(accumulate=4)
    rig.epoch(Stream() if claimed else torch.utils.data.DataLoader(Stream()))
    assert rig.used == used


def test_an_epoch_takes_the_step_that_a_saved_state_was_waiting_for():
    first, second = Rig(), Rig()
    epoch = first.gate.epoch([3.0, 4.0])
    first.gate.backward(first.toy(next(epoch)))
    second.gate.load_state_dict(stored(first.gate.state_dict()))
    second.epoch([3.0, 4.0], resume="skip")
    assert second.used == [[3], [4]]


def test_an_epoch_loaded_midway_must_be_told_how_to_resume():
    rig = Rig(accumulate=4)
    rig.gate.load_state_dict(midway())
    with pytest.raises(ValueError, match=r"2 batches into an epoch\. Pass resume="):
        rig.gate.epoch([1.0, 2.0, 3.0, 4.0])
    with pytest.raises(ValueError, match="the loader has 1"):
        rig.epoch([1.0], resume="skip")
    rig.epoch([1.0, 2.0, 3.0, 4.0], resume="skip")
    assert rig.used == [[2.5]]


def test_resuming_between_any_two_updates_gives_the_same_bits():
    def run(saved=None):
        model = Faulty()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        gate = Gate(model, optimizer, clip=AutoClip(50, 4), accumulate=2, on_nonfinite="drop")
        (inputs, targets), parts, states = batches([15], DOUBLE)[0], [model, optimizer, gate], []
        inputs[4] = math.nan
        loader = DataLoader(TensorDataset(inputs, targets), 3, shuffle=True)
        seed_all()
        if saved:
            for part, state in zip(parts, saved, strict=False):
                part.load_state_dict(state)
            torch.set_rng_state(saved[-1])

        def loss(batch):
            return loss_of(model.net, batch)

        while gate.epochs < 2:
            for _ in gate.train(loader, loss, weight=rows, resume="skip"):
                states.append(
                    stored([*(part.state_dict() for part in parts), torch.get_rng_state()])
                )
        return model, gate, states

    whole, gate, states = run()
    assert (len(states), gate.drops) == (6, 2)
    for state in states:
        resumed, resumed_gate, _ = run(state)
        assert_same(resumed, whole, 0)
        assert resumed_gate.state_dict() == gate.state_dict()
