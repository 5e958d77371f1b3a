"""What the race and uninitialized checks, and the profiler, add to a warm launch on one thread.

python -m benchmarks.dynamic_checks [--target gfx942] [PATTERN ...]
"""

import argparse
import re
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

import lanewise as lw
from benchmarks import triton_kernels
from benchmarks.timing import best_of, duration, print_table
from lanewise.triton import activate

DEFAULT = ["wait", "hazard"]
SETTINGS = {
    "default": DEFAULT,
    "race": [*DEFAULT, "race"],
    "uninitialized": [*DEFAULT, "uninitialized"],
    "all": ["all"],
    "profile": DEFAULT,
}
ROUNDS = 3  # the settings take turns, so that a slow spell of the host does not fall on one of them

Launch = Callable[[lw.Device], object]


def own_gemm() -> Launch:
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024)).astype(np.float16)
    return lambda device: lw.ops.gemm(a, b, device=device)


def own_convolution() -> Launch:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(np.float16) for shape in ((2, 64, 56, 56), (128, 64, 3, 3)))
    return lambda device: lw.ops.conv(x, w, padding=1, device=device)


def through_triton(make: Callable[[int], triton_kernels.Launch], size: int) -> Callable[[], Launch]:
    def prepare() -> Launch:
        launch = make(size)
        return lambda device: launch()

    return prepare


CASES: dict[str, Callable[[], Launch]] = {
    "lw.ops.gemm, f16 1024³": own_gemm,
    "lw.ops.conv, f16 3×3, 2×64×56×56 to 128": own_convolution,
    "Triton GEMM, f16 1024³": through_triton(triton_kernels.gemm, 1024),
    "Triton attention, 8 heads of 512×64": through_triton(triton_kernels.attention, 8),
    "Triton softmax, 4096×1024": through_triton(triton_kernels.softmax, 4096),
    "Triton layer norm, 1024×4096": through_triton(triton_kernels.layer_norm, 1024),
    "Triton add, 4 Mi elements": through_triton(triton_kernels.add, 4 << 20),
    "Triton atomic scatter, 256 Ki elements": through_triton(triton_kernels.scatter, 256 << 10),
    "Triton spin lock, 1,000 workgroups": through_triton(triton_kernels.spin_lock, 1000),
    "Triton add, one workgroup": through_triton(triton_kernels.add, 1024),
}


def measure(launch: Launch, target: str) -> dict[str, float]:
    times = dict.fromkeys(SETTINGS, float("inf"))
    devices = {name: lw.Device(target, threads=1, check=checks) for name, checks in SETTINGS.items()}
    for _ in range(ROUNDS):
        for name, device in devices.items():
            activate(device)
            with lw.profile() if name == "profile" else nullcontext():
                launch(device)
                times[name] = min(times[name], best_of(lambda: launch(device), repeats=2))  # noqa: B023
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("patterns", nargs="*", default=[""])
    options = parser.parse_args()
    rows = []
    for name, prepare in CASES.items():
        if any(re.search(pattern, name, re.I) for pattern in options.patterns):
            default, *others = measure(prepare(), options.target).values()
            rows.append([name, duration(default), *(f"{each / default:.2f}×" for each in others)])
    print_table(["Kernel", *SETTINGS], rows, f"Dynamic checks on {options.target}, against the default checks")


if __name__ == "__main__":
    main()
