"""One convolution trained under gradgate's clips, in Paddle's dynamic mode and in a graph."""

from __future__ import annotations

import numpy as np
import paddle

import gradgate
from gradgate.paddle import Clipper

RULES = [gradgate.ZClip(warmup=10, max_norm=5.0)]
SHAPE = [8, 3, 10, 10]

random = np.random.default_rng(0)
START = random.standard_normal((3, 3, 3, 3), np.float32) / 5
BATCHES = random.standard_normal((40, *SHAPE), np.float32)


def make_model() -> paddle.nn.Layer:
    start = paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(START))
    return paddle.nn.Conv2D(3, 3, 3, padding=1, weight_attr=start)


def loss_of(model: paddle.nn.Layer, images: paddle.Tensor) -> paddle.Tensor:
    return paddle.nn.functional.mse_loss(model(images), images)


def dynamic() -> float:
    """A spoilt batch slips in. The Clipper skips its update and names the tensors."""
    model = make_model()
    clipper = Clipper(RULES, on_nonfinite="skip", model=model)
    optimizer = paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=clipper)
    for batch in np.insert(BATCHES, 20, np.nan, axis=0):
        loss = loss_of(model, paddle.to_tensor(batch))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        if clipper.report.skipped:
            print(f"skipped step {clipper.report.step}: NaN or inf in {clipper.report.nonfinite}")
    print("dynamic:", clipper.report)
    return loss.item()


def static() -> float:
    """The same rules as operators of a graph, which cannot skip."""
    paddle.enable_static()
    model = make_model()
    clipper = Clipper(RULES, model=model)
    loss = loss_of(model, paddle.static.data("images", SHAPE))
    paddle.optimizer.SGD(0.1, grad_clip=clipper).minimize(loss)
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    for batch in BATCHES:
        (value,) = executor.run(feed={"images": batch}, fetch_list=[loss])
    print("static: ", clipper.report)
    return value.item()


if __name__ == "__main__":
    losses = dynamic(), static()
    np.testing.assert_allclose(*losses, rtol=1e-5)
    print(f"the two modes agree: final loss {losses[0]:.5f}")
