"""Train a small convolutional network in MegEngine, through a batch that holds a NaN."""

import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine.autodiff import GradManager
from megengine.optimizer import SGD

import gradgate
from gradgate.megengine import Clipper


def main() -> None:
    mge.random.seed(0)
    np.random.seed(0)
    net = M.Sequential(M.Conv2d(3, 8, 3), M.ReLU(), M.AdaptiveAvgPool2d(1), M.Conv2d(8, 3, 1))
    manager = GradManager().attach(net.parameters())
    optimizer = SGD(net.parameters(), lr=0.1, momentum=0.9)
    clipper = Clipper([gradgate.AGC(0.1, exclude="*.bias"), 1.0], on_nonfinite="skip")

    for step in range(60):
        # The task is to say which channel is the brightest.
        labels = np.random.randint(3, size=16)
        images = np.random.randn(16, 3, 8, 8) + np.eye(3)[labels, :, None, None]
        if step == 25:
            images[0, 0, 0, 0] = np.nan
        with manager:
            loss = F.nn.cross_entropy(F.flatten(net(mge.Tensor(images)), 1), mge.Tensor(labels))
            manager.backward(loss)
        report = clipper(net)
        if report.skipped:
            print(f"step {step}: skipped: NaN or inf in {', '.join(report.nonfinite)}")
        else:
            optimizer.step()
        optimizer.clear_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}, {report}")
    assert loss.item() < 0.1


if __name__ == "__main__":
    main()
