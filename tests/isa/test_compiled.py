"""What clang and Triton print, and the code objects that they build from it."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import lanewise as lw
from lanewise import codeobject
from lanewise.isa.disassembler import entries
from lanewise.targets import TARGETS
from lanewise.triton import activate
from tests.emulator import hip_kernels
from tests.emulator.support import compile_hip, compile_opencl
from tests.support import run_tool

BUILDS = [
    *((target.name, "-O2") for target in TARGETS),
    ("gfx90a", "-O0"),
    ("gfx1250", "-O0"),
    ("gfx942", "-g"),
    ("gfx1201", "-mwavefrontsize64"),
]


def instructions(code):
    """By function, without the padding between functions or the addresses in literals."""
    found = {}
    for entry in entries(code):
        if not entry.code:
            current = found[entry.text] = []
            since_pc = 9
        elif not entry.text.startswith(("s_code_end", "s_nop 0", "v_cndmask_b32_e32 v0, s0, v0", ".long 0x00000000")):
            since_pc = 0 if re.match("s_get_?pc", entry.text) else since_pc + 1
            current.append(entry.code[:4] if since_pc < 9 else entry.code)
    return found


@pytest.mark.parametrize(("target", "option"), BUILDS)
def test_clang_text_becomes_the_same_code_and_runs(target, option):
    original = codeobject.read(compile_hip(hip_kernels.HIP, target, option))
    rebuilt = lw.assemble(compile_hip(hip_kernels.HIP, target, option, "-S", "--no-gpu-bundle-output").decode())
    assert instructions(rebuilt) == instructions(original)
    for name, kernel in codeobject.read(rebuilt).kernels.items():
        assert kernel.descriptor.as_dict() == original.kernels[name].descriptor.as_dict()
        assert kernel.metadata == original.kernels[name].metadata
    for case in (hip_kernels.calls, hip_kernels.variables, hip_kernels.private_sort):
        case(lw.Device(target).load(rebuilt))


def test_opencl_text_runs():
    module = lw.Device("gfx942").load(lw.assemble(compile_opencl(hip_kernels.OPENCL, "gfx942", "-S").decode()))
    for case in hip_kernels.OPENCL_CASES:
        case(module)


@pytest.mark.parametrize(("target", "option"), BUILDS)
def test_clang_code_makes_the_round_trip_and_objdump_listings_assemble(target, option, tmp_path):
    code = codeobject.read(compile_hip(hip_kernels.HIP, target, option))
    wave = next(iter(code.kernels.values())).descriptor.wave_size
    expected = b"".join(entry.code for entry in entries(code))
    assert lw.assemble(lw.disassemble(code), target, wave=wave) == expected
    (tmp_path / "k.co").write_bytes(code.data)
    features = [f"--mattr=+real-true16,+wavefrontsize{wave}"] if code.target.major > 9 else []
    listing = run_tool("llvm-objdump", "-d", *features, tmp_path / "k.co").decode()
    assert lw.assemble(listing, target, wave=wave) == expected


@triton.jit
def softmax_of_product(a, b, out, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    weights = tl.exp(tl.dot(tl.load(a + places), tl.load(b + places)))
    tl.store(out + places, (weights / tl.sum(weights, 1)[:, None]).to(tl.float16))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_triton_text_gives_the_same_bits(target):
    activate(target)
    torch.manual_seed(0)
    a, b = torch.randn(2, 32, 32).half()
    expected, out = torch.zeros(2, 32, 32).half()
    compiled = softmax_of_product[(1,)](a, b, expected, SIZE=32)
    rebuilt = lw.assemble(compiled.asm["amdgcn"], target)
    # LLVM 24 fills unused source fields differently, so the texts are compared.
    assert lw.disassemble(rebuilt) == lw.disassemble(compiled.asm["hsaco"])
    assert (
        lw.disassemble(lw.assemble(lw.disassemble(rebuilt), target), target)
        == lw.disassemble(rebuilt).split("\n", 1)[1]
    )
    block = compiled.metadata.num_warps * compiled.metadata.warp_size
    lw.Device(target).load(rebuilt)[compiled.name][1, block, compiled.metadata.shared](a, b, out, 0, 0)
    assert expected.any()
    assert np.array_equal(out.numpy().view(np.uint16), expected.numpy().view(np.uint16))
