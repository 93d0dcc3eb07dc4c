"""A loss scaler's overflow is reported as the skip that it is, in a graph and outside."""

import math

import numpy as np
import pytest
from support.hosts.on_paddle import paddle, tensor
from support.paddle_runs import HOST_WARNINGS, Dial, graph, scaler_on_the_cpu

from gradgate import ZClip
from gradgate.paddle import Clipper

pytestmark = [pytest.mark.filterwarnings(pattern) for pattern in HOST_WARNINGS]


@pytest.mark.parametrize("dynamic_scale", [True, False])
@pytest.mark.parametrize("kind", [paddle.optimizer.SGD, paddle.optimizer.Adam])
def test_under_static_amp(kind, dynamic_scale):
    def train(gradients):
        with graph() as startup:
            model = Dial({"a": (2,)})
            clipper = Clipper(ZClip(warmup=9), model=model)
            optimizer = kind(1.0, parameters=model.parameters(), grad_clip=clipper)
            model, optimizer = paddle.amp.decorate(model, optimizer)
            scaler = scaler_on_the_cpu(use_dynamic_loss_scaling=dynamic_scale)
            loss = model(a=paddle.static.data("a", [2]))
            with paddle.amp.auto_cast(enable=False, dtype="float16"):
                # In a graph, a scaler with a fixed scale leaves the scaling to its caller.
                scaled = scaler.scale(loss) if dynamic_scale else loss * 1024
            scaler.minimize(optimizer, scaled)
            executor, reports = paddle.static.Executor(), []
            executor.run(startup)
            for gradient in gradients:
                executor.run(feed={"a": np.float32(gradient)})
                reports.append(clipper.report)
            weights = np.array(paddle.static.global_scope().find_var(model.a.name).get_tensor())
            return reports, weights.tolist(), clipper.state_dict()["rules"]

    (first, overflow, last), *after = train([[3, 4], [1e37, 1], [0.3, 0.4]])
    assert (overflow.step, overflow.reason, overflow.clipped) == (1, "nonfinite", False)
    assert not math.isfinite(overflow.norm)
    assert not math.isfinite(overflow.tensor_norms["a"])
    assert (first.norm, first.norm_after, last.norm) == pytest.approx((5, 1, 0.5))
    assert (first.skipped, last.skipped) == (False, False)
    assert after == list(train([[3, 4], [0.3, 0.4]])[1:])


def test_an_overflow_in_a_tensor_that_is_not_clipped(path):
    model, scaler = Dial({"a": (2,), "b": (1,)}, unclipped=["b"]), scaler_on_the_cpu()
    clipper = Clipper(ZClip(), model=model)
    before = clipper.state_dict()["rules"]
    with paddle.amp.auto_cast(enable=False, dtype="float16"):
        scaler.scale(model(a=tensor([3, 4]), b=tensor([1e37]))).backward()
    scaler.step(paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clipper))
    assert (clipper.report.reason, clipper.report.nonfinite) == ("nonfinite", ())
    assert math.isnan(clipper.report.norm)
    assert clipper.state_dict()["rules"] == before
    assert not np.concatenate(model.values()).any()


@pytest.mark.parametrize("dynamic_scale", [True, False])
def test_a_clip_before_unscale_is_refused_in_each_update(dynamic_scale):
    model, scaler = Dial({"a": (2,)}), scaler_on_the_cpu(use_dynamic_loss_scaling=dynamic_scale)
    optimizer, clipper = paddle.optimizer.SGD(1.0, model.parameters()), Clipper(1.0)
    for _ in range(2):
        with paddle.amp.auto_cast(enable=False, dtype="float16"):
            scaler.scale(model(a=tensor([3, 4]))).backward()
        with pytest.raises(ValueError, match=r"scaler\.unscale_"):
            clipper(model)
        scaler.unscale_(optimizer)
        assert clipper(model).norm == 5
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    model(a=tensor([3, 4])).backward()  # with the scaler idle
    assert clipper(model).norm == 5
    assert np.concatenate(model.values()) == pytest.approx([-1.2, -1.6])
