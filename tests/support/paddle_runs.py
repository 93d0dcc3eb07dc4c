"""One small training run in each of Paddle's modes."""

from contextlib import contextmanager

import numpy as np
import pytest

from support.hosts.on_paddle import paddle

# Paddle's own code warns as it builds any graph.
HOST_WARNINGS = ["ignore:Tensor do not have 'place' interface", "ignore::DeprecationWarning:paddle"]


@contextmanager
def graph():
    """Static mode, with programs, names and a scope of its own. Yields the startup program."""
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with (
            paddle.static.scope_guard(paddle.static.Scope()),
            paddle.static.program_guard(main, startup),
            paddle.utils.unique_name.guard(),
        ):
            yield startup
    finally:
        paddle.disable_static()


def starting_at(values, **options):
    return paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(values), **options)


class Dial(paddle.nn.Layer):
    """Parameters whose gradients are the inputs. They start at ``weights``, or at 0."""

    def __init__(self, shapes, dtype="float32", weights=None, unclipped=()):
        super().__init__()
        for name, shape in shapes.items():
            start = np.asarray(weights[name] if weights else np.zeros(shape), dtype)
            attr = starting_at(start, need_clip=name not in unclipped)
            setattr(self, name, self.create_parameter(list(shape), attr, dtype))

    def forward(self, **inputs):
        return sum((getattr(self, name) * value).sum() for name, value in inputs.items())

    def turn(self, **gradients):
        self.clear_gradients(set_to_zero=False)
        self(**{k: paddle.to_tensor(np.float32(g)) for k, g in gradients.items()}).backward()

    def values(self):
        return [parameter.numpy() for parameter in self.parameters()]


class StaticDial:
    """A ``Dial`` under SGD at rate 1, in the current graph. ``clip`` makes the clip from it."""

    def __init__(self, startup, shapes, clip, dtype="float32", **options):
        self.model, self.dtype = Dial(shapes, dtype, **options), dtype
        self.clip = clip(self.model)
        inputs = {k: paddle.static.data(k, list(shape), dtype) for k, shape in shapes.items()}
        paddle.optimizer.SGD(1.0, grad_clip=self.clip).minimize(self.model(**inputs))
        self.executor = paddle.static.Executor()
        self.executor.run(startup)

    def step(self, **gradients):
        self.executor.run(feed={k: np.asarray(g, self.dtype) for k, g in gradients.items()})

    def values(self):
        scope = paddle.static.global_scope()
        return [np.array(scope.find_var(p.name).get_tensor()) for p in self.model.parameters()]


def scaler_on_the_cpu(**options):
    """Paddle switches a scaler off where there is no accelerator, though the CPU can run it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paddle.base.core.Place, "is_custom_place", lambda self: True)
        return paddle.amp.GradScaler(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=2, **options)
