"""The optimizers' state: saved, loaded, copied, and exchanged with PyTorch's."""

import copy
import io
import json
import pickle

import pytest
import torch
from support.optimizers import (
    CASES,
    assert_equal,
    assert_near,
    cases,
    doubles,
    each_kind,
    give,
    parameters,
    snapshot,
)
from support.programs import ROOT
from support.reference import close
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradgate
from gradgate.torch import optim

RULES = [gradgate.AdaGC(warmup=1), gradgate.AutoClip(50, history=4)]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(optimizer, steps):
    for step in steps:
        give(step, optimizer.param_groups[0]["params"], size=1 + step % 3)
        optimizer.step()
    return optimizer


@cases("sgd", "sgd-dampened", "nesterov", "adam", "amsgrad", "adamw")
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_state_dicts_load_into_pytorchs_and_back(case, options):
    own = parameters()
    undisturbed = run(case.theirs(doubles(own), **options), [])
    ours, theirs, again = case.ours(own, **options), case.theirs(own), case.ours(own)
    for turn, (optimizer, heir) in enumerate([(ours, theirs), (theirs, again), (again, theirs)]):
        for step in (2 * turn, 2 * turn + 1):
            give(step, own, undisturbed.param_groups[0]["params"])
            optimizer.step()
            undisturbed.step()
        heir.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_near(own, undisturbed.param_groups[0]["params"])
    expected = undisturbed.state_dict()["state"]
    if case.options.get("dampening"):  # ours also counts its own four steps
        expected = {i: {**state, "step": torch.tensor(4.0)} for i, state in expected.items()}
    torch.testing.assert_close(
        again.state_dict()["state"],
        expected,
        check_dtype=False,
        rtol=1e-5,
        atol=1e-5,
    )


@cases("sgd-dampened", "adamw")
def test_pytorchs_steps_on_from_a_state_with_rules_and_compensations(case):
    own = parameters(dtype=torch.bfloat16)
    saved = through_a_file(run(case.ours(own, clip=RULES, kahan=True), range(2)).state_dict())
    theirs = case.theirs(own)
    theirs.load_state_dict(saved)
    before = own[0].clone()
    run(theirs, [2])
    assert not torch.equal(own[0], before)


def reloaded(case, optimizer):
    own = [torch.nn.Parameter(p.detach().clone()) for p in optimizer.param_groups[0]["params"]]
    fresh = case.ours(own, clip=RULES)
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fresh


@each_kind
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_resuming_is_exact(path, case, way):
    first = run(case.ours(parameters(dtype=torch.bfloat16), clip=RULES, kahan=True), range(3))
    second = {
        "state_dict": lambda: reloaded(case, first),
        "deepcopy": lambda: copy.deepcopy(first),
        "pickle": lambda: pickle.loads(pickle.dumps(first)),
    }[way]()
    assert_equal(snapshot(run(first, range(3, 6))), snapshot(run(second, range(3, 6))))
    assert first.report.as_dict() == second.report.as_dict()
    assert first.param_groups[0]["gradgate"] is second.param_groups[0]["gradgate"] is None


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")  # in PyTorch 2.10's own save
@pytest.mark.parametrize("flatten", [False, True])
@cases("sgd-dampened", "adamw")
def test_the_rules_state_survives_a_distributed_checkpoint(tmp_path, case, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    models = [torch.nn.ParameterList(parameters([(3, 2), (4,)])) for _ in range(2)]
    first, second = (case.ours(model.parameters(), clip=RULES) for model in models)
    run(first, range(3))
    checkpoint.save(
        get_optimizer_state_dict(models[0], first, options=options), checkpoint_id=tmp_path
    )
    loaded = get_optimizer_state_dict(models[1], second, options=options)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(models[1], second, loaded, options=options)
    models[1].load_state_dict(models[0].state_dict())
    assert_equal(snapshot(run(first, [3])), snapshot(run(second, [3])))
    assert first.report.as_dict() == second.report.as_dict()


def test_the_frozen_sample_loads():
    """Saved after one gradient of norm 1. The median of that and 3 is 2."""
    saved = json.loads((ROOT / "tests/frozen/optim-1.json").read_text())
    own = torch.nn.Parameter(torch.zeros(1))
    ours = optim.SGD([own], clip=gradgate.AutoClip(50, history=4))
    ours.load_state_dict(saved)
    own.grad = torch.tensor([3.0])
    ours.step()
    assert (ours.report.step, own.item()) == (1, close(-0.5 * 2))


def test_the_state_of_an_old_pytorch_loads(path):
    own, copies = parameters(), parameters()
    first, second = (run(CASES["adamw"].ours(p), range(2)) for p in (own, copies))
    saved = through_a_file(first.state_dict())
    for state in saved["state"].values():
        state["step"] = 2
    keys = ("params", "lr", "betas", "eps", "weight_decay")
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in keys}]
    second.load_state_dict(saved)
    assert_equal(snapshot(run(first, [2])), snapshot(run(second, [2])))


@pytest.mark.parametrize("buffer", [None, torch.tensor([0.0, 2.0]).to_sparse()])
def test_sgds_absent_and_sparse_buffers_load(buffer):
    own = torch.nn.Parameter(torch.zeros(2))
    ours = optim.SGD([own], lr=1, momentum=0.5, dampening=0.75)
    ours.load_state_dict({**ours.state_dict(), "state": {0: {"momentum_buffer": buffer}}})
    own.grad = torch.ones(2)
    ours.step()
    assert own.tolist() == ([-1, -1] if buffer is None else [-0.25, -1.25])


def test_sgd_saves_no_buffer_for_a_first_step_that_a_device_skipped(monkeypatch):
    monkeypatch.setenv("GRADGATE_KERNELS", "portable")
    monkeypatch.setattr("gradgate.torch._gate.updater.READS_FREELY", set())
    own = parameters([(2,)])
    ours = CASES["sgd-dampened"].ours(own)
    give(0, own, size=torch.nan)
    ours.step()
    assert "momentum_buffer" in ours.state[own[0]]
    assert ours.state_dict()["state"] == {0: {}}


def test_adamw_stays_decoupled_after_loading_an_adam():
    own = parameters()
    ours = optim.AdamW(own)
    ours.load_state_dict(torch.optim.Adam(own).state_dict())
    assert ours.param_groups[0]["decoupled_weight_decay"] is True


def from_the_future(own):
    saved = optim.AdamW(own, clip=RULES).state_dict()
    saved["param_groups"][0]["gradgate"]["version"] = 2
    return saved


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda own: torch.optim.SGD(own).state_dict(), "not the state dict of .*AdamW"),
        (
            lambda own: run(torch.optim.Adamax(parameters()), [0]).state_dict(),
            "not the state dict of",
        ),
        (lambda own: optim.AdamW(own, clip=1.0).state_dict(), "the rules of the saved run"),
        (lambda own: optim.AdamW(own[:1], clip=RULES).state_dict(), "doesn't match the size"),
        (from_the_future, "Upgrade gradgate"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(saved, message):
    own = parameters()
    ours = run(optim.AdamW(own, clip=RULES), range(2))
    before, groups = snapshot(ours), ours.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved(own))
    assert_equal(snapshot(ours), before)
    assert ours.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("shape", [(3, 2), (1,)])
def test_a_state_of_another_shape_is_refused_before_any_write(path, shape):
    own = parameters([(4,), (2, 3)])
    ours = run(optim.AdamW([{"params": own[:1]}, {"params": own[1:]}]), [0])
    ours.state[own[1]].update(exp_avg=torch.ones(shape), exp_avg_sq=torch.ones(shape))
    ours.state[own[1]]["step"] = torch.ones(())
    give(1, own)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=r"Parameter '1' has shape \(2, 3\)"):
        ours.step()
    assert_equal(snapshot(ours), before)
