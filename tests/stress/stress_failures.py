"""A failure on one rank at every call that an update makes."""

import pytest
from support import failures, ranks

two = ranks.fixture(2)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("setup", ["DDP", "no wrapper", "FSDP2"])
def test_every_call(two, setup, way, goes_on):
    failures.check_every_call(two, setup, way, goes_on, trials=10_000)
