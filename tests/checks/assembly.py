"""Small kernels in assembly, in which a line that ends in `; mend` is left out of the faulty twin."""

import re
import struct

import numpy as np

import lanewise as lw
from lanewise.targets import find_target
from tests.checks.twins import fault
from tests.emulator.machine import kernel_file

SPELLINGS = {  # for gfx9, gfx11 and gfx12
    "WAIT_LOAD": ("s_waitcnt vmcnt({})", "s_waitcnt vmcnt({})", "s_wait_loadcnt {}"),
    "WAIT_LDS": ("s_waitcnt lgkmcnt({})", "s_waitcnt lgkmcnt({})", "s_wait_dscnt {}"),
    "WAIT_SCALAR": ("s_waitcnt lgkmcnt({})", "s_waitcnt lgkmcnt({})", "s_wait_kmcnt {}"),
    "BARRIER": ("s_barrier", "s_barrier", "s_barrier_signal -1\ns_barrier_wait -1"),
    "SET_EXEC": ("s_mov_b64 exec, {}", "s_mov_b32 exec_lo, {}", "s_mov_b32 exec_lo, {}"),
}


def spelled(text, target):
    column = {9: 0, 11: 1, 12: 2}[find_target(target).major]
    return re.sub(r"\b([A-Z_]+)\((.*?)\)", lambda found: SPELLINGS[found[1]][column].format(found[2]), text)


def source(target, body):
    """The body starts with the array's address in s[8:9], the second argument in s10, and 4 x the work-item in v1."""
    target = find_target(target)
    arguments = "s[0:1]" if target.has("architected_scratch") else "s[4:5]"
    start = f"s_load_dwordx4 s[8:11], {arguments}, 0\nv_lshlrev_b32 v1, 2, v0\nWAIT_SCALAR(0)\n"
    text = kernel_file(target, target.wave_size, {"k": spelled(start + body, target)}, kernarg_size=16)
    return f'.amdgcn_target "amdgcn-amd-amdhsa--{target}"\n{text}'


def without_mending(body):
    return re.sub(r"(?m)^.*; mend$", "", body)


def run(target, body, number=0, waves=1, workgroups=1, **options):
    data = np.arange(1024, dtype=np.uint32)
    device = lw.Device(target, **options)
    device.register(data)
    kernel = device.load(lw.assemble(source(target, body)))["k"]
    kernel[workgroups, waves * find_target(target).wave_size](struct.pack("<Qq", data.ctypes.data, number))
    return data


def twins(kind, target, body, **options):
    """The message for the faulty twin, once the mended one has passed."""
    run(target, body, **options)
    return fault(kind, lambda: run(target, without_mending(body), **options))
