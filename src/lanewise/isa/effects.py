"""Which registers an instruction reads and writes, and what kind of instruction it is.

A set of registers is an int. Scalar register n is bit n, and SCC follows them. From `FIRST_VECTOR` on, each vector
register has two bits, for its low and high halves. No target has both AGPRs and more than 256 VGPRs, so a0 counts as
v256.
"""

import re
from functools import cache
from typing import NamedTuple

from lanewise.isa.instruction import EXEC, M0, VCC, Instruction, Kind, Operand, Special
from lanewise.isa.syntax.registers import register_text
from lanewise.isa.table import OP_SEL_BITS, Form
from lanewise.targets import Target

SCC = 128
FIRST_VECTOR = 130
FIRST_AGPR = 256
SCALARS = (1 << FIRST_VECTOR) - 1
VECTORS = ~SCALARS
AGPRS = -1 << FIRST_VECTOR + 2 * FIRST_AGPR
EXEC_MASK = 3 << EXEC


class Trait:
    """Bits that say what an instruction is. They are plain ints because enum flags are slow to test."""

    SALU = 1 << 0
    SMEM = 1 << 1
    VALU = 1 << 2  # but not a matrix instruction
    MATRIX = 1 << 3
    VMEM = 1 << 4  # buffer, global, scratch, flat and tensor
    DS = 1 << 5
    TRANSCENDENTAL = 1 << 6
    DOT = 1 << 7
    DPP = 1 << 8
    COPIES_TO_LDS = 1 << 9
    COPIES_FROM_LDS = 1 << 10
    EXPERT = 1 << 11  # it runs in expert scheduling mode
    VECTOR = VALU | MATRIX | VMEM | DS


_UNITS = {"SO": Trait.SALU, "SM": Trait.SMEM, "VO": Trait.VALU, "DS": Trait.DS}  # by the start of the encoding's name
_TRAITS = {
    Trait.TRANSCENDENTAL: "v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_",
    Trait.DOT: "v_dot",
    Trait.COPIES_TO_LDS: r"\w+_load_(lds_|(async_)?to_lds)",
    Trait.COPIES_FROM_LDS: r"\w+_store_(lds_|(async_)?from_lds)",
}
_MATRIX = "v_(mfma|smfmac|wmma|swmmac)_(?!ld_scale)"
_READS_RESULT = (
    r"v_(dual_|pk_)?f?mac_|v_(dual_)?dot\d(c|acc)_|v_smfmac|v_swmmac|v_swap_|v_permlane\d+_swap|v_cvt_pkaccum"
    r"|s_(addk|mulk|cmpk|cmov|fmac|bitset|setreg_b)"
)
_WRITES_SOURCE = r"v_swap_|v_permlane\d+_swap"
_ONLY_READS_RESULT = "s_cmpk|s_setreg"
_IGNORES_EXEC = "v_readlane|v_writelane|tensor_"
_IMPLICIT_READS = {
    "exec": r"s_\w+_(save|wr)exec|s_cbranch_exec",
    "vcc": "v_div_fmas|s_cbranch_vcc",
    "m0": r"[sv]_movrel|v_swaprel|s_sendmsg(halt)?$|s_ttracedata$|ds_(\w+_addtid|append|consume|gws)|cluster_load",
    "scc": "s_cbranch_scc|s_cselect|s_cmov|s_addc|s_subb|s_(add|sub)_co_ci",
}
_IMPLICIT_WRITES = {
    "exec": r"s_\w+_(save|wr)exec|v_cmpx",
    "m0": "s_set_gpr_idx_(on|idx|mode)",
    "scc": r"s_(cmp|bitcmp|addk|barrier_signal_isfirst|(add|sub|addc|subb|min|max|abs|absdiff)(_co|_co_ci)?_[iu]32"
    r"|n?and|n?or|xn?or|not|wqm|quadmask|bcnt|lsh|ashr|bfe)",
}
# Operands whose register depends on M0.
_RELATIVE = {"src0": "[sv]_movrels|v_swaprel", "vdst": "v_movrels?d|v_swaprel", "sdst": "s_movrels?d"}
_PACKED_DWORDS = "v_pk_(add|mul|fma)_f32"
_SPECIALS = {Special.SCC: 1 << SCC, Special.VCCZ: 3 << VCC, Special.EXECZ: EXEC_MASK}
_SCHED_MODE = 26  # a hardware register of gfx12
# Which two bits of s_set_vgpr_msb extend each operand; the first four are also the bits of s_set_gpr_idx_on.
_OPERAND_FIELDS = {"src0": 0, "src1": 1, "src2": 2, "vdst": 3, "vaddr": 0, "vdata": 1, "vdata1": 2}


def msb_field(instruction: Instruction, role: str) -> int | None:
    """Which pair of bits of s_set_vgpr_msb extends a vector operand's number."""
    if role == "ldsaddr":
        role = "vdata" if "_store_" in instruction.name else "vdst"
    return 3 if role == "vdata" and instruction.encoding in ("MUBUF", "MTBUF") else _OPERAND_FIELDS.get(role)


class Numbering(NamedTuple):
    """The state that changes which registers an instruction names, and who guards them."""

    vgpr_msb: int = 0
    indexed: int = 0  # the operands that s_set_gpr_idx_on moves
    expert: bool = False

    def after(self, instruction: Instruction) -> "Numbering":
        if instruction.name == "s_setreg_imm32_b32" and instruction.fields["simm16"] & 0x7FF == _SCHED_MODE:
            return self._replace(expert=int(instruction.operands["src0"].value) & 3 == 2)
        if instruction.name == "s_set_vgpr_msb":
            return self._replace(vgpr_msb=instruction.fields["simm16"] & 0xFF)
        if instruction.name in ("s_set_gpr_idx_on", "s_set_gpr_idx_off", "s_set_gpr_idx_mode"):
            return self._replace(indexed=instruction.fields.get("simm16", 0) & 15)
        return self


class Effects(NamedTuple):
    """Registers that are chosen at run time, through M0, are left out."""

    instruction: Instruction
    traits: int
    reads: int  # with the implicit ones, such as EXEC
    writes: int
    sources: int  # what it reads through its operands, an accumulator included
    operands: dict[str, int]  # by role; of the X half of a dual instruction


class _Plan(NamedTuple):
    """What all instructions of one form share."""

    traits: int
    reads: int
    writes: int
    slots: tuple[tuple[str, bool, bool], ...]  # each role, whether it is read, and whether it is written
    halves: tuple[tuple[str, int], ...]  # 16-bit operands: the bit of op_sel that picks the half, or -1 for the high
    packed: bool


def _implicit(patterns: dict[str, str], name: str, wave_size: int) -> int:
    lanes = 3 if wave_size == 64 else 1
    registers = {"exec": lanes << EXEC, "vcc": lanes << VCC, "m0": 1 << M0, "scc": 1 << SCC}
    return sum(registers[register] for register, pattern in patterns.items() if re.match(pattern, name))


def _halves(form: Form, traits: int, target: Target) -> tuple[tuple[str, int], ...]:
    name = form.name
    if not traits & (Trait.VMEM | Trait.DS):
        return tuple((slot.role, 1 << OP_SEL_BITS[slot.role]) for slot in form.slots if slot.half)
    if "format" in name or target.has("sramecc"):
        return ()
    half = -1 if "d16_hi" in name else 0
    if "_store_" in name:
        return (("vdata", half),) if re.search("_b(8|16)", name) else ()
    return (("vdst", half),) if "d16" in name else ()


@cache
def _plan(form: Form, target: Target, wave_size: int) -> _Plan:
    name = form.name
    traits = Trait.MATRIX if re.match(_MATRIX, name) else _UNITS.get(form.encoding[:2], Trait.VMEM)
    traits |= sum(trait for trait, pattern in _TRAITS.items() if re.match(pattern, name))
    roles = [slot.role for slot in form.slots]
    if traits & Trait.VMEM and "_load_" in name and "vdst" not in roles:
        traits |= Trait.COPIES_TO_LDS
    if "dpp_ctrl" in form.fields or "dpp8" in form.fields:
        traits |= Trait.DPP
    reads = _implicit(_IMPLICIT_READS, name, wave_size)
    if traits & Trait.VECTOR and not re.match(_IGNORES_EXEC, name):
        reads |= (3 if wave_size == 64 else 1) << EXEC
    if traits & (Trait.COPIES_TO_LDS | Trait.COPIES_FROM_LDS) and target.major < 12:
        reads |= 1 << M0
    slots = []
    for role in roles:
        if role in _RELATIVE and re.match(_RELATIVE[role], name):
            continue
        if role in ("vdst", "sdst"):
            slots.append((role, bool(re.match(_READS_RESULT, name)), not re.match(_ONLY_READS_RESULT, name)))
        else:
            slots.append((role, True, bool(re.match(_WRITES_SOURCE, name))))
    writes = _implicit(_IMPLICIT_WRITES, name, wave_size)
    packed = bool(re.match(_PACKED_DWORDS, name))
    return _Plan(traits, reads, writes, tuple(slots), _halves(form, traits, target), packed)


class _Registers(dict[Operand, int]):
    def __missing__(self, operand: Operand) -> int:
        kind, value, dwords = operand
        if kind <= Kind.AGPR:
            found = (1 << 2 * dwords) - 1 << FIRST_VECTOR + 2 * (int(value) + FIRST_AGPR * kind)
        elif kind is Kind.SGPR:
            found = (1 << dwords) - 1 << int(value)
        elif kind is Kind.SPECIAL:
            found = _SPECIALS.get(Special(int(value)), 0)
        else:
            return 0
        self[operand] = found
        return found


_registers = _Registers()


def _narrow(operands: dict[str, int], instruction: Instruction, plan: _Plan, numbering: Numbering) -> None:
    """Apply what moves an operand, or makes it use only part of its registers."""
    fields, moved = instruction.fields, numbering.vgpr_msb or numbering.indexed
    for role, bit in plan.halves:
        if operands.get(role, 0) > SCALARS:
            low = operands[role] & -operands[role]
            operands[role] = low << (bit < 0 or fields.get("op_sel", 0) & bit != 0)
    for role, registers in operands.items():
        if registers <= SCALARS:
            continue
        if plan.packed and role != "vdst":
            low, high = (fields.get(name, 0) >> OP_SEL_BITS[role] & 1 for name in ("op_sel", "op_sel_hi"))
            if low == high:
                registers = (registers & -registers) * (12 if high else 3)
        if moved and (field := msb_field(instruction, role)) is not None:
            moves = plan.traits & (Trait.VALU | Trait.MATRIX) and numbering.indexed >> field & 1
            registers = 0 if moves else registers << 512 * (numbering.vgpr_msb >> 2 * field & 3)
        operands[role] = registers


PLAIN = Numbering()


def effects_of(instruction: Instruction, target: Target, wave_size: int, numbering: Numbering = PLAIN) -> Effects:
    """The effects of an instruction as the decoder gave it."""
    plan = _plan(instruction.form, target, wave_size)
    traits, reads, writes, slots, halves, packed = plan
    given = instruction.operands
    operands = {role: _registers[given[role]] for role, _, _ in slots}
    if halves or packed or numbering.vgpr_msb or numbering.indexed:
        _narrow(operands, instruction, plan, numbering)
    sources = 0
    for role, is_read, is_written in slots:
        if is_read:
            sources |= operands[role]
        if is_written:
            writes |= operands[role]
    if instruction.pair:
        other = effects_of(instruction.pair, target, wave_size, numbering)
        sources, writes = sources | other.sources, writes | other.writes
    return Effects(instruction, traits | Trait.EXPERT * numbering.expert, reads | sources, writes, sources, operands)


def first_run(registers: int, target: Target) -> Operand:
    """The lowest consecutive registers in a set that is not empty."""
    low = (registers & -registers).bit_length() - 1
    shifted = registers >> low
    length = (~shifted & shifted + 1).bit_length() - 1
    if low == SCC:
        return Operand(Kind.SPECIAL, Special.SCC)
    if low < SCC:
        return Operand(Kind.SGPR, low, min(length, SCC - low))
    first, last = (low - FIRST_VECTOR) // 2, (low + length - 1 - FIRST_VECTOR) // 2
    is_agpr = target.has("agprs") and first >= FIRST_AGPR
    return Operand(Kind.AGPR if is_agpr else Kind.VGPR, first - FIRST_AGPR * is_agpr, last - first + 1)


def registers_text(registers: int, target: Target) -> str:
    return register_text(first_run(registers, target), target)
