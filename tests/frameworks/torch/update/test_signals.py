"""A signal waits until an update is whole."""

import os
import random
import re
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from support.toy import Rig, Toy, batches, loss_of, network, stored

from gradgate import AutoClip, Value
from gradgate._core import signals
from gradgate.torch import Gate, optim


@pytest.mark.parametrize("held", [False, True])
def test_ctrl_c_in_a_pass_waits_and_the_handler_is_then_the_programs_again(held):
    def handler(*_):
        seen.append((rig.gate.batches, rig.gate.updates))

    rig, seen = Rig(), []
    rig.toy.w.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, handler)
    try:
        rig.gate.update([1.0], rig.toy) if held else rig.feed(1.0)
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert seen == [(1, int(held))]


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


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim.AdamW], ids=["theirs", "ours"])
def test_sigint_at_each_line_then_save_and_resume(kind):
    lines, whole = [], InterruptedRun(kind)
    with sigint_at_line(0, lines):
        whole.train()
    expected = whole.result()
    last_visits = {line: number for number, line in enumerate(lines, start=1)}
    for line, number in last_visits.items():
        run = InterruptedRun(kind)
        with pytest.raises(KeyboardInterrupt), sigint_at_line(number, []):
            run.train()
        assert InterruptedRun(kind, run.state()).train().result() == expected, line
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_real_signals_at_random_moments():
    expected, moments, stops = InterruptedRun(count=80).train().result(), random.Random(0), 0
    run = InterruptedRun(count=80)
    while not run.gate.epochs:
        timer = threading.Timer(moments.uniform(0.001, 0.01), os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            run.train()
            time.sleep(30)
        except KeyboardInterrupt:
            stops += 1
        timer.join()
        torch.set_grad_enabled(True)
        run = InterruptedRun(saved=run.state(), count=80)
    assert stops > 1
    assert run.result() == expected


@contextmanager
def handling(number, handler):
    found = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, found)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_programs_own_handler_runs_once_after_the_update(number):
    rig, saved = Rig(), []
    rig.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(number))
    rig.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(number))
    with handling(number, lambda *_: saved.append(rig.gate.state_dict()["updates"])):
        rig.feed(1.0)
    assert saved == [1]


def test_two_kinds_of_signal_are_both_handled():
    rig, handled = Rig(), []
    for number in (signal.SIGTERM, signal.SIGINT):
        rig.optimizer.register_step_pre_hook(lambda *_, n=number: signal.raise_signal(n))
    with handling(signal.SIGTERM, lambda *_: handled.append(1)), pytest.raises(KeyboardInterrupt):
        rig.feed(1.0)
    assert (handled, rig.gate.updates) == ([1], 1)


def test_a_signal_that_is_repeated_later_stops_a_hung_update(monkeypatch):
    def hang(*_):
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "INSISTS_AFTER_SECONDS", -1)
        signal.raise_signal(signal.SIGINT)

    rig = Rig()
    handle = rig.optimizer.register_step_pre_hook(hang)
    with pytest.raises(KeyboardInterrupt) as caught:
        rig.feed(1.0)
    assert (rig.toy.w.item(), caught.value.__context__) == (0, None)
    handle.remove()
    assert (rig.gate.step().step, rig.toy.w.item()) == (0, -1)


def test_a_handler_that_a_callback_installs_stays():
    with handling(signal.SIGINT, signal.default_int_handler):
        Rig(on_update=lambda _: signal.signal(signal.SIGINT, print)).feed(1.0)
        assert signal.getsignal(signal.SIGINT) is print


def test_our_optimizer_alone_finishes_its_step_before_a_sigint(monkeypatch):
    monkeypatch.setenv("GRADGATE_KERNELS", "portable")
    toy, copy_ = Toy(), torch._foreach_copy_
    optimizer = optim.SGD(toy.parameters(), lr=1, momentum=0.5)
    monkeypatch.setattr(
        torch, "_foreach_copy_", lambda *a: (signal.raise_signal(signal.SIGINT), copy_(*a))
    )
    toy(2.0).backward()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert (toy.w.item(), optimizer.report.norm) == (-2, 2)


def test_a_gate_works_outside_the_main_thread():
    rig = Rig()
    thread = threading.Thread(target=rig.feed, args=(2.0,))
    thread.start()
    thread.join()
    assert rig.used == [[2]]
