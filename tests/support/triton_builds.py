"""Build the kernels for a GPU that is not there, and print what came out as JSON.

Run as `python -m support.triton_builds TARGET`, with the interpreter off. The library's own code
makes the launches, and Triton's own code binds their arguments, so these are the builds that a GPU
would get. Only the last step, running them, is left out.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import gradgate.torch as gg
from gradgate import GlobalNorm, Value
from gradgate.torch import optim
from gradgate.torch._gate import updater
from gradgate.torch._kernels.triton import kernels, passes, steps

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def parameters(*dtypes, size=3):
    made = [torch.nn.Parameter(torch.ones(size, dtype=dtype)) for dtype in dtypes]
    for parameter in made:
        parameter.grad = torch.ones_like(parameter)
    return made


def use_every_kernel():
    """Every dtype in each kernel, and every branch that a kernel's constants choose."""
    gg.Clipper([1.0, Value(1)], on_nonfinite="skip")(parameters(F16, BF16, F32))
    gg.Clipper([GlobalNorm(1, 1), GlobalNorm(1, math.inf)], on_nonfinite="skip")(parameters(BF16))
    optim.SGD(parameters(F16), 0.1).step()
    optim.SGD(parameters(F32), 0.1, 0.9, dampening=0.1, weight_decay=0.1).step()
    optim.SGD(parameters(BF16), 0.1, 0.9, nesterov=True).step()
    optim.AdamW(parameters(F32)).step()
    optim.Adam(parameters(BF16), weight_decay=0.1, amsgrad=True, kahan=True).step()
    optim.Lamb(parameters(F32)).step()


def describe(build):
    if "ptx" not in build.asm:
        text = build.asm["amdgcn"]
        spills = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", text)
        loads, stores = (rf"(?:global|flat|buffer)_{way}_dwordx4" for way in ("load", "store"))
        registers = re.search(r"\.vgpr_count: +(\d+)", text)[1]
    else:
        text = build.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(build.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        spills = re.findall(r"(?:STACK|LOCAL):(\d+)", usage)
        loads, stores = (rf"{way}\.global\S*\.(?:v4\.[bf]32|v2\.b64)" for way in ("ld", "st"))
        registers = re.search(r"REG:(\d+)", usage)[1]
    return {
        "kernel": build.name,
        "wide_loads": len(re.findall(loads, text)),
        "wide_stores": len(re.findall(stores, text)),
        "spills": [int(size) for size in spills],
        "threads": build.metadata.num_warps * build.metadata.target.warp_size,
        "registers": int(registers),
        "atomics": len(re.findall(r"\b(?:atom|red)\.|_atomic_", text)),
        "flushes": sorted(set(re.findall(r"\S+\.ftz\S*", text))),
    }


def main(target):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    triton.runtime.driver.set_active(driver)
    kernels.DEVICE_TYPE, updater.READS_FREELY = "cpu", set()
    builds, run = {}, triton.JITFunction.run

    def build_only(kernel, *arguments, grid, warmup, **options):
        build = run(kernel, *arguments, grid=grid, warmup=True, **options)
        constants = {key: str(value) for key, value in options.items() if key.isupper()}
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        builds[build.hash] = build, {**constants, "writes": named.get("partials") is None}

    triton.JITFunction.run = build_only
    use_every_kernel()
    first = len(builds)
    for count in (1, 16, 17):
        gg.clip_grad_norm_(parameters(*[F32] * count, size=16 * count), 1.0)
    described = [{**describe(build), **constants} for build, constants in builds.values()]
    defined = {**vars(passes), **vars(steps)}.items()
    names = [name for name, item in defined if getattr(item, "do_not_specialize", None)]
    print(json.dumps({"kernels": names, "builds": described, "rebuilt": len(builds) - first}))


if __name__ == "__main__":
    main(sys.argv[1])
