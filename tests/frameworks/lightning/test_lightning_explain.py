"""explain=True and health=N in Lightning's callback."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import Logger
from support import ranks, toy, trainers
from support.faults import fields, marked, trapped_network
from torchmetrics import CatMetric, SumMetric

from gradgate.lightning import GateCallback
from gradgate.torch import explain

pytestmark = pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
two = ranks.fixture(2)


class Recorder(Logger):
    name = version = "0"

    def __init__(self):
        super().__init__()
        self.logged = []

    def log_metrics(self, metrics, step=None):
        self.logged.append(repr(metrics))

    def log_hyperparams(self, *_):
        pass


class Module(LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.net = trapped_network(fault).insert(1, torch.nn.BatchNorm1d(8))
        self.net.insert(2, torch.nn.Dropout(0.1))
        self.rows, self.sizes, self.outputs = SumMetric(), CatMetric(), []

    def training_step(self, batch, batch_idx):
        loss, rows = toy.loss_of(self.net, batch), len(batch[0])
        self.rows(rows), self.sizes(rows), self.outputs.append(batch_idx)
        self.log("rows", self.rows, on_step=True, on_epoch=False)
        self.log("sum", float(rows), on_epoch=True, reduce_fx="sum", batch_size=1, sync_dist=True)
        self.logger.log_metrics({"direct": batch_idx})
        return {"loss": loss, "weight": rows}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(fault, data, options, **trainer_options):
    module, logger, reports = Module(fault), Recorder(), []
    gate = GateCallback(accumulate=2, on_skip=reports.append, on_update=reports.append, **options)
    trainer = trainers.trainer(gate, logger=logger, log_every_n_steps=1, **trainer_options)
    trainer.fit(module, trainers.Batches(data))
    records = module.rows.sum_value.item(), len(module.sizes.value), module.outputs, logger.logged
    state = [tensor.tolist() for tensor in module.state_dict().values()]
    return reports, (records, state, torch.get_rng_state().tolist())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("policy", "fault", "cause"), [("skip", torch.sqrt, "backward"), ("drop", torch.log, "forward")]
)
def test_the_second_run_is_in_no_log_and_no_metric(policy, fault, cause, precision):
    data, options = marked(toy.batches([4, 5, 6, 3, 4, 4]), (3, 1)), {"on_nonfinite": policy}
    reports, traces = fit(fault, data, {**options, "explain": True}, precision=precision)
    found = [fields(report.explanation) for report in reports]
    assert found == [None, (cause, 1, 0, (1,), "net.4", fault.__name__), None]
    assert traces == fit(fault, data, options, precision=precision)[1]


def _under_ddp(rank, explains):
    data = marked(toy.batches([4, 5, 6, 3], seed=rank), *[(2, 5)] * rank)
    reports, traces = fit(
        torch.sqrt,
        data,
        {"explain": explains},
        devices=2,
        strategy="ddp",
        use_distributed_sampler=False,
    )
    return [fields(report.explanation) for report in reports], traces


def test_under_ddp(two):
    explained, plain = two.run(_under_ddp, True), two.run(_under_ddp, False)
    expected = [None, ("backward", 0, 1, (5,), "net.4", "sqrt")]
    assert explained == [(expected, traces) for _, traces in plain]


def test_the_function_on_a_model_that_fabric_has_set_up():
    model = Fabric(accelerator="cpu", precision="bf16-mixed").setup(trapped_network(torch.sqrt))
    found = explain(
        model, lambda batch: toy.loss_of(model, batch), *marked(toy.batches([4]), (0, 2))
    )
    assert fields(found) == ("backward", None, None, (2,), "2", "sqrt")


def test_manual_optimization_is_refused():
    gate = GateCallback(explain=True)
    module = trainers.network_module(**trainers.manual(gate))
    with pytest.raises(ValueError, match="needs automatic optimization"):
        trainers.trainer(gate).fit(module, trainers.Batches(toy.batches([2])))


def test_health():
    module, data = trainers.network_module(), toy.batches([4, 9])
    losses = [toy.loss_of(module.net, batch) for batch in data]
    norms = [
        torch.nn.utils.get_total_norm(torch.autograd.grad(x, module.parameters())) for x in losses
    ]
    gate = GateCallback(accumulate=2, health=1)
    trainers.trainer(gate).fit(module, trainers.Batches(data))
    assert gate.report.batch_norms == pytest.approx([norm.item() for norm in norms], rel=1e-5)
    assert len(gate.report.update_ratios) == 4
