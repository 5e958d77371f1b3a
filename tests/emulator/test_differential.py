"""Random programs, compiled by LLVM for the host and for each target, must give the same bytes.

LANEWISE_PROGRAMS=5000 runs that many on each target, in place of a quick sample.
"""

import ctypes
import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise.llvm import backend
from tests.emulator import random_ir
from tests.emulator.machine import WAVES
from tests.emulator.random_ir import OUTPUTS, SLOT_BYTES, THREADS
from tests.support import run_tool

PROGRAMS = int(os.environ.get("LANEWISE_PROGRAMS", 25))
BATCH = min(PROGRAMS, 100)
# LLVM 22's own code for these programs is wrong, as its assembly shows. By the start of the targets' names.
MISCOMPILED = {
    "p1177": "gfx1250",  # the high half of `x | -16` stays x's
    "p4835": "gfx1250",  # the same
    "p1714": "gfx",  # both elements of an insertelement are selected on one comparison
    "p4211": "gfx",  # the same
    "p1974": "gfx9",  # SDWA sign-extends a byte to 32 bits, in place of 16
    "p2685": "gfx9",  # the same
}
CHECK = "default" if PROGRAMS <= BATCH else "none"


@cache
def batch(first):
    """The programs, their input, and what the host makes of it."""
    programs = {f"p{seed}": random_ir.Program(seed) for seed in range(first, first + BATCH)}
    data, expected = random_ir.inputs(first), np.zeros((BATCH, OUTPUTS, THREADS, SLOT_BYTES), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "host.so"
        options = "-x", "ir", "-O1", "-Xclang", "-disable-llvm-passes", "-w", "-shared", "-fPIC"
        run_tool("clang", *options, "-", "-lm", "-o", path, stdin=random_ir.host_module(programs).encode())
        library = ctypes.CDLL(str(path))
    for name, out in zip(programs, expected, strict=True):
        function, pointers = library[name], (ctypes.c_void_p(data.ctypes.data), ctypes.c_void_p(out.ctypes.data))
        for thread in range(THREADS):
            function(*pointers, thread)
    return programs, data, expected


def disagreements(target, wave, first):
    programs, data, expected = batch(first)
    text = random_ir.gpu_module(programs)
    code = backend.emit(text, "amdgcn-amd-amdhsa", target, f"+wavefrontsize{wave}", optimize=False)
    module, found = lw.Device(target, threads=1, check=CHECK).load(code), {}
    for name, wanted in zip(programs, expected, strict=True):
        out = np.zeros_like(wanted)
        try:
            module[name][1, THREADS](data, out)
        except lw.KernelError as error:
            found[name] = str(error)
        for slot, thread in np.argwhere((out != wanted).any(-1))[:1]:
            got, right = (each[slot, thread].tobytes().hex(" ", 4)[:72] for each in (out, wanted))
            found.setdefault(name, f"result {slot} of thread {thread} is {got}, not {right}")
    return found


@pytest.mark.parametrize(("target", "wave"), WAVES)
@pytest.mark.parametrize("first", range(0, PROGRAMS, BATCH))
def test_random_programs(first, target, wave):
    found = disagreements(target, wave, first)
    assert not {name: how for name, how in found.items() if not target.startswith(MISCOMPILED.get(name, ()))}
