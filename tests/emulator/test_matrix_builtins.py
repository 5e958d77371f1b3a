"""Kernels that clang builds from the builtins. They index their operands as the ISA guides say, in C."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from tests.arithmetic.support import assert_same_bits
from tests.emulator.support import load_hip

VECTOR = "template <class T, int N> using vector = T __attribute__((ext_vector_type(N)));"

SPARSE = """
KERNEL product(const unsigned char* a, const unsigned char* positions, const unsigned char* b, float* d) {
    int x = TID % 32, half = TID / 32;
    vector<unsigned char, 16> stored;
    vector<unsigned char, 32> dense;
    vector<float, 16> total;
    unsigned index = 0;
    for (int c = 0; c < 16; c++) {
        stored[c] = a[x * 32 + 16 * half + c];
        index |= unsigned(positions[x * 32 + 16 * half + c]) << 2 * c;
    }
    for (int s = 0; s < 32; s++) dense[s] = b[(s / 16 * 32 + 16 * half + s % 16) * 32 + x];
    for (int r = 0; r < 16; r++) total[r] = d[(r / 4 * 8 + 4 * half + r % 4) * 32 + x];
    total = __builtin_amdgcn_smfmac_f32_32x32x64_bf8_fp8(
        (vector<int, 4>)stored, (vector<int, 8>)dense, total, index, 0, 0);
    for (int r = 0; r < 16; r++) d[(r / 4 * 8 + 4 * half + r % 4) * 32 + x] = total[r];
}
"""

WMMA = """
KERNEL product(const _Float16* a, const _Float16* b, _Float16* d) {
    constexpr int SLOTS = 256 / WAVE;
    int x = TID % 16, half = TID / 16 % 2, first = TID / 32 * 4;
    vector<_Float16, SLOTS> left, right, total;
    for (int s = 0; s < SLOTS; s++) {
        int k = (first + s) / 4 * 8 + 4 * half + s % 4;
        left[s] = a[x * 16 + k];
        right[s] = b[k * 16 + x];
        total[s] = d[(8 * half + first + s) * 16 + x];
    }
    total = BUILTIN(left, right, total);
    for (int s = 0; s < SLOTS; s++) d[(8 * half + first + s) * 16 + x] = total[s];
}
"""

F32 = """
KERNEL product(const float* a, const float* b, float* d, int depth) {
    constexpr int GROUPS = 64 / SIZE, SLOTS = SIZE / GROUPS;
    int x = TID % SIZE, group = TID / SIZE;
    vector<float, SLOTS> total = 0;
    for (int k = group; k - group < depth; k += GROUPS)
        total = BUILTIN(a[x * depth + k], b[k * SIZE + x], total, 0, 0, 0);
    for (int r = 0; r < SLOTS; r++) d[(r / 4 * 4 * GROUPS + 4 * group + r % 4) * SIZE + x] = total[r];
}
"""


def wide(array):
    return array.astype(np.float64)


def test_a_sparse_fp8_product_with_indices_that_vary():
    random = np.random.default_rng(0)
    kept = random.permuted(np.tile([True, True, False, False], (32, 16, 1)), axis=2).reshape(32, 64)
    a = (kept * random.choice([-3, -2, -1, 1, 2, 3], kept.shape)).astype(ml_dtypes.float8_e5m2)
    b = random.integers(-9, 10, (64, 32)).astype(ml_dtypes.float8_e4m3fn)
    d = random.integers(-99, 99, (32, 32)).astype(np.float32)
    expected = wide(a) @ wide(b) + d
    kernel = load_hip(VECTOR + SPARSE, "gfx950")["product"]
    positions = (np.nonzero(kept)[1] % 4).astype(np.uint8)
    kernel[1, 64](a[kept], positions, b, d)
    np.testing.assert_array_equal(d, expected)

    a, b = (wide(a) * random.uniform(1, 999, a.shape)).astype(a.dtype), random.normal(size=b.shape).astype(b.dtype)
    expected = lw.matmul(a, b, d, "gfx950", "v_smfmac_f32_32x32x64_bf8_fp8")
    kernel[1, 64](a[kept], positions, b, d)
    assert_same_bits(d, expected)


@pytest.mark.parametrize("wave", [32, 64])
def test_wmma_with_an_f16_result(wave):
    options = [f"-DWAVE={wave}", f"-DBUILTIN=__builtin_amdgcn_wmma_f16_16x16x16_f16_w{wave}_gfx12"]
    kernel = load_hip(VECTOR + WMMA, "gfx1201", *options, *["-mwavefrontsize64"] * (wave == 64))["product"]
    random = np.random.default_rng(0)
    a, b, d = random.integers(-9, 10, (3, 16, 16)).astype(np.float16)
    expected = wide(a) @ wide(b) + d
    kernel[1, wave](a, b, d)
    np.testing.assert_array_equal(d, expected)

    a, b, d = random.normal(size=(3, 16, 16)).astype(np.float16)
    expected = lw.matmul(a, b, d, "gfx1201", "v_wmma_f16_16x16x16_f16")
    kernel[1, wave](a, b, d)
    assert_same_bits(d, expected)


@pytest.mark.parametrize(("size", "shape"), [(16, "16x16x4"), (32, "32x32x2")])
def test_f32_products(size, shape):
    options = [f"-DSIZE={size}", f"-DBUILTIN=__builtin_amdgcn_mfma_f32_{shape}f32"]
    random = np.random.default_rng(0)
    a, b = random.standard_normal((size, 24), np.float32), random.standard_normal((24, size), np.float32)
    d = np.zeros((size, size), np.float32)
    load_hip(VECTOR + F32, "gfx90a", *options)["product"][1, 64](a, b, d, 24)
    assert (abs(d - wide(a) @ wide(b)) <= 24 * 2**-24 * (abs(a) @ abs(b))).all()
    assert_same_bits(d, lw.matmul(a, b, target="gfx90a"))
