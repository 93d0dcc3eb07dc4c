import gc
import importlib
import pkgutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from support import hosts, oldest, paths
from support.programs import ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# MegEngine and MXNet need Python 3.10 and NumPy 1.23, and so an environment of their own.
LEGACY_FRAMEWORKS = ("megengine", "mxnet")


def pytest_addoption(parser):
    parser.addoption("--legacy", action="store_true", help="test MegEngine, MXNet and NumPy")
    parser.addoption("--oldest", action="store_true", help="test the hosts' oldest releases")


def runs_here(config, framework):
    if framework == "paddle" and config.getoption("oldest"):
        return False  # its oldest release is its newest
    return framework == "numpy" or (framework in LEGACY_FRAMEWORKS) == config.getoption("legacy")


def pytest_ignore_collect(collection_path, config):
    """Each environment runs the folders of the frameworks that it has."""
    if config.getoption("oldest") and oldest.is_left_out(f"/{collection_path.name}"):
        return True
    if collection_path.parent == ROOT / "tests/frameworks":
        return None if runs_here(config, collection_path.name) else True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("oldest"):
        config.hook.pytest_deselected(items=[i for i in items if oldest.is_left_out(i.nodeid)])
        items[:] = [item for item in items if not oldest.is_left_out(item.nodeid)]


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each `gc.collect()` would spend seconds on the frameworks and on earlier tests' caches."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_generate_tests(metafunc):
    """Run each test that asks for a `host` on every framework, by every kernel path that it has.

    A framework that fails to load fails the run.
    """
    if "host" not in metafunc.fixturenames:
        return
    cases = []
    for module in pkgutil.iter_modules(hosts.__path__):
        name = module.name.removeprefix("on_")
        if name == "torch" if paths.BARE else runs_here(metafunc.config, name):
            host = importlib.import_module(f"support.hosts.{module.name}").HOST
            cases += [(host, path) for path in paths.available(host.paths)]
    if "dtype" in metafunc.fixturenames:
        typed = [(case, dtype) for case in cases for dtype in case[0].dtypes_on(case[1])]
        ids = [f"{host.name}-{path}-{dtype}" for (host, path), dtype in typed]
        metafunc.parametrize(("host", "dtype"), typed, indirect=["host"], ids=ids)
    else:
        metafunc.parametrize("host", cases, indirect=True, ids=[f"{h.name}-{p}" for h, p in cases])


@pytest.fixture
def host(request, monkeypatch):
    host, path = request.param
    paths.force(path, monkeypatch)
    host.path = path
    return host


@pytest.fixture(params=paths.available(paths.COMMON))
def path(request, monkeypatch):
    paths.force(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=paths.available(paths.TORCH))
def torch_path(request, monkeypatch):
    paths.force(request.param, monkeypatch)
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    """PyTorch seeds itself at random. A test must see the same numbers in every run and order."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def subnormal_numbers():
    """MegEngine's operators make the processor flush them, which the next test must not inherit."""
    if host := sys.modules.get("support.hosts.on_megengine"):
        host.keep_subnormals()


@pytest.fixture(autouse=True)
def plain_tracebacks(monkeypatch):
    """A process group installs a hook that puts its rank before each line, and leaves it there."""
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """A shell's background job inherits an ignored SIGINT, and passes that on to its children."""
    found = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, found)
