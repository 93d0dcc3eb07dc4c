"""Rules, budgets and schedules from argparse, Hydra and LightningCLI."""

import math
import re
import runpy
import sys

import pytest
import torch
import yaml
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from omegaconf import OmegaConf
from support import toy, trainers
from support.programs import ROOT, run_example

import gradgate.lightning
import gradgate.transformers
from gradgate import (
    AGC,
    AdaGC,
    AutoClip,
    Budget,
    GlobalNorm,
    Rule,
    Schedule,
    SkipSpikes,
    TensorNorm,
    Value,
    ZClip,
)
from gradgate._core.schedule import as_schedule
from gradgate._rules.clip import as_rules
from gradgate.torch import Gate, optim

pytestmark = pytest.mark.filterwarnings(
    *trainers.HOST_WARNINGS,
    "ignore:LightningCLI's args parameter",
    "ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning",  # of Lightning's own calls
)
EXAMPLES = ROOT / "examples/configuration"

# In YAML, with Class<arguments> for an object.
CLIPS = [
    ("ZClip<>", ZClip()),
    ("1e-3", 0.001),
    ("null", None),
    ("\"SkipSpikes(), ZClip(exclude='*.bias')\"", [SkipSpikes(), ZClip(exclude="*.bias")]),
    ("AGC<exclude: ['*.bias']>", AGC(exclude="*.bias")),
    ("[Value<bound: 2, only: '0'>, 1, 'AGC()']", [Value(2, only="0"), 1, AGC()]),
    (
        "[GlobalNorm<max_norm: 2, ord: .inf>, TensorNorm<max_norm: 1, only: ['[ab]', '1.0']>, "
        "AGC<unit_axis: -1>, AutoClip<history: 5>, ZClip<exclude: '*.bias'>, AdaGC<>, "
        "SkipSpikes<>]",
        [
            *(GlobalNorm(2, math.inf), TensorNorm(1, only=["[ab]", "1.0"]), AGC(unit_axis=-1)),
            *(AutoClip(history=5), ZClip(exclude="*.bias"), AdaGC(), SkipSpikes()),
        ],
    ),
]
WINDOWS = [
    ("4", 4),
    ("Budget<n: 100>", Budget(100)),
    ("Budget(100)", Budget(100)),
    ("{0: 2, 3: Budget<n: 9>}", {0: 2, 3: Budget(9)}),
    (
        "Schedule<lengths: {1: Budget<n: 9>, 5: Budget(3)}, unit: update, start: 1>",
        Schedule({1: Budget(9), 5: Budget(3)}, "update", 1),
    ),
]
CASES = [
    *((f"{{clip: {text}}}", as_rules(clip), as_schedule(1)) for text, clip in CLIPS),
    *((f"{{accumulate: {text}}}", (), as_schedule(window)) for text, window in WINDOWS),
]


def for_hydra(text):
    return re.sub(r"(\w+)<", r"{_target_: gradgate.\1, ", text).replace(">", "}")


def for_lightning(text):
    return re.sub(r"(\w+)<", r"{class_path: gradgate.\1, init_args: {", text).replace(">", "}}")


def options_of(callback):
    return as_rules(callback._options["clip"]), callback._options["accumulate"]


@pytest.mark.parametrize("convert", ["none", "partial", "object", "all"])
@pytest.mark.parametrize(("text", "rules", "schedule"), CASES, ids=[case[0] for case in CASES])
def test_hydra(text, rules, schedule, convert):
    config = OmegaConf.create(for_hydra(text))
    callback = instantiate(config, _target_="gradgate.lightning.GateCallback", _convert_=convert)
    assert options_of(callback) == (rules, schedule)
    # A section that is built as a whole, and then handed over key by key.
    section = instantiate(config, _convert_=convert)
    assert options_of(gradgate.lightning.GateCallback(**section)) == (rules, schedule)


def test_omegaconfs_interpolations_are_resolved_and_nothing_of_it_is_kept():
    config = OmegaConf.create({"limit": 2, "clip": ["${limit}", "Value(${limit})"], "w": ["w"]})
    assert as_rules(config.clip) == (GlobalNorm(2), Value(2))
    rig = toy.Rig(2, clip=ZClip(only=config.w), accumulate=OmegaConf.create({0: 2}))
    rig.epoch([[6.0, 0.0], [0.0, 8.0]])
    assert rig.toy.w.tolist() == pytest.approx([-0.6, -0.8])
    assert toy.stored(rig.gate.state_dict())["updates"] == 1


def test_a_target_that_was_never_built_says_so():
    config = OmegaConf.create(for_hydra("{clip: [ZClip<>], accumulate: Budget<n: 4>}"))
    for key, value in config.items():
        with pytest.raises(TypeError, match=r"hydra\.utils\.instantiate"):
            toy.Rig(**{key: value})


def cli(config, tmp_path, *arguments, module=BoringModel):
    (tmp_path / "config.yaml").write_text(config)
    arguments = [f"--config={tmp_path / 'config.yaml'}", "--trainer.logger=false", *arguments]
    return LightningCLI(module, run=False, args=arguments, seed_everything_default=False)


def with_callback(text):
    callback = f"{{class_path: gradgate.lightning.GateCallback, init_args: {text}}}"
    return f"trainer: {{callbacks: [{callback}]}}"


@pytest.mark.parametrize(("text", "rules", "schedule"), CASES, ids=[case[0] for case in CASES])
def test_lightning_cli_and_the_configuration_that_it_saves(text, rules, schedule, tmp_path):
    first = cli(with_callback(for_lightning(text)), tmp_path)
    again = cli(first.parser.dump(first.config, skip_none=False), tmp_path)
    for made in (first, again):
        assert options_of(made.trainer.callbacks[0]) == (rules, schedule)


def test_lightning_cli_overrides_one_argument_of_a_rule(tmp_path):
    config = with_callback("{clip: {class_path: gradgate.ZClip}}")
    made = cli(config, tmp_path, "--trainer.callbacks.clip.z=4")
    assert options_of(made.trainer.callbacks[0])[0] == (ZClip(z=4),)


def test_the_manuals_yaml(tmp_path):
    manual = (ROOT / "docs/configuration.md").read_text()
    made = cli(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1], tmp_path)
    rules = (SkipSpikes(), ZClip(z=2, max_norm=math.inf, exclude="*.bias"))
    assert options_of(made.trainer.callbacks[0]) == (rules, as_schedule(Budget(65536)))


class TakesRule(BoringModel):
    def __init__(self, rule: Rule):
        super().__init__()
        self.rule = rule


def test_a_rule_as_an_argument_of_ones_own_module(tmp_path):
    made = cli(for_lightning("model: {rule: AGC<ratio: 0.5>}"), tmp_path, module=TakesRule)
    assert made.model.rule == AGC(0.5)


def test_text_for_an_optimizer_a_running_gate_and_the_trainers_callback():
    model = toy.Toy(2)
    model([3.0, 400.0]).backward()
    optim.SGD(model.parameters(), lr=1, clip="Value(4), 1").step()
    assert model.w.tolist() == pytest.approx([-0.6, -0.8])

    rig = toy.Rig(clip="1")
    rig.gate.clip, rig.gate.accumulate = "Value(2)", "2"
    rig.epoch([10.0, 10.0])
    assert torch.equal(rig.toy.w, torch.tensor([-2.0]))

    assert gradgate.transformers.GateCallback(clip="ZClip()")._options["clip"] == (ZClip(),)


def windows(output):
    found = re.findall(r"(\d+) rows: .* norm_after=([\d.]+)", output)
    return [(int(rows), float(norm)) for rows, norm in found]


def test_the_argparse_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--clip", "Value(9), 0.5", "--accumulate", "Budget(64)"])
    runpy.run_path(str(EXAMPLES / "with_argparse.py"), run_name="__main__")
    assert windows(capsys.readouterr().out) == [(64, 0.5)] * 2


@pytest.mark.slow
def test_the_hydra_example(tmp_path):
    override = 'gate.clip.1="ZClip(z=2), 0.5"'
    output = run_example("configuration/with_hydra.py", override, cwd=tmp_path)
    assert windows(output) == [(16, 0.5), (16, 0.5), (48, 0.5), (48, 0.5)]


@pytest.mark.slow
def test_the_lightning_cli_example(tmp_path):
    arguments = ["fit", "--config", EXAMPLES / "with_lightning_cli.yaml"]
    output = run_example("configuration/with_lightning_cli.py", *arguments, cwd=tmp_path)
    assert windows(output) == [(16, 1), (16, 1), (48, 1), (48, 1)]


@pytest.mark.parametrize("number", ["inf", "1e-3", "1.0e3"])
def test_a_number_that_pyyaml_reads_as_text_gets_the_spelling(number):
    with pytest.raises(TypeError, match=r"write infinity as \.inf"):
        gradgate.GlobalNorm(**yaml.safe_load(f"max_norm: {number}"))


def test_none_in_yaml_is_text_and_not_the_absence_of_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = toy.Toy()
    with pytest.warns(UserWarning, match="For no log, write null"):
        Gate(model, torch.optim.SGD(model.parameters()), **yaml.safe_load("log: None")).close()
