"""What only NumPy arrays can be: any strides, any alignment, read-only, views of each other."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.lib.stride_tricks import as_strided
from support import reference
from support.reference import assert_elements, close

from gradgate import AGC, GlobalNorm, Value
from gradgate.numpy import Clipper

pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize(
    "wrap",
    [lambda g: g, lambda g: [g], lambda g: {"0": g}, lambda g: iter([g]), lambda g: [("0", g)]],
)
def test_forms_of_input(wrap):
    gradient = np.array([[3.0], [4.0]])
    assert Clipper(1.0)(wrap(gradient)).tensor_norms == {"0": 5}
    np.testing.assert_allclose(gradient, [[0.6], [0.8]])


@given(data=st.data())
def test_any_view_is_clipped_and_its_surroundings_are_not(data):
    base = np.random.default_rng(0).standard_normal((5, 6, 7)).astype(np.float32)
    index = data.draw(arrays.basic_indices(base.shape))
    order = data.draw(st.permutations(range(np.ndim(base[index]))))
    view = base[(*np.index_exp[index], ...)[: None if ... not in np.index_exp[index] else -1]]
    expected = base.astype(np.float64)
    norm = reference.norm([expected[index]])
    expected[index] /= max(1, norm / 0.01)
    assert Clipper(0.01)(view.transpose(order)).norm == close(norm)
    assert_elements([base], [expected], "float32")


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(2, ">f4"),
        lambda: np.zeros(2, np.longdouble),
        lambda: np.zeros(17, np.uint8)[1:].view(np.float64),
        lambda: np.zeros(2, [("a", "u1"), ("b", "f4")])["b"],
    ],
    ids=["big-endian", "long double", "unaligned", "field"],
)
def test_unusual_memory(make):
    gradient = make()
    gradient[:] = 3, 4
    assert Clipper(1.0)([gradient, np.zeros(3)]).norm == close(5)
    np.testing.assert_allclose(gradient.astype(float), [0.6, 0.8], rtol=1e-6)


def test_views_of_the_same_elements_count_once():
    gradient = np.array([[3.0, 0.0], [0.0, 4.0]])
    assert Clipper(1.0)([gradient, gradient.T, gradient.ravel()[::-1]]).norm == close(5)
    np.testing.assert_allclose(gradient, [[0.6, 0], [0, 0.8]])


def test_interleaved_views_are_separate():
    base = np.array([3.0, 0.0, 0.0, 4.0])
    assert Clipper(1.0)([base[::2], base[1::2]]).tensor_norms == close({"0": 3, "1": 4})
    np.testing.assert_allclose(base, [0.6, 0, 0, 0.8])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda g: np.array([3, 4]), TypeError, "'bad' has dtype int"),
        (lambda g: np.array([True]), TypeError, "'bad' has dtype bool"),
        (lambda g: np.frombuffer(bytes(8)), ValueError, "'bad' is read-only"),
        (lambda g: np.ma.array([1.0]), TypeError, "'bad' is a masked array"),
        (lambda g: [3.0, 4.0], TypeError, "'bad' is a list"),
        (lambda g: np.float32(3), TypeError, "'bad' is a float32"),
        (lambda g: g[1:], ValueError, "'bad' shares memory with a part of 'good'"),
        (lambda g: as_strided(np.ones(3), (2, 2), (8, 8)), ValueError, "with itself"),
    ],
)
def test_bad_arrays_fail_before_any_write(make, error, message):
    good = np.array([3.0, 4.0])
    with pytest.raises(error, match=message):
        Clipper([Value(1), 1.0])({"good": good, "bad": make(good)})
    np.testing.assert_array_equal(good, [3, 4])


def test_every_float16_is_read_and_rounded_as_numpy_does():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = every[np.isfinite(every)]
    for factor in (0.5, 0.75, 2.0**-13 * 1.25):
        gradient = finite.copy()
        Clipper(GlobalNorm(65504 * factor, math.inf))(gradient)
        assert (
            gradient.tobytes() == (finite.astype(np.float64) * factor).astype(np.float16).tobytes()
        )


def test_a_tiny_factor_keeps_its_precision():
    gradient = np.array([3e37, 4e37], np.float32)
    Clipper(1e-20)(gradient)
    np.testing.assert_allclose(gradient, [6e-21, 8e-21], rtol=1e-6)


def test_a_long_float64_sum_does_not_drift():
    assert Clipper(None)(np.full(1 << 22, 0.1)).norm == close(0.1 * 2048, 1e-12)


def test_agc_on_dense_arrays_beside_strided_and_read_only_ones():
    gradients = [np.full((2, 4), 2.0), np.full((2, 8), 2.0)[:, ::2], np.full((2, 4), 2.0)]
    weights = [np.ones((2, 8))[:, ::2], np.ones((2, 4)), np.ones((2, 4))]
    weights[2].flags.writeable = False
    Clipper(AGC(0.5))(gradients, params=weights)
    np.testing.assert_allclose(gradients, 0.5)
