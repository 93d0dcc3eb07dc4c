"""The rules and the window can be set in mid-run."""

import pytest
from support.reference import close
from support.toy import Rig

from gradgate import AutoClip, GlobalNorm, SkipSpikes
from gradgate.torch import optim


def test_clip_can_be_set_from_the_next_window_on():
    rig = Rig(clip=1.0, accumulate=2)
    rig.feed(5.0)
    rig.gate.clip = 0.1
    rig.feed(5.0)
    rig.epoch([5.0, 5.0])
    rig.gate.clip = None
    rig.epoch([5.0, 5.0])
    assert (rig.used, rig.gate.clip) == ([close([1]), close([0.1]), [5]], None)


def test_a_rule_that_stays_keeps_its_state():
    rig = Rig(clip=[AutoClip(0), AutoClip(100, 5)])
    rig.feed(2.0)
    before = rig.gate.state_dict()["clip"]["rules"]
    rig.gate.clip = [SkipSpikes(), AutoClip(100, 5), AutoClip(1), 9.0]
    spikes, *kept = rig.gate.state_dict()["clip"]["rules"]
    assert (kept, spikes["state"]["count"]) == (before[::-1], 0)
    rig.gate.clip = AutoClip(0, only="w")
    assert (rig.feed(7.0).norm_after, rig.gate.report.step) == (7, 1)


def test_accumulate_can_be_set_from_the_next_window_on():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    rig.gate.accumulate = 3
    assert (rig.gate.window, rig.gate.accumulate) == (2, 3)
    for gradient in (3.0, 1.0, 2.0, 6.0):
        rig.feed(gradient)
    assert rig.used == [[2], [3]]


def test_a_bad_setting_changes_nothing():
    rig = Rig(clip=1.0)
    with pytest.raises(ValueError, match="matches no parameter"):
        rig.gate.clip = GlobalNorm(1, only="v")
    with pytest.raises(ValueError, match="accumulate must be 1 or more"):
        rig.gate.accumulate = 0
    assert (rig.gate.clip, rig.gate.accumulate, rig.feed(3.0).clipped) == (1.0, 1, True)
    ruled = Rig(optimizer=lambda p: optim.SGD(p, lr=1, clip=1.0))
    with pytest.raises(ValueError, match="has clip= of its own"):
        ruled.gate.clip = 2.0
    ruled.gate.clip = None
    assert ruled.feed(3.0).clipped
