"""The corpus of benchmarks/check_corpus, for the tests of the checker."""

import sys

from support.programs import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from check_corpus import LOOPS, findings_of, kit

__all__ = ["LOOPS", "findings_of", "kit"]
