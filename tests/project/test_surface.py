"""The public surface is a promise. A line of frozen/surface.txt may gain options, but stays."""

import pkgutil

import pytest
from support.programs import ROOT
from support.surface import surface

import gradgate

FROZEN = (ROOT / "tests/frozen/surface.txt").read_text().splitlines()
LEGACY = ["gradgate.megengine", "gradgate.mxnet"]


@pytest.mark.filterwarnings("ignore:No ccache found")  # Paddle, on being imported
@pytest.mark.filterwarnings("ignore::DeprecationWarning:mxnet")  # and MXNet
def test_the_public_names_and_signatures(request):
    public = [
        m.name for m in pkgutil.iter_modules(gradgate.__path__, "gradgate.") if "._" not in m.name
    ]
    modules = ["gradgate", "gradgate.torch.optim", *(name for name in public if name not in LEGACY)]
    legacy = request.config.getoption("legacy")
    lines = [line for module in (LEGACY if legacy else modules) for line in surface(module)]
    assert sorted(lines) == [line for line in FROZEN if line.startswith(tuple(LEGACY)) == legacy]
