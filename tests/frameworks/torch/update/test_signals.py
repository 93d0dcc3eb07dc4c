"""A signal waits until an update is whole."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from support.interruptions import InterruptedRun, check_lines
from support.toy import Rig, Toy

from gradgate._core import signals
from gradgate.torch import optim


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


@pytest.mark.parametrize(
    ("kind", "first"), [(torch.optim.AdamW, 0), (optim.AdamW, 3)], ids=["theirs", "ours"]
)
def test_sigint_at_a_line_then_save_and_resume(kind, first):
    """Every sixth line here, and all of them in tests/stress."""
    check_lines(kind, slice(first, None, 6))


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
