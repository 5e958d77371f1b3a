"""A fragment kernel for every instruction, against lw.matmul."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import language as kl
from lanewise.formats import E5M3
from lanewise.targets import TARGETS
from tests.support import run_tool, strict_findings


@lw.kernel
def one_instruction(a, b, c, d, index, scale_a, scale_b, inst: object):
    mma = kl.Tiling(inst, transposed=False)
    kl.grid(1)
    mma.mad(mma.a.load(a), mma.b.load(b), mma.c.load(c), index=index, scale_a=scale_a, scale_b=scale_b).store(d)


def random_matrix(rng, format, shape):
    if format.is_integer:
        return rng.integers(max(format.min, -1000), min(format.max, 1000), shape, endpoint=True).astype(format.dtype)
    return rng.standard_normal(shape).astype(format.dtype)


def random_operands(rng, inst, m, n, k):
    """A (dense, even for a sparse instruction), B, and any scales."""
    a, b = random_matrix(rng, inst.a, (m, k)), random_matrix(rng, inst.b, (k, n))
    if inst.sparse:
        a[rng.permuted(np.tile([True, True, False, False], (m, k // 4, 1)), axis=-1).reshape(m, k)] = 0
    scales = {}
    for name, rows in (("scale_a", m), ("scale_b", n)) if inst.scaled else ():
        format = inst.format(name)
        codes = rng.integers(-3, 3, (rows, k // inst.scale_block)) + (format.bias << format.fraction_bits)
        scales[name] = codes.astype(np.uint8).view(np.uint8 if format is E5M3 else format.dtype)
    return a, b, scales


def check(inst):
    rng = np.random.default_rng(inst.opcode)
    a, b, scales = zip(*(random_operands(rng, inst, inst.m, inst.n, inst.k) for _ in range(inst.blocks)), strict=True)
    c = random_matrix(rng, inst.c, (inst.blocks, inst.m, inst.n))
    options = {"target": inst.target, "instruction": inst, **scales[0]}
    expected = np.squeeze([lw.matmul(*block, **options) for block in zip(a, b, c, strict=True)])
    a, index = lw.compress(a[0]) if inst.sparse else (np.stack(a) if inst.blocks > 1 else a[0], None)
    d = np.zeros_like(expected)
    arguments = a, np.stack(b) if inst.blocks > 1 else b[0], c.squeeze(), d, index, *map(scales[0].get, SCALES), inst
    one_instruction(*arguments, target=inst.target, wave=inst.wave)
    assert d.tobytes() == expected.tobytes(), inst.title
    return one_instruction.compile(*arguments, target=inst.target, wave=inst.wave)


SCALES = ("scale_a", "scale_b")
EVERY = [inst for target in TARGETS for wave in target.wave_sizes for inst in lw.instructions(target, wave=wave)]


@pytest.mark.parametrize("inst", EVERY, ids=lambda inst: f"{inst.target}-{inst.wave}-{inst.name}")
def test_every_instruction(inst, tmp_path):
    code = check(inst).code
    assert strict_findings(code) == []
    (tmp_path / "k.hsaco").write_bytes(code)
    listing = run_tool("llvm-objdump", "-d", f"--mattr=+wavefrontsize{inst.wave}", tmp_path / "k.hsaco")
    assert inst.name in listing.decode().split()


@pytest.mark.parametrize(
    ("target", "query"),
    [
        *((target, {"a": a, "b": b, "scale_block": 32, "m": 16}) for target in ("gfx950", "gfx1250")
          for a, b in (("fp4", "bf8"), ("bf6", "fp6"), ("fp8", "bf6"))),
        ("gfx950", {"a": "fp6", "b": "fp4", "m": 32, "scaled": False}),
        ("gfx1250", {"a": "fp4", "b": "fp6", "scaled": False}),
        ("gfx1250", {"a": "fp4", "scale_block": 16, "m": 16, "matrix_a_scale_fmt": 2, "matrix_b_scale_fmt": 2}),
        ("gfx1250", {"a": "fp4", "b": "fp8", "scale_block": 32, "matrix_a_scale_fmt": 1}),
        ("gfx1100", {"a": "u8", "b": "i8", "clamp": 1}),
        ("gfx1201", {"a": "i4", "b": "u4", "sparse": True}),
        ("gfx1250", {"a": "u8", "b": "i8", "clamp": 1}),
    ],
)  # fmt: skip
def test_formats_and_modifiers(target, query):
    check(lw.instruction(target, **query))


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_constant_scales(target):
    @lw.kernel
    def scaled(a, d):
        mma = kl.Tiling(kl.instruction(a="fp8", scale_block=32))
        mma.mad(a, a.T, scale_a=mma.scale_a.fill(4), scale_b=mma.scale_b.fill(0.5)).store(d)

    inst = lw.instruction(target, a="fp8", scale_block=32)
    d = np.zeros((16, 16), np.float32)
    scaled[1, inst.wave](np.ones((16, 128), inst.a.dtype), d, target=target)
    assert (d == 256).all()
