"""A saved state goes to the rule that it came from, whatever holds the rules."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from gradgate import AutoClip, ZClip
from gradgate.torch import Clipper, Gate, optim

FIRST, SECOND = (ZClip(warmup=2, max_norm=1e9, only=name) for name in "ab")


class Holder:
    """Two weights under SGD at rate 1, with the rules in a clipper, a gate or the optimizer."""

    def __init__(self, kind, rules):
        self.model = torch.nn.ParameterDict({name: torch.zeros(()) for name in "ab"})
        named = list(self.model.named_parameters())
        self.optimizer = optim.SGD(named, lr=1.0, clip=rules if kind == "optimizer" else None)
        self.rules = self.optimizer
        if kind != "optimizer":
            self.rules = (
                Gate(self.model, self.optimizer, clip=rules) if kind == "gate" else Clipper(rules)
            )

    def step(self, a, b):
        """The gradients that were used."""
        for weight in self.model.values():
            weight.detach().zero_()
        loss = a * self.model["a"] + b * self.model["b"]
        if isinstance(self.rules, Gate):
            self.rules.backward(loss)
            self.rules.step()
        else:
            loss.backward()
            if isinstance(self.rules, Clipper):
                self.rules(self.model)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return pytest.approx([-weight.item() for weight in self.model.values()], rel=1e-5)


def trained(kind, rules):
    holder = Holder(kind, rules)
    for _ in range(3):
        holder.step(1.0, 100.0)
    return holder.rules


@pytest.mark.parametrize("kind", ["clipper", "gate", "optimizer"])
@pytest.mark.parametrize(
    "rules",
    [
        [FIRST, SECOND],
        [FIRST, AutoClip(100, only="b")],
        [ZClip(warmup=2, max_norm=1e9, exclude="b"), ZClip(warmup=99, max_norm=1e9)],
    ],
    ids=["patterns", "classes", "one-with-none"],
)
def test_in_the_other_order(kind, rules):
    resumed = Holder(kind, rules[::-1])
    resumed.rules.load_state_dict(trained(kind, rules).state_dict())
    assert resumed.step(50.0, 50.0) == [1, 50]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_through_a_distributed_checkpoint(tmp_path):
    dcp.save({"gate": trained("gate", [FIRST, SECOND])}, checkpoint_id=tmp_path)
    resumed = Holder("gate", [SECOND, FIRST])
    dcp.load({"gate": resumed.rules}, checkpoint_id=tmp_path)
    assert resumed.step(50.0, 50.0) == [1, 50]


def test_a_state_with_no_patterns_goes_by_order():
    rules = [FIRST, ZClip(warmup=2, max_norm=1e9)]
    saved = json.loads(json.dumps(trained("clipper", rules).state_dict()))
    for entry in saved["rules"]:
        entry["rule"] = "ZClip"
    resumed = Holder("clipper", rules)
    resumed.rules.load_state_dict(saved)
    assert resumed.step(50.0, 50.0) == [1, 50]


def test_a_changed_limit_keeps_the_state():
    resumed = Holder("clipper", [SECOND, ZClip(warmup=2, max_norm=70, only="a")])
    resumed.rules.load_state_dict(trained("clipper", [FIRST, SECOND]).state_dict())
    assert resumed.step(50.0, 50.0) == [1, 50]


def test_the_state_of_other_tensors_is_not_taken():
    with pytest.raises(ValueError, match=r"only=\['a'\].*only=\['b'\]"):
        Clipper(SECOND).load_state_dict(trained("clipper", FIRST).state_dict())
    resumed = Holder("gate", SECOND)
    with pytest.warns(UserWarning, match=r"ZClip\(only=\['a'\]\) is gone"):
        resumed.rules.load_state_dict(trained("gate", [FIRST, SECOND]).state_dict())
    assert resumed.step(50.0, 50.0) == [50, 50]
