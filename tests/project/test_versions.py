"""One list of supported versions, and one clear error for a host that is older."""

import re
import sys
from types import SimpleNamespace

import pytest
from support.programs import ROOT

from gradgate._core import support
from gradgate._core.errors import needs_extra

HOSTS = [host for host in vars(support).values() if isinstance(host, support.Support)]


def numbers(version):
    return [*map(int, version.split(".")), 0][:3]


@pytest.mark.parametrize("supported", HOSTS, ids=lambda host: host.name)
def test_the_extras_and_the_tested_releases_are_those_that_the_errors_name(supported):
    host = supported
    name = {"paddle": "paddlepaddle"}.get(host.package, host.package)
    floors = re.findall(rf'"{name}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert min(floors, key=numbers) == host.oldest
    pins = "".join(path.read_text() for path in (ROOT / "requirements").glob("*.txt"))
    tested = sorted(re.findall(rf"^{name}==([\d.]+)", pins, re.MULTILINE), key=numbers)
    # CI keeps a CPU build of PyTorch, and the suite was run by hand on a newer release.
    by_hand = re.findall(
        rf"{host.name} \|.* run once on ([\d.]+)", (ROOT / "docs/limits.md").read_text()
    )
    assert [*tested, *by_hand][-1].startswith(host.newest)
    assert tested[0].startswith(host.oldest) or host is support.TRITON


@pytest.mark.parametrize(
    ("version", "too_old"),
    [
        ("2.6.0+cu124", True),
        ("1.13.1", True),
        ("2.7.0a0+79aa17489c.nv25.04", False),
        ("2.10.0", False),
        ("3.0.0.dev20270101", False),
        ("0.0.0", False),
        ("unknown", False),
    ],
)
def test_versions_are_compared_by_their_numbers(monkeypatch, version, too_old):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    assert support.TORCH.is_too_old() == too_old


def test_the_age_of_a_host_is_the_error_whatever_it_has_caused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__="2.3.1"))
    with pytest.raises(ImportError, match=r"PyTorch 2\.3\.1") as error, needs_extra("torch"):
        sys.modules["torch"].serialization.add_safe_globals([])
    assert error.value.__suppress_context__
