"""Machine code for any form of the encoding table, with chosen or random operands."""

from functools import cache

from lanewise.isa.decoder import LONGEST, decode
from lanewise.isa.formats import VGPR
from lanewise.isa.instruction import Kind
from lanewise.isa.operands import operand_of
from lanewise.isa.table import mnemonics

all_forms = cache(mnemonics)


@cache
def _choices(field, dwords, kinds, target):
    """The codes that a slot can hold, by the kind of operand."""
    found = {}
    for code in range(1024):
        if field.holds(code) and (operand := operand_of(code, dwords, kinds, target)):
            found.setdefault(operand.kind, {})[code] = operand
    return found


def choices(slot, target):
    return _choices(slot.field, slot.dwords, slot.kinds, target)


@cache
def _partners(space, target, wave):
    other = space[:-1] + "YX"[space.endswith("Y")]
    return [form for forms in all_forms(target, wave).values() for form in forms if form.format.space.name == other]


def encode(form, target, wave, random, pick, setting):
    """(bytes, instruction), or None. `pick(form, slot)` gives operand codes, and `setting(name, field)` the values of
    fields, or None for the default. A half of a VOPD pair gets a random partner."""
    forms = [form]
    if form.encoding == "VOPD":
        forms.append(random.choice(_partners(form.format.space.name, target, wave)))
    word = forms[0].fill | forms[-1].fill
    for each in forms:
        for name, field in each.fields.items():
            if (value := setting(name, field)) is not None:
                word = field.write(word, value)
        for slot in each.slots:
            word = slot.field.write(word, pick(each, slot))
    for each in forms:
        word = word & ~each.mask | each.match
    data = (word | random.getrandbits(64) << 8 * form.format.size).to_bytes(LONGEST + 4, "little")
    instruction = decode(data, 0, target, wave)
    if instruction and form.name in (instruction.name, instruction.pair and instruction.pair.name):
        return data[: instruction.size], instruction
    return None


def plain_operand(form, slot, target):
    """Data is in the first registers; s[24:27] and v[60:61] must reach memory, and s[28:31] and v[62:63] be 0."""
    available, in_memory = choices(slot, target), form.encoding != "SCRATCH"
    wanted = {
        "vaddr": VGPR + (60 if slot.dwords == 2 and in_memory and "BUF" not in form.encoding else 62),
        "ldsaddr": VGPR + 62, "saddr": 24 if in_memory else 28, "sbase": 24, "srsrc": 24, "soffset": 28, "group0": 28,
    }  # fmt: skip
    for kind in (Kind.VGPR, Kind.AGPR, Kind.SGPR, Kind.INLINE, Kind.LITERAL, Kind.LITERAL64):
        if kind in available:
            return wanted[slot.role] if wanted.get(slot.role) in available[kind] else min(available[kind])
    return min(next(iter(available.values())))


def plain(form, target, wave, random):
    """With default modifiers. DPP needs a control, which is row_shr:1."""
    defaults = {"dpp_ctrl": 0x111, "row_mask": 15, "bank_mask": 15}
    return encode(
        form,
        target,
        wave,
        random,
        lambda form, slot: plain_operand(form, slot, target),
        lambda name, _: defaults.get(name),
    )


def as_text(data):
    return "\n".join(f".long {int.from_bytes(data[at : at + 4], 'little'):#x}" for at in range(0, len(data), 4))


def buffer_descriptor(target, address, records, stride=0, word3=None):
    if target.has("wide_buffers"):
        whole = address | records << 57 | stride << 108 | (word3 or 0) << 96
    else:
        word3 = (0x27FAC if target.major == 9 else 0x31016FAC) if word3 is None else word3
        whole = address | stride << 48 | records << 64 | word3 << 96
    return [whole >> low & 0xFFFFFFFF for low in range(0, 128, 32)]
