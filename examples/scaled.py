"""Mixed 8-, 6- and 4-bit formats with a power-of-two scale for every 32 values, on gfx950 and gfx1250."""

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise import language as kl


@lw.kernel
def scaled_gemm(a: kl.View, scale_a: kl.View[kl.e8m0, 2], b: kl.View, scale_b: kl.View[kl.e8m0, 2], c: kl.View[kl.f32]):
    """A is M x K and B is N x K. Their element types choose the instruction's formats."""
    inst = kl.instruction(a=a.dtype, b=b.dtype, m=16, n=16, scale_block=32)
    tiling = kl.Tiling(inst, block=(64, 64, 128), waves=(2, 2))
    row, column = tiling.grid(*c.shape)
    tiling.product(a, b.T, row, column, scale_a=scale_a, scale_b=scale_b).store_checked(c, row, column)


def random_operand(rng, rows, depth, dtype):
    """Values, their scales, and the numbers that the two stand for."""
    values = rng.standard_normal((rows, depth)).astype(dtype)
    scales = 2.0 ** rng.integers(-2, 3, (rows, depth // 32))
    return values, scales.astype(ml_dtypes.float8_e8m0fnu), values.astype(np.float64) * scales.repeat(32, axis=1)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    fp8, fp6, fp4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float4_e2m1fn
    for target in ("gfx950", "gfx1250"):
        for a_type, b_type in ((fp8, fp4), (fp6, fp8), (fp4, fp4)):
            a, scale_a, exact_a = random_operand(rng, 80, 320, a_type)
            b, scale_b, exact_b = random_operand(rng, 72, 320, b_type)
            c = np.empty((80, 72), np.float32)
            scaled_gemm(a, scale_a, b, scale_b, c, target=target)
            error = abs(c - exact_a @ exact_b.T).max()
            assert error < 0.1
            print(f"{target:8} {a.dtype} x {b.dtype}: largest error {error:.1e}")
