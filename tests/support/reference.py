"""What the answers should be, worked out with none of the library's code."""

import math
from decimal import Decimal, localcontext
from typing import NamedTuple

import numpy as np
import pytest


class Precision(NamedTuple):
    norm: float  # the guarantee, relative
    element: float  # one rounding to the dtype, on top of the norm's error
    tiny: float  # the spacing of subnormal numbers
    exponents: int  # 10 to the power of ± this is a normal number


PRECISION = {
    "float16": Precision(1e-6, 2**-11 + 2e-6, 2**-24, 4),
    "bfloat16": Precision(1e-6, 2**-8 + 2e-6, 2**-133, 37),
    "float32": Precision(1e-6, 1e-6, 2**-149, 37),
    "complex64": Precision(1e-6, 1e-6, 2**-148, 37),
    "float64": Precision(1e-12, 1e-12, 5e-324, 300),
    "complex128": Precision(1e-12, 1e-12, 1e-323, 300),
}


def norm(arrays, ord=2):
    """The joint norm: in 40-digit decimals for a few elements, else by an exact sum of doubles."""
    sizes = np.abs(np.concatenate([np.zeros(1), *(np.ravel(array) for array in arrays)]))
    if ord == math.inf:
        return float(sizes.max())
    if sizes.size > 100:
        return math.fsum(sizes**ord) ** (1 / ord)
    with localcontext() as context:
        context.prec = 40
        power = Decimal(ord)
        return float(sum(Decimal(float(size)) ** power for size in sizes) ** (1 / power))


def assert_elements(actual, expected, dtype):
    precision = PRECISION[dtype]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=precision.element, atol=precision.tiny)


def assert_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        assert got.tobytes() == wanted.tobytes() or np.isnan(wanted).any()
        np.testing.assert_array_equal(got, wanted)


def close(expected, rel=1e-6):
    """`pytest.approx` without its absolute tolerance, under which every tiny norm would pass."""
    return pytest.approx(expected, rel=rel, abs=0)
