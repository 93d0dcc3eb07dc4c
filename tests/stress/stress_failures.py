"""A failure on one rank, at calls that are spread over an update.

With TRIALS=10000 in the environment it fails at every call, which takes hours.
"""

import os

import pytest
from support import failures, ranks

two = ranks.fixture(2)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("setup", ["DDP", "no wrapper", "FSDP2"])
def test_a_failure_at_many_calls(two, setup, way, goes_on):
    failures.check_every_call(two, setup, way, goes_on, int(os.environ.get("TRIALS", 40)))
