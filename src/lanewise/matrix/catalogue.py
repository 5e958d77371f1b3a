"""Every matrix instruction of every generation. Adding an instruction is adding an entry here.

Opcodes are LLVM 22's. Cycles come from AMD's Matrix Instruction Calculator, and for CDNA4 from LLVM's scheduler.
"""

from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from lanewise import formats
from lanewise.formats import Format

Family = Literal["mfma", "smfmac", "wmma", "swmmac"]
Shape = tuple[int, int, int]


class Inputs(NamedTuple):
    """The formats that A and B can have, the default first, and how the mnemonic spells them."""

    label: str
    a: tuple[Format, ...]
    b: tuple[Format, ...]


class Result(NamedTuple):
    label: str
    c: Format
    d: Format


class Entry(NamedTuple):
    family: Family
    opcode: int
    result: Result
    shape: Shape  # K is that of the uncompressed A
    inputs: Inputs
    cycles: int | None = None
    blocks: int = 1
    scale_block: int = 0  # products that share a scale
    name: str = ""
    intrinsic: str = ""


def _inputs(label: str, *choices: Format) -> Inputs:
    return Inputs(label, choices, choices)


F64, F32, XF32, F16, BF16, I8 = (
    _inputs(each.name, each) for each in (formats.F64, formats.F32, formats.XF32, formats.F16, formats.BF16, formats.I8)
)
BF16_1K = _inputs("bf16_1k", formats.BF16)
IU8 = _inputs("iu8", formats.I8, formats.U8)
IU4 = _inputs("iu4", formats.I4, formats.U4)
F4 = _inputs("f4", formats.FP4)
F8F6F4 = _inputs("f8f6f4", *formats.MIXED_FORMATS)

TO_F64, TO_F32, TO_F16, TO_BF16, TO_I32 = (
    Result(each.name, each, each) for each in (formats.F64, formats.F32, formats.F16, formats.BF16, formats.I32)
)
F32_TO_BF16 = Result("bf16f32", formats.F32, formats.BF16)

# The four pairings of fp8 and bf8, in the order of their opcodes.
_WMMA_PAIRS = [Inputs(f"{a}_{b}", (a,), (b,)) for a in (formats.FP8, formats.BF8) for b in (formats.FP8, formats.BF8)]
_MFMA_PAIRS = _WMMA_PAIRS[::-1]


def _pairs(
    family: Family, opcodes: int | tuple[int, ...], result: Result, shape: Shape, cycles: int | None = None
) -> Iterator[Entry]:
    numbers = range(opcodes, opcodes + 4) if isinstance(opcodes, int) else opcodes
    for opcode, pair in zip(numbers, _MFMA_PAIRS if family in ("mfma", "smfmac") else _WMMA_PAIRS, strict=True):
        yield Entry(family, opcode, result, shape, pair, cycles)


def _multi_block(opcodes: tuple[int, int, int], result: Result, k: int, inputs: Inputs) -> Iterator[Entry]:
    for opcode, size, cycles, blocks in zip(opcodes, (32, 16, 4), (64, 32, 8), (2, 4, 16), strict=True):
        yield Entry("mfma", opcode, result, (size, size, k), inputs, cycles, blocks)


def _named(entry: Entry, joined: bool = False) -> Entry:
    """CDNA1 and CDNA2 join the shape to the inputs and leave the blocks out."""
    scale = {0: "", 32: "_scale", 16: "_scale16"}[entry.scale_block]
    between = "" if joined else f"_{entry.blocks}b_" if entry.blocks > 1 else "_"
    stem = f"{entry.family}{scale}_{entry.result.label}_{'x'.join(map(str, entry.shape))}{between}{entry.inputs.label}"
    return entry._replace(name=f"v_{stem}", intrinsic=entry.intrinsic or "llvm.amdgcn." + stem.replace("_", "."))


def _every_cdna() -> list[Entry]:
    return [
        *_multi_block((0x40, 0x41, 0x42), TO_F32, 1, F32),
        Entry("mfma", 0x44, TO_F32, (32, 32, 2), F32, 64),
        Entry("mfma", 0x45, TO_F32, (16, 16, 4), F32, 32),
        *_multi_block((0x48, 0x49, 0x4A), TO_F32, 4, F16),
    ]


def _cdna1() -> list[Entry]:
    entries = [
        *_every_cdna(),
        Entry("mfma", 0x4C, TO_F32, (32, 32, 8), F16, 64),
        Entry("mfma", 0x4D, TO_F32, (16, 16, 16), F16, 32),
        *_multi_block((0x50, 0x51, 0x52), TO_I32, 4, I8),
        Entry("mfma", 0x54, TO_I32, (32, 32, 8), I8, 64),
        Entry("mfma", 0x55, TO_I32, (16, 16, 16), I8, 32),
        *_multi_block((0x68, 0x69, 0x6B), TO_F32, 2, BF16),
        Entry("mfma", 0x6C, TO_F32, (32, 32, 4), BF16, 64),
        Entry("mfma", 0x6D, TO_F32, (16, 16, 8), BF16, 32),
    ]
    return [_named(entry, joined=True) for entry in entries]


def _cdna2() -> list[Entry]:
    entries = [
        *_multi_block((0x63, 0x64, 0x65), TO_F32, 4, BF16_1K),
        Entry("mfma", 0x66, TO_F32, (32, 32, 8), BF16_1K, 64),
        Entry("mfma", 0x67, TO_F32, (16, 16, 16), BF16_1K, 32),
        Entry("mfma", 0x6E, TO_F64, (16, 16, 4), F64, 32),
        Entry("mfma", 0x6F, TO_F64, (4, 4, 4), F64, 16, blocks=4),
    ]
    return _cdna1() + [_named(entry, joined=True) for entry in entries]


def _cdna3_and_later() -> list[Entry]:
    entries = [
        *_every_cdna(),
        Entry("mfma", 0x4C, TO_F32, (32, 32, 8), F16, 32),
        Entry("mfma", 0x4D, TO_F32, (16, 16, 16), F16, 16),
        *_multi_block((0x50, 0x51, 0x52), TO_I32, 4, I8),
        Entry("mfma", 0x56, TO_I32, (32, 32, 16), I8, 32),
        Entry("mfma", 0x57, TO_I32, (16, 16, 32), I8, 16),
        *_multi_block((0x5D, 0x5E, 0x5F), TO_F32, 4, BF16),
        Entry("mfma", 0x60, TO_F32, (32, 32, 8), BF16, 32),
        Entry("mfma", 0x61, TO_F32, (16, 16, 16), BF16, 16),
        Entry("mfma", 0x6E, TO_F64, (16, 16, 4), F64, 32),
        Entry("mfma", 0x6F, TO_F64, (4, 4, 4), F64, 16, blocks=4),
        *_pairs("mfma", 0x70, TO_F32, (16, 16, 32), 16),
        *_pairs("mfma", 0x74, TO_F32, (32, 32, 16), 32),
        Entry("smfmac", 0x62, TO_F32, (16, 16, 32), F16, 16),
        Entry("smfmac", 0x64, TO_F32, (32, 32, 16), F16, 32),
        Entry("smfmac", 0x66, TO_F32, (16, 16, 32), BF16, 16),
        Entry("smfmac", 0x68, TO_F32, (32, 32, 16), BF16, 32),
        Entry("smfmac", 0x6A, TO_I32, (16, 16, 64), I8, 16),
        Entry("smfmac", 0x6C, TO_I32, (32, 32, 32), I8, 32),
        *_pairs("smfmac", 0x78, TO_F32, (16, 16, 64), 16),
        *_pairs("smfmac", 0x7C, TO_F32, (32, 32, 32), 32),
    ]
    # CDNA3 renamed CDNA2's instructions, but LLVM kept their intrinsics.
    kept = {(entry.shape, entry.blocks, entry.inputs.a): entry.intrinsic for entry in _cdna2()}
    return [entry._replace(intrinsic=kept.get((entry.shape, entry.blocks, entry.inputs.a), "")) for entry in entries]


def _cdna3() -> list[Entry]:
    def with_fnuz(entry: Entry) -> Entry:
        label, (a,), (b,) = entry.inputs
        return entry._replace(inputs=Inputs(label, (formats.FNUZ_TWINS.get(a, a),), (formats.FNUZ_TWINS.get(b, b),)))

    entries = [
        Entry("mfma", 0x3E, TO_F32, (16, 16, 8), XF32, 16),
        Entry("mfma", 0x3F, TO_F32, (32, 32, 4), XF32, 32),
        *map(with_fnuz, _cdna3_and_later()),
    ]
    return [_named(entry) for entry in entries]


def _cdna4() -> list[Entry]:
    entries = [
        # f64 16x16x4 runs at half of CDNA3's rate.
        *(entry._replace(cycles=64) if entry.opcode == 0x6E else entry for entry in _cdna3_and_later()),
        Entry("mfma", 0x54, TO_F32, (16, 16, 32), F16, 16),
        Entry("mfma", 0x55, TO_F32, (32, 32, 16), F16, 32),
        Entry("mfma", 0x35, TO_F32, (16, 16, 32), BF16, 16),
        Entry("mfma", 0x37, TO_F32, (32, 32, 16), BF16, 32),
        Entry("mfma", 0x36, TO_I32, (16, 16, 64), I8, 16),
        Entry("mfma", 0x38, TO_I32, (32, 32, 32), I8, 32),
        Entry("smfmac", 0x5A, TO_F32, (16, 16, 64), F16, 16),
        Entry("smfmac", 0x5B, TO_F32, (32, 32, 32), F16, 32),
        Entry("smfmac", 0x39, TO_F32, (16, 16, 64), BF16, 16),
        Entry("smfmac", 0x46, TO_F32, (32, 32, 32), BF16, 32),
        Entry("smfmac", 0x3A, TO_I32, (16, 16, 128), I8, 16),
        Entry("smfmac", 0x47, TO_I32, (32, 32, 64), I8, 32),
        *_pairs("smfmac", (0x3B, 0x3C, 0x3D, 0x43), TO_F32, (16, 16, 128), 16),
        *_pairs("smfmac", (0x4B, 0x4E, 0x4F, 0x53), TO_F32, (32, 32, 64), 32),
    ]
    for scaled in (
        _named(Entry("mfma", 0x2D, TO_F32, (16, 16, 128), F8F6F4, 16, scale_block=32)),
        _named(Entry("mfma", 0x2E, TO_F32, (32, 32, 64), F8F6F4, 32, scale_block=32)),
    ):
        # LLVM reaches the plain instruction through the scaled intrinsic, with both scales a constant 0.
        entries += [scaled._replace(scale_block=0), scaled]
    return [_named(entry) for entry in entries]


def _rdna_dense(cycles_16: int, cycles_8: int, cycles_4: int) -> list[Entry]:
    return [
        Entry("wmma", 0x40, TO_F32, (16, 16, 16), F16, cycles_16),
        Entry("wmma", 0x41, TO_F32, (16, 16, 16), BF16, cycles_16),
        Entry("wmma", 0x42, TO_F16, (16, 16, 16), F16, cycles_16),
        Entry("wmma", 0x43, TO_BF16, (16, 16, 16), BF16, cycles_16),
        Entry("wmma", 0x44, TO_I32, (16, 16, 16), IU8, cycles_8),
        Entry("wmma", 0x45, TO_I32, (16, 16, 16), IU4, cycles_4),
    ]


def _rdna3() -> list[Entry]:
    return [_named(entry) for entry in _rdna_dense(32, 32, 16)]


def _rdna4() -> list[Entry]:
    entries = [
        *_rdna_dense(16, 8, 8),
        *_pairs("wmma", 0x46, TO_F32, (16, 16, 16), 8),
        Entry("wmma", 0x4A, TO_I32, (16, 16, 32), IU4, 8),
        Entry("swmmac", 0x50, TO_F32, (16, 16, 32), F16, 16),
        Entry("swmmac", 0x51, TO_F32, (16, 16, 32), BF16, 16),
        Entry("swmmac", 0x52, TO_F16, (16, 16, 32), F16, 16),
        Entry("swmmac", 0x53, TO_BF16, (16, 16, 32), BF16, 16),
        Entry("swmmac", 0x54, TO_I32, (16, 16, 32), IU8, 8),
        Entry("swmmac", 0x55, TO_I32, (16, 16, 32), IU4, 8),
        Entry("swmmac", 0x56, TO_I32, (16, 16, 64), IU4, 8),
        *_pairs("swmmac", 0x57, TO_F32, (16, 16, 32), 8),
    ]
    return [_named(entry) for entry in entries]


def _cdna5() -> list[Entry]:
    entries = [
        Entry("wmma", 0x5D, TO_F32, (16, 16, 4), F32),
        Entry("wmma", 0x60, TO_F32, (16, 16, 32), F16),
        Entry("wmma", 0x61, TO_F16, (16, 16, 32), F16),
        Entry("wmma", 0x62, TO_F32, (16, 16, 32), BF16),
        Entry("wmma", 0x63, TO_BF16, (16, 16, 32), BF16),
        Entry("wmma", 0x64, F32_TO_BF16, (16, 16, 32), BF16),
        *_pairs("wmma", 0x6A, TO_F32, (16, 16, 64)),
        *_pairs("wmma", 0x6E, TO_F16, (16, 16, 64)),
        Entry("wmma", 0x72, TO_I32, (16, 16, 64), IU8),
        *_pairs("wmma", 0x80, TO_F32, (16, 16, 128)),
        *_pairs("wmma", 0x84, TO_F16, (16, 16, 128)),
        *(Entry("wmma", 0x33, TO_F32, (16, 16, 128), F8F6F4, scale_block=size) for size in (0, 32, 16)),
        *(Entry("wmma", 0x88, TO_F32, (32, 16, 128), F4, scale_block=size) for size in (0, 32, 16)),
        Entry("swmmac", 0x65, TO_F32, (16, 16, 64), F16),
        Entry("swmmac", 0x66, TO_F32, (16, 16, 64), BF16),
        Entry("swmmac", 0x67, TO_F16, (16, 16, 64), F16),
        Entry("swmmac", 0x68, TO_BF16, (16, 16, 64), BF16),
        # Its D is its C too and has eight registers, so we read it as f32. No source settles this.
        Entry("swmmac", 0x69, F32_TO_BF16._replace(d=formats.F32), (16, 16, 64), BF16),
        *_pairs("swmmac", 0x73, TO_F32, (16, 16, 128)),
        *_pairs("swmmac", 0x77, TO_F16, (16, 16, 128)),
        Entry("swmmac", 0x7B, TO_I32, (16, 16, 128), IU8),
    ]
    return [_named(entry) for entry in entries]


_GENERATIONS = {
    "cdna1": _cdna1,
    "cdna2": _cdna2,
    "cdna3": _cdna3,
    "cdna4": _cdna4,
    "rdna3": _rdna3,
    "rdna4": _rdna4,
    "cdna5": _cdna5,
}


@cache
def entries(generation: str) -> tuple[Entry, ...]:
    """A generation's instructions, the dense ones first."""
    return tuple(sorted(_GENERATIONS[generation](), key=lambda entry: entry.family in ("smfmac", "swmmac")))
