"""health=: the peaks of outputs and logits, and the weights' norms."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ranks, simulated
from support.parallel import data_of, gated
from support.sharding import full
from support.toy import loss_of, network
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from gradgate.torch import Gate

two, device = ranks.fixture(2), simulated.fixture()
ROWS = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0))


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.own = kind, nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)
        nn.init.normal_(self.own.in_proj_bias)

    def projected(self, x):
        joined = F.linear(x, self.own.in_proj_weight, self.own.in_proj_bias)
        return joined.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)

    def logits(self, x):
        query, key, _ = self.projected(x)
        return query @ (key[:, :1] if self.kind == "shared keys" else key).mT / 2

    def forward(self, x):
        query, key, value = self.projected(x)
        if self.kind == "module":
            return self.own(x, x, x)[0]
        if self.kind == "shared keys":
            return scaled_dot_product_attention(query, key[:, :1], value[:, :1], enable_gqa=True)
        if self.kind == "checkpointed":
            return checkpoint(scaled_dot_product_attention, query, key, value, use_reentrant=False)
        if self.kind == "function":
            return scaled_dot_product_attention(query, key, value, dropout_p=0.1)
        padded = F.pad(self.logits(x), (0, 1), value=self.kind)
        return F.softmax(padded, dim=-1)[..., :-1] @ value


KINDS = ["module", "function", "shared keys", "checkpointed", -math.inf, -1e9]


def trained(model, way, count=1, **options):
    gate = Gate(model, torch.optim.SGD(model.parameters(), 0.1), **options)
    loss = lambda x: model(x).square().mean()  # noqa: E731
    if way == "train":
        return list(gate.train([ROWS] * count, loss))
    return [gate.backward(loss(ROWS)) or gate.step() for _ in range(count)]


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("kind", KINDS)
def test_peaks_and_norms_are_the_models_own(kind, way):
    model = nn.Sequential(Attention(kind), nn.Tanh())
    logits, outputs = model[0].logits(ROWS).abs().max().item(), []
    model[0].register_forward_hook(lambda *seen: outputs.append(seen[2].abs().max().item()))
    first, second = trained(model, way, 2, health=2)
    assert first.peaks["0.own:logits" if kind == "module" else "0:logits"] == pytest.approx(logits)
    assert (first.peaks["0"], first.peaks[""]) == pytest.approx((outputs[0], math.tanh(outputs[0])))
    assert (second.peaks, second.weight_norms) == (None, None)
    (report,) = trained(model, way, health=1)
    norms = {name: p.norm().item() for name, p in model.named_parameters()}
    assert report.weight_norms == pytest.approx(norms)


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("kind", [*KINDS[:5], "frozen encoder"])
def test_measuring_changes_no_bit(kind, way):
    def run(health):
        model = nn.Sequential(Attention(kind if kind in KINDS else "module"))
        if kind not in KINDS:
            encoder = nn.TransformerEncoderLayer(8, 2, batch_first=True)
            model.insert(0, encoder.eval().requires_grad_(False))
        with torch.autocast("cpu", enabled=kind == "function"):
            trained(model, way, 4, health=health)
        return torch.cat([p.flatten() for p in model.parameters()])

    assert torch.equal(run(None), run(1))


def test_long_rows_are_sampled_and_keep_every_head():
    class Long(nn.Linear):
        def forward(self, x):
            query = self.weight * torch.tensor([1.0, 1, 1, 30]).view(4, 1, 1).expand(2, 4, 700, 1)
            return scaled_dot_product_attention(query, query, query)

    nn.init.ones_((model := Long(1, 1, bias=False)).weight)
    assert trained(model, "train", health=1)[0].peaks[":logits"] == 900


def test_a_model_that_is_being_watched_can_be_copied_and_evaluated():
    model = nn.Sequential(nn.Linear(8, 2))
    gate = Gate(model, torch.optim.SGD(model.parameters()), health=1)
    saved = pickle.dumps(model)
    assert b"gradgate" not in saved
    for other in (copy.deepcopy(model), pickle.loads(saved)):
        assert torch.equal(other(100 * ROWS), model[0].forward(100 * ROWS))
    with torch.no_grad():
        model(100 * ROWS)
    gate.backward((outputs := model(ROWS)).sum())
    assert gate.step().peaks["0"] == outputs.abs().max()
    gate.close()
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("what", ["model", "block", "loss"])
def test_a_compiled_model_is_not_compiled_again_and_again(what, way):
    graphs, model = [], nn.Sequential(Attention("function"), nn.Linear(4, 1))
    compiled = partial(torch.compile, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.compiler.reset()
    if what == "block":
        model[0] = compiled(model[0])
    forward = compiled(model) if what != "block" else model
    gate = Gate(
        forward if what == "model" else model, torch.optim.SGD(model.parameters()), health=2
    )
    for _ in range(9):
        if way == "train":
            report = gate.update([ROWS], lambda x: forward(x).sum())
        else:
            report = gate.backward(forward(ROWS).sum()) or gate.step()
    assert len(graphs) <= 1 + (what == "loss")
    assert list(report.peaks) == (["1", ""] if what == "block" else [])


def _on_ranks(rank, setup):
    model, gate = gated(setup, network(torch.float64), health=1)
    report = gate.update(data_of(rank, 2), lambda batch: loss_of(model, batch))
    norms = [full(p.detach()).norm().item() for p in model.parameters()]
    return list(report.weight_norms.values()) == pytest.approx(norms), sorted(report.peaks)


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_on_two_ranks(two, setup):
    assert two.run(_on_ranks, setup) == [(True, ["", "0", "1", "2"])] * 2


def _waits(rank, layers):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))).to(simulated.DEVICE)
    gate, rows = (
        Gate(model, torch.optim.SGD(model.parameters()), health=1),
        torch.ones(1, 2).to(simulated.DEVICE),
    )
    with simulated.waits() as found:
        assert len(gate.update([rows], lambda x: model(x).sum()).peaks) == layers + 1
    return len(found)


def test_the_waits_do_not_grow_with_the_model(device):
    assert device.run(_waits, 2) == device.run(_waits, 9)
