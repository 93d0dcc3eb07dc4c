"""A sketch: ``BUCKETS`` weighted sums of a tensor's elements.

It is a count sketch (Charikar, Chen and Farach-Colton, 2002). It is linear, so the sketches of
shards add up, and the distance of two sketches is that of their tensors, give or take 6%.

Element ``i`` of the flattened tensor goes into the bucket of column ``i % COLUMNS``, times a factor
for that column and one for line ``i // COLUMNS``. Recordings depend on every number in this file.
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


def _factors(count: int, salt: int) -> Floats:
    """About 1 or -1. They vary in size, so that equal elements never cancel exactly."""
    centred = _hashed(np.arange(count), salt) - 0.5
    return np.copysign(0.9 + 0.4 * abs(centred), centred)  # type: ignore[no-any-return]


_BUCKET_OF = (_hashed(np.arange(COLUMNS), 1) * BUCKETS).astype(np.int64)
_COLUMN_FACTORS = _factors(COLUMNS, 2)


def line_factors(elements: int) -> Floats:
    return _factors(elements // COLUMNS + 1, 3)


def folded(columns: Floats) -> Floats:
    """The sketch, from each column's sum over the weighted lines."""
    with np.errstate(all="ignore"):
        return np.bincount(_BUCKET_OF, columns * _COLUMN_FACTORS, BUCKETS)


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
