"""Disassembling and assembling beside LLVM's tools: python -m benchmarks.disassembler [CODE_OBJECT...]

The kernels are unrolled by clang, with constants that differ from step to step so that few instructions repeat.
Each figure is for a new process, so nothing is remembered from an earlier call.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import click

import lanewise as lw
from benchmarks.timing import duration, output_of, print_table, process_time
from lanewise import codeobject

KERNEL = """
typedef _Float16 half4 __attribute__((ext_vector_type(4)));
typedef float float4 __attribute__((ext_vector_type(4)));
extern "C" __attribute__((global)) void unrolled(half4 *in, float4 *out, int n) {
    __attribute__((shared)) half4 tile[4096];
    int t = __builtin_amdgcn_workitem_id_x();
    float4 total[8] = {};
    #pragma unroll
    for (int i = 0; i < STEPS; i++) {
        tile[(t + i * 37) % 4096] = in[t * n + i * 64];
        float4 sum = __builtin_amdgcn_mfma_f32_16x16x16f16(tile[t + i], tile[t ^ i], total[i % 8], 0, 0, 0);
        total[i % 8] = sum * (1 + i * 0.001f);
        if (i % 16 == 0 && n == i) return;  // short basic blocks keep the compile time linear
    }
    for (int i = 0; i < 8; i++) out[t * 8 + i] = total[i];
}
"""
FIRST_CALL = """
import sys, time, lanewise as lw
function = getattr(lw, sys.argv[1])
data = open(sys.argv[2], "rb" if sys.argv[1] == "disassemble" else "r").read()
start = time.perf_counter()
function(data, sys.argv[3])
print(time.perf_counter() - start)
"""


def first_call_time(function: str, path: Path, target: str) -> float:
    return min(float(output_of(sys.executable, "-c", FIRST_CALL, function, path, target)) for _ in range(3))


def unrolled_kernels(folder: Path, sizes: Sequence[int] = (220, 730, 2200)) -> list[Path]:
    """Kernels of about 3,000, 10,000 and 30,000 instructions."""
    paths = []
    for steps in sizes:
        paths.append(folder / f"unrolled_{steps}.co")
        output_of(
            "clang-22", "-x", "hip", "--offload-arch=gfx942", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-O1",
            "--no-gpu-bundle-output", "-mllvm", "-pragma-unroll-threshold=1000000", f"-DSTEPS={steps}", "-",
            "-o", paths[-1], stdin=KERNEL,
        )  # fmt: skip
    return paths


def compare(path: Path, folder: Path) -> tuple[list[object], list[object]]:
    target = codeobject.read(path).target.name
    text = lw.disassemble(path)
    lines = text.splitlines()
    (source := folder / "listing.s").write_text(text)
    start = [path.name[:40], f"{len(lines):,}", f"{len(set(lines)):,}"]

    def row(peer: float, command: float, call: float) -> list[object]:
        figures = [duration(peer), duration(command), f"{command / peer:.2f}×", duration(call), f"{call / peer:.2f}×"]
        return [*start, *figures, duration(call / len(lines))]

    lanewise, output = (sys.executable, "-m", "lanewise"), folder / "out"
    llvm_mc = ("llvm-mc-22", "-triple=amdgcn-amd-amdhsa", f"-mcpu={target}", "-filetype=obj", "-o", output)
    disassembling = row(
        process_time("llvm-objdump-22", "-d", path),
        process_time(*lanewise, "disasm", path),
        first_call_time("disassemble", path, target),
    )
    assembling = row(
        process_time(*llvm_mc, source),
        process_time(*lanewise, "asm", "-t", target, source, "-o", output),
        first_call_time("assemble", source, target),
    )
    return disassembling, assembling


@click.command()
@click.argument("code_objects", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(code_objects: tuple[Path, ...]) -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = [compare(path, folder) for path in code_objects or unrolled_kernels(folder)]
    for index, (peer, command, function) in enumerate(
        (("llvm-objdump-22", "disasm", "disassemble"), ("llvm-mc-22", "asm", "assemble"))
    ):
        columns = ["Kernel", "Instructions", "Distinct", peer, f"lanewise {command}", "Time against LLVM"]
        columns += [f"lw.{function}, first call", "Time against LLVM", "Per instruction"]
        print_table(columns, [row[index] for row in rows], f"{function.capitalize()}")


if __name__ == "__main__":
    main()
