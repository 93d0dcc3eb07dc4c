"""Train a Gluon network on two contexts, through a batch that holds a NaN."""

import mxnet as mx
import numpy as np
from mxnet import gluon

import gradgate
from gradgate.mxnet import Clipper

BATCH = 32


def main() -> None:
    mx.random.seed(0)
    random = np.random.default_rng(0)
    contexts = [mx.cpu(0), mx.cpu(1)]
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(32, activation="tanh"), gluon.nn.Dense(1))
    net.initialize(mx.init.Xavier(), ctx=contexts)
    net.hybridize()
    # The all-reduce and the update must be separate steps, for the clip to come between them.
    trainer = gluon.Trainer(
        net.collect_params(), "sgd", {"learning_rate": 0.1}, update_on_kvstore=False
    )
    clipper = Clipper([gradgate.AutoClip(percentile=50), 1.0], on_nonfinite="skip")

    for step in range(100):
        batch = random.standard_normal((BATCH, 4))
        if step == 45:
            batch[0, 0] = np.nan
        parts = gluon.utils.split_and_load(batch, contexts)
        with mx.autograd.record():
            # Gradients are summed over the contexts, so this makes them those of the mean loss.
            losses = [((net(x)[:, 0] - x.mean(axis=1)) ** 2).sum() / BATCH for x in parts]
        mx.autograd.backward(losses)
        trainer.allreduce_grads()
        report = clipper(net)
        if report.skipped:
            print(f"step {step}: skipped: NaN or inf in {', '.join(report.nonfinite)}")
        else:
            trainer.update(1)
        loss = sum(part.asscalar() for part in losses)
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.4f}, {report}")
    assert loss < 0.02


if __name__ == "__main__":
    main()
