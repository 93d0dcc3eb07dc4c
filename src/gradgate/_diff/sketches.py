"""A sketch: ``BUCKETS`` weighted sums of a tensor's elements.

It is a count sketch (Charikar, Chen and Farach-Colton, 2002). It is linear, so the sketches of
shards add up, and the distance of two sketches is that of their tensors, give or take 6%.

The flattened tensor is cut into lines of ``COLUMNS``. An element goes into its column's bucket,
times a factor for the column and one for its line in that bucket. Recordings depend on all this.
"""

from __future__ import annotations

import base64
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]

BUCKETS, COARSE_BUCKETS = 128, 32
COLUMNS = 8191
"""A prime, so that one column of a weight matrix spreads over all buckets."""


def _hashed(numbers: NDArray[Any], salt: int) -> NDArray[Any]:
    """Numbers in [0, 1), by SplitMix64. NumPy's generators may change between releases."""
    z = (numbers.astype(np.uint64) * np.uint64(4) + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


def _factors(numbers: NDArray[Any], salt: int) -> Floats:
    """About 1 or -1. They vary in size, so that equal elements never cancel exactly."""
    centred = _hashed(numbers, salt) - 0.5
    return np.copysign(0.9 + 0.4 * abs(centred), centred)  # type: ignore[no-any-return]


BUCKET_OF = (_hashed(np.arange(COLUMNS), 1) * BUCKETS).astype(np.int64)
COLUMN_FACTORS = _factors(np.arange(COLUMNS), 2)


def line_factors(lines: NDArray[Any], buckets: NDArray[Any]) -> Floats:
    return _factors(lines * BUCKETS + buckets, 3)


def scattered(values: Floats, places: NDArray[Any]) -> Floats:
    """The sketch of a tensor that has these values at these places, and is zero elsewhere."""
    lines, columns = np.divmod(places, COLUMNS)
    buckets = BUCKET_OF[columns]
    with np.errstate(all="ignore"):
        weighted = values * COLUMN_FACTORS[columns] * line_factors(lines, buckets)
    return np.bincount(buckets, weighted, BUCKETS).astype(float)


def coarse(sketches: Floats) -> Floats:
    """The same with fewer buckets."""
    return sketches.reshape(len(sketches), -1, COARSE_BUCKETS).sum(1)  # type: ignore[no-any-return]


def norms(sketches: Floats) -> Floats:
    return np.sqrt(np.square(sketches, dtype=np.float64).sum(-1))  # type: ignore[no-any-return]


def whole(values: Floats) -> float:
    """The norm over all tensors, from their sketches or their norms."""
    return float(norms(np.ravel(values)))


def packed(array: Any, dtype: str) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(zlib.compress(np.asarray(array, dtype).tobytes())).decode()


def unpacked(text: str, dtype: str, *shape: int) -> NDArray[Any]:
    """It never inflates more than the shape holds."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    data = zlib.decompressobj().decompress(base64.b64decode(text), size + 1)
    return np.frombuffer(data, dtype).reshape(shape)
