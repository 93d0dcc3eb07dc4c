"""Every public name has a docstring, and the examples in them run, each from an empty namespace."""

import doctest
import importlib
import inspect
import pkgutil

import pytest

import gradgate

LEGACY = ("gradgate.megengine", "gradgate.mxnet")


def pytest_generate_tests(metafunc):
    found = pkgutil.iter_modules(gradgate.__path__, "gradgate.")
    names = ["gradgate", "gradgate.torch.optim", *(m.name for m in found if "._" not in m.name)]
    legacy = metafunc.config.getoption("legacy")
    metafunc.parametrize("module_name", [name for name in names if (name in LEGACY) == legacy])


def docstrings(module):
    """Of the module, its public names, and what their classes have from gradgate's own bases."""
    yield module.__name__, module.__doc__
    for name in module.__all__:
        item = getattr(module, name)
        assert item.__doc__, f"{name} has no docstring"
        yield name, item.__doc__
        for base in getattr(item, "__mro__", ()):
            if base.__module__.startswith("gradgate"):
                for key, member in vars(base).items():
                    if inspect.isroutine(member) or isinstance(member, property):
                        yield f"{name}.{key}", member.__doc__


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:::(paddle|lightning).*")
def test_the_examples_in_docstrings(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, failures = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False), []
    for name, text in docstrings(importlib.import_module(module_name)):
        examples = doctest.DocTestParser().get_doctest(text or "", {}, name, module_name, None)
        runner.run(examples, out=failures.append)
    assert not failures, "".join(failures)
    assert runner.tries, f"{module_name} has no example"
