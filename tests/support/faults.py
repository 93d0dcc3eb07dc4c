"""The toy network with a layer that fails on marked rows."""

import torch

from support.toy import network

MARK = 7.0


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Trap(torch.nn.Module):
    """Gives `fault` zeros for the marked rows, and numbers near 1 for the others."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return x + self.fault((1 + x * x) * ~self.rows.view(-1, *[1] * (x.ndim - 1)))


def trapped_network(fault, dtype=torch.float32):
    """The trap is layer "2". It springs on a row whose first input is MARK."""
    model, trap = network(dtype), Trap(fault)
    model[0].register_forward_pre_hook(lambda _, x: setattr(trap, "rows", x[0][:, 0] == MARK))
    return model.insert(2, trap)


def marked(window, *places):
    for position, row in places:
        window[position][0][row, 0] = MARK
    return window


def fields(found):
    return found and (
        found.cause,
        found.batch,
        found.rank,
        found.rows,
        found.module,
        found.operator,
    )
