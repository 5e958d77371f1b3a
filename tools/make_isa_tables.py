"""Write `src/lanewise/isa/tables/` by probing llvm-mc-22: `python -m tools.make_isa_tables [gfx9] [gfx11] [gfx12]`.

`lanewise.isa.table` describes what the lines mean.
"""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator

from lanewise.isa.formats import VGPR, Format, formats
from lanewise.isa.table import TABLES, column_name
from lanewise.targets import TARGETS, Target
from tools.isa_probe import SUFFIX, Found, Probe, describe, find_form, run_probes
from tools.llvm_mc import LlvmMc

Row = tuple[str, int, str, tuple[str, ...]]  # space, opcode, name, forms

OP_SEL_HI = 3 << 59 | 1 << 14
DUAL_MOV = 8
INLINE_ZERO = 128
# Bits without which LLVM does not disassemble some opcodes of a format. A VOPD half needs its partner, here a move.
EXTRA_SEEDS = {
    "VOP3P": [0, OP_SEL_HI, VGPR << 50],
    "WMMA_SCALE": [VGPR << 50, VGPR << 50 | OP_SEL_HI << 64],
    "WMMA_SCALE16": [VGPR << 50, VGPR << 50 | OP_SEL_HI << 64],
    "TENSOR": [0x7C << 56 | 0x400001],
    "SOPP": [1, 0],
    "SOPK": [0, 124 << 16],
    "SMEM": [0x10 << 32, 0],
    "VOPDX": [DUAL_MOV << 17 | INLINE_ZERO << 32 | 100 << 49],
    "VOPDY": [DUAL_MOV << 22 | INLINE_ZERO | 201 << 56],
    "VOPD3X": [DUAL_MOV << 12 | INLINE_ZERO << 32 | 200 << 88],
    "VOPD3Y": [DUAL_MOV << 18 | INLINE_ZERO | 200 << 64],
}


def seeds(format_: Format, target: Target) -> list[int]:
    """Words to try, with as many of the sources in VGPRs as the opcode allows."""
    sources = [place for place in format_.operands.values() if place.value_mask & VGPR]
    words = [
        sum(place.place(VGPR + 32 * (n % 3 + 1)) for n, place in enumerate(sources[:count]))
        for count in range(len(sources), -1, -1)
    ]
    extras = EXTRA_SEEDS.get(format_.space.name, [0])
    if format_.name == "SOP1":
        words.append(INLINE_ZERO + 1)
    if "gds" in format_.fields:
        extras = [0, format_.fields["gds"].mask]
    if "dst_sel" in format_.fields:
        extras = [0, format_.fields["dst_sel"].place(6)]
    if "dpp_ctrl" in format_.fields:
        # 64-bit operations allow only row_share, which gfx908 lacks.
        extras = [extra | format_.fields["dpp_ctrl"].place(control) for control in (0x151, 0x101) for extra in extras]
    return [word | extra for extra in extras for word in words]


def variants(format_: Format, target: Target) -> list[dict[str, int]]:
    """The settings of the fields that change a format's list of operands."""
    null = 127 if target.major == 9 else 124
    choices: list[list[dict[str, int]]] = []
    if format_.name == "SMEM" and target.major == 9:
        choices = [[{"imm": 1, "soe": 0}, {"imm": 0, "soe": 0}, {"imm": 1, "soe": 1}]]
    elif format_.name == "SMEM" and target.major == 11:
        choices = [[{"soffset": null, "offset@hex": 0}, {"soffset": null}, {"offset@hex": 0}, {}]]
    elif format_.name == "SMEM":
        choices = [[{"soffset": null}, {}]]
    elif format_.name == "TENSOR":
        choices = [[{"group2": null, "group3": null}, {}]]
    elif "saddr" in format_.operands:
        choices = [[{"saddr": null}, {}]]
    flags = ["sd", "idxen", "offen", "lds"] + (["tfe"] if not target.has("unified_registers") else [])
    if format_.name == "SCRATCH" and target.major > 9:
        flags.append("sve")
    return [
        {name: value for choice in combination for name, value in choice.items()}
        for combination in itertools.product(
            *choices, *([{flag: 0}, {flag: 1}] for flag in flags if flag in format_.fields)
        )
    ]


def find_forms(format_: Format, opcode: int, conditions: dict[str, int], words: list[int]) -> Probe[list[Found]]:
    found = yield from find_form(format_, opcode, conditions, words)
    returns = "returns" in format_.fields and "atomic" in (found.name if found else "atomic")
    if not returns:
        return [found] if found else []
    forms = []
    for value in (0, 1):
        found = yield from find_form(format_, opcode, conditions | {"returns": value}, words)
        if found and "atomic" in found.name:
            forms.append(found)
    return forms


def distinct(forms: list[Found]) -> list[Found]:
    """Of variants that print alike, the one that asks least of the word."""
    best: dict[tuple[str, str], Found] = {}
    for found in forms:
        key = found.format.name, found.line.text()
        if key not in best or len(found.conditions) < len(best[key].conditions):
            best[key] = found
        if not found.line.operands:
            found.conditions = {}
        if "gds" in found.line.modifiers:
            found.conditions = {"gds": 1}
    return list(best.values())


def unprinted(found: Found) -> Iterator[str]:
    """Operands that the syntax leaves out, but `Instruction` promises."""
    if found.name == "v_dual_cndmask_b32" and len(found.operands) == 3:
        yield "src2=vcc:1:s:hidden"
    if found.conditions.get("returns") and not any(operand.startswith("vdst") for operand in found.operands):
        role, count, kinds, *_ = found.operands[0].split(":")
        dwords = int(count) // (2 if "cmpswap" in found.name else 1)
        yield f"{'vdst=vdata' if role == 'vdata' else 'sdst'}:{dwords}:{kinds}:hidden"


def constants(found: Found) -> Iterator[str]:
    """Fields that an opcode does not let one choose, and whose value is not 0."""
    names = {modifier.partition("/")[0] for modifier in found.modifiers}
    if "dst_sel" in found.format.fields and "dst_sel" not in names:
        yield "dst_sel=6"
    if found.format.space.name == "VOP3P" and found.name.startswith("v_dot") and "op_sel_hi" not in names:
        yield "op_sel_hi=7"


def form_lines(found: Found) -> Iterator[str]:
    suffix = SUFFIX.search(found.line.mnemonic + ("" if found.operands else found.line.forced))
    head = f"{suffix[0] if suffix and suffix[0] else '-'} {found.fill:#x}"
    operands = " ".join((*found.operands, *unprinted(found)))
    modifiers = " ".join((*found.modifiers, *constants(found)))
    conditions = " ".join(f"{name}={value}" for name, value in found.conditions.items())
    for name in [found.format.name] + [f"{found.format.name}fi"] * found.format.name.endswith(".dpp8"):
        line = re.sub(" +", " ", f"{name} {head} | {operands} | {modifiers} | {conditions}").strip()
        yield line
        if "imm=0 soe=0" in line:  # the same text has a second encoding, which LLVM reads and never writes
            yield line.replace("=soffset@offset", "").replace("soe=0", "soe=1")


def find_all(llvm: LlvmMc) -> dict[tuple[str, int], list[Found]]:
    by_opcode: dict[tuple[str, int], list[Found]] = {}
    all_formats = [format_ for format_ in formats(llvm.target.major).values() if not format_.name.endswith("fi")]
    # Extension words are tried only on the opcodes that have a plain form.
    for extended in (False, True):
        cases = [
            (format_, opcode, conditions, words)
            for format_ in all_formats
            if bool(format_.pattern) == extended
            for words in [seeds(format_, llvm.target)]
            for conditions in variants(format_, llvm.target)
            for opcode in range(format_.space.opcode.value_mask + 1)
            if not extended or (format_.space.name, opcode) in by_opcode
        ]
        results = run_probes(llvm, (find_forms(*case) for case in cases))
        for (format_, opcode, _, _), forms in zip(cases, results, strict=True):
            for found in forms:
                if not belongs_to_earlier_space(found, all_formats):
                    by_opcode.setdefault((format_.space.name, opcode), []).append(found)
    return {key: distinct(forms) for key, forms in by_opcode.items()}


def belongs_to_earlier_space(found: Found, all_formats: list[Format]) -> bool:
    if found.format.space.encoding == "VOPD":
        return False
    if found.format.size == 16 and "_scale" not in found.name.replace("ld_scale", ""):
        return True
    spaces = (format_.space for format_ in all_formats)
    first = next(space for space in spaces if all(place.read(found.word) == value for place, value in space.pattern))
    return first.name != found.format.space.name


def probe_target(target: Target) -> Iterator[tuple[str, list[Row]]]:
    known: dict[tuple[str, ...], tuple[str, ...]] = {}
    for wave_size in target.wave_sizes:
        llvm = LlvmMc(target, wave_size)
        by_opcode = find_all(llvm)
        # What prints alike in both wave sizes is probed once.
        texts = {key: (key[0], *(found.line.text() for found in forms)) for key, forms in by_opcode.items()}
        fresh = [key for key in by_opcode if texts[key] not in known]
        run_probes(llvm, (describe(found) for key in fresh for found in by_opcode[key]))
        for key in fresh:
            known[texts[key]] = tuple(line for found in by_opcode[key] for line in form_lines(found))
        yield (
            column_name(target, wave_size),
            [(*key, forms[0].name, known[texts[key]]) for key, forms in by_opcode.items()],
        )


def table_text(columns: dict[str, list[Row]]) -> str:
    holders: dict[Row, list[str]] = defaultdict(list)
    for column, rows in columns.items():
        for row in rows:
            holders[row].append(column)
    numbers = {form: n for n, form in enumerate(sorted({form for row in holders for form in row[3]}))}
    sections: dict[str, list[str]] = defaultdict(list)
    for row in sorted(holders):
        space, opcode, name, forms = row
        sections[" ".join(holders[row])].append(f"{space}:{opcode} {name} {' '.join(str(numbers[f]) for f in forms)}")
    lines = ["# Written by tools/make_isa_tables.py from the answers of llvm-mc 22. Do not edit.", "[forms]"]
    lines += (f"{number} {form}" for form, number in numbers.items())
    for heading in sorted(sections, key=lambda heading: (-len(heading), heading)):
        lines += (f"[{heading}]", *sections[heading])
    return "\n".join(lines) + "\n"


def main(generations: list[str]) -> None:
    for generation in generations or ["gfx9", "gfx11", "gfx12"]:
        targets = [target for target in TARGETS if f"gfx{target.major}" == generation]
        columns = {column: rows for target in targets for column, rows in probe_target(target)}
        (TABLES / f"{generation}.txt").write_text(table_text(columns))
        print(generation, {column: len(rows) for column, rows in columns.items()})


if __name__ == "__main__":
    main(sys.argv[1:])
