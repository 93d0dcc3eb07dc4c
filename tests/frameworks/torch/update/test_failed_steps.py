"""An update whose pass or step fails is finished, taken back or refused."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from support.toy import Rig, Toy, batches, loss_of, network

import gradgate
from gradgate import (
    AutoClip,
    Value,
)
from gradgate._kernels.native import NativeKernels
from gradgate.torch import Gate, optim

OOM = torch.OutOfMemoryError


class Halting(torch.optim.Optimizer):
    """SGD with no state, which fails once before the parameter `halt_at`."""

    def __init__(self, parameters, counts=False):
        super().__init__(parameters, {"steps": 0})
        self.halt_at, self.counts = None, counts

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += self.counts
        for parameter in group["params"]:
            if parameter is self.halt_at:
                self.halt_at = None
                raise OOM
            if parameter.grad is not None:
                parameter.sub_(parameter.grad)


def test_a_step_that_fails_twice_keeps_every_gradient_and_steps_each_weight_once():
    model = torch.nn.ModuleList([Toy(), Toy(), Toy()])
    optimizer = Halting(model.parameters())
    gate = Gate(model, optimizer)
    gate.backward(sum(toy(1.0) for toy in model))
    for toy in model[1:]:
        optimizer.halt_at = toy.w
        with pytest.raises(OOM):
            gate.step()
    assert [toy.w.grad.item() for toy in model] == [1, 1, 1]
    gate.step()
    assert [toy.w.item() for toy in model] == [-1, -1, -1]


def pair():
    return torch.nn.ModuleList([Toy(), Toy()])


def test_a_parameter_in_two_optimizers_is_stepped_by_the_second_after_the_first_failed():
    model = pair()
    first = Halting(model.parameters())
    gate = Gate(model, [first, Halting([model[0].w])])
    gate.backward(model[0](1.0) + model[1](1.0))
    first.halt_at = model[1].w
    with pytest.raises(OOM):
        gate.step()
    gate.step()
    assert [toy.w.item() for toy in model] == [-2, -1]


def test_an_optimizer_that_counts_in_its_groups_cannot_go_on_from_the_middle():
    model = pair()
    optimizer = Halting(model.parameters(), counts=True)
    gate = Gate(model, optimizer)
    gate.backward(model[0](1.0) + model[1](1.0))
    optimizer.halt_at = model[1].w
    with pytest.raises(OOM):
        gate.step()
    with pytest.raises(RuntimeError, match="neither finished nor taken back"):
        gate.step()


def test_closing_takes_back_an_update_that_failed_before_any_write():
    toy = Toy()
    optimizer = Halting(toy.parameters())
    gate = Gate(toy, optimizer)
    gate.backward(toy(1.0))
    optimizer.halt_at = toy.w
    with pytest.raises(OOM):
        gate.step()
    with pytest.warns(UserWarning, match="dropped 1 micro-batches"):
        gate.close()
    assert (gate.report, gate.state_dict()["clip"]["step"], toy.w.grad) == (None, 0, None)


def test_a_held_window_whose_step_is_tried_again_counts_its_batches_once():
    toy = Toy()
    optimizer = Halting(toy.parameters())
    gate = Gate(toy, optimizer)
    optimizer.halt_at = toy.w
    with pytest.raises(OOM):
        gate.update([1.0, 3.0], toy)
    gate.step()
    assert (gate.batches, toy.w.item()) == (2, -2)


def test_flush_finishes_an_update_whose_checks_had_raised():
    rig = Rig(scaler=torch.amp.GradScaler("cpu", init_scale=2.0))
    rig.toy.half()
    rig.gate.backward(rig.toy(3.0))
    with pytest.raises(ValueError, match="float16 parameters"):
        rig.gate.step()
    rig.toy.float()
    rig.gate.flush()
    assert rig.toy.w.item() == -3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, TypeError])
def test_a_backward_pass_that_fails_halfway_drops_its_window(caplog, error):
    def fail(grad):
        raise error

    rig = Rig(accumulate=2)
    rig.feed(1.0)
    failing = torch.ones(1, requires_grad=True).clone()
    failing.register_hook(fail)
    with pytest.raises(error):
        rig.gate.backward(failing.sum() + rig.toy(100.0))
    rig.epoch([2.0, 4.0])
    assert rig.used == [[3]]
    assert "1 earlier micro-batches were dropped" in caplog.text


def test_a_failed_step_is_finished_by_step_and_its_batches_are_not_run_again():
    def fail(*_):
        handle.remove()
        raise torch.OutOfMemoryError

    rig, data = Rig(accumulate=2), [1.0, 3.0, 5.0, 7.0]
    handle = rig.optimizer.register_step_post_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        list(rig.gate.train(data, rig.toy))
    rig.gate.step()
    list(rig.gate.train(data, rig.toy, resume="skip"))
    assert (rig.toy.w.item(), rig.gate.batches, rig.gate.updates) == (-8, 4, 2)


def test_update_after_a_failed_step_gives_up_that_window():
    def fail(*_):
        handle.remove()
        raise OOM

    rig = Rig()
    handle = rig.optimizer.register_step_pre_hook(fail)
    with pytest.raises(OOM):
        rig.gate.update([100.0], rig.toy)
    report = rig.gate.update([2.0], rig.toy)
    assert (report.step, rig.gate.updates, rig.toy.w.item()) == (0, 1, -2)


def fail_once(register):
    def hook(*_):
        handle.remove()
        raise OOM

    handle = register(hook)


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
        failing(gradgate.torch._gate.gradient_sums.GradientSums, "deliver"),
        pytest.raises(OOM),
    ):
        rig.gate.step()
    rig.gate.step()
    assert rig.used == [[1]]
