"""A convolution as a matrix product whose A is an index mapping onto the image, with no im2col buffer."""

import numpy as np

import lanewise as lw
from lanewise import language as kl


@lw.kernel
def convolution(x: kl.FixedView[kl.f16, 3], w: kl.FixedView[kl.f16, 4], y: kl.FixedView[kl.f32, 3], padding: int = 1):
    """`x` and `y` are (height, width, channels), and `w` is (filters, height, width, channels)."""
    filters, taps_down, taps_across, channels = w.shape
    pixels, depth = y.shape[0] * y.shape[1], taps_down * taps_across * channels

    def tap(k):
        return k // channels // taps_across, k // channels % taps_across, k % channels

    def patch(pixel, k):
        (row, column), (down, across, channel) = divmod(pixel, y.shape[1]), tap(k)
        return row + down - padding, column + across - padding, channel  # outside the image this reads 0

    a = x.mapped((pixels, depth), patch)
    b = w.mapped((depth, filters), lambda k, filter: (filter, *tap(k)))
    c = y.mapped((pixels, filters), lambda pixel, filter: (*divmod(pixel, y.shape[1]), filter))

    tiling = kl.Tiling(kl.instruction(a="f16", d="f32"), block=(128, 64, 32), waves=(2, 2))
    row, column = tiling.grid(pixels, filters)
    tiling.product(a, b, row, column).store_checked(c, row, column)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.standard_normal((19, 23, 24)).astype(np.float16)
    w = rng.standard_normal((40, 3, 3, 24)).astype(np.float16)
    y = np.empty((19, 23, 40), np.float32)
    report = convolution(x, w, y, target="gfx942")

    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3), axis=(0, 1))
    error = abs(y - np.einsum("hwcrs,frsc->hwf", windows.astype(np.float64), w)).max()
    assert error < 1e-3
    print(f"{report.instructions:,} instructions, largest error {error:.1e}")
