"""Triton kernels with the default checks, against NumPy, Triton's interpreter and Triton's compile time.

python -m benchmarks.triton_kernels [--target gfx942] [--check default] [--alone] [PATTERN ...]

A pattern picks rows by name, such as 'softmax' or 'first launch'. --alone leaves the interpreter out.
benchmarks.matmul has a Triton GEMM for each target and format.
"""

import os

for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # either can halve NumPy's rate
    os.environ.pop(variable, None)

# ruff: noqa: E402
import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from threadpoolctl import threadpool_limits

from benchmarks.timing import best_of, duration, once, print_table
from lanewise.triton import activate, last_report
from tests.triton import kernels

Launch = Callable[..., object]  # takes Triton's `warmup`, to compile without running
Row = Sequence[object]


def launcher(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> Launch:
    return lambda warmup=False: kernel.run(*arguments, grid=grid, warmup=warmup, **options)


def gemm(
    m: int, n: int = 1024, k: int = 1024, dtype: Any = torch.float16, tile: Sequence[int] = (128, 128, 64)
) -> Launch:
    tiles = triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1])
    return launcher(kernels.matmul_kernel, (tiles,), *kernels.operands(dtype, m, n, k), m, n, k, *tile, "ieee")


def softmax(rows: int) -> Launch:
    return launcher(kernels.softmax_kernel, (rows,), torch.randn(rows, 1024), torch.zeros(rows, 1024), 1024, 1024)


def add(n: int, block: int = 1024, dtype: Any = torch.float32, **options: object) -> Launch:
    return launcher(kernels.add_kernel, (triton.cdiv(n, block),), *torch.randn(3, n, dtype=dtype), n, block, **options)


def layer_norm(rows: int) -> Launch:
    (x, out), (weight, bias) = torch.randn(2, rows, 4096).half(), torch.randn(2, 4096).half()
    return launcher(kernels.layer_norm_kernel, (rows,), x, weight, bias, out, 4096, 1e-5, 1024)


def attention(heads: int, length: int = 512) -> Launch:
    inputs, out = torch.randn(3, heads, length, 64).half(), torch.zeros(heads, length, 64)
    return launcher(kernels.attention_kernel, (length // 64, heads), *inputs, out, length, 0.125, True, 64, 64)


def scan(rows: int) -> Launch:
    return launcher(kernels.scan_kernel, (rows,), *torch.randn(2, rows, 1024), 1, 1024, 1, False)


def sort(rows: int) -> Launch:
    return launcher(kernels.sort_kernel, (rows,), *torch.randn(2, rows, 256), torch.zeros(rows, dtype=torch.int64), 256)


def gather(n: int) -> Launch:
    table = torch.randn(1 << 20)
    return launcher(
        kernels.gather_kernel, (n // 1024,), table, torch.randint(len(table), (n,)), torch.zeros(n), n, 1024
    )


def scatter(n: int) -> Launch:
    sums, largest = torch.zeros(4096), torch.zeros(4096, dtype=torch.int32)
    return launcher(
        kernels.scatter_kernel, (n // 1024,), torch.randint(4096, (n,)), torch.rand(n), sums, largest, n, 1024
    )


def collatz(n: int) -> Launch:
    return launcher(kernels.collatz_kernel, (n,), torch.randint(1, 10**9, (n,)), torch.zeros(n, dtype=torch.int32))


def spin_lock(n: int) -> Launch:
    lock, total = torch.zeros(1, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    return launcher(kernels.locked_add_kernel, (n,), lock, total, 256)


class Workload(NamedTuple):
    make: Callable[[int], Launch]  # the work is in proportion to the size
    size: int
    sampled: int = 1  # the interpreter runs this many times less, and its time is scaled up


GEMM, SOFTMAX = "f16 GEMM 1024³", "softmax 1024×1024"
WORKLOADS = {
    GEMM: Workload(gemm, 1024),
    SOFTMAX: Workload(softmax, 1024),
    "one workgroup, warm": Workload(add, 1024),
    "vector add, 4 Mi": Workload(add, 4 << 20, 16),
    "f64 vector add, 4 Mi": Workload(partial(add, dtype=torch.float64), 4 << 20, 16),
    "a million workgroups": Workload(partial(add, block=16, num_warps=1), 16_000_000, 4000),
    "layer norm 512×4096": Workload(layer_norm, 512, 16),
    "causal attention 4×512×64": Workload(attention, 4),
    "scan 1024×1024": Workload(scan, 1024, 8),
    "sort 256×256": Workload(sort, 256, 256),
    "gather, 1 Mi": Workload(gather, 1 << 20, 4),
    "atomics, 1 Mi into 4,096 bins": Workload(scatter, 1 << 20, 4),
    "spin lock, 1,024 workgroups": Workload(spin_lock, 1024, 4),
    "divergent scalar loops (Collatz)": Workload(collatz, 4096, 256),
    "f32 GEMM 512³": Workload(partial(gemm, n=512, k=512, dtype=torch.float32, tile=(64, 64, 32)), 512, 8),
    "f64 GEMM 512³": Workload(partial(gemm, n=512, k=512, dtype=torch.float64, tile=(64, 64, 16)), 512, 8),
    "int8 GEMM 512³": Workload(partial(gemm, n=512, k=512, dtype=torch.int8, tile=(64, 64, 64)), 512, 8),
    "skinny GEMM 1×4096×4096": Workload(lambda n: gemm(1, n, 4096, tile=(16, 64, 128)), 4096, 16),
    "skinny GEMM 65536×16×64": Workload(partial(gemm, n=16, k=64, tile=(128, 16, 32)), 65536, 16),
    "ragged GEMM 1000×999×333": Workload(partial(gemm, n=999, k=333, tile=(64, 64, 32)), 1000, 8),
}
GROWING = (GEMM, SOFTMAX, "gather, 1 Mi")
# So small that a first launch is all preparation.
FIRST_LAUNCHES: dict[str, Callable[[], Launch]] = {
    "vector add": partial(add, 1024),
    "f16 GEMM": partial(gemm, 128, 128, 256),
    "softmax": partial(softmax, 1),
    "attention": partial(attention, 1, 128),
}


def prepared(name: str, size: int) -> Launch:
    torch.manual_seed(0)
    return WORKLOADS[name].make(size)


def interpret(names: Sequence[str]) -> dict[str, float]:
    seconds = {}
    for name in names:
        _, size, sampled = WORKLOADS[name]
        with threadpool_limits(1):
            seconds[name] = sampled * best_of(prepared(name, size // sampled), repeats=2)
    return seconds


def launch_first(names: Sequence[str]) -> list[float]:
    """Triton's compile time and the first launch, for the last of the kernels."""
    for name in names:
        launch = FIRST_LAUNCHES[name]()
        seconds = [once(partial(launch, warmup=True)), once(launch)]
    return seconds


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.seconds = cache(self._seconds)

    def wanted(self, name: str) -> bool:
        return any(re.search(pattern, name, re.IGNORECASE) for pattern in self.options.patterns or [""])

    def activate(self, threads: int = 1) -> None:
        activate(self.options.target, threads=threads, check=self.options.check)

    def child(self, job: str, names: Sequence[str], **environment: str) -> Any:
        options = [f"--target={self.options.target}", f"--check={self.options.check}", f"--job={job}"]
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.triton_kernels", *options, *names]
        return json.loads(subprocess.check_output(command, env=os.environ | environment))

    def _seconds(self, name: str, threads: int = 1, times: int = 1) -> tuple[float, int]:
        """And the instructions that it runs."""
        self.activate(threads)
        launch = prepared(name, times * WORKLOADS[name].size)
        launch()
        return best_of(launch, repeats=5 if times == 1 else 2), last_report().instructions

    def against_numpy(self) -> Iterator[Row]:
        matrix = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
        for threads in (1, 2):
            if self.wanted(name := f"{GEMM} against NumPy, {threads} thread{'s' * (threads > 1)}"):
                with threadpool_limits(threads):
                    theirs = best_of(lambda: matrix @ matrix)
                ours, _ = self.seconds(GEMM, threads)
                yield name, f"{1024**3 / ours / 1e9:.1f}", f"{1024**3 / theirs / 1e9:.1f}", f"{theirs / ours:.3f}×"

    def against_interpreter(self) -> Iterator[Row]:
        names = list(filter(self.wanted, WORKLOADS))
        interpreted = self.child("interpret", names, TRITON_INTERPRET="1") if names and not self.options.alone else {}
        for name in names:
            (ours, instructions), theirs = self.seconds(name, 1), interpreted.get(name, math.nan)
            note = f" (from 1/{WORKLOADS[name].sampled} of it)" * (WORKLOADS[name].sampled > 1)
            comparison = (duration(theirs) + note, f"{theirs / ours:,.1f}×") if interpreted else ("", "")
            yield name, duration(ours), f"{instructions / ours / 1e6:.0f}", *comparison

    def scaling(self) -> Iterator[Row]:
        for name in GROWING:
            if self.wanted(f"scaling of {name}"):
                one, two, large = self.seconds(name, 1)[0], self.seconds(name, 2)[0], self.seconds(name, 1, 10)[0]
                peaks = (f"{self.peak_bytes(name, times) / 1e6:.2f} MB" for times in (1, 10))
                yield f"scaling of {name}", f"{one / two:.2f}×", f"{large / one:.1f}×", *peaks

    def peak_bytes(self, name: str, times: int) -> int:
        """The emulator allocates through Python and NumPy. On a new device this counts the translated code too."""
        self.activate(threads=2)
        launch = prepared(name, times * WORKLOADS[name].size)
        tracemalloc.start()
        launch()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    def first_launches(self) -> Iterator[Row]:
        opening, *kinds = FIRST_LAUNCHES
        for kind in kinds:
            for when, before in (("in a fresh process", []), (f"after a {opening}", [opening])):
                if self.wanted(name := f"first launch of {kind} {when}"):
                    with tempfile.TemporaryDirectory() as empty:
                        (compiling, cold), (_, warm) = (
                            self.child("first", [*before, kind], LANEWISE_CACHE=empty, TRITON_CACHE_DIR=empty)
                            for _ in range(2)
                        )
                    yield name, duration(cold), duration(compiling), f"{cold / compiling:.2f}×", duration(warm)

    def run(self) -> None:
        for title, rows, columns in (
            ("G multiply-adds/s", self.against_numpy, ("lanewise", "NumPy f32", "Ratio")),
            ("One thread", self.against_interpreter, ("lanewise", "M wave instructions/s", "Interpreter", "Speed-up")),
            ("Threads and size", self.scaling, ("Two threads", "Time at 10× the grid", "Memory", "At 10× the grid")),
            ("Empty caches", self.first_launches, ("First launch", "Triton's compile", "Ratio", "With a warm cache")),
        ):
            if measured := list(rows()):
                print_table(("Work", *columns), measured, f"{title} ({self.options.target})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--check", default="default")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--job", choices=("interpret", "first"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)  # its idle workers would spin on the cores being measured
    if options.job == "interpret":
        print(json.dumps(interpret(options.patterns)))
    elif options.job == "first":
        Benchmark(options).activate()
        print(json.dumps(launch_first(options.patterns)))
    else:
        Benchmark(options).run()


if __name__ == "__main__":
    main()
