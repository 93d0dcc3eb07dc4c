"""Sketches and fingerprints, against the tensors themselves."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradgate._diff.lining_up import rows_in_common
from gradgate._diff.runs import RowHashes
from gradgate._diff.sketches import COLUMNS, norms, scattered
from gradgate.torch._diff.rows import fingerprint
from gradgate.torch._diff.tensors import sketch


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 99), st.integers(1, 70 * COLUMNS), st.lists(st.floats(0, 1), max_size=3))
def test_the_sketches_of_shards_add_up(seed, elements, shares):
    values, cuts = drawn(seed, elements), [0, *sorted(int(s * elements) for s in shares), elements]
    parts = [sketch(values[i:j], i) for i, j in pairwise(cuts)]
    np.testing.assert_allclose(
        scattered(values.numpy(), np.arange(elements)), sum(parts), atol=1e-9
    )
    np.testing.assert_allclose(sum(parts), sketch(values), atol=1e-9)


@given(st.integers(0, 99), st.sampled_from(["all", "a row", "a column", "one", "a constant"]))
def test_a_sketch_has_the_norm_of_its_tensor(seed, where):
    values, kept = drawn(seed, 300, 256), torch.zeros(300, 256)
    places = {"a row": (seed,), "a column": (slice(None), seed), "one": (seed, seed)}
    kept[places.get(where, ...)] = 1
    values = kept if where == "a constant" else values * kept
    assert norms(sketch(values)) == pytest.approx(float(values.norm()), rel=0.25)


def test_the_layout_in_memory_does_not_count():
    values = drawn(0, 4, 3, 50, 50) * (drawn(1, 4, 1, 1, 1) > 0)
    for same in (
        values.to(memory_format=torch.channels_last),
        values.to_sparse(1),
        values.double(),
    ):
        np.testing.assert_allclose(sketch(same), sketch(values), atol=1e-12)
    assert norms(sketch(values.mT) - sketch(values)) > values.norm()


def rows_of(*batches):
    numbers, elements, totals, hashes = zip(*map(fingerprint, batches), strict=True)
    return RowHashes(sum(numbers), sum(elements), sum(totals), np.concatenate(hashes))


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=6), min_size=1), st.booleans())
def test_rows_match_in_any_order_and_with_any_padding(rows, on_the_left):
    width = max(map(len, rows))
    pads = [[0] * (width - len(row)) for row in rows]
    padded = [p + row if on_the_left else row + p for p, row in zip(pads, rows, strict=True)]
    singly = rows_of(*(torch.tensor([row]) for row in reversed(rows)))
    assert rows_in_common(rows_of(torch.tensor(padded)), singly) == len(rows)


def test_a_changed_row_does_not_match_but_a_cast_one_does():
    rows = drawn(0, 8, 5)
    changed = rows.clone()
    changed[3, 2] += 1
    assert rows_in_common(rows_of(rows), rows_of(changed)) == 7
    assert rows_in_common(rows_of(rows), rows_of(*rows.bfloat16().chunk(2))) == 8
