"""A tiled matrix product, f16 into f32, from one source for every target.

python examples/gemm.py
lanewise compile examples/gemm.py:gemm --target gfx1201 -o gemm.hsaco
"""

import numpy as np

import lanewise as lw
from lanewise import language as kl


@lw.kernel
def gemm(
    a: kl.View[kl.f16, 2],
    b: kl.View[kl.f16, 2],
    c: kl.View[kl.f32, 2],
    block: tuple = (128, 128, 32),  # a workgroup's tile of M, N and K
    waves: tuple = (2, 2),  # its waves along M and N
    size: int = 16,  # M and N of the instruction
):
    assert c.shape[0] == a.shape[0] and c.shape[1] == b.shape[1], "c must be M x N"

    # The distribution. The grid, edge masks, staging in LDS and barriers follow from it.
    tiling = kl.Tiling(kl.instruction(a="f16", d="f32", m=size, n=size), block, waves)
    row, column = tiling.grid(*c.shape)

    # The mathematics.
    total = tiling.c.fill(0)
    for _, a_tile, b_tile in tiling.tiles(a, b, row, column):
        total = tiling.mad(a_tile, b_tile, total)
    total.store_checked(c, row, column)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a = rng.standard_normal((300, 200)).astype(np.float16)
    b = rng.standard_normal((200, 264)).astype(np.float16)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    for target in ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250"):
        c = np.empty((300, 264), np.float32)
        report = gemm(a, b, c, target=target)
        np.testing.assert_allclose(c, exact, atol=1e-3)
        print(f"{target:8} {report.instructions:8,} instructions, largest error {abs(c - exact).max():.1e}")
