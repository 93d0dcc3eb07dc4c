"""Resuming a loader, two gates on one, and torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.programs import ROOT
from support.toy import Rig, stored
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler
from tqdm import tqdm

from gradgate import AutoClip, SkipSpikes, ZClip

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROWS = torch.arange(20.0)


def seeded():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "shuffle": lambda: DataLoader(ROWS, 2, shuffle=True),
    "generator": lambda: DataLoader(ROWS, 2, shuffle=True, generator=seeded()),
    "sampler": lambda: DataLoader(ROWS, 2, sampler=RandomSampler(ROWS, generator=seeded())),
    "batch sampler": lambda: DataLoader(
        ROWS, batch_sampler=BatchSampler(RandomSampler(ROWS, generator=seeded()), 2, False)
    ),
    "progress bar": lambda: tqdm(
        DataLoader(ROWS, 2, shuffle=True, generator=seeded()), disable=True
    ),
    "workers": lambda: DataLoader(ROWS, 2, shuffle=True, num_workers=1, persistent_workers=True),
}


def run(loader, saved=None, stop=None, restore_random_state=True):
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


@pytest.mark.filterwarnings("ignore:.*fork\\(\\)", "ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("stop", [5, 10, 13])
def test_a_shuffling_loader_resumes_in_its_order(kind, stop):
    torch.manual_seed(0)
    whole, _ = run(LOADERS[kind]())
    torch.manual_seed(0)
    before, saved = run(LOADERS[kind](), stop=stop)
    assert before + run(LOADERS[kind](), saved)[0] == whole
    after, _ = run(LOADERS[kind](), saved, restore_random_state=False)
    rows = [row for batch, _ in before + after for row in batch]
    assert sorted(rows[:20]) == sorted(rows[20:]) == ROWS.tolist()


def test_a_sampler_gets_its_epoch_back():
    def loader(epoch=0):
        sampler = DistributedSampler(ROWS, 1, 0)
        sampler.set_epoch(epoch)
        return DataLoader(ROWS, 2, sampler=sampler)

    before, saved = run(loader(7), stop=3)
    rows = [row for batch, _ in (before + run(loader(), saved)[0])[:10] for row in batch]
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
        run(after, run(before, stop=4)[1])


def test_rules_may_be_added_and_removed_on_resuming():
    first = Rig(clip=[AutoClip(0), ZClip()])
    first.feed(2.0)
    second = Rig(clip=[SkipSpikes(), AutoClip(0), 9.0])
    with pytest.warns(UserWarning, match="SkipSpikes is new, and starts afresh; ZClip is gone"):
        second.gate.load_state_dict(first.gate.state_dict())
    assert (second.feed(5.0).step, second.used) == (1, [[2]])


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


@pytest.mark.parametrize("stop", [0, 3, 4])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_distributed_checkpoint_takes_the_gate_as_it_is(tmp_path, stop, used_before):
    def feed(rig, limit=None):
        for batch in rig.gate.epoch(LOADERS["shuffle"](), resume="skip") if limit != 0 else ():
            rig.feed(batch.mean())
            if rig.gate.batches == limit:
                return

    first, second, idle = (Rig(clip=AutoClip(50, 4), accumulate=2) for _ in range(3))
    feed(first, stop)
    dcp.save({"gate": first.gate, "idle": idle.gate}, checkpoint_id=tmp_path)
    feed(second, used_before * 1)
    dcp.load({"gate": second.gate, "idle": idle.gate}, checkpoint_id=tmp_path)
    for rig in (first, second):
        torch.manual_seed(1)
        feed(rig)
    assert second.used == first.used[stop // 2 :]
    assert second.gate.state_dict() == first.gate.state_dict()


def test_a_window_that_dcp_was_not_asked_for_is_an_error(tmp_path):
    first, second = Rig(accumulate=2), Rig(accumulate=2)
    first.feed(1.0)
    dcp.save({"gate": first.gate}, checkpoint_id=tmp_path)
    state = {"gate": second.gate.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="give the gate itself"):
        second.gate.load_state_dict(state["gate"])


def test_a_distributed_checkpoint_of_the_first_release_loads():
    """It was saved after an epoch of the gradients 1 and 3."""
    rig = Rig(clip=AutoClip(100, 4), accumulate=2)
    dcp.load({"gate": rig.gate}, checkpoint_id=ROOT / "tests/frozen/gate-1.dcp")
    assert (rig.gate.epochs, rig.epoch([1.0, 1.0])[-1].step) == (1, 1)


def test_the_frozen_state_of_version_2_loads():
    """It was saved after 3 batches of a shuffled loader, in a window of 2."""
    rig = Rig(accumulate=2)
    rig.gate.load_state_dict(torch.load(ROOT / "tests/frozen/gate-2.pt", weights_only=True))
    rest = []
    for batch in rig.gate.epoch(LOADERS["shuffle"](), resume="skip"):
        rest += batch.tolist()
        rig.feed(batch.mean())
    torch.manual_seed(0)
    order = torch.cat(list(LOADERS["shuffle"]()))
    assert (rest, rig.used[0]) == (order[6:].tolist(), [order[4:8].mean()])
