"""One `Log` for every host: what each records, on one rank and on several."""

import math
import pickle

import numpy as np
import pytest
import torch
from support import logs, ranks, toy, trainers
from support.toy import Rig, Toy
from torch.nn.parallel import DistributedDataParallel

from gradgate import GlobalNorm, Log, read_log
from gradgate.torch import Clipper, Gate, optim

two = ranks.fixture(2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def columns(path, *keys):
    return [tuple(row.get(key) for key in keys) for row in read_log(path)]


def test_a_gate_records_the_rates_that_each_update_used_its_epoch_and_its_rules(path):
    model = torch.nn.ModuleList([Toy(), Toy()])
    groups = [{"params": [model[0].w]}, {"params": [model[1].w], "lr": torch.tensor(0.5)}]
    optimizer = torch.optim.SGD(groups, lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with Gate(model, optimizer, clip=9, accumulate=2, scheduler=scheduler, log=path) as gate:
        for _ in range(2):
            for gradient in gate.epoch([1.0] * 3):
                gate.backward(model[0](gradient) + model[1](gradient))
                gate.step()
            gate.clip = 8
    assert columns(path, "epoch", "lr", "rules") == [
        (0, 1, [repr(GlobalNorm(9))]),
        (0, 0.5, None),
        (1, 0.25, [repr(GlobalNorm(8))]),
        (1, 0.125, None),
    ]
    used = np.sum([row["lrs"] for row in read_log(path)], axis=0)
    assert used.tolist() == [-part.w.item() for part in model]
    assert read_log(path)[0]["versions"]["torch"] == torch.__version__


def test_train_records_the_epoch_and_drops(path):
    rig = Rig(accumulate=2, on_nonfinite="drop", log=path)
    for _ in range(2):
        list(rig.gate.train([1.0, math.nan, 1.0], rig.toy))
    assert columns(path, "epoch", "dropped") == [(0, [1]), (0, []), (1, [1]), (1, [])]


def test_explanations_and_health_come_back_as_they_were_reported(path):
    model = toy.network()
    batches = toy.batches([4] * 8)
    batches[5][0][2, 0] = math.nan
    options = {"accumulate": 4, "on_nonfinite": "drop", "explain": True, "health": 1}
    with Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), log=path, **options) as gate:
        reports = list(gate.train(batches, lambda batch: toy.loss_of(model, batch)))
    rows = read_log(path)
    for key in ("explanation", "update_ratios", "batch_norms", "noise_scale"):
        np.testing.assert_equal([row[key] for row in rows], [r.as_dict()[key] for r in reports])
    assert rows[0]["update_ratios"].keys() == dict(model.named_parameters()).keys()
    assert rows[1]["explanation"]["rows"] == [2]
    assert rows[1]["explanation_text"] == str(reports[1].explanation)


@pytest.mark.parametrize("fused", [False, True], ids=["clipper", "optimizer"])
def test_a_clipper_and_an_optimizer(path, fused):
    model, clipper = Toy(2), Clipper(1.0, on_nonfinite="skip")
    optimizer = optim.SGD(model.named_parameters(), lr=1, clip=1.0)
    with Log(path) as log:
        for gradient in ([3.0, 4.0], [math.inf, 0.0], [0.0, 0.5]):
            optimizer.zero_grad()
            model(gradient).backward()
            if fused:
                optimizer.step()
            log.write(optimizer.report if fused else clipper(model), loss=torch.tensor(2.0))
    assert columns(path, "step", "norm", "clipped", "nonfinite", "loss") == [
        (0, 5, True, [], 2),
        (1, math.inf, False, ["w"], 2),
        (2, 0.5, False, [], 2),
    ]


def test_in_jax_a_step_is_written_once_and_not_for_each_micro_batch(path):
    import jax
    import jax.numpy as jnp
    import optax

    import gradgate.jax

    optimizer = gradgate.jax.gate(optax.sgd(1.0), accumulate=3, on_nonfinite="drop")
    update, params = jax.jit(optimizer.update), {"w": jnp.zeros(())}
    state = optimizer.init(params)
    with Log(path) as log:
        for index, gradient in enumerate([1, 2, 3, *[math.nan] * 4, 4, 6, 9]):
            _, state = update({"w": jnp.float32(gradient)}, state, params)
            log.write(gradgate.jax.report(state), loss=jnp.bfloat16(index))
    assert len(logs.strict(path)) == 1 + 3
    assert columns(path, "step", "skipped", "drops", "loss") == [
        (0, False, 0, 2),
        (1, True, 3, 5),
        (2, False, 1, 8),
    ]
    assert [row["norm"] for row in read_log(path)][::2] == [2, 5]


@pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
def test_a_lightning_callback_with_a_log_is_pickled_and_fits(path):
    from gradgate.lightning import GateCallback

    with Log(path, "w") as log:
        callback = pickle.loads(pickle.dumps(GateCallback(accumulate=2, log=log)))
        fit = trainers.trainer(callback, max_epochs=2).fit
        fit(trainers.toy_module(), trainers.Batches([1.0, 3.0, 5.0]))
    assert columns(path, "epoch", "norm", "lr") == [(0, 2, 1), (0, 5, 1), (1, 2, 1), (1, 5, 1)]


def _train_with_a_log(rank, path, pickled):
    with pickled or Log(path, "w") as log:
        rig = Rig(wrap=DistributedDataParallel, log=log)
        for _ in range(3):
            log.write(rig.feed(1.0 + 2 * rank), rank=rank)
        rig.gate.close()


@pytest.mark.slow
@pytest.mark.parametrize("spawned", [False, True], ids=["made-on-each", "pickled-to-each"])
def test_every_rank_has_the_log_and_one_writes(two, path, spawned):
    logs.write(path, logs.reports(5))
    two.run(_train_with_a_log, path, Log(path, "w") if spawned else None)
    assert columns(path, "step", "norm", "rank") == [(0, 2, 0), (1, 2, 0), (2, 2, 0)]
    assert len(logs.strict(path)) == 1 + 2 * 3
