import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.toy import Rig

from gradgate import Schedule


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Schedule({-1: 2}), IndexError),
        (lambda: Schedule({0: 2}, start=1), IndexError),
        (lambda: Schedule({}), TypeError),
        (lambda: Schedule([2, 4]), TypeError),
        (lambda: Schedule({1.5: 2}), TypeError),
        (lambda: Schedule({"first": 2}), TypeError),
        (lambda: Schedule({1: 2.0}), TypeError),
        (lambda: Schedule({1: True}), TypeError),
        (lambda: Schedule({1: 0}), ValueError),
        (lambda: Schedule({1: 2}, unit="batch"), ValueError),
        (lambda: Rig(accumulate=0), ValueError),
        (lambda: Rig(accumulate=2.0), TypeError),
        (lambda: Rig(accumulate=None), TypeError),
        (lambda: Rig(accumulate=[2]), TypeError),
        (lambda: Rig(accumulate={}), TypeError),
    ],
)
def test_bad_schedules(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("loader", [list, iter])
@pytest.mark.parametrize("start", [0, 1])
def test_windows_by_epoch(loader, start):
    lengths = {3 + start: 4, 1 + start: 2}
    rig = Rig(accumulate=Schedule(lengths, start=1) if start else lengths)
    windows, updates = [], []
    for _ in range(4):
        windows.append(rig.gate.window)
        updates.append([i for i, report in enumerate(rig.epoch(loader([1.0] * 5))) if report])
    assert windows == [1, 2, 2, 4]
    assert updates == [[0, 1, 2, 3, 4], [1, 3, 4], [1, 3, 4], [3, 4]]
    assert (rig.gate.epochs, rig.gate.batches, rig.gate.updates) == (4, 20, 13)
    assert list(lengths.items()) == [(3 + start, 4), (1 + start, 2)]


def test_windows_by_update():
    rig = Rig(accumulate=Schedule({2: 4}, unit="update"))
    assert rig.gate.total_updates(10, 1) == 4
    assert [report.weight for report in rig.epoch([1.0] * 10) if report] == [1, 1, 4, 4]


def test_a_skip_does_not_advance_a_schedule_by_update():
    rig = Rig(accumulate=Schedule({1: 4}, unit="update"))
    rig.feed(float("nan"))
    assert rig.gate.window == 1


@given(
    lengths=st.dictionaries(st.integers(0, 8), st.integers(1, 6), min_size=1),
    unit=st.sampled_from(["epoch", "update"]),
    batches=st.integers(0, 9),
    epochs=st.integers(0, 4),
)
def test_total_updates_is_what_a_run_makes(lengths, unit, batches, epochs):
    rig = Rig(accumulate=Schedule(lengths, unit=unit))
    total = rig.gate.total_updates(batches, epochs)
    for _ in range(epochs):
        rig.epoch([1.0] * batches)
    assert total == len(rig.used)
