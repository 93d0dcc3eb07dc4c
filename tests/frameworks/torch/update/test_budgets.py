"""A window of so many tokens."""

import math
import pickle

import pytest
import torch
from support.gates import after_windows, assert_same, rows, sgd_gate
from support.reference import close
from support.toy import Rig, batches, loss_of, stored

from gradgate import Budget, Schedule

DOUBLE = torch.float64


@pytest.mark.parametrize("way", ["train", "backward", "resumed"])
def test_a_budget_closes_a_window_at_the_batch_that_reaches_it(way):
    data = batches([3, 1, 6, 12, 5, 5, 2], DOUBLE)
    model, gate = sgd_gate(accumulate=Budget(10))
    reports = []
    if way == "train":
        reports = list(gate.train(data, lambda batch: loss_of(model, batch), weight=rows))
    for batch in () if way == "train" else data:
        gate.backward(loss_of(model, batch), weight=rows(batch))
        if way == "resumed":
            state, gate = stored(gate.state_dict()), sgd_gate(model, accumulate=Budget(10))[1]
            gate.load_state_dict(state)
        reports.append(gate.step())
    assert [report.weight for report in (*reports, gate.flush()) if report] == [10, 12, 10, 2]
    assert_same(model, after_windows([data[:3], data[3:4], data[4:6], data[6:]])[0])


def test_a_budget_in_a_schedule_and_as_a_value():
    rig = Rig(accumulate=Schedule({0: 2, 1: Budget(3)}, unit="update"))
    assert [report.weight for report in rig.gate.train([1.0] * 6, rig.toy)] == [2, 3, 1]
    assert rig.gate.window == pickle.loads(pickle.dumps(Budget(3.0)))
    assert repr(rig.gate.accumulate) == "Schedule({0: 2, 1: Budget(3)}, unit='update', start=0)"
    with pytest.raises(ValueError, match=r"Under Budget\(3\) .* total weight over the budget"):
        rig.gate.total_updates(6, 1)
    for wrong in (0, math.inf, "4"):
        with pytest.raises((ValueError, TypeError), match="A Budget's n must be"):
            Budget(wrong)


def test_a_great_budget_that_is_flushed_early_loses_no_precision():
    rig = Rig(dtype=torch.float16, accumulate=Budget(10**9))
    rig.feed(0.01, weight=7)
    rig.gate.flush()
    assert rig.used == [close([0.01], 2**-9)]
