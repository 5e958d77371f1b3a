"""The f8f6f4 instructions pair elements by their K, whatever the two formats. Registers are packed here, by hand."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from tests.arithmetic.support import execute

# In the order of their codes: the dtype, and the bits that an element takes.
FORMATS = [
    (ml_dtypes.float8_e4m3fn, 8),
    (ml_dtypes.float8_e5m2, 8),
    (ml_dtypes.float6_e2m3fn, 6),
    (ml_dtypes.float6_e3m2fn, 6),
    (ml_dtypes.float4_e2m1fn, 4),
]
# The wave size, M (which is N), K, and the products that share a scale.
SHAPES = {
    ("gfx1250", "v_wmma_f32_16x16x128_f8f6f4"): (32, 16, 128, 0),
    ("gfx1250", "v_wmma_scale_f32_16x16x128_f8f6f4"): (32, 16, 128, 32),
    ("gfx1250", "v_wmma_scale16_f32_16x16x128_f8f6f4"): (32, 16, 128, 16),
    ("gfx950", "v_mfma_f32_16x16x128_f8f6f4"): (64, 16, 128, 0),
    ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4"): (64, 16, 128, 32),
    ("gfx950", "v_mfma_f32_32x32x64_f8f6f4"): (64, 32, 64, 0),
    ("gfx950", "v_mfma_scale_f32_32x32x64_f8f6f4"): (64, 32, 64, 32),
}


def words(codes, lanes, slots, width, wave):
    """uint32[register, lane], from each code's lane and its slot in that lane's little-endian string of bits."""
    string = np.zeros((wave, -(-(slots.max() + 1) * width // 32) * 32), np.uint8)
    for bit in range(width):
        string[lanes, slots * width + bit] = codes >> bit & 1
    return np.packbits(string, axis=1, bitorder="little").view(np.uint32).T


def pack_factors(codes, width, wave):
    x, k = np.indices(codes.shape)
    run, groups = 16 if width == 8 else 32, wave // len(codes)
    return words(codes, x + len(codes) * (k // run % groups), run * (k // (run * groups)) + k % run, width, wave)


def pack_scales(codes, wave):
    x, block = np.indices(codes.shape)
    return words(codes, x, block, 8, wave) if wave == 32 else words(codes, x + len(codes) * block, 0 * x, 8, wave)


def unpack_d(registers, size, wave):
    i, j = np.indices((size, size))
    if wave == 32:
        return registers.view(np.float32)[i % 8, j + 16 * (i // 8)]
    if size == 16:
        return registers.view(np.float32)[i % 4, j + 16 * (i // 4)]
    return registers.view(np.float32)[4 * (i // 8) + i % 4, j + 32 * (i // 4 % 2)]


def mispaired(target, name, choices, read_as=lambda codes, width: codes):
    """The K at which a one-hot A, or a one-hot B, gives a wrong result against a partner of random codes."""
    wave, size, depth, block = SHAPES[target, name]
    fields = dict(zip(("cbsz", "blgp") if wave == 64 else ("matrix_a_fmt", "matrix_b_fmt"), choices, strict=True))
    inst, random, wrong = lw.instruction(target, name, **fields), np.random.default_rng(0), set()
    for hot, first in product("AB", range(0, depth, size)):
        registers, values = {}, {}
        for operand, (dtype, width) in zip("AB", (FORMATS[choice] for choice in choices), strict=True):
            every = np.arange(1 << width, dtype=np.uint8)
            numbers = every.view(dtype).astype(np.float64)
            codes = random.choice(every[np.isfinite(numbers) & (numbers != 0)], (size, depth))
            if operand == hot:
                codes *= np.eye(size, depth, first, np.uint8)
            registers[operand], values[operand] = pack_factors(read_as(codes, width), width, wave), numbers[codes]
            if block:
                scales = random.permuted(np.tile(np.arange(123, 131, dtype=np.uint8), (size, 1)), axis=1)[
                    :, : depth // block
                ]
                registers[f"scale_{operand.lower()}"] = pack_scales(scales, wave)
                values[operand] *= np.exp2(scales - 127.0).repeat(block, axis=1)
        differs = unpack_d(execute(inst, registers, fields), size, wave) != values["A"] @ values["B"].T
        wrong.update(first + np.flatnonzero(differs.any(axis=int(hot == "A"))))
    return wrong


@pytest.mark.parametrize(("target", "name"), SHAPES)
@pytest.mark.parametrize("a", range(5))
def test_one_hot_at_every_k(target, name, a):
    for b in range(5):
        assert not mispaired(target, name, (a, b)), (a, b)


def as_the_faulty_formula_reads(codes, width):
    """An emulator once looked for a sub-byte element in this slot, when it lies in slot 32 k6 + k % 32."""
    k = np.arange(128)
    k0, k1, k2, k3, k4, k5, k6 = (k >> bit & 1 for bit in range(7))
    slot = 32 * k6 + 16 * k2 + 8 * k4 + 4 * k3 + 2 * k1 + k0
    return codes if width == 8 else codes[:, 64 * (slot // 32) + 32 * k5 + slot % 32]


def test_the_one_hot_test_catches_the_faulty_formula():
    for a, b in product(range(5), repeat=2):
        wrong = mispaired("gfx1250", "v_wmma_f32_16x16x128_f8f6f4", (a, b), as_the_faulty_formula_reads)
        assert len(wrong) == (96 if (a < 2) != (b < 2) else 0), (a, b)
