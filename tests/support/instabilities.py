"""The runs of benchmarks/ that go wrong by themselves, and those that only seem to."""

import sys

from support.programs import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from healthy import HEALTHY
from instabilities import PROBLEMS, Regression, Transformer
from recovery import fall

__all__ = ["HEALTHY", "PROBLEMS", "Regression", "Transformer", "fall"]
