"""The pickles that gradgate 0.1 wrote, and the modules that a new one names."""

import pickle
import pickletools

from support.programs import ROOT

FOLDER = ROOT / "tests/frozen/pickles-1"


def frozen(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


def again(value):
    """A copy by way of a new pickle, which must name no private module of gradgate's."""
    data = pickle.dumps(value, 2)
    named = [name.split()[0] for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"]
    assert [name for name in named if name.startswith("gradgate") and "._" in name] == []
    return pickle.loads(data)


def old_and_new(name):
    return [frozen(name), again(frozen(name))]
