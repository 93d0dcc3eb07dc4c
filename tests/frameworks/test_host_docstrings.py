"""The examples in the docstrings of the callbacks, the optimizers and the drop-ins run."""

import doctest
from importlib import import_module

import pytest
from support import trainers

OPTIM = "gradgate.torch.optim"
NAMES = [
    "gradgate.lightning:GateCallback",
    "gradgate.transformers:GateCallback",
    *(f"{OPTIM}:{name}" for name in ("SGD", "Adam", "AdamW", "Lamb")),
    *(f"gradgate.torch:clip_{name}_" for name in ("grad_norm", "grad_value", "grads_with_norm")),
    "gradgate.torch:get_total_norm",
    f"{OPTIM}._base:Optimizer",
]


@pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
@pytest.mark.parametrize("name", NAMES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, _, attribute = name.partition(":")
    item, runner = getattr(import_module(module), attribute), doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(item, module=False, globs={}):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0
