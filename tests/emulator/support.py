"""Test kernels, compiled when the tests run."""

from functools import cache

import lanewise as lw
from tests.support import run_tool

# What ROCm's headers would provide.
HIP_PRELUDE = """
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define KERNEL extern "C" __global__ void
#define TID __builtin_amdgcn_workitem_id_x()
#define BID __builtin_amdgcn_workgroup_id_x()
#define BLOCK __builtin_amdgcn_workgroup_size_x()
#define GID (BID * BLOCK + TID)
#define SYNC() do { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); \\
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"); } while (0)
"""


@cache
def compile_hip(source, target="gfx942", *options):
    """An offload bundle."""
    return run_tool(
        "clang", "-x", "hip", f"--offload-arch={target}", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-O2",
        *options, "-", "-o", "-", stdin=(HIP_PRELUDE + source).encode(),
    )  # fmt: skip


@cache
def compile_opencl(source, target="gfx942", *options):
    """An unlinked object."""
    return run_tool(
        "clang", "-x", "cl", "-cl-std=CL2.0", "-target", "amdgcn-amd-amdhsa", f"-mcpu={target}", "-nogpulib", "-O2",
        "-c", *options, "-", "-o", "-", stdin=source.encode(),
    )  # fmt: skip


def load_hip(source, target="gfx942", *options, **device_options):
    return lw.Device(target, **device_options).load(compile_hip(source, target, *options))
