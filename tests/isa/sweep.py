"""Seeded instructions for every form of every opcode, and what llvm-mc-22 makes of them."""

import random
import re
import warnings

import lanewise as lw
from lanewise.isa.decoder import decode
from lanewise.isa.dpp import ROW_SHARE, dpp_codes
from lanewise.isa.formats import ACC, LITERAL, LITERAL64, VGPR
from lanewise.isa.operands import INLINE_FLOATS, INLINE_INTEGERS, m0_code, null_code, scalar_alignment, specials
from lanewise.isa.table import mnemonics
from lanewise.targets import TARGETS

COLUMNS = [(target, wave) for target in TARGETS for wave in target.wave_sizes]
LITERALS = (0x1234, 0xBEEF, 0x41200000, 0xDEADBEEF, 0x80000000, 0x12345, 1, 0x3F800000, 0x3C00)


def _code(slot, dwords, use_agprs, target, rng):
    kinds = slot.kinds.replace("va", "a" if use_agprs else "v")
    kind = rng.choice(kinds + kinds[0] * (len(kinds) // 2))
    if kind in "va":
        first = rng.randrange(257 - dwords)
        return VGPR | (first & ~1 if slot.even else first) | ACC * (kind == "a")
    if kind == "s":
        step = scalar_alignment(dwords)
        banks = [range(0, 103 - dwords, step)] * 3 + [range(108, 125 - dwords, step), range(106, 109 - dwords, step)]
        return rng.choice(rng.choice([bank for bank in banks if bank]))
    choices = {
        "m": [m0_code(target)],
        "e": [126, 127][: 3 - dwords],
        "n": [null_code(target)],
        "x": sorted(code for code in specials(target) if code != 254),
        "d": [254],
        "i": [rng.choice(list(INLINE_INTEGERS)), rng.choice(list(INLINE_FLOATS))],
        "l": [LITERAL],
        "L": [LITERAL64],
    }
    return rng.choice(choices[kind])


def _word(form, target, rng):
    word, values = form.fill, {}
    limits = {modifier.name: modifier.limit for modifier in form.modifiers}
    for name, place in form.fields.items():
        if name == "dpp_ctrl":
            value = rng.choice(ROW_SHARE if limits[name] else sorted(dpp_codes(target) - set(range(240))))
        elif rng.random() < 0.5:
            continue
        elif name.endswith(("_sel", "_fmt")) or name in ("cbsz", "blgp", "dst_unused"):
            value = rng.randrange(min(place.value_mask + 1, 16 if name == "op_sel" else 5))
        else:
            value = rng.getrandbits(rng.choice((3, 8, 24)))
        word = place.write(word, value)
        values[name] = place.read(word)
    use_agprs = rng.random() < 0.3
    for slot in form.slots:
        if slot.field.mask and not slot.hidden:
            code = _code(slot, slot.width(values) or 1, use_agprs, target, rng)
            word = (slot.field if code & VGPR else slot.without_acc).write(word, code)
    return word & ~form.mask | form.match


def sample_codes(target, wave, repeats, seed=0):
    """Bytes of instructions that the decoder accepts."""
    rng = random.Random(f"{target}/{wave}/{seed}")
    forms = [form for group in mnemonics(target, wave).values() for form in group]
    for form in forms * repeats:
        word = _word(form, target, rng)
        if form.encoding == "VOPD":
            name = form.format.name.translate(str.maketrans("XY", "YX"))
            other = rng.choice([other for other in forms if other.format.name == name])
            y, x = (form, other) if name.endswith("X") else (other, form)
            word = _word(x, target, rng) | _word(y, target, rng) & ~x.slots[0].field.mask
        literal = rng.choice(LITERALS) | rng.choice(LITERALS) << 32
        code = word.to_bytes(form.format.size, "little") + literal.to_bytes(8, "little")
        if instruction := decode(code, 0, target, wave):
            yield code[: instruction.size]


def try_assemble(text, target, wave):
    try:
        with warnings.catch_warnings(action="ignore"):
            return lw.assemble(text, target, wave=wave)
    except lw.Error as error:
        return str(error)


_OPERAND = re.compile(r"(?<=[ (|-])(?:[vsa]\d+(?:\.[lh])?|[vsa]\[\d+:\d+\]|vcc(?:_lo)?|off)(?![\w(])")
NUMBERS = [
    "0",
    "64",
    "65",
    "-16",
    "-17",
    "0.5",
    "-4.0",
    "0.15915494",
    "1.5",
    "0.1",
    "-0.0",
    "1e10",
    "1e-10",
    "0x3c00",
    "0x3f80",
    "0x3f800000",
    "0xffff",
    "0xfff0",
    "-100",
    "0x12345",
    "0xffffffff",
    "0x80000000",
    "0x3ff00000",
    "0x3ff0000000000000",
    "0x4024000000000000",
    "0x123456789",
    "0xffffffffffffff00",
]
REGISTERS = [
    "v7",
    "v200",
    "v7.h",
    "v8.l",
    "v[8:9]",
    "v[9:10]",
    "v[8:11]",
    "a3",
    "a[4:5]",
    "s7",
    "s[6:7]",
    "s[8:11]",
    "vcc",
    "vcc_lo",
    "m0",
    "exec",
    "off",
]
MODIFIERS = [
    "clamp",
    "mul:2",
    "glc",
    "slc",
    "sc0",
    "nt",
    "sc1",
    "dlc",
    "gds",
    "lds",
    "offen",
    "idxen",
    "offset:8",
    "offset:-8",
    "offset:70000",
    "op_sel:[1,0]",
    "neg_lo:[1,1]",
    "op_sel:[0,0,1]",
    "op_sel_hi:[0,1,0]",
    "row_shr:1",
    "row_share:3",
    "wave_shl:1",
    "dpp8:[0,1,2,3,4,5,6,7]",
    "src0_sel:WORD_1",
    "cbsz:2",
    "blgp:8",
    "abid:3",
    "th:TH_LOAD_NT",
    "th:TH_STORE_HT",
    "th:TH_ATOMIC_RETURN",
    "scope:SCOPE_DEV",
    "bound_ctrl:0",
    "byte_sel:2",
    "nv",
]


def mutated(text, rng):
    """An instruction with one thing changed, as a person might type it. The result is often illegal."""
    mnemonic, _, rest = text.partition(" ")
    if rng.random() < 0.7:
        mnemonic = re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", mnemonic)
    text = f"{mnemonic} {rest}"
    operands = list(_OPERAND.finditer(text))
    choice = rng.random()
    if choice < 0.2 or not operands:
        # LLVM wants modifiers in one order, so the new one replaces the old ones.
        return f"{text[: operands[-1].end()]} {rng.choice(MODIFIERS)}" if operands and "::" not in text else text
    found = rng.choice(operands[1:2] * 2 + operands)
    if choice < 0.55:
        new = rng.choice(NUMBERS)
    elif choice < 0.8:
        new = rng.choice(REGISTERS)
    else:
        new = rng.choice(("-{}", "|{}|", "abs({})", "neg({})", "sext({})", "{}")).format(found[0])
    return text[: found.start()] + new + text[found.end() :]
