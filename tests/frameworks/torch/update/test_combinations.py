"""Random combinations of a gate's options give the weights of a plain loop in float64."""

import json
import math

import pytest
from support import combinations, ranks
from support.programs import ROOT

two = ranks.fixture(2, "spawn")
RECORDED = list(map(json.loads, (ROOT / "tests/frozen/runs-2.jsonl").read_text().splitlines()))


def results_of(case, two):
    return two.run(combinations.run, case) if case.wrap else [combinations.run(0, case)]


@pytest.mark.parametrize("seed", range(200))
def test_in_one_process(seed):
    case = combinations.draw(seed)
    combinations.check(case, [combinations.run(0, case)])


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("wrap", ["DDP", "FSDP2"])
def test_on_two_ranks(two, wrap, seed):
    case = combinations.draw(seed, wrap)
    combinations.check(case, two.run(combinations.run, case))


def assert_has(found, recorded, path="result"):
    """A dict may have gained keys since the recording, with which a state has become version 3.

    Equal weights now take `weight=1`, and a window whose batches are all dropped has a loss of NaN.
    """
    if path.endswith("['weighted']"):
        return
    if path.endswith("['version']") and recorded == 2:
        recorded = 3
    if path.endswith("['loss']") and recorded is None:
        recorded = "nan" if isinstance(found, str) else math.nan
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_has(found[key], value, f"{path}[{key!r}]")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), path
        for index, value in enumerate(recorded):
            assert_has(found[index], value, f"{path}[{index}]")
    elif isinstance(recorded, float) and math.isfinite(recorded):
        assert found == pytest.approx(recorded, rel=1e-8, abs=1e-10), path
    else:
        assert repr(found) == repr(recorded), path


@pytest.mark.parametrize(
    "recorded",
    RECORDED,
    ids=[f"{'ranks' if each['case']['wrap'] else 'alone'}-{i}" for i, each in enumerate(RECORDED)],
)
def test_the_weights_reports_states_and_collectives_are_those_of_0_2(two, recorded):
    case = combinations.Case(**recorded["case"])
    assert_has(results_of(case, two)[-1], recorded["result"])
