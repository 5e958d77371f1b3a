"""Writes the documentation that comes from the catalogue: python -m tools.instruction_docs"""

from collections import defaultdict
from pathlib import Path

import lanewise as lw
from lanewise.cli.tables import Table, as_markdown
from lanewise.formats import FORMATS, U2
from lanewise.matrix.evidence import GRADES, Evidence
from lanewise.targets import TARGETS, Target

DOCS = Path(__file__).parent.parent / "docs"

_INTRODUCTION = """\
# Matrix instructions

<!-- Written by `python -m tools.instruction_docs`. Change the catalogue or that script, not this file. -->

Every instruction computes D = A × B + C for one or more independent blocks, where A is M×K and B is K×N. A sparse
instruction (`v_smfmac`, `v_swmmac`) has a 2:4 sparse A, counts K before compression, and adds to D.
`lanewise list` prints these tables, and `lanewise info NAME` adds the modifiers and the layout formulas.
[Layouts](layouts.md) describes the queries."""

_EVIDENCE = """\
## Evidence

Nothing in lanewise has run on an AMD GPU. Each instruction has one grade for its layout, that of its least certain
operand, and one for its arithmetic. `inst.exact` is false where either grade is "unknown"."""

_ALGORITHMS = """\
The products of one element of D are taken in ascending K, L at a time, and the result of each such step is the next
step's C. W is the number of bits kept below a group's largest exponent; with the cut-off, a C far below the products
is dropped. Integer sums wrap unless the named MODE bit or modifier makes them saturate."""

_COLUMNS = """\
In the tables below, "registers" are those of A, B and D in the target's default wave size, and for `f8f6f4` with 8-bit
operands: a 6-bit operand takes three quarters as many and a 4-bit one half. On gfx950 such an instruction takes half
the cycles if neither operand has 8 bits. Cycles come from AMD's Matrix Instruction Calculator, and for gfx950 from
LLVM's scheduling model; gfx1250's are left out for want of a published figure."""


def _formats() -> Table:
    rows = [
        [f"`{each}`", each.description, each.bits, f"{each.max:.10g}", f"`{each.dtype_name}`"]
        for each in FORMATS
        if each is not U2
    ]
    return Table(["name", "format", "bits", "largest value", "dtype (NumPy or ml_dtypes)"], rows)


def _sources(fact: str) -> Table:
    users: dict[tuple[Target, Evidence], dict[str, None]] = defaultdict(dict)
    for inst in lw.instructions():
        label = inst.arithmetic.algorithm if fact == "arithmetic" else f"`v_{inst.family}`"
        users[inst.target, getattr(inst, f"{fact}_evidence")][label] = None
    rows = [[target, ", ".join(labels), *evidence] for (target, evidence), labels in users.items()]
    return Table(["target", fact if fact == "arithmetic" else "layouts among", "grade", "source"], rows)


def _instructions(target: Target) -> Table:
    rows = [
        [
            f"`{inst.name}`",
            f"{inst.opcode:#x}",
            inst.blocks,
            " ".join(str(inst.registers[operand]) for operand in "ABD"),
            inst.cycles,
            inst.arithmetic,
            inst.arithmetic_evidence.grade,
            inst.layout_evidence.grade,
        ]
        for inst in lw.instructions(target)
    ]
    columns = ["instruction", "opcode", "blocks", "registers", "cycles", "arithmetic", "its grade", "layout's grade"]
    return Table(columns, rows)


def instructions_page() -> str:
    algorithms = {inst.arithmetic.algorithm: inst.arithmetic.summary for inst in lw.instructions()}
    parts: list[str | Table] = [
        _INTRODUCTION,
        "## Number formats",
        _formats(),
        "The names `fp8` and `bf8` mean the FNUZ formats on gfx942 and OCP's elsewhere; a dtype always means itself. "
        "`tf32`, `fp16`, `e4m3` and the like are accepted too.",
        _EVIDENCE,
        Table(["grade", "meaning"], list(GRADES.items())),
        _sources("arithmetic"),
        _sources("layout"),
        "## Algorithms",
        _ALGORITHMS,
        Table(["algorithm", "in short"], sorted(algorithms.items())),
        "## Targets",
        _COLUMNS,
    ]
    for target in TARGETS:
        waves = " or ".join(map(str, target.wave_sizes))
        table = _instructions(target)
        parts += [
            f"### {target}",
            f"{target.generation.upper()}: {len(table.rows)} instructions, {waves} lanes.",
            table,
        ]
    return "\n\n".join(part if isinstance(part, str) else as_markdown(part) for part in parts) + "\n"


def generated_files() -> dict[Path, str]:
    return {
        DOCS / "instructions.md": instructions_page(),
        DOCS / "layout.svg": lw.instruction("gfx942", "v_mfma_f32_16x16x16_f16").svg(),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
