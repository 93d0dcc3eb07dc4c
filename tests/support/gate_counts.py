"""What follows a window's last backward pass, on the meta device: a gate's step and PyTorch's."""

import time

import torch

from gradgate.torch import Gate
from support import counts


class Step:
    """`prepare` makes the gradients, outside the count. `step` is counted."""

    def __init__(self, prepare, step):
        self.prepare, self.step = prepare, step

    def count(self, reads=1.0):
        with counts.meta_as_cuda():
            for mode in [counts._Device] * 3 + [counts._Counting]:
                with counts._Device(reads):
                    self.prepare()
                with mode(reads) as last:
                    self.step()
        return last.counts

    def python_seconds(self, mode):
        with counts._Device(1.0):
            self.prepare()
        with mode:
            mode.position, start = 0, time.thread_time()
            self.step()
            return time.thread_time() - start


def _start(shapes, dtype):
    model = torch.nn.ParameterList(counts.parameters(shapes, dtype))
    model.zero_grad()
    with counts.meta_as_cuda():
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return model, optimizer


class _Everywhere(torch.autograd.Function):
    """A loss that gives every parameter a gradient."""

    @staticmethod
    def forward(context, *parameters):
        context.parameters = parameters
        return parameters[0].new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(context, _):
        return tuple(map(torch.empty_like, context.parameters))


def of_pytorch(shapes, dtype):
    model, optimizer = _start(shapes, dtype)
    parameters = list(model)

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return Step(lambda: _Everywhere.apply(*parameters).backward(), step)


def of_gate(shapes, dtype, clip, **options):
    model, optimizer = _start(shapes, dtype)
    gate = Gate(model, optimizer, clip=clip, **options)

    def prepare():
        parts = gate._parts  # each update is to be an ordinary one, with no sample
        for check in (gate._accumulator.store.monitor, parts.coverage):
            check._windows = 3
        parts.history.before_step = lambda *_: None
        gate.backward(_Everywhere.apply(*model))

    return Step(prepare, gate.step)


def python_seconds(steps, rounds=40):
    """For each of a dict of steps, the median CPU time with operators that do no work."""
    times = {name: [] for name in steps}
    modes = {name: counts._Replaying(1.0) for name in steps}
    for step in steps.values():
        step.count()
    with counts.meta_as_cuda():
        for _ in range(rounds):
            for name, step in steps.items():
                times[name].append(step.python_seconds(modes[name]))
    return {name: sorted(each)[len(each) // 2] for name, each in times.items()}
