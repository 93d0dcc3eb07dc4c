"""Two real ranks over gloo: data parallelism, and Fleet's sharding and pipelines."""

import json
import sys

import numpy as np
import pytest
from support import loopback, paddle_on_ranks
from support.hosts.on_paddle import paddle
from support.paddle_on_ranks import LIMIT
from support.paddle_runs import Dial
from support.programs import run

from gradgate.paddle import Clipper

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    run(*loopback.confined(sys.executable, "-P", paddle_on_ranks.__file__, folder), cwd=folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def whole(ranks):
    """The norm of one process's gradient of all rows, and that gradient clipped in float64."""
    gradient = np.array(ranks[0]["unclipped"]["step"])
    norm = np.linalg.norm(gradient)
    assert norm > 2 * LIMIT
    return norm, gradient * LIMIT / norm


@pytest.mark.parametrize("mode", ["DataParallel", "dp_degree"])
def test_data_parallel_ranks_step_as_one_large_batch(ranks, whole, mode):
    first, second = (rank[f"Clipper {mode}"] for rank in ranks)
    assert first == second
    assert first["report"]["norm"] == pytest.approx(whole[0], rel=1e-6)
    for step in (first["step"], *(rank[f"drop-in {mode}"]["step"] for rank in ranks)):
        np.testing.assert_allclose(step, whole[1], atol=1e-6)


def test_nan_on_one_rank_is_skipped_on_both(ranks):
    for rank in ranks:
        assert rank["spoilt"]["report"]["reason"] == "nonfinite"
        assert "0.weight" in rank["spoilt"]["report"]["nonfinite"]
        assert not any(rank["spoilt"]["step"])


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("sharding_degree", "Under Fleet's sharding"),
        ("pp_degree", "Under Fleet's pipeline parallelism"),
        ("mp_degree", "'weight' is spread"),
        ("expert", "'0.weight' is spread"),
    ],
)
def test_a_clipper_refuses_a_part_of_the_gradients(ranks, mode, message):
    for result in (rank[f"Clipper {mode}"] for rank in ranks):
        assert message in result["error"]
        assert "ClipGradByGlobalNorm" in result["error"]
        assert not any(result["step"])


def test_the_drop_in_has_the_whole_norm_under_sharding_and_pipelines(ranks, whole):
    for rank in ranks:
        np.testing.assert_allclose(rank["drop-in sharding_degree"]["step"], whole[1], atol=1e-6)
    stages = [rank["drop-in pp_degree"]["step"] for rank in ranks]
    np.testing.assert_allclose(np.concatenate(stages), whole[1], atol=1e-6)


def test_a_clipper_refuses_group_sharding():
    """Paddle builds these wrappers only on an accelerator, so this runs just the step of one."""
    sharding = paddle.distributed.fleet.meta_parallel.sharding
    model = Dial({"a": (2,)})
    model.turn(a=[3, 4])
    wrapper = object.__new__(sharding.group_sharded_optimizer_stage2.GroupShardedOptimizerStage2)
    wrapper._optim = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=Clipper(1.0))
    wrapper._broadcast_overlap = wrapper.offload = False
    with pytest.raises(ValueError, match="Under Fleet's group_sharded_parallel"):
        wrapper.step()
    assert not model.a.numpy().any()
