"""Waits, streams and graphs: the real ones on a GPU, and their likenesses without one."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.paths import DEVICE

aten = torch.ops.aten

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_READS |= {"nonzero", "masked_select", "unique", "equal"}


class _Reads(TorchFunctionMode):
    """Notes each call that a GPU would answer only once it had caught up."""

    def __init__(self, device, found):
        super().__init__()
        self.device, self.found = device, found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        source = args[0].device.type if args and torch.is_tensor(args[0]) else "cpu"
        if name in _READS and source == self.device:
            self.found.append(name)
            if name == "item" and source == "meta":
                return 1
        result = function(*args, **kwargs)
        # A copy from the host waits too, unless it is told not to.
        copies = name in ("to", "tensor", "as_tensor", "asarray") and not kwargs.get("non_blocking")
        if copies and source == "cpu" and not result.is_cpu:
            self.found.append(name)
        return result


@contextmanager
def waits(device):
    """A list that, after the block, has an entry for each time that it waited for ``device``."""
    found = []
    if device != "cuda":
        with _Reads(device, found):
            yield found
        return
    with warnings.catch_warnings(record=True) as caught, _sync_debug_mode("warn"):
        warnings.simplefilter("always")
        yield found
    found += [str(w.message) for w in caught if "called a synchronizing" in str(w.message)]


@contextmanager
def no_waits(device):
    with _sync_debug_mode("error") if device == "cuda" else waits(device) as found:
        yield
    assert not found, f"waited for the device in {found}"


@contextmanager
def _sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def late_stream():
    """On a GPU, a stream that is far behind: work that strays to another runs too early."""
    if DEVICE != "cuda":
        return nullcontext()
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        busy = torch.zeros(1 << 26, device=DEVICE)
        for _ in range(500):
            busy.add_(1)
    return torch.cuda.stream(stream)


class _Recording(TorchDispatchMode):
    """As a CUDA graph: operators and launches on fixed memory, which only a replay runs."""

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.namespace == "profiler":  # around an optimizer's step, and only on the host
            return function(*args, **kwargs)
        assert function is not aten._local_scalar_dense.default, "a capture cannot read a value"
        if function._schema.is_mutable:
            self.nodes.append(lambda: function(*args, **kwargs))
            return args[0] if function._schema.returns else None
        result = function(*args, **kwargs)
        if not function.is_view:
            self.nodes.append(lambda: self._fill(result, function(*args, **kwargs)))
        return result

    def replay(self):
        with torch.no_grad():
            for node in self.nodes:
                node()

    @staticmethod
    def _fill(outputs, values):
        for output, value in zip(tree_leaves(outputs), tree_leaves(values), strict=True):
            output.copy_(value)


def capture(work):
    """Record ``work()`` without running it. Returns the graph, and what it returned."""
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, work()

    from triton.runtime.interpreter import InterpretedFunction

    graph, run = _Recording(), InterpretedFunction.run
    with pytest.MonkeyPatch.context() as patch, graph:
        patch.setattr(
            InterpretedFunction, "run", lambda *a, **k: graph.nodes.append(lambda: run(*a, **k))
        )
        for module in ("_kernels.arrays", "_replay"):
            patch.setattr(f"gradgate.torch.{module}.is_capturing", lambda device: True)
        return graph, work()


class Operators(TorchDispatchMode):
    """Records each operator's name, and the new tensors that it returns."""

    def __init__(self):
        super().__init__()
        self.names, self.made = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__)
        if (
            isinstance(result, torch.Tensor)
            and not function.is_view
            and result is not (args or [0])[0]
        ):
            self.made.append(result)
        return result
