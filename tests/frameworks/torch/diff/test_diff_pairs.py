"""A pair for each cause and each mechanism. tests/stress has the rest of the corpus."""

import pytest
from support.diffs import PAIRS, assert_verdict, kit, pairs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [name for name in PAIRS if name.startswith("Move to")])
def test_the_moves_of_the_manual_change_nothing(name):
    assert assert_verdict(name).verdict == "same"


@pytest.mark.parametrize(
    "name",
    [
        "Batch 8 against 2 × 4",
        "2 × 4 in bfloat16, a ReLU network",
        "2 × 4, with dropout and random offsets",
        "4 × 2, a GAN",
        "2 × 4, with a random mask and noise",
        "FSDP1 with flat parameters",
        "Tensor parallelism",
        "Save and resume, with dropout",
        "Every tensor renamed",
        "The clip written by hand",
        "Weight decay written by hand",
    ],
)
def test_runs_that_train_alike_are_the_same(name):
    found = assert_verdict(name)
    assert (found.verdict, found.factor, found.tensors) == ("same", None, [])


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in PAIRS if name.startswith("A resume") and "bfloat16" not in name),
        "A mean of means in bfloat16, a ReLU network",
        "A mean of means, behind dropout",
        "Ranks that never average, behind random offsets",
        "No `zero_grad`",
        "No weight decay",
        "A clip before unscaling",
        "Another seed",
        "Half the batch",
        "Half the batch, behind random offsets",
        "bfloat16 weights lose their steps",
        "Only one run shuffles",
        "One run ends early",
        "Left in `eval()`",
        "A mean of means under a random mask",
        "Another rate of a random mask",
        "Noise that is drawn anew",
        *pairs.UNLIKE,
    ],
)
def test_a_difference_gets_its_cause(name):
    assert assert_verdict(name).verdict != "same"


def test_the_factor_is_that_of_b_over_a():
    a, b = PAIRS["The loss is not divided by the window"][:2]
    assert kit.verdict_of(a, b).factor == pytest.approx(4, rel=1e-5)
    assert kit.verdict_of(b, a).factor == pytest.approx(0.25, rel=1e-5)
    assert "A has 4 micro-batches" in kit.verdict_of(b, a).message


def test_the_tensors_that_differ_most_come_first():
    found = assert_verdict("Stock Trainer, Mixtral's router, 2 × 4")
    assert all(name.endswith(".gate.weight") for name in found.tensors[:2])
