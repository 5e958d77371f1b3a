"""Fragments by hand, as in SYCL's joint_matrix: each wave multiplies one tile with gfx90a's f32 instructions."""

import numpy as np

import lanewise as lw
from lanewise import language as kl

WAVES = 4


@lw.kernel
def matmul_f32(a: kl.View[kl.f32, 2], b: kl.View[kl.f32, 2], c: kl.View[kl.f32, 2], size: int = 16):
    """C += A B, with the 16x16x4 or the 32x32x2 instruction."""
    inst = kl.instruction(a="f32", m=size, n=size, blocks=1)
    mma = kl.Tiling(inst)  # with no block and no waves given: one instruction, and every wave on its own

    x, y = kl.grid(kl.ceil_div(c.shape[0], inst.m), kl.ceil_div(c.shape[1], inst.n * WAVES), waves=WAVES)
    row, column = x * inst.m, (y * WAVES + kl.wave_id()) * inst.n

    total = mma.c.load_checked(c, row, column)
    for k in range(0, a.shape[1], inst.k):
        mma.a.prefetch(a, row, k + inst.k)
        total = mma.mad(mma.a.load_checked(a, row, k), mma.b.load_checked(b, k, column), total)
    total.store_checked(c, row, column)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a = rng.standard_normal((70, 64), np.float32)[:, :51]  # padded rows
    b = rng.standard_normal((150, 51), np.float32).T  # column-major
    for size in (16, 32):
        c = np.ones((70, 150), np.float32)
        matmul_f32(a, b, c, size, target="gfx90a")
        np.testing.assert_allclose(c, a.astype(np.float64) @ b + 1, atol=1e-4)
        assembly = matmul_f32.compile(a, b, c, size, target="gfx90a").assembly
        print(next(line.strip() for line in assembly.splitlines() if "v_mfma" in line))
