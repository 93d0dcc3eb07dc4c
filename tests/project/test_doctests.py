"""Every public name has a docstring, and the examples in them run.

An example starts with only that name. A method's goes on from where its class's has ended.
"""

import doctest
import importlib
import inspect
import operator
import pkgutil

import pytest
from support.surface import surface

import gradgate

LEGACY = ("gradgate.megengine", "gradgate.mxnet")


def pytest_generate_tests(metafunc):
    found = pkgutil.iter_modules(gradgate.__path__, "gradgate.")
    names = ["gradgate", "gradgate.torch.optim", *(m.name for m in found if "._" not in m.name)]
    legacy = metafunc.config.getoption("legacy")
    metafunc.parametrize("module_name", [name for name in names if (name in LEGACY) == legacy])


def members(item):
    """The methods and properties that a class has from gradgate's own bases."""
    for base in getattr(item, "__mro__", ()):
        if base.__module__.startswith("gradgate"):
            for key, member in vars(base).items():
                if inspect.isroutine(member) or isinstance(member, property):
                    yield key, member


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:::(paddle|lightning).*")
def test_the_examples_in_docstrings(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, failures = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False), []

    def run(name, item, names):
        parser = doctest.DocTestParser()
        examples = parser.get_doctest(item.__doc__ or "", names, name, module_name, None)
        runner.run(examples, out=failures.append, clear_globs=False)
        return examples.globs

    module = importlib.import_module(module_name)
    run(module_name, module, {})
    for name in module.__all__:
        item = getattr(module, name)
        assert item.__doc__, f"{name} has no docstring"
        names = run(name, item, {name: item})
        for key, member in members(item):
            run(f"{name}.{key}", member, names)
    assert not failures, "".join(failures)
    assert runner.tries, f"{module_name} has no example"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:::(paddle|lightning).*")
def test_each_lists_its_arguments_and_has_an_example(module_name):
    lacking = []
    for line in surface(module_name):
        path, is_called, _ = line.removeprefix(f"{module_name}.").partition("(")
        if is_called:
            item = operator.attrgetter(path)(importlib.import_module(module_name))
            text = inspect.getdoc(item) or ""
            arguments = [
                n for n in inspect.signature(item).parameters if n != "self" and n[0] != "_"
            ]
            is_result = path == "Explanation"  # whose fields are documented one by one
            lacking += [f"{path}: {n}" for n in arguments if f"{n}:" not in text and not is_result]
            lacking += [f"{path}: an example"] * (">>>" not in text)
    assert not lacking, "\n".join(lacking)
