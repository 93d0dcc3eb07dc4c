"""An update is whole or absent, whatever interrupts it."""

import copy
import gc
import json
import math
import os
import pickle
import random
import re
import signal
import sys
import threading
import time
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from support.reference import close
from support.toy import Rig, Toy, batches, loss_of, network, stored

import gradgate
from gradgate import AutoClip, SkipSpikes, TooManySkipsError, Value
from gradgate._core import signals
from gradgate._kernels.native import NativeKernels
from gradgate.torch import Gate, optim

OOM = torch.OutOfMemoryError


def fail_once(register):
    def hook(*_):
        handle.remove()
        raise OOM

    handle = register(hook)


@contextmanager
def failing(owner, name, after=0):
    """Make a function run out of memory once, after it has been called so often."""
    real, calls = getattr(owner, name), []

    def function(*arguments, **options):
        calls.append(1)
        if len(calls) == after + 1:
            raise OOM
        return real(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, function)
        yield


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
@pytest.mark.parametrize("hook", ["register_step_pre_hook", "register_step_post_hook"])
@pytest.mark.parametrize("clip", [None, Value(100), AutoClip()], ids=repr)
@pytest.mark.parametrize("again", ["step", "flush"])
def test_a_failed_step_can_be_tried_again(kind, hook, clip, again):
    scaler, applied = torch.amp.GradScaler("cpu", growth_interval=1), []
    toy = Toy()
    optimizer = kind(toy.parameters(), lr=1)
    gate = Gate(toy, optimizer, clip=clip, accumulate=2, scaler=scaler, on_update=applied.append)
    fail_once(getattr(optimizer, hook))
    gate.backward(toy(1.0))
    gate.step()
    gate.backward(toy(3.0))
    with pytest.raises(OOM):
        gate.step()
    assert (gate.updates, applied, scaler.get_scale()) == (0, [], 2**16)
    with pytest.raises(RuntimeError, match=r"would not resume rightly\. Call step\(\) again"):
        gate.state_dict()
    report = getattr(gate, again)()
    assert (toy.w.item(), report.step, gate.updates, applied) == (-2, 0, 1, [report])
    assert (scaler.get_scale(), gate.state_dict()["clip"]["step"]) == (2**17, 1)


def test_a_failed_flush_can_be_tried_again_by_step():
    rig = Rig(accumulate=4)
    rig.feed(3.0)
    fail_once(rig.optimizer.register_step_pre_hook)
    with pytest.raises(OOM):
        rig.gate.flush()
    assert (rig.gate.step().norm, rig.toy.w.item()) == (3, -3)


def two_optimizers(kind, **options):
    model = torch.nn.ModuleList([Toy(), Toy()])
    optimizers = [kind(toy.parameters(), lr=1) for toy in model]
    gate = Gate(model, optimizers, accumulate=2, **options)
    before = gate.state_dict()
    fail_once(optimizers[1].register_step_pre_hook)
    gate.backward(model[0](1.0) + model[1](1.0))
    gate.step()
    gate.backward(model[0](3.0) + model[1](3.0))
    with pytest.raises(OOM):
        gate.step()
    return model, gate, before


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_only_the_optimizer_that_failed_is_stepped_again(kind):
    model, gate, _ = two_optimizers(kind, scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="next micro-batch cannot be added"):
        gate.backward(model[0](9.0))
    gate.step()
    assert [p.item() for p in model.parameters()] == [-2, -2]


def test_half_an_update_cannot_be_saved_even_after_closing_but_can_be_loaded_over():
    _, gate, before = two_optimizers(torch.optim.SGD)
    gate.load_state_dict(before)
    assert (gate.report, gate.state_dict()) == (None, before)
    _, gate, _ = two_optimizers(torch.optim.SGD)
    with pytest.warns(UserWarning, match="dropped 2"):
        gate.close()
    with pytest.raises(RuntimeError, match="unfinished"):
        gate.state_dict()


def test_a_loop_that_goes_on_after_a_failed_step_loses_that_window_and_is_told(caplog):
    rig = Rig(clip=AutoClip(0), accumulate=2)
    fail_once(rig.optimizer.register_step_pre_hook)
    rig.feed(1.0)
    with pytest.raises(OOM):
        rig.feed(1.0)
    rig.feed(4.0)
    assert rig.gate.report is None
    assert (rig.feed(6.0).step, rig.toy.w.item()) == (0, -5)  # the rule has forgotten the norm 1
    assert "An update failed, so its 2 micro-batches were dropped" in caplog.text


def grouped_adam(**options):
    model = network(torch.float64)
    groups = [{"params": list(layer.parameters())} for layer in (model[0], model[2])]
    optimizer = torch.optim.AdamW(groups, lr=0.1, **options)
    return model, optimizer, Gate(model, optimizer, clip=1.0)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("update", "function", "after"),
    [(0, "zeros_like", 1), (0, "zeros_like", 3), (1, "is_complex", 2), (2, "is_complex", 2)],
)
def test_adam_that_fails_before_a_group_is_finished_exactly(foreach, update, function, after):
    """It runs out of memory for its first state, or between its two groups."""
    results = []
    for fails in (False, True):
        model, optimizer, gate = grouped_adam(foreach=foreach)
        for index, batch in enumerate(batches([3] * 4, torch.float64)):
            gate.backward(loss_of(model, batch))
            if fails and index == update:
                culprit = (torch, function) if update == 0 else (optimizer, "_init_group")
                with failing(*culprit, after if update == 0 else 1), pytest.raises(OOM):
                    gate.step()
            gate.step()
        results.append([model.state_dict(), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("update", [0, 1])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_adam_that_fails_with_its_moments_advanced_is_not_stepped_again(update, decay):
    model, _, gate = grouped_adam(foreach=True, weight_decay=decay)
    data = batches([3] * 2, torch.float64)
    for batch in data[:update]:
        gate.backward(loss_of(model, batch))
        gate.step()
    gate.backward(loss_of(model, data[1]))
    with failing(torch, "_foreach_sqrt"), pytest.raises(OOM):
        gate.step()
    message = r"AdamW failed in the middle of stepping '0.weight', '0.bias', so .* last checkpoint"
    for call in (gate.step, gate.state_dict, lambda: gate.backward(loss_of(model, data[0]))):
        with pytest.raises(RuntimeError, match=message):
            call()


def test_sgd_that_fails_before_it_has_stored_its_first_momentum_is_not_stepped_again():
    model = network()
    gate = Gate(model, torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False))
    gate.backward(loss_of(model, batches([3])[0]))
    with failing(torch.Tensor, "clone", 1), pytest.raises(OOM):
        gate.step()
    with pytest.raises(RuntimeError, match=r"SGD failed in the middle of stepping '0\.weight'"):
        gate.step()


class Averaging(torch.optim.Optimizer):
    """As many a library's: it counts in its group, and writes the weights through `.data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        (group,) = self.param_groups
        group["step"] = group.get("step", 0) + 1
        for parameter in group["params"]:
            state = self.state[parameter]
            state.setdefault("limit", torch.ones_like(parameter))
            state.setdefault("sum", torch.zeros_like(parameter)).add_(parameter.grad)
            parameter.data -= state["sum"] / group["step"]


@pytest.mark.parametrize("update", [0, 2])
@pytest.mark.parametrize("after", [0, 1])
def test_another_librarys_optimizer_is_tried_again_only_if_it_has_changed_nothing(update, after):
    model = torch.nn.ModuleList([Toy(), Toy()])
    gate = Gate(model, Averaging(model.parameters()))
    for index in range(update + 1):
        gate.backward(model[0](2.0) + model[1](2.0))
        if index == update:
            with failing(torch, "zeros_like", after), pytest.raises(OOM):
                gate.step()
        with (
            pytest.raises(RuntimeError, match="Averaging failed")
            if after and index == update
            else nullcontext()
        ):
            gate.step()
    assert after or [p.item() for p in model.parameters()] == [-2 * (update + 1)] * 2


def test_our_optimizer_that_fails_while_it_writes_is_not_stepped_again(monkeypatch):
    monkeypatch.setenv("GRADGATE_KERNELS", "portable")
    rig = Rig(optimizer=optim.AdamW)
    with failing(torch, "_foreach_copy_", 1), pytest.raises(OOM):
        rig.feed(1.0)
    with pytest.raises(RuntimeError, match="AdamW failed in the middle of stepping 'w'"):
        rig.gate.step()


def test_our_optimizer_alone_takes_its_decision_back_if_it_cannot_make_its_state():
    toy = Toy()
    optimizer = optim.SGD(toy.parameters(), lr=1, momentum=0.5, clip=AutoClip())
    toy(2.0).backward()
    with failing(torch, "zeros_like"), pytest.raises(OOM):
        optimizer.step()
    assert optimizer.report is None
    optimizer.step()
    assert (toy.w.item(), optimizer.report.step) == (-2, 0)


@pytest.mark.parametrize(
    ("kernel", "kept"), [("measure", True), ("scale", False), ("clamp", False)]
)
def test_a_failure_in_the_decision_keeps_the_window_unless_it_was_written(
    monkeypatch, caplog, kernel, kept
):
    monkeypatch.setenv("GRADGATE_KERNELS", "native")
    rig = Rig(clip=[AutoClip(), Value(100)], scaler=torch.amp.GradScaler("cpu"))
    with failing(NativeKernels, kernel), pytest.raises(OOM):
        rig.feed(2.0)
    report = rig.gate.step() if kept else rig.feed(3.0)
    assert (report.step, rig.used) == (0, [[2 if kept else 3]])
    assert ("were dropped" in caplog.text) != kept


def test_wide_sums_that_cannot_be_narrowed_at_first_are_kept():
    rig = Rig(dtype=torch.bfloat16, accumulate_dtype=torch.float32, clip=1.0)
    rig.gate.backward(rig.toy(2.0))
    with (
        failing(gradgate.torch._gate.gradient_sums.GradientAccumulator, "deliver"),
        pytest.raises(OOM),
    ):
        rig.gate.step()
    rig.gate.step()
    assert rig.used == [[1]]


class Run:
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
    lines, whole = [], Run(kind)
    with sigint_at_line(0, lines):
        whole.train()
    expected = whole.result()
    last_visits = {line: number for number, line in enumerate(lines, start=1)}
    for line, number in last_visits.items():
        run = Run(kind)
        with pytest.raises(KeyboardInterrupt), sigint_at_line(number, []):
            run.train()
        assert Run(kind, run.state()).train().result() == expected, line
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_real_signals_at_random_moments():
    expected, moments, stops = Run(count=80).train().result(), random.Random(0), 0
    run = Run(count=80)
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
        run = Run(saved=run.state(), count=80)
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


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list | tuple) else items:
        if isinstance(value, dict):
            yield (*path, key)
        yield from places(item, (*path, key))


@pytest.mark.parametrize("damage", ["delete", "garble"])
def test_a_state_with_any_key_damaged_is_refused_and_changes_nothing(damage):
    def start(*gradients):
        rig = Rig(clip=[SkipSpikes(history=4, warmup=2), gradgate.AdaGC()], accumulate=2)
        for gradient in gradients:
            rig.feed(gradient)
        return rig

    state = start(1.0, 1.0, math.nan, 1.0, 7.0).gate.state_dict()
    for *path, key in places(state):
        rig, damaged = start(1.0), copy.deepcopy(state)
        inner, before = damaged, repr(rig.gate.state_dict())
        for part in path:
            inner = inner[part]
        if damage == "garble":
            inner[key] = object()
        elif path[-1:] == ["gradients"]:
            continue  # a parameter need not have one
        else:
            del inner[key]
        with pytest.raises(ValueError, match=r"state dict|state_dict|saved"):
            rig.gate.load_state_dict(damaged)
        assert repr(rig.gate.state_dict()) == before, (path, key)
        rig.feed(3.0)
        assert rig.toy.w.item() == -1  # AdaGC's limit in its warm-up


def test_a_spike_under_a_scaler_keeps_the_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    rig = Rig(clip=SkipSpikes(warmup=4), scaler=scaler)
    assert rig.epoch([1.0, 1.1, 0.9, 1.0, 1.0, 500.0])[-1].reason == "spike"
    assert scaler.get_scale() == 8


def test_the_fatal_skip_is_in_the_log_and_skips_in_a_row_count_across_a_resume(tmp_path):
    first = Rig(max_consecutive_skips=2)
    first.epoch([math.nan] * 2)
    second = Rig(max_consecutive_skips=2, log=tmp_path / "run.jsonl")
    second.gate.load_state_dict(stored(first.gate.state_dict()))
    with pytest.raises(TooManySkipsError, match="3 updates in a row"):
        second.feed(math.nan)
    last = json.loads((tmp_path / "run.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["reason"]) == (2, "nonfinite")


def test_on_update_follows_each_applied_update_and_finds_it_whole():
    def on_update(report):
        state = rig.gate.state_dict()
        seen.append((report.step, rig.toy.w.item(), rig.scheduler.last_epoch, state["updates"]))
        assert (state["window"], rig.gate.report) == (None, report)

    seen = []
    rig = Rig(accumulate=2, on_update=on_update)
    assert rig.gate.report is None
    rig.epoch([1.0, 3.0, math.nan, 1.0])
    assert rig.gate.report.skipped
    rig.feed(5.0)
    rig.gate.flush()
    assert seen == [(0, -2, 1, 1), (2, -7, 2, 2)]
    with pytest.raises(TypeError, match="on_update must be a function"):
        Rig(on_update=1)


def test_an_error_in_a_scheduler_does_not_keep_the_update_from_on_update():
    toy, seen = Toy(), []
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [1][step])
    gate = Gate(toy, optimizer, scheduler=scheduler, on_update=lambda r: seen.append(r) or 1 / 0)
    gate.backward(toy(1.0))
    with pytest.raises(IndexError):
        gate.step()
    assert (seen, gate.updates) == ([gate.report], 1)


def test_with_closes_the_gate():
    rig = Rig(accumulate=2)
    with pytest.warns(UserWarning, match="dropped 1"), rig.gate as gate:
        rig.feed(1.0)
    assert gate is rig.gate
    with pytest.raises(RuntimeError, match="closed"), gate:
        pass


def test_with_keeps_the_window_for_saving_after_an_exception():
    def interrupted():
        with first.gate:
            first.feed(1.0)
            raise KeyboardInterrupt

    first, second = Rig(accumulate=2), Rig(accumulate=2)
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    second.gate.load_state_dict(first.gate.state_dict())
    second.feed(3.0)
    assert second.used == [[2]]
    assert repr(first.gate) == "Gate(clip=None, window=1/2, updates=0, skips=0, closed)"


def test_repr():
    rig = Rig(clip=1.0, accumulate=4)
    rig.epoch([1.0])
    shown = "[GlobalNorm(max_norm=1.0, ord=2.0)]"
    assert repr(rig.gate) == f"Gate(clip={shown}, window=0/4, updates=1, skips=0)"
    assert repr(gradgate.torch.Clipper(1.0)) == f"Clipper({shown}, on_nonfinite='raise')"


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_nothing_keeps_an_updates_gradients_alive(kind):
    rig = Rig(optimizer=lambda p: kind(p, lr=1), clip=1.0)
    rig.gate.backward(rig.toy(2.0))
    grad = weakref.ref(rig.toy.w.grad)
    gc.disable()
    try:
        rig.gate.step()
        assert grad() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("way", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
def test_a_gate_can_be_copied_with_its_model(way):
    toy = Toy()
    gate = Gate(toy, torch.optim.SGD(toy.parameters(), lr=1), clip=1.0)
    twin, twin_gate = way((toy, gate))
    twin_gate.backward(twin(3.0))
    twin_gate.step()
    assert (toy.w.item(), twin.w.item()) == (0, close(-1))
