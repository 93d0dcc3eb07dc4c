"""Faulty and right training loops, on which `gradgate check` is measured and tested."""

from check_corpus import distributed, faulty, gated, hosts, losses, right, setups, unusual
from check_corpus.kit import LOOPS, Loop, findings_of

__all__ = [
    "LOOPS",
    "Loop",
    "distributed",
    "faulty",
    "findings_of",
    "gated",
    "hosts",
    "losses",
    "right",
    "setups",
    "unusual",
]
