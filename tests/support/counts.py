"""What a call would cost on CUDA: its operators, launches and bytes, counted on the meta device.

Operators are counted. Launches and bytes are modelled on PyTorch's CUDA sources: ForeachUtils.h for
the fast path's conditions, and MultiTensorApply.cuh for how much one launch takes. The limits are
those of builds for CUDA 12 and ROCm; for CUDA 13 they are seven times as high.
"""

import statistics
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradgate.torch._kernels.arrays import TorchBackend
from gradgate.torch._kernels.memory import is_dense

_BLOCK = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,)]
_BLOCK += [(768,), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
SHAPES = {
    "GPT-2": [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)],
    "400 × (8, 768)": [(8, 768)] * 400,
}

_CHUNK, _CHUNKS_PER_LAUNCH = 65536, 320
_TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}  # by the number of lists
_WITH_A_LIST_OF_SCALARS = {**_TENSORS_PER_LAUNCH, 1: 96}
_RESULTS_PER_LAUNCH = 400  # of the kernel that joins a reduction's chunks
_CAT_INPUTS_PER_LAUNCH = {True: 128, False: 64}  # by whether all are contiguous

_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FREE |= {"lift_fresh", "_local_scalar_dense", "set_", "resize_"}
_ONLY_WRITE_THE_FIRST = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_COPY_TO_CONVERT = {"linalg_vector_norm", "sum", "mean"}


@dataclass
class Counts:
    operators: int = 0
    """Views are left out."""
    launches: int = 0
    bytes: int = 0
    waits: int = 0
    by_operator: Counter = field(default_factory=Counter)
    """The launches."""


def parameters(shapes, dtype=torch.float32):
    """Parameters on the meta device, with gradients."""
    made = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    for parameter in made:
        parameter.grad = torch.empty_like(parameter)
    return made


@contextmanager
def meta_as_cuda():
    """Let PyTorch's own clip and optimizers take their foreach and fused routes, with no skip."""
    lists = ["utils._foreach_utils._get_foreach", "optim.optimizer._get_foreach"]
    fetch = TorchBackend.fetch

    def fetch_with_no_flag_set(backend, arrays):
        pairs = zip(arrays, fetch(backend, arrays), strict=True)
        return [values * (array.dtype != torch.bool) for array, values in pairs]

    with pytest.MonkeyPatch.context() as patch:
        for name in [*lists, "optim.optimizer._get_fused"]:
            module, _, prefix = f"torch.{name}".rpartition(".")
            patch.setattr(sys.modules[module], f"{prefix}_kernels_supported_devices", ["meta"].copy)
        patch.setattr(TorchBackend, "fetch", fetch_with_no_flag_set)
        yield


def count(call, reads=1.0):
    """The counts of ``call()``, after one call that fills the caches.

    A meta tensor has no values, so each number that is read from one is ``reads``. With that as
    each tensor's norm, 1.0 reaches a limit of 1 and 1e-3 does not.
    """
    with meta_as_cuda():
        with _Device(reads):
            call()
        with _Counting(reads) as mode:
            call()
    return mode.counts


def python_seconds(calls, reads=1.0, rounds=200):
    """For each of a dict of calls, the median CPU time with operators that do no work.

    The way from Python into each operator is included, and stands in for the cost of its launch.
    """
    times, modes = {name: [] for name in calls}, {name: _Replaying(reads) for name in calls}
    with meta_as_cuda():
        for call in calls.values():
            with _Device(reads):
                call()
        for _ in range(1 + rounds):
            for name, call in calls.items():
                with modes[name]:
                    modes[name].position, start = 0, time.thread_time()
                    call()
                    times[name].append(time.thread_time() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


class _Device(TorchDispatchMode):
    """Answers reads, and spares the multi-tensor operators their slow meta kernels."""

    def __init__(self, reads):
        super().__init__()
        self.reads, self.counts = reads, Counts()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.run(operator, args, kwargs or {})

    def run(self, operator, args, kwargs):
        name = operator._opname
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.counts.waits += 1
            return self.reads if args[0].is_floating_point() else args[0].dtype != torch.bool
        if name == "_to_copy" and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.counts.waits += 1
            return torch.full(args[0].shape, self.reads, dtype=kwargs.get("dtype") or args[0].dtype)
        if _is_multi_tensor(name) and args[0][0].is_meta:
            if not operator._schema.returns:
                return None
            if name == "_foreach_norm":
                dtype = args[2] if len(args) > 2 and args[2] else args[0][0].dtype
                return [torch.empty((), dtype=dtype, device="meta") for _ in args[0]]
        return operator(*args, **kwargs)


class _Replaying(_Device):
    """Gives each operator of a call the result that it had in the first call."""

    def __init__(self, reads):
        super().__init__(reads)
        self.position, self._results = 0, []

    def run(self, operator, args, kwargs):
        if operator.is_view:
            return operator(*args, **kwargs)
        if self.position == len(self._results):
            result = super().run(operator, args, kwargs)
            self._results.append((operator, bool(args) and result is args[0], result))
        recorded, in_place, result = self._results[self.position]
        assert recorded is operator, "the call must use the same operators each time"
        self.position += 1
        return args[0] if in_place else result


class _Counting(_Device):
    def run(self, operator, args, kwargs):
        result, name = super().run(operator, args, kwargs), operator._opname
        if operator.is_view or not _on_device((args, kwargs, result)):
            return result
        self.counts.operators += 1
        if name not in _FREE:
            names = (argument.name for argument in operator._schema.arguments)
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            launches = _launches(operator, given)
            self.counts.launches += launches
            self.counts.by_operator[name] += launches
            self.counts.bytes += _traffic(operator, given, result)
        return result


def _is_multi_tensor(name):
    return name.startswith(("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd"))


def _on_device(values):
    return [v for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.is_meta]


def _bytes(values):
    """An expanded tensor's memory counts once."""
    total = 0
    for tensor in _on_device(values):
        lengths = [
            n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not n
        ]
        total += torch.Size(lengths).numel() * tensor.itemsize
    return total


def _traffic(operator, given, result):
    """Each input is read once, and each output written once."""
    name, total = operator._opname, 0
    for index, argument in enumerate(operator._schema.arguments):
        size = _bytes(given.get(argument.name))
        only_shape = name.endswith("_like") or name.startswith("new_")
        unread = argument.is_out or (index == 0 and (only_shape or name in _ONLY_WRITE_THE_FIRST))
        # A fused optimizer writes the gradients only if it has divided them.
        unwritten = argument.name == "grads" and given.get("grad_scale") is None
        total += size * ((not unread) + (argument.is_write and not unwritten))
    if _converts_first(name, given):
        total += 2 * given["self"].numel() * given["dtype"].itemsize
    if name == "_foreach_norm" and given.get("dtype") and not _takes_fast_path(name, given):
        total += 2 * sum(tensor.numel() for tensor in given["self"]) * given["dtype"].itemsize
    return total + (0 if operator._schema.is_mutable else _bytes(result))


def _converts_first(name, given):
    """A reduction converts as it loads only from 16 bits to float32."""
    if name not in _COPY_TO_CONVERT or given.get("dtype") in (None, given["self"].dtype):
        return False
    return (given["self"].itemsize, given["dtype"]) != (2, torch.float32)


def _launches(operator, given):
    name = operator._opname
    if name in ("cat", "stack"):
        tensors = given["tensors"]
        if len({tensor.dtype for tensor in tensors}) > 1:
            return len(tensors)
        return -(-len(tensors) // _CAT_INPUTS_PER_LAUNCH[all(t.is_contiguous() for t in tensors)])
    if not _is_multi_tensor(name):
        return 1 + _converts_first(name, given)
    sizes = [tensor.numel() for tensor in given["self"] if tensor.numel()]
    if not _takes_fast_path(name, given):
        return len(sizes) * (2 if given.get("dtype") else 1)
    if name in _REDUCTIONS:  # zeros for the chunks' results, the pass, and the join
        return 1 + _batches(sizes, _TENSORS_PER_LAUNCH[1]) + -(-len(sizes) // _RESULTS_PER_LAUNCH)
    depth = len(_lists(given)) + bool(operator._schema.returns)
    limits = _WITH_A_LIST_OF_SCALARS if "scalars" in given else _TENSORS_PER_LAUNCH
    return _batches(sizes, limits[depth])


def _lists(given):
    """The lists of tensors that the kernel walks side by side."""
    lists = (v for key, v in given.items() if isinstance(v, list | tuple) and key != "state_steps")
    return [tensors for tensors in lists if tensors and isinstance(tensors[0], torch.Tensor)]


def _takes_fast_path(name, given):
    first, *_ = lists = _lists(given)
    dtype = first[0].dtype
    for tensors in lists:
        expected = tensors[0].dtype if name == "_foreach_copy_" else dtype  # a copy may convert
        for tensor, beside in zip(tensors, first, strict=True):
            if not (tensor.is_meta and tensor.dtype == expected and is_dense(tensor)):
                return False
            if tensor.shape != beside.shape or _strides(tensor) != _strides(beside):
                return False
    if isinstance(factor := given.get("other"), torch.Tensor) and factor.is_meta:
        return factor.dtype == dtype
    if name == "_foreach_norm":
        return not dtype.is_complex and given.get("ord", 2) in (1, 2, torch.inf)
    if name.startswith("_amp_") and dtype == torch.bfloat16:
        raise NotImplementedError(f"CUDA has no {name} for bfloat16.")
    return True


def _strides(tensor):
    return [step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n != 1]


def _batches(sizes, max_tensors):
    """The launches of multi_tensor_apply: one whenever its table of tensors or chunks is full."""
    launches = tensors = chunks = 0
    for size in sizes:
        tensors += 1
        for left in reversed(range(-(-size // _CHUNK))):
            chunks += 1
            if chunks == _CHUNKS_PER_LAUNCH or (tensors == max_tensors and not left):
                launches, chunks, tensors = launches + 1, 0, int(left > 0)
    return launches + (chunks > 0)
