"""A run that gets Ctrl-C at a chosen line of the library, and is then saved and resumed."""

import re
import signal
import sys
from contextlib import contextmanager

import pytest
import torch

from gradgate import AutoClip, Value
from gradgate.torch import Gate
from support.toy import batches, loss_of, network, stored


class InterruptedRun:
    """A run with all that has a state, which can be stopped anywhere and resumed."""

    def __init__(self, kind=torch.optim.AdamW, saved=None, count=4):
        self.model, self.data = network(), batches([3, 1, 5, 2] * (count // 4))
        optimizer = kind(self.model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, growth_factor=1.0625)
        self.average = network()
        self.gate = Gate(
            self.model,
            optimizer,
            clip=[Value(0.5), AutoClip(30, 4)],
            accumulate=2,
            scaler=scaler,
            scheduler=scheduler,
            on_update=self.update_average,
        )
        self.parts = [self.model, self.average, optimizer, scheduler, scaler, self.gate]
        for part, state in zip(self.parts, saved or (), strict=False):
            part.load_state_dict(state)

    @torch.no_grad()
    def update_average(self, report):
        for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(weight, 0.5)

    def train(self):
        while not self.gate.epochs:
            for batch in self.gate.epoch(self.data, resume="skip"):
                self.gate.backward(loss_of(self.model, batch), weight=len(batch[0]))
                self.gate.step()
        return self

    def state(self):
        return stored([part.state_dict() for part in self.parts])

    def result(self):
        state = self.state()
        weights = [t.tolist() for part in state[:2] for t in part.values()]
        return weights, state[3:5], self.gate.updates, self.gate.batches, state[5]["clip"]


@contextmanager
def sigint_at_line(number, seen):
    """Send SIGINT when the library comes to its line of this number, counted as they are run."""

    def trace(frame, event, _):
        if not re.search("/torch/_(gate|distributed|guards|hosts)/", frame.f_code.co_filename):
            return None
        if event == "line":
            seen.append((frame.f_code, frame.f_lineno))
            if len(seen) == number:
                signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def check_lines(kind, lines_to_try):
    """`lines_to_try` is a slice."""
    lines, whole = [], InterruptedRun(kind)
    with sigint_at_line(0, lines):
        whole.train()
    expected = whole.result()
    last_visits = {line: number for number, line in enumerate(lines, start=1)}
    for line, number in list(last_visits.items())[lines_to_try]:
        run = InterruptedRun(kind)
        with pytest.raises(KeyboardInterrupt), sigint_at_line(number, []):
            run.train()
        assert InterruptedRun(kind, run.state()).train().result() == expected, line
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
