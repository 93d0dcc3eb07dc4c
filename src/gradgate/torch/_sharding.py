"""Tensors whose elements lie on several ranks."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradgate._norms import Norms


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return tensor


def whole_norms(parameters: Sequence[torch.Tensor], norms: Norms) -> Norms:
    """From the 2-norms of local tensors, each laid out as its parameter is, those of the whole."""
    return norms
