"""`lanewise demo`: compile a GEMM, run it on the emulator, and check it."""

from time import perf_counter

import click
import numpy as np

import lanewise as lw
from lanewise import language as kl
from lanewise.cli.options import json_option, target_option
from lanewise.cli.tables import show_json
from lanewise.errors import Error
from lanewise.targets import Target

_REPORT = """\
An f16 GEMM of {size} x {size} x {size} for {target}, with {instruction}
  compiled   {code_bytes:,} bytes of code object in {compile_seconds:.2f} s
  first run  {first_seconds:.2f} s, which includes preparing the emulator
  next run   {seconds:.3f} s on {threads} threads: {rate:.1f} G multiply-adds/s, {instructions:,} wave instructions
  checked    the largest error against float64 is {error:.1e}; every output has the bits of lw.matmul
  rounding   {differing:,} of {outputs:,} outputs ({share:.0%}) differ from an ordinary f32 matmul"""


@lw.kernel
def gemm(a: kl.View, b: kl.View, c: kl.View) -> None:
    tiling = kl.Tiling(kl.instruction(a="f16", d="f32"), block=(128, 128, 64), waves=(2, 256 // kl.wave_size() // 2))
    row, column = tiling.grid(*c.shape)
    tiling.product(a, b, row, column).store_checked(c, row, column)


@click.command()
@target_option(default="gfx942")
@click.option("--size", type=click.IntRange(1, 8192), default=1024, show_default=True, help="M, N and K.")
@click.option("--threads", type=click.IntRange(1), help="By default, every core.")
@json_option
def command(target: Target, size: int, threads: int | None, as_json: bool) -> None:
    """Compile a tiled f16 GEMM, run it on the emulator, and check it."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32).astype(np.float16)
    c, gpu = np.empty((size, size), np.float32), lw.Device(target, threads)
    times = [perf_counter()]
    code = gemm.compile(a, b, c, target=target).code
    for _ in range(2):
        times.append(perf_counter())
        report = gemm(a, b, c, device=gpu)
    times.append(perf_counter())
    compile_seconds, first_seconds, seconds = map(float, np.diff(times))

    error = float(abs(c - a.astype(np.float64) @ b.astype(np.float64)).max())
    if not error <= 1e-5 * size + 1e-5 or not np.array_equal(c, lw.matmul(a, b, target=target, threads=threads)):
        raise Error(f"the GEMM's result is wrong; its largest error against float64 is {error:.1e}")
    differing = int(np.count_nonzero(c != a.astype(np.float32) @ b.astype(np.float32)))
    result = {
        "target": target.name,
        "instruction": lw.instruction(target, a="f16", d="f32").name,
        "size": size,
        "threads": gpu.threads,
        "code_bytes": len(code),
        "compile_seconds": compile_seconds,
        "first_seconds": first_seconds,
        "seconds": seconds,
        "rate": size**3 / seconds / 1e9,
        "instructions": report.instructions,
        "error": error,
        "outputs": c.size,
        "differing": differing,
        "approximate": list(report.approximate),
    }
    if as_json:
        show_json(result)
        return
    click.echo(_REPORT.format(**result, share=differing / c.size))
    if report.approximate:
        click.echo(f"  note       the hardware's own rounding is not known for {', '.join(report.approximate)}")
