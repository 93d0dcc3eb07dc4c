"""An accelerator that is simulated on the CPU, with real values.

Its tensors are plain ``torch.Tensor``s on the device "sim", with addresses, views and autograd. As
CUDA does, it refuses to mix them with CPU tensors other than 0-d ones, and gradgate takes CUDA's
route on it. It has no sparse tensors and no streams.

Installing it makes it the process's ``torch.accelerator`` for good, so it lives in processes of its
own::

    sim = simulated.fixture()               # or fixture(2), for two ranks over gloo

    def _clip(rank):
        tensor = torch.ones(3, device=simulated.DEVICE)
        with simulated.waits() as found:
            tensor.sum().item()
        return len(found)

    def test_clip(sim):
        assert sim.run(_clip) == [1]
"""

import ctypes
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.dlpack import to_dlpack

from gradgate.torch._kernels import arrays, foreach, memory, portable
from gradgate.torch.optim import _fused
from support import ranks

DEVICE = "sim"

aten = torch.ops.aten
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# These only change a tensor's description, so the CPU's kernels serve any device.
_METADATA = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
_METADATA += ["set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"]
# The CPU needs their results, or the sizes of those.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}
_TAKE_CPU_INDICES = {"index", "index_put_", "_index_put_impl_"}

_listeners = []
_late_copies = []
_settings = {"float64": True}


def fixture(size=1):
    """Processes that have the device, as ``ranks.fixture`` makes them."""

    @pytest.fixture(scope="module")
    def pool():
        processes = _Processes(size)
        yield processes
        processes.stop()

    return pool


class _Processes(ranks.Ranks):
    def run(self, function, *arguments):
        return super().run(_with_device, function, *arguments)


def _with_device(rank, function, *arguments):
    install()
    torch.default_generator.manual_seed(0)
    return function(rank, *arguments)


@contextmanager
def waits():
    """Yields a list that gets the name of each operator for which the CPU waits."""
    found = []
    _listeners.append(found.append)
    try:
        yield found
    finally:
        _listeners.pop()


@contextmanager
def late_copies():
    """A non-blocking copy to the CPU is no wait. Yields a list of functions that complete them."""
    _late_copies.append([])
    try:
        yield _late_copies[-1]
    finally:
        _late_copies.pop()


@contextmanager
def like_mps():
    """No float64 and no multi-tensor kernels, addresses that mean nothing, and blocking copies."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(_settings, float64=False))
        for module, name in [(arrays, "HAS_FLOAT64"), (portable, "CONVERTS_ON_LOAD")]:
            stack.enter_context(mock.patch.object(module, name, getattr(module, name) - {DEVICE}))
        for module, name in [(arrays, "COPIES_LATE"), (memory, "HAS_HANDLES")]:
            stack.enter_context(mock.patch.object(module, name, {DEVICE}))
        yield


@contextmanager
def backends(*device_types):
    """Process groups serve these types of device: ``backends(DEVICE)`` is like NCCL alone.

    Yields a list that gets the name and the device type of each collective. Only ``all_reduce``,
    ``all_gather`` and ``gather`` are simulated, which leaves out DDP and DTensor's own collectives.
    """
    calls = []

    def served(collective):
        def call(*args, **kwargs):
            for tensor in filter(torch.is_tensor, tree_leaves(args)):
                if tensor.device.type not in device_types or tensor.is_sparse:
                    raise RuntimeError(f"No back end for {tensor.layout} on {tensor.device.type}")
            calls.append((collective.__name__, tensor.device.type))
            return collective(*tree_map(_on_cpu, args), **kwargs)

        return mock.patch.object(dist, collective.__name__, call)

    config = ",".join(f"{device_type}:gloo" for device_type in device_types)
    described = mock.patch.object(dist, "get_backend_config", return_value=config)
    with described, served(dist.all_reduce), served(dist.all_gather), served(dist.gather):
        yield calls


@cache
def install():
    """Add the device to this process. Returns what must stay alive."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(DEVICE)
    getattr(torch, DEVICE).get_amp_supported_dtype = lambda: [torch.float16]  # for checkpointing
    everything, operators = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    everything.fallback(_run_on_cpu, "PrivateUse1")
    kernels = {name: _as_on_cpu(name) for name in _METADATA}
    kernels |= {"_copy_from": _copy_from, "resize_": _resize, "empty_strided": _empty_strided}
    kernels |= {"empty.memory_format": _empty}
    kernels |= {"_foreach_mul_.Scalar": _multiply, "_foreach_mul_.ScalarList": _multiply}
    for name, kernel in kernels.items():
        operators.impl(name, kernel, "PrivateUse1")
    for types in (arrays.HAS_FLOAT64, portable.CONVERTS_ON_LOAD, foreach.HAS_UNSCALE):
        types.add(DEVICE)
    _fused.HAS_FUSED.add(DEVICE)
    return everything, operators


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE


def _on_cpu(value):
    """The same memory as a CPU tensor."""
    if isinstance(value, torch.device) and value.type == DEVICE:
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    storage = value.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return alias.set_(shared, value.storage_offset(), value.shape, value.stride())


def _on_device(value):
    """A CPU tensor's memory as a tensor of the device, by way of DLPack."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64 and not _settings["float64"]:
        raise TypeError("This device has no float64.")
    flat = torch.empty(0, dtype=value.dtype, device="cpu").set_(value.untyped_storage())
    capsule = to_dlpack(flat)
    device_field = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int32.from_address(device_field).value = _DLPACK_EXTENSION_DEVICE
    tensor = torch._C._from_dlpack(capsule)
    layout = value.shape, value.stride(), value.storage_offset()
    return aten.as_strided.default.redispatch(_CPU_KEYS, tensor, *layout)


def _note_wait(name):
    for listener in _listeners:
        listener(name)


def _run_on_cpu(operator, *args, **kwargs):
    schema, name = operator._schema, operator._opname
    tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
    given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
    written = [given.get(argument.name) for argument in schema.arguments if argument.is_write]
    reads_cpu = name not in _TAKE_CPU_INDICES and any(t.is_cpu and t.ndim for t in tensors)
    if reads_cpu or any(torch.is_tensor(t) and t.is_cpu for t in tree_leaves(written)):
        raise RuntimeError(f"{operator}: expected all tensors on one device, but found sim and cpu")
    if name in _WAITING or (name == "index" and any(t.dtype == torch.bool for t in tensors[1:])):
        _note_wait(name)
    # An output that is still empty is given memory of its own, which the operator may resize.
    outputs = {a.name: kwargs[a.name] for a in schema.arguments if a.is_out}
    fresh = {k: torch.empty(0, dtype=t.dtype) for k, t in outputs.items() if not t.numel()}
    result = operator(*tree_map(_on_cpu, args), **{**tree_map(_on_cpu, kwargs), **fresh})
    for key, values in fresh.items():
        _on_cpu(_resize(outputs[key], values.shape)).copy_(values)
    if schema.returns and schema.returns[0].alias_info is not None:
        return written[0] if len(schema.returns) == 1 else tuple(written)
    return tree_map(_on_device, result)


def _as_on_cpu(name):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    return lambda *args, **kwargs: operator.redispatch(_CPU_KEYS, *args, **kwargs)


def _empty(size, *, dtype=None, memory_format=None, **_):
    return _on_device(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format))


def _empty_strided(size, stride, *, dtype=None, **_):
    return _on_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    resized = _on_device(_on_cpu(tensor).clone().resize_(size, memory_format=memory_format))
    return aten.set_.source_Tensor.redispatch(_CPU_KEYS, tensor, resized)


def _copy_from(source, target, non_blocking=False):
    if target.is_cpu and non_blocking and _late_copies:
        _late_copies[-1].append(partial(target.copy_, _on_cpu(source).clone()))
        return target
    if target.is_cpu or (source.is_cpu and not non_blocking):
        _note_wait("copy to the CPU" if target.is_cpu else "blocking copy from the CPU")
    values = _on_cpu(source)
    if _is_ours(source) and source.is_conj() != target.is_conj():
        values = values.conj()
    _on_cpu(target).copy_(values)
    return target


def _multiply(tensors, factors):
    """As CUDA's kernels, which keep the factor in float32. The CPU's round it to 16 bits."""
    factors = factors if isinstance(factors, list) else [factors] * len(tensors)
    for tensor, factor in zip(tensors, factors, strict=True):
        _on_cpu(tensor).mul_(factor)
    torch.autograd.graph.increment_version(tensors)
