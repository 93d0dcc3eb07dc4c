"""Thousands of random combinations of a gate's options, against a plain loop in float64."""

import pytest
from support import combinations, ranks

two = ranks.fixture(2)


@pytest.mark.parametrize("start", range(1000, 4000, 500))
def test_in_one_process(start):
    for seed in range(start, start + 500):
        case = combinations.draw(seed)
        combinations.check(case, [combinations.run(0, case)])


@pytest.mark.parametrize("start", range(1000, 1500, 250))
@pytest.mark.parametrize("wrap", ["DDP", "FSDP2"])
def test_on_two_ranks(two, wrap, start):
    for seed in range(start, start + 250):
        case = combinations.draw(seed, wrap)
        combinations.check(case, two.run(combinations.run, case))
