"""What release 0.2 stores. These samples are never written again."""

import math
import pickle

import pytest
import torch
from support import toy, trainers
from support.programs import ROOT

import gradgate
from gradgate.torch import Gate

FROZEN = ROOT / "tests/frozen"


def frozen(name):
    return pickle.loads((FROZEN / f"pickles-2/{name}.pkl").read_bytes())


def test_a_report_with_its_explanation_and_health():
    report = frozen("reports")
    assert (report.norm, report.dropped, dict(report.losses)) == (2, (1,), {"a": 2})
    assert report.batch_norms == pytest.approx((1, math.nan, 3), nan_ok=True)
    assert (dict(report.update_ratios), report.noise_scale) == ({"weight": 1}, pytest.approx(2 / 3))
    assert str(report.explanation) == "Row 1 of micro-batch 1 holds NaN in `batch`."
    assert report.explanation.inputs.isnan().all()


def test_windows_and_rules():
    schedule = gradgate.Schedule({0: 2, 5: gradgate.Budget(8)}, "update")
    assert frozen("windows") == [
        gradgate.Budget(64),
        schedule,
        gradgate.ZClip(z=2, exclude="*.bias"),
    ]


def test_a_clipper_and_an_optimizer_go_on():
    """Each has seen a norm of 5, and AutoClip's limit is the greatest so far."""
    optimizer = frozen("sgd")
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.tensor([[1.0]])
    assert frozen("clipper-torch")([weight]).step == 1
    optimizer.step()
    assert (optimizer.report.step, weight.item()) == (1, 1 - 5 - 3.5)


@pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
def test_the_callbacks():
    callback = frozen("lightning")
    trainers.trainer(callback).fit(trainers.network_module(), trainers.Batches(toy.batches([5, 4])))
    assert (callback.report.weight, len(callback.report.batch_norms)) == (9, 2)
    assert repr(frozen("transformers")) == "GateCallback(clip=[GlobalNorm(max_norm=2.0, ord=2.0)])"


def test_a_gates_health_in_mid_window():
    """The windows are of the gradients 1 and 3, and of 2 and 4."""
    model = torch.nn.Linear(1, 1, bias=False)
    gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=2, health=1)
    gate.load_state_dict(torch.load(FROZEN / "gate-2-health.pt", weights_only=True))
    gate.backward(model(torch.tensor([4.0])).sum())
    report = gate.step()
    assert report.batch_norms == (2, 4)
    assert report.noise_scale == pytest.approx((0.95 * 2 + 2) / (0.95 * 3 + 8))


def test_a_log_appends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with frozen("log") as log:
        log.write(frozen("reports"), accuracy=0.5)
    assert [step["accuracy"] for step in gradgate.read_log("run.jsonl")] == [0.5]
