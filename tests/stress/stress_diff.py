"""All pairs of the corpus of `gradgate diff`, and right pairs from many seeds."""

import pytest
from support.diffs import PAIRS, assert_verdict, kit, pairs


@pytest.mark.parametrize("name", PAIRS)
def test_each_pair_gets_its_verdict(name):
    assert_verdict(name)


@pytest.mark.parametrize("seed", range(100, 105))
def test_rounding_is_never_called_a_fault(seed):
    for name, pair in pairs.right_pairs_from(seed).items():
        assert (found := kit.verdict_of(pair.a, pair.b)).verdict == "same", (name, found)
