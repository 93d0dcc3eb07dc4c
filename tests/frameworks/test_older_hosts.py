"""A host that says that it is older than gradgate supports gets one clear error."""

import importlib
import sys

import lightning
import pytest
import pytorch_lightning
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support import trainers

from gradgate.lightning import GateCallback, _packages
from gradgate.torch import Gate


@pytest.mark.parametrize(
    ("ours", "package", "version", "remedy"),
    [
        ("torch", "torch", "2.6.0", "torch>=2.7"),
        ("lightning", "torch", "2.6.0", "torch>=2.7"),
        ("transformers", "transformers", "4.56.2", "transformers>=4.57"),
        ("transformers", "accelerate", "1.9.0", "accelerate>=1.10"),
        ("jax", "jax", "0.5.3", "jax>=0.6"),
        ("jax", "optax", "0.2.4", "optax>=0.2.5"),
    ],
)
def test_the_import_names_the_host_its_version_and_the_remedy(
    monkeypatch, ours, package, version, remedy
):
    module = importlib.import_module(f"gradgate.{ours}")
    monkeypatch.setattr(sys.modules[package], "__version__", version)
    with pytest.raises(ImportError, match=f'this is .* {version}. .* --upgrade "{remedy}"'):
        importlib.reload(module)


@pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
def test_an_old_copy_of_lightning_is_refused_only_where_it_is_used(monkeypatch):
    def fit(package):
        module = trainers.toy_module(package=package)
        trainers.trainer(GateCallback(), package=package).fit(module, trainers.Batches([2.0]))
        return module.used

    monkeypatch.setattr(pytorch_lightning, "__version__", "2.4.0")
    assert _packages._installed() == [lightning.pytorch, pytorch_lightning]
    assert fit("lightning.pytorch") == [[2]]
    with pytest.raises(ImportError, match=r"Lightning 2\.4\.0.*pytorch-lightning>=2\.5"):
        fit("pytorch_lightning")
    monkeypatch.setattr(lightning, "__version__", "2.3.3")
    with pytest.raises(ImportError, match=r'Lightning 2\.3\.3.*"lightning>=2\.5'):
        _packages._installed()


@pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)
@pytest.mark.parametrize("package", ["accelerate", "lightning"])
def test_a_gate_refuses_the_wrappers_of_an_old_host(monkeypatch, request, package):
    model = torch.nn.Linear(1, 1)
    if package == "accelerate":
        wrap = Accelerator(cpu=True).prepare
        request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    else:
        wrap = lightning.Fabric(accelerator="cpu").setup
    wrapped = wrap(model, torch.optim.SGD(model.parameters()))
    monkeypatch.setattr(sys.modules[package], "__version__", "1.9.0")
    with pytest.raises(ImportError, match=f'--upgrade "{package}>='):
        Gate(*wrapped)
