"""explain=True under Gate.train and Gate.update."""

import json
import math

import pytest
import torch
from support import simulated
from support.faults import MARK, Trap, fields, marked, trapped_network
from support.toy import Toy, batches, loss_of

import gradgate
from gradgate.torch import Gate

sim = simulated.fixture()


def rig(fault=torch.sqrt, **options):
    model = trapped_network(fault)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, Gate(model, optimizer, **{"explain": True, **options})


def update(model, gate, window, **options):
    return gate.update(window, lambda b: loss_of(model, b), weight=lambda b: len(b[0]), **options)


@pytest.mark.parametrize(("fault", "cause"), [(torch.sqrt, "backward"), (torch.log, "forward")])
@pytest.mark.parametrize(
    ("policy", "start"), [("skip", "was skipped"), ("drop", "dropped micro-batch 2")]
)
def test_the_report_the_warning_and_the_log(fault, cause, policy, start, caplog, tmp_path):
    model, gate = rig(fault, on_nonfinite=policy, log=tmp_path / "log")
    window = marked(batches([3, 5, 6, 2]), (2, 4))
    found = update(model, gate, window).explanation
    assert fields(found) == (cause, 2, 0, (4,), "2", fault.__name__)
    assert torch.equal(found.inputs[1], window[2][1][4:5])
    assert f"Step 0 {start}. Row 4 of micro-batch 2 makes " in caplog.text
    assert update(model, gate, batches([3, 5])).explanation is None
    gate.close()
    assert gradgate.read_log(tmp_path / "log")[0]["explanation"]["rows"] == [4]
    assert json.dumps(found.as_dict())


@pytest.mark.parametrize("policy", ["skip", "drop"])
@pytest.mark.parametrize("scaled", [False, True])
def test_the_run_keeps_its_bits(policy, scaled):
    def run(explain):
        model = trapped_network(torch.sqrt)
        model.insert(1, torch.nn.BatchNorm1d(8)).insert(2, torch.nn.Dropout(0.2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        options = {"accumulate": 3, "on_nonfinite": policy, "scaler": scaler, "clip": 0.5}
        gate = Gate(model, optimizer, explain=explain, **options)
        data = marked(batches([4, 5, 6] * 5), (1, 0), (8, 2))
        data[12][0][1, 1] = math.nan
        reports = list(gate.train(data, lambda batch: loss_of(model, batch)))
        causes = [report.explanation and report.explanation.cause for report in reports]
        state = [*model.state_dict().values(), torch.get_rng_state()]
        return causes, [t.tolist() for t in state], scaler.get_scale()

    with_it, without = run(True), run(False)
    assert with_it[0] == ["backward", None, "backward", None, "input"]
    assert with_it[1:] == without[1:]


def test_a_healthy_step_runs_each_batch_once():
    (model, gate), calls = rig(), []
    gate.update(batches([2, 3]), lambda batch: calls.append(1) or loss_of(model, batch))
    assert len(calls) == 2


def test_the_second_run_has_the_random_numbers_of_the_first():
    model, gate = rig(max_consecutive_skips=None)
    drawn = []

    def loss(batch):
        drawn.append(torch.rand(()).item())
        return loss_of(model, batch) * (math.nan if drawn[-1] > 0.7 else 1)

    torch.manual_seed(3)
    report = gate.update(batches([2] * 8), loss)
    first = next(i for i, number in enumerate(drawn) if number > 0.7)
    assert (report.explanation.cause, report.explanation.batch) == ("forward", first)
    assert report.explanation.rows is None


def test_a_fault_that_does_not_repeat():
    (model, gate), faults = rig(), [1, math.nan, 1]
    report = gate.update(
        batches([2, 3, 4]), lambda batch: loss_of(model, batch) * (faults.pop() if faults else 1)
    )
    assert fields(report.explanation) == ("transient", 1, 0, None, None, None)
    assert "hardware" in str(report.explanation)


def test_a_skip_is_not_blamed_on_a_nan_loss_whose_gradients_are_finite():
    model, gate = rig()
    window = [(x, torch.zeros(4, dtype=torch.long)) for x, _ in marked(batches([4, 4]), (1, 3))]
    window[0][1][:] = -100
    report = gate.update(
        window, lambda b: torch.nn.functional.cross_entropy(model(b[0]), b[1]), weight=1
    )
    assert report.nonfinite_batches == (0,)
    assert fields(report.explanation) == ("backward", 1, 0, (3,), "2", "sqrt")


def test_a_sum_that_overflows_is_not_taken_for_hardware():
    toy = Toy(dtype=torch.float16)
    gate = Gate(toy, torch.optim.SGD(toy.parameters()), explain=True)
    report = gate.update([4e4, 4e4], lambda g: {"a": toy(g), "b": toy(g)})
    assert report.explanation.cause == "backward"
    assert "`w`" in str(report.explanation)


def test_a_buffer_that_the_guard_has_restored_is_still_blamed():
    model, gate = rig()
    model[2].register_buffer("offset", torch.zeros(()))
    model[2].register_forward_hook(lambda module, _, output: output + module.offset)
    update(model, gate, batches([2]))
    model[2].offset.fill_(math.nan)
    found = update(model, gate, batches([2, 3])).explanation
    assert (found.cause, found.module, model[2].offset.item()) == ("weights", "2", 0)


def test_a_scalers_overflow_gets_none_and_does_not_use_up_the_limit(caplog):
    model, gate = rig(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**26))

    def loss(batch):
        with torch.autocast("cpu", torch.float16):
            return loss_of(model, batch)

    reports = [gate.update(batches([4, 4]), loss) for _ in range(14)]
    assert 8 < sum(report.skipped for report in reports) < 14
    assert [report.explanation for report in reports] == [None] * 14
    found = gate.update(marked(batches([4, 4]), (1, 3)), loss).explanation
    assert fields(found) == ("backward", 1, 0, (3,), "2", "sqrt")


def spiking(**options):
    model, gate = rig(clip=gradgate.SkipSpikes(warmup=20), **options)
    for seed in range(40):
        assert not update(model, gate, batches([8] * 4, seed=seed)).skipped
    return model, gate


def test_a_spike_has_its_micro_batch_and_rows():
    model, gate = spiking()
    window = batches([8, 2, 8, 16])
    window[2][1][[1, 6]] += 1e3
    found = update(model, gate, window).explanation
    assert fields(found) == ("spike", 2, 0, (1, 6), None, None)
    assert fields(update(model, gate, window[2:3]).explanation)[:4] == ("spike", 0, 0, (1, 6))


@pytest.mark.parametrize("sizes", [[8], [8, 8, 8], [1, 1, 32], [1]])
def test_a_spike_in_which_nothing_stands_out(sizes):
    model, gate = spiking()
    model[-1].bias.data += 100
    found = update(model, gate, batches(sizes)).explanation
    assert fields(found) == ("spike", None, None, None, None, None)
    assert "stands out" in str(found)


@pytest.mark.parametrize("count", [2, 4])
def test_a_spike_in_two_micro_batches(count):
    model, gate = spiking()
    window = batches([8] * count)
    window[0][1][3] += 1e3
    window[1][1][5] += 2e3
    found = update(model, gate, window).explanation
    assert fields(found) == ("spike", 1, 0, (5,), None, None)
    assert "leads the spike" in str(found)
    assert ("1 more of this window stands out" in str(found)) == (count == 4)


def test_a_spike_that_does_not_repeat():
    (model, gate), factors = spiking(), [1e3]
    report = gate.update(
        batches([8]), lambda batch: loss_of(model, batch) * (factors.pop() if factors else 1)
    )
    assert (report.reason, report.explanation.cause) == ("spike", "transient")


def test_explanations_are_limited_and_come_back():
    model, gate = rig(max_consecutive_skips=None)
    window = marked(batches([2]), (0, 0))
    steps = [i for i in range(220) if update(model, gate, window).explanation]
    assert steps[:5] == [0, 1, 2, 3, 4]
    assert len(steps) == 7


def test_one_that_fails_costs_a_warning(caplog):
    (model, gate), calls = rig(on_nonfinite="drop"), []

    def loss(batch):
        calls.append(1)
        assert len(calls) <= 3, "no more"
        return loss_of(model, batch)

    window = batches([2, 3])
    window[0][0][0, 0] = math.nan
    report = gate.update(window, loss)
    assert (report.dropped, report.skipped, report.explanation) == ((0,), False, None)
    assert (
        "could not be explained in full, as running it again raised AssertionError" in caplog.text
    )

    twin, plain = rig(explain=False)
    plain.update(window[1:], lambda batch: loss_of(twin, batch))
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_rows_of_a_batch_that_was_cut_for_memory():
    model, gate = rig()

    def loss(batch):
        if len(batch[0]) > 3:
            raise torch.OutOfMemoryError
        return loss_of(model, batch)

    window = marked(batches([2, 11]), (1, 7))
    found = gate.update(window, loss, split=True).explanation
    assert fields(found) == ("backward", 1, 0, (7,), "2", "sqrt")
    assert found.inputs[0][0, 0] == MARK


def test_an_error_carries_the_explanation():
    model, gate = rig(on_nonfinite="raise")
    with pytest.raises(gradgate.NonFiniteGradientError, match="Row 1 of micro-batch 0 makes inf"):
        update(model, gate, marked(batches([2]), (0, 1)))


def test_backward_is_refused_with_the_remedy():
    model, gate = rig()
    with pytest.raises(ValueError, match=r"gate\.train\(loader, loss_of\)"):
        gate.backward(loss_of(model, batches([2])[0]))
    assert model[0].weight.grad is None
    with pytest.raises(ValueError, match="explain must be True or False"):
        rig(explain="yes")


def test_without_it_a_skip_names_the_tensors_nearest_the_loss_first(caplog):
    layers = [torch.nn.Linear(2, 2) for _ in range(6)]
    model = torch.nn.Sequential(*layers[:5], Trap(torch.sqrt), layers[5])
    model[5].rows = torch.tensor([True])
    gate = Gate(model, torch.optim.SGD(model.parameters()))
    gate.update([torch.ones(1, 2)], lambda x: model(x).sum())
    assert "the gradients of '4.bias', '4.weight', '3.bias'" in caplog.text


def _on_a_device(rank):
    model = trapped_network(torch.log).to(simulated.DEVICE)
    gate = Gate(model, torch.optim.SGD(model.parameters()), explain=True, health=1)

    def loss(batch):
        return loss_of(model, [part.to(simulated.DEVICE) for part in batch])

    healthy = gate.update(batches([3, 4]), loss)
    found = gate.update(marked(batches([3, 4]), (1, 2)), loss).explanation
    return fields(found), len(healthy.batch_norms), len(healthy.update_ratios)


def test_on_a_device(sim):
    assert sim.run(_on_a_device) == [(("forward", 1, 0, (2,), "2", "log"), 2, 4)]
