"""train(updates=), and the length of what train returns."""

import copy
import itertools
import math

import pytest
import torch
from support import ranks
from support.gates import LOADERS, ROWS, seed_all
from support.parallel import gated
from support.toy import Rig, Toy, stored
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from gradgate import Budget, Schedule

two = ranks.fixture(2)
KINDS = {name: LOADERS[name] for name in ("shuffle", "generator", "progress bar")}
KINDS["list"] = lambda: list(ROWS.split(2))
KINDS["distributed"] = lambda: DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 1, 0))
KINDS["stream"] = lambda: (torch.rand(1) + index for index in itertools.count())


def loss_in(rig):
    return lambda batch: rig.toy(batch.mean() + torch.rand(()))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "stream"])
def test_it_is_a_loop_over_epochs(kind):
    seed_all()
    rig, loader = Rig(accumulate=3), KINDS[kind]()
    assert len(list(rig.gate.train(loader, loss_in(rig), updates=12))) == 12
    assert rig.gate.epochs == 3
    seed_all()
    by_hand, loader = Rig(accumulate=3), KINDS[kind]()
    for epoch in range(3):
        if kind == "distributed":
            loader.sampler.set_epoch(epoch)
        list(by_hand.gate.train(loader, loss_in(by_hand)))
    assert rig.used == by_hand.used


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [1, 4, 6])
@pytest.mark.parametrize("how", ["in the body", "after the loop", "no load"])
def test_a_resume_has_the_same_bits(kind, stop, how):
    def save():
        return stored(first.gate.state_dict()), torch.get_rng_state()

    seed_all()
    whole = Rig(accumulate=3)
    list(whole.gate.train(KINDS[kind](), loss_in(whole), updates=10))
    seed_all()
    first = second = Rig(accumulate=3)
    for _ in first.gate.train(loader := KINDS[kind](), loss_in(first), updates=stop):
        saved = save()
    if how != "no load":
        state, random_state = saved if how == "in the body" else save()
        second, loader = Rig(accumulate=3), KINDS[kind]()
        second.used += first.used
        second.gate.load_state_dict(state)
        torch.set_rng_state(random_state)
    list(second.gate.train(loader, loss_in(second), updates=10))
    assert second.used == whole.used


def test_another_loader_starts_from_its_first_batch():
    rig = Rig()
    list(rig.gate.train([1.0, 2.0, 3.0], rig.toy, updates=2))
    list(rig.gate.train([7.0, 8.0], rig.toy, updates=3))
    assert rig.used == [[1], [2], [7]]


def test_skips_do_not_count_and_a_finished_run_reads_nothing():
    rig, stream = Rig(), itertools.cycle([1.0, math.nan, 2.0])
    assert len(list(rig.gate.train(stream, rig.toy, updates=3))) == 4
    assert not list(rig.gate.train(stream, rig.toy, updates=2))
    assert (rig.gate.updates, math.isnan(next(stream))) == (3, True)


@pytest.mark.parametrize(("loader", "done"), [([], 0), (iter([1.0, 2.0]), 2)])
def test_an_empty_epoch_is_an_error(loader, done):
    rig = Rig()
    with pytest.raises(ValueError, match=f"no batch .* after {done} of 5 updates"):
        list(rig.gate.train(copy.copy(loader), rig.toy, updates=5))


@pytest.mark.parametrize("updates", [-1, 2.5, "3"])
def test_updates_is_a_count(updates):
    rig = Rig()
    with pytest.raises((TypeError, ValueError), match="updates"):
        rig.gate.train([1.0], rig.toy, updates=updates)


def _on_ranks(rank, rows):
    def loss_of(batch):
        seen.extend(batch.tolist())
        return model(batch.mean())

    (model, gate), seen = gated("DDP", Toy(), accumulate=2), []
    loader = DataLoader(ROWS[:rows], 2, sampler=DistributedSampler(ROWS[:rows]))
    try:
        list(gate.train(loader, loss_of, updates=6))
    except ValueError:
        return None
    return seen, gate.epochs


def test_on_ranks_each_epoch_has_its_own_order(two):
    (first, epochs), (second, _) = two.run(_on_ranks, 20)
    assert (epochs, first[:10] != first[10:]) == (2, True)
    assert sorted(first[:10] + second[:10]) == sorted(first[10:] + second[10:]) == ROWS.tolist()
    assert two.run(_on_ranks, 0) == [None, None]


@pytest.mark.parametrize("accumulate", [1, 3, Schedule({0: 1, 2: 4}, unit="update")], ids=str)
@pytest.mark.parametrize("updates", [None, 9])
def test_the_length_is_the_reports_to_come(accumulate, updates):
    rig = Rig(accumulate=accumulate)
    reports = rig.gate.train([1.0] * 11, rig.toy, updates=updates)
    lengths = [len(reports), *(len(reports) for _ in reports)]
    assert lengths == list(range(rig.gate.updates, -1, -1))
    assert len(reports) == 0


def test_the_length_after_a_resume():
    rig = Rig(accumulate=2)
    next(rig.gate.train([1.0] * 7, rig.toy))
    assert len(rig.gate.train([1.0] * 7, rig.toy, resume="skip")) == 3
    assert len(rig.gate.train([1.0] * 7, rig.toy)) == 4


@pytest.mark.parametrize(("accumulate", "kind"), [(1, iter), (Budget(1), list)])
def test_an_unknown_length_does_not_stop_a_progress_bar(accumulate, kind):
    rig = Rig(accumulate=accumulate)
    bar = tqdm(rig.gate.train(kind([1.0] * 3), rig.toy), disable=True)
    assert (bar.total, len([None for _ in bar])) == (None, 3)
