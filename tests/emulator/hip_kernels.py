"""HIP and OpenCL kernels, each with a function that launches it from a module and checks it against NumPy."""

import numpy as np

from tests.emulator.support import compile_hip, compile_opencl

HIP = r"""
KERNEL saxpy(float a, const float* x, float* y, int n) { int i = GID; if (i < n) y[i] = a * x[i] + y[i]; }

KERNEL collatz(const unsigned* start, int* steps) {
    unsigned long value = start[GID];
    int count = 0;
    while (value != 1) { value = value & 1 ? 3 * value + 1 : value / 2; count++; }
    switch (TID % 4) { case 0: count += 1000; break; case 1: count = -count; break; case 2: return; }
    steps[GID] = count;
}

KERNEL transpose(const double* in, double* out, int rows, int columns) {
    __shared__ double tile[16][17];
    int x = TID, y = __builtin_amdgcn_workitem_id_y(), left = BID * 16, top = __builtin_amdgcn_workgroup_id_y() * 16;
    if (top + y < rows && left + x < columns) tile[y][x] = in[(top + y) * columns + left + x];
    SYNC();
    if (left + y < columns && top + x < rows) out[(left + y) * rows + top + x] = tile[x][y];
}

KERNEL block_sum(const int* in, int* out) {
    extern __shared__ int partial[];
    partial[TID] = in[GID];
    for (int step = BLOCK / 2; step; step /= 2) { SYNC(); if (TID < step) partial[TID] += partial[TID + step]; }
    if (TID == 0) out[BID] = partial[0];
}

KERNEL private_sort(short* data) {
    short own[40];
    for (int i = 0; i < 40; i++) {
        short value = data[GID * 40 + i];
        int j = i;
        for (; j > 0 && own[j - 1] > value; j--) own[j] = own[j - 1];
        own[j] = value;
    }
    for (int i = 0; i < 40; i++) data[GID * 40 + i] = own[i];
}

__device__ __attribute__((noinline)) int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __attribute__((noinline)) int square(int n) { return n * n; }
__device__ int (*functions[2])(int) = {fibonacci, square};
KERNEL calls(int* data) { data[GID] = functions[TID & 1](data[GID]); }

__device__ __attribute__((noinline)) void bump(int* anywhere, int by) { *anywhere += by; }
KERNEL flat_pointers(int* data) {
    __shared__ int shared[128];
    int own = 7;
    shared[TID] = 100;
    bump(TID % 3 == 0 ? &own : TID % 3 == 1 ? &shared[TID] : &data[TID], TID);
    data[TID] += own + shared[TID];
}

KERNEL cross_lane(const int* in, int* out) {
    int value = in[GID], lane = TID % 32, *row = out + 6 * GID;
    row[0] = __builtin_amdgcn_ds_bpermute((TID ^ 21) * 4, value);
    row[1] = __builtin_amdgcn_update_dpp(-1, value, 0x111, 0xf, 0xf, false);
    row[2] = __builtin_amdgcn_ds_swizzle(value, 0x101f);
    row[3] = __builtin_amdgcn_readlane(value, 5);
    row[4] = __builtin_popcountl(__builtin_amdgcn_ballot_w64(value > 0));
    row[5] = lane > 9 ? __builtin_amdgcn_readfirstlane(value) : 0;
}

KERNEL atomics(const int* keys, int* histogram, float* total, long* largest, int n) {
    __shared__ int counts[16];
    if (TID < 16) counts[TID] = 0;
    SYNC();
    if (GID < n) {
        __hip_atomic_fetch_add(&counts[keys[GID] & 15], 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
        __hip_atomic_fetch_add(total, keys[GID] * 0.5f, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
        __hip_atomic_fetch_max(largest, (long)keys[GID] << 33, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    }
    SYNC();
    if (TID < 16) __hip_atomic_fetch_add(&histogram[TID], counts[TID], __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T> __global__ void divide(const T* a, const T* b, T* out) { out[GID] = a[GID] / b[GID]; }
template __global__ void divide(const _Float16*, const _Float16*, _Float16*);
template __global__ void divide(const float*, const float*, float*);
template __global__ void divide(const double*, const double*, double*);
template __global__ void divide(const unsigned*, const unsigned*, unsigned*);
template __global__ void divide(const unsigned long*, const unsigned long*, unsigned long*);

KERNEL roots(float* single, double* twice) {
    single[GID] = __builtin_sqrtf(single[GID]);
    twice[GID] = __builtin_sqrt(twice[GID]);
}

__constant__ int table[8] = {1, 2, 3, 4, 5, 6, 7, 8};
__device__ int launches;
KERNEL variables(int* out) { out[TID] = table[TID % 8]; if (TID == 0) launches++; }
"""

OPENCL = r"""
#define LID __builtin_amdgcn_workitem_id_x()
#define GID (__builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() + LID)
kernel void reverse(global float4* data, local float4* staged, uchar scale, constant short* bias) {
    staged[LID] = data[GID];
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    data[GID] = staged[__builtin_amdgcn_workgroup_size_x() - 1 - LID].wzyx * (float)scale + (float)bias[0];
}
__attribute__((noinline)) int count_bits(private uint* words, int n) {
    int total = 0;
    for (int i = 0; i < n; i++) total += __builtin_popcount(words[i]);
    return total;
}
kernel void popcounts(global const uint* in, global int* out) {
    uint words[9];
    for (int i = 0; i < 9; i++) words[i] = in[GID] >> i;
    int total = count_bits(words, LID % 10);
    out[GID] = total + __builtin_amdgcn_mov_dpp(total, 0xb1, 0xf, 0xf, true) + __builtin_amdgcn_grid_size_x();
}
"""


def random():
    return np.random.default_rng(0)


def saxpy(module):
    x, y = random().integers(-99, 99, (2, 1000)).astype(np.float32)
    expected = 2.5 * x + y
    module["saxpy"][10, 100](2.5, x, y, 1000)
    assert np.array_equal(y, expected)


def collatz(module):
    def count(value):
        return 0 if value == 1 else 1 + count(3 * value + 1 if value & 1 else value // 2)

    start, steps = np.arange(1, 193, dtype=np.uint32), np.full(192, 77, np.int32)
    module["collatz"][2, 96](start, steps)
    assert list(steps) == [(count(n + 1) + 1000, -count(n + 1), 77, count(n + 1))[n % 4] for n in range(192)]


def transpose(module):
    matrix, out = random().random((37, 50)), np.zeros((50, 37))
    module["transpose"][(4, 3), (16, 16)](matrix, out, 37, 50)
    assert np.array_equal(out, matrix.T)


def block_sum(module):
    data, out = random().integers(-999, 999, (3, 256), np.int32), np.zeros(3, np.int32)
    module["block_sum"][3, 256, 1024](data, out)
    assert np.array_equal(out, data.sum(axis=1))


def private_sort(module):
    data = random().integers(-999, 999, (140, 40), np.int16)
    expected = np.sort(data)
    module["private_sort"][2, 70](data)
    assert np.array_equal(data, expected)


def calls(module):
    data = np.arange(64, dtype=np.int32) % 11
    expected = np.where(np.arange(64) & 1, data**2, np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55])[data])
    module["calls"][1, 64](data)
    assert np.array_equal(data, expected)


def flat_pointers(module):
    data = np.full(128, 1000, np.int32)
    module["flat_pointers"][1, 128](data)
    assert np.array_equal(data, 1107 + np.arange(128))


def cross_lane(module):
    size, lane = module["cross_lane"].info.descriptor.wave_size, np.arange(128)
    data, out = random().integers(-99, 99, 128, np.int32), np.zeros((128, 6), np.int32)
    module["cross_lane"][1, 128](data, out)
    first = lane // size * size
    positive = (data > 0).reshape(-1, size).sum(axis=1).repeat(size)
    shifted, active = np.where(lane % 16, data[lane - 1], -1), np.where(lane % 32 > 9, data[first + 10], 0)
    assert np.array_equal(out.T, [data[lane ^ 21], shifted, data[lane ^ 4], data[first + 5], positive, active])


def atomics(module):
    keys = random().integers(0, 999, 1000, np.int32)
    histogram, total, largest = np.zeros(16, np.int32), np.zeros(1, np.float32), np.zeros(1, np.int64)
    module["atomics"][8, 128](keys, histogram, total, largest, 1000)
    assert np.array_equal(histogram, np.bincount(keys & 15))
    assert (total[0], largest[0]) == (keys.sum() / 2, int(keys.max()) << 33)


def any_bits(dtype, shape):
    return random().integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


def divide(module):
    """Random bit patterns reach every scaling case, and the result must be IEEE 754's."""
    for name, dtype in (
        ("DF16_", np.float16),
        ("f", np.float32),
        ("d", np.float64),
        ("j", np.uint32),
        ("m", np.uint64),
    ):
        a, b = any_bits(dtype, (2, 1 << 15))
        if np.issubdtype(dtype, np.floating):
            info = np.finfo(dtype)
            edges = np.array([0, -0.0, 1, 3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
            a[:81], b[:81] = np.repeat(edges, 9), np.tile(edges, 9)
        else:
            b = b >> (a % (8 * a.itemsize)) | 1
        out = np.zeros_like(a)
        module[f"_Z6divideI{name}EvPKT_S2_PS0_"][128, 256](a, b, out)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(out, a // b if a.dtype.kind == "u" else a / b)


def roots(module):
    single, twice = abs(any_bits(np.float32, (4096,))), abs(any_bits(np.float64, (4096,)))
    with np.errstate(all="ignore"):
        expected = np.sqrt(single), np.sqrt(twice)
    module["roots"][16, 256](single, twice)
    np.testing.assert_array_equal(single, expected[0])
    np.testing.assert_array_equal(twice, expected[1])


def variables(module):
    out = np.zeros(8, np.int32)
    module["variables"][1, 8](out)
    assert list(out) == [1, 2, 3, 4, 5, 6, 7, 8]
    module.variable("table", np.int32)[:] *= -1
    module["variables"][1, 8](out)
    assert list(out) == [-1, -2, -3, -4, -5, -6, -7, -8]
    assert module.variable("launches").view(np.int32)[0] == 2


def reverse(module):
    data = random().integers(0, 99, (2, 80, 4)).astype(np.float32)
    expected = data[:, ::-1, ::-1] * 200 - 5
    module["reverse"][2, 80, 80 * 16](data, 0, 200, np.array([-5], np.int16))
    assert np.array_equal(data, expected)


def popcounts(module):
    data, out = any_bits(np.uint32, (128,)), np.zeros(128, np.int32)
    module["popcounts"][2, 64](data, out)
    totals = np.array([sum((int(word) >> i).bit_count() for i in range(n % 64 % 10)) for n, word in enumerate(data)])
    assert np.array_equal(out, totals + totals[np.arange(128) ^ 1] + 128)


HIP_CASES = (
    saxpy, collatz, transpose, block_sum, private_sort, calls, flat_pointers, cross_lane, atomics, divide, roots,
    variables,
)  # fmt: skip
OPENCL_CASES = (reverse, popcounts)
CASES = HIP_CASES + OPENCL_CASES


def code_for(case, target, *options):
    return compile_hip(HIP, target, *options) if case in HIP_CASES else compile_opencl(OPENCL, target, *options)
