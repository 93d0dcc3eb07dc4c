"""Splitting a factor that is too small for float32."""

import math

import numpy as np
import pytest

from gradgate._core.factors import FLOAT32_MIN_NORMAL, split_for_float32


@pytest.mark.parametrize("factor", [1.0, 0.3, 1e-35, FLOAT32_MIN_NORMAL, 0.0, math.nan])
def test_a_factor_that_fits_is_not_split(factor):
    np.testing.assert_equal(split_for_float32(np, np.float64(factor)), (factor, 1))


def test_a_small_factor_splits_exactly_into_two_normal_numbers():
    factors = np.array([np.nextafter(FLOAT32_MIN_NORMAL, 0), 1e-40, 1e-60, 2.0**-252])
    first, second = split_for_float32(np, factors)
    np.testing.assert_array_equal(first * second, factors)
    for part in (first, second):
        assert ((part >= FLOAT32_MIN_NORMAL) & (part <= 1)).all()
