"""Inputs that users have hit, given to other tools and to gradgate: docs/evidence/cases.md.

python benchmarks/cases
"""

from __future__ import annotations

import logging
import warnings

import bad_batches
import clipping
import sharding
import updating

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for part in (clipping, updating, bad_batches, sharding):
        part.main()
