"""Finding the silent bugs in a training loop.

Each file in ``checks/`` judges the events of ``_watch`` for one code. A ``Session`` gives one
process's result, and ``verdict`` makes one list of the results of all.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from gradgate.torch._check.findings import Findings


def check() -> AbstractContextManager[Findings]:
    """Watch the training loop in a ``with`` block for silent bugs, as ``gradgate check`` does.

    It only watches: the run keeps its bits, and all hooks are gone after the block. With several
    ranks, enter it on each.

    Returns:
        A context manager. It gives a list, which is filled when the block ends. Each finding has
        a ``code``, a ``message`` with the evidence and the remedy, and ``where``, a ``file:line``.
        Printing the list also says what was seen, and what was not checked.

    Examples:
        >>> import torch, gradgate.torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with gradgate.torch.check() as findings:
        ...     for _ in range(3):
        ...         model(torch.ones(2)).sum().backward()
        ...         optimizer.step()  # and no zero_grad()
        >>> [finding.code for finding in findings]
        ['stale-gradients']
    """
    from gradgate.torch._check.session import Block  # which few programs need

    return Block()
