"""The corpus of benchmarks/diff_corpus, for the tests of `gradgate diff`."""

import sys

from support.programs import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from diff_corpus import kit, pairs

PAIRS = pairs.RIGHT | pairs.FAULTY | pairs.UNLIKE


def assert_verdict(name):
    found = kit.verdict_of(PAIRS[name].a, PAIRS[name].b)
    assert PAIRS[name].is_met_by(found), found
    return found
