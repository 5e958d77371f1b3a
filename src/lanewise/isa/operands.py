"""What the operand codes mean on each target."""

from functools import cache

from lanewise.isa.formats import ACC, LITERAL, LITERAL64, VGPR
from lanewise.isa.instruction import EXEC, M0, TTMP, VCC, Kind, Operand, Special
from lanewise.targets import Target

ZERO = 128
INVERSE_TWO_PI = 0.15915494309189532
INLINE_INTEGERS = {ZERO + n: n for n in range(65)} | {192 + n: -n for n in range(1, 17)}
INLINE_FLOATS = dict(enumerate((0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, INVERSE_TWO_PI), 240))
_FIRST_CODES = {Kind.VGPR: VGPR, Kind.AGPR: VGPR | ACC, Kind.SGPR: 0, Kind.SPECIAL: 0}
GFX9_SGPRS = 102  # flat_scratch and xnack_mask follow


def m0_code(target: Target) -> int:
    return 124 if target.major == 9 else 125


def null_code(target: Target) -> int | None:
    return None if target.major == 9 else 124


@cache
def specials(target: Target) -> frozenset[Special]:
    found = {Special.SHARED_BASE, Special.SHARED_LIMIT, Special.PRIVATE_BASE, Special.PRIVATE_LIMIT, Special.SCC}
    if target.major == 9:
        found |= {Special.POPS_EXITING_WAVE_ID, Special.VCCZ, Special.EXECZ, Special.LDS_DIRECT}
    if target.has("global_scratch"):
        found |= {Special.FLAT_SCRATCH_BASE_LO, Special.FLAT_SCRATCH_BASE_HI}
    return frozenset(found)


def scalar_alignment(dwords: int) -> int:
    return min(dwords, 2) if dwords <= 2 else 4


@cache
def scalar_bank(first: int, target: Target) -> range:
    """The run of scalar registers that a tuple starting at `first` must stay in."""
    starts = [0, *([GFX9_SGPRS, GFX9_SGPRS + 2] if target.major == 9 else []), VCC, TTMP, M0, M0 + 1, EXEC, EXEC + 2]
    index = max(n for n, start in enumerate(starts) if start <= first)
    return range(starts[index], starts[index + 1])


def kind_letter(operand: Operand) -> str:
    """The letter that `Slot.kinds` has for such an operand."""
    if operand.kind is Kind.SGPR:
        return "m" if operand.value == M0 else "e" if operand.value >= EXEC else "s"
    if operand.kind is Kind.SPECIAL and operand.value == Special.LDS_DIRECT:
        return "d"
    return "vasilLnx"[operand.kind]


def operand_of(code: int, dwords: int, kinds: str, target: Target) -> Operand | None:
    """What a code means in a slot, or None if it may not stand there. A literal's value is left as 0."""
    operand = _meaning(code, dwords, kinds, target)
    return operand if operand and dwords and kind_letter(operand) in kinds else None


def _meaning(code: int, dwords: int, kinds: str, target: Target) -> Operand | None:
    if code & VGPR:
        kind = Kind.AGPR if code & ACC or "v" not in kinds else Kind.VGPR
        # With more than 256 VGPRs, a tuple may run on into the next bank.
        return Operand(kind, code & 0xFF, dwords) if (code & 0xFF) + dwords <= target.vgprs else None
    code &= 0xFF
    if code == null_code(target):
        return Operand(Kind.NULL, 0, dwords)
    if code == m0_code(target):
        return Operand(Kind.SGPR, M0, dwords) if dwords == 1 else None
    if code < ZERO:
        fits = code != M0 + 1 and code + dwords - 1 in scalar_bank(code, target)
        return Operand(Kind.SGPR, code, dwords) if fits and code % scalar_alignment(dwords or 1) == 0 else None
    if code in INLINE_INTEGERS:
        return Operand(Kind.INLINE, INLINE_INTEGERS[code], dwords)
    if code in INLINE_FLOATS:
        return Operand(Kind.INLINE, INLINE_FLOATS[code], dwords)
    if code in specials(target):
        return Operand(Kind.SPECIAL, Special(code), dwords)
    if code == LITERAL:
        return Operand(Kind.LITERAL, 0, dwords)
    return Operand(Kind.LITERAL64, 0, dwords) if code == LITERAL64 else None


def code_of(operand: Operand, target: Target) -> int:
    """The inverse of `operand_of`."""
    kind, value = operand.kind, operand.value
    if kind is Kind.INLINE:
        constants = INLINE_FLOATS if isinstance(value, float) else INLINE_INTEGERS
        return next(code for code, constant in constants.items() if constant == value)
    if kind is Kind.SGPR and value == M0:
        return m0_code(target)
    if kind in _FIRST_CODES:
        return _FIRST_CODES[kind] + int(value)
    return {Kind.NULL: null_code(target) or 0, Kind.LITERAL: LITERAL, Kind.LITERAL64: LITERAL64}[kind]
