"""Ctrl-C at every line of an update."""

import pytest
import torch
from support.interruptions import check_lines

from gradgate.torch import optim


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim.AdamW], ids=["theirs", "ours"])
def test_sigint_at_each_line_then_save_and_resume(kind):
    check_lines(kind, slice(None))
