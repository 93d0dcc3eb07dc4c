"""The faults of benchmarks/faults, with a tiny GPT-2 in the place of distilgpt2."""

import runpy

import pytest
from support.programs import ROOT

from gradgate.torch import explain

corpus = runpy.run_path(str(ROOT / "benchmarks/faults/planted.py"))


@pytest.mark.parametrize("fault", corpus["FAULTS"], ids=lambda f: f"{f.build.__name__}, {f.what}")
def test_each_is_named_and_a_clean_batch_is_not_blamed(fault):
    setting = corpus["planted"](fault, pretrained=False)
    found = explain(setting.model, setting.loss_of, setting.batch)
    expected = fault.cause, fault.module, fault.operator, fault.rows
    assert (found.cause, found.module, found.operator, found.rows) == expected
    if callable(fault.plant):
        setting.batch["odd"][:] = False
        assert explain(setting.model, setting.loss_of, setting.batch) is None
