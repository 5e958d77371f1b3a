"""Every arithmetic algorithm and input format on one thread, against NumPy's f32 matmul and against MMA-Sim.

python -m benchmarks.matmul [--size 512] [PATTERN ...]      a pattern such as 'gfx942 f16' picks rows
"""

import os

for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # either can halve NumPy's rate
    os.environ.pop(variable, None)

# ruff: noqa: E402
import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from mmasim.amd.sim import MFMA
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import lanewise as lw
import lanewise.triton
from benchmarks.timing import best_of, print_table
from lanewise.formats import F32, FP4, XF32, Format

Array = NDArray[Any]

# A format alone means the default instruction; the suffix chooses another kind.
ROWS = {
    "gfx908": "f32 f16 bf16 i8",
    "gfx90a": "f64 f32 f16 bf16 i8",
    "gfx942": "f64 f32 xf32 f16 bf16 fp8 bf8 i8 f16:sparse fp8:sparse i8:sparse",
    "gfx950": "f16 bf16 fp8 bf8 fp6 bf6 fp4 fp8:scaled bf8:scaled fp6:scaled fp4:scaled i8 bf16:sparse",
    "gfx1100": "f16 bf16 f16:narrow bf16:narrow i8 i8:clamp i4",
    "gfx1201": "f16 bf16 f16:narrow bf16:narrow fp8 bf8 i8 i4 f16:sparse",
    "gfx1250": "f32 f16 bf16 f16:narrow bf16:narrow fp8 bf8 fp6 bf6 fp4 fp8:scaled fp4:scaled i8 f16:sparse",
}
TILE, DEPTH, ROUNDS = 128, 64, 5
UNUSUAL = {"zeros": "half zeros", "infinity": "one infinity (or NaN)", "wide": "a wide range"}
_TRITON_SCALED = {"fp8": "e4m3", "bf8": "e5m2", "fp4": "e2m1"}


@triton.jit
def gemm(a, b, d, size, TILE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    left = a + rows[:, None] * size + tl.arange(0, DEPTH)
    right = b + tl.arange(0, DEPTH)[:, None] * size + columns
    total = tl.zeros((TILE, TILE), d.dtype.element_ty)
    for _ in range(0, size, DEPTH):
        total = tl.dot(tl.load(left), tl.load(right), total, input_precision=PRECISION, out_dtype=d.dtype.element_ty)
        left, right = left + DEPTH, right + DEPTH * size
    tl.store(d + rows[:, None] * size + columns, total)


@triton.jit
def scaled_gemm(a, b, scale_a, scale_b, d, size, TILE: tl.constexpr, FORMAT: tl.constexpr):
    """B is stored as N by K, like its scales."""
    PACKED: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, size, 128):
        along, blocks = first // PACKED + tl.arange(0, 128 // PACKED), first // 32 + tl.arange(0, 4)
        left = tl.load(a + rows[:, None] * (size // PACKED) + along)
        right = tl.load(b + columns * (size // PACKED) + along[:, None])
        left_scales = tl.load(scale_a + rows[:, None] * (size // 32) + blocks)
        right_scales = tl.load(scale_b + columns[:, None] * (size // 32) + blocks)
        total = tl.dot_scaled(left, left_scales, FORMAT, right, right_scales, FORMAT, total)
    tl.store(d + rows[:, None] * size + columns, total)


def choose(target: str, format: str, kind: str) -> lw.MatrixInstruction:
    options = {"": {}, "narrow": {"d": format}, "clamp": {"clamp": 1}}.get(kind, {kind: True})
    return lw.instruction(target, a=format, **options)


def values(random: np.random.Generator, format: Format, size: int) -> Array:
    if format.is_integer:
        return random.integers(format.min, format.max, (size, size), endpoint=True).astype(format.dtype)
    return np.clip(random.normal(size=(size, size)), format.min, format.max).astype(format.dtype)


def tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name))


def triton_launch(inst: lw.MatrixInstruction, a: Array, b: Array, scales: dict[str, Array]) -> Callable[[], Any] | None:
    """None where Triton lacks the format."""
    if inst.sparse or inst.settings or inst.d.bits == 16:
        return None
    if inst.a.name not in _TRITON_SCALED if scales else inst.a.bits < 8:
        return None
    size, d = len(a), tensor(np.zeros(a.shape, inst.d.dtype))
    lanewise.triton.activate(inst.target, threads=1)
    if scales:
        codes = [each.view(np.uint8) for each in (a, b.T)]
        codes = [each[:, ::2] | each[:, 1::2] << 4 for each in codes] if inst.a is FP4 else codes
        arguments = (*map(tensor, [*codes, *scales.values()]), d, size, TILE, _TRITON_SCALED[inst.a.name])
        return partial(scaled_gemm[size // TILE, size // TILE], *arguments)
    depth = max(inst.k, min(DEPTH, 128 // a.itemsize))
    arguments = (tensor(a), tensor(b), d, size, TILE, depth, "tf32" if inst.a is XF32 else "ieee")
    return partial(gemm[size // TILE, size // TILE], *arguments)


def mmasim_rate(inst: lw.MatrixInstruction, a: Array, b: Array) -> float | None:
    """Its best over several sizes of call. It takes any M and N, but one instruction's K."""
    if inst.target.generation not in ("cdna1", "cdna2", "cdna3") or inst.sparse or inst.a.is_integer:
        return None
    model, rates = MFMA(inst.target.generation.upper(), inst.name.removeprefix("v_mfma_")), []
    for side in (16, 64, 128, 256):
        operands = a[:side, : inst.k], b[: inst.k, :side], np.zeros((side, side), inst.d.dtype)[: len(a), : len(a)]
        rates.append(operands[2].size * inst.k / best_of(partial(model, *map(tensor, operands)), 2))
    return max(rates)


def measure(inst: lw.MatrixInstruction, size: int) -> list[str]:
    random = np.random.default_rng(0)
    a, b = values(random, inst.a, size), values(random, inst.b, size)
    if inst.sparse:
        a.reshape(-1, 4)[random.permuted(np.tile([True, True, False, False], (a.size // 4, 1)), axis=1)] = 0
    names = ("scale_a", "scale_b") if inst.scaled else ()
    scales = {name: random.integers(124, 131, (size, size // inst.scale_block), np.uint8) for name in names}

    product = partial(lw.matmul, instruction=inst, threads=1, **scales)
    actions = {
        "numpy": partial(np.matmul, values(random, F32, size), values(random, F32, size)),
        "usual": partial(product, a, b),
        "zeros": partial(product, *(np.where(random.random(x.shape) < 0.5, np.zeros_like(x), x) for x in (a, b))),
    }
    if inst.b.non_finite != "none":
        spoilt = b.copy()
        spoilt[0, 0] = np.inf if inst.b.non_finite == "ieee" else np.nan
        actions["infinity"] = partial(product, a, spoilt)
    if scales:
        wide = {name: random.integers(64, 130, codes.shape, np.uint8) for name, codes in scales.items()}
        actions["wide"] = partial(product, a, b, **wide)
    elif inst.a.exponent_bits == 8:  # as the tails of a peaked softmax
        tails = np.exp(-30 * abs(a.astype(np.float64))) * (a != 0)
        actions["wide"] = partial(product, tails.astype(a.dtype), b)
    chosen = ""
    if launch := triton_launch(inst, a, b, scales):
        actions["triton"] = launch
        chosen = ", ".join(sorted(set(re.findall(r"v_(?:mfma|wmma)_\w+", launch().asm["amdgcn"])))) or "none"
    # Taking turns shares any disturbance out evenly.
    rounds = [{name: best_of(action, 1) for name, action in actions.items()} for _ in range(ROUNDS)]
    seconds = {name: min(times[name] for times in rounds) for name in actions}
    rate, peer = size**3 / seconds["usual"], mmasim_rate(inst, a, b)
    return [
        f"{rate / 1e9:.1f}",
        *(f"{seconds['numpy'] / seconds[name]:.3f}×" if name in seconds else "" for name in ("usual", "triton")),
        f"{rate / peer:.0f}×" if peer else "",
        *(f"{seconds[name] / seconds['usual']:.2f}" if name in seconds else "" for name in UNUSUAL),
        chosen,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help=f"M, N and K: a multiple of {TILE}")
    parser.add_argument("patterns", nargs="*", default=[""])
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    with threadpool_limits(1):
        for target, entries in ROWS.items():
            for entry in entries.split():
                if any(re.search(pattern, f"{target} {entry}") for pattern in options.patterns):
                    inst = choose(target, *entry.partition(":")[::2])
                    label = entry.replace(":narrow", f" to {inst.d}").replace(":", ", ")
                    rows.append([target, label, inst.arithmetic.algorithm, *measure(inst, options.size)])
    columns = ["target", "inputs", "algorithm", "G multiply-adds/s", "lw.matmul / NumPy", "Triton kernel / NumPy"]
    columns += ["lw.matmul / MMA-Sim", *(f"time with {each}" for each in UNUSUAL.values()), "Triton's instruction"]
    print_table(columns, rows, f"Matrix products of size {options.size}, one thread")


if __name__ == "__main__":
    main()
