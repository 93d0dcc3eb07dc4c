"""Looking at what ranks hold, and at what they send."""

from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def counting_collectives():
    """Yields a list that gets the name of each collective that gloo runs."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events() if event.name.startswith("gloo:")]
