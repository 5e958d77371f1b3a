"""Learn one opcode's operands and modifiers from llvm-mc.

A probe is a generator: it yields a list of words to disassemble or of lines to assemble, and is sent the answers.
`run_probes` gathers the questions of thousands of probes into a few runs of llvm-mc.
"""

import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lanewise.isa.bits import ABSENT, Field
from lanewise.isa.formats import ACC, VGPR, Format, mask_and_match
from tools.llvm_mc import LlvmMc

Result = TypeVar("Result")
Probe = Generator[list[bytes] | list[str], list[Any], Result]

NOT_COMPUTE = re.compile(r"image_|v_interp_|v_illegal")
PADDING = (0x1234).to_bytes(4, "little") * 2  # read as the literal by opcodes that always have one
TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
SUFFIX = re.compile(r"(_e32|_e64)?(_dpp|_sdwa)?$")
SAME_IN_BOTH_LENGTHS = re.compile(r"v_nop|v_pipeflush|v_clrexcp|v_cvt_pk_f16_[bf][fp]8")
SPELLINGS = {"mul": "omod", "div": "omod"} | dict.fromkeys(
    ("quad_perm", "row_shl", "row_share", "row_newbcast"), "dpp_ctrl"
)
SOURCE_MODIFIERS = {"neg": "-", "abs": "|", "sext": "sext("}
LISTS = {"op_sel", "op_sel_hi", "neg_lo", "neg_hi", "neg@list"}
WITH_DEFAULTS = {"op_sel_hi", "row_mask", "bank_mask", "dst_sel", "dst_unused", "src0_sel", "src1_sel", "format"}
WITH_DEFAULTS |= {"matrix_b_reuse", "matrix_b_fmt"}
IMMEDIATES = ("simm16", "offset@hex", "length")
SYMBOLIC = {
    "hwreg": r"s_[gs]etreg", "sendmsg": r"s_sendmsg", "waitcnt": r"s_waitcnt$", "delay": r"s_delay_alu",
    "depctr": r"s_waitcnt_depctr|s_wait_alu", "gpr_idx": r"s_set_gpr_idx", "optional": r"s_endpgm",
    "branch": r"s_c?branch|s_call|s_subvector", "version": r"s_version",
}  # fmt: skip
OFFERED_CODES = {"n": 124, "x": 235, "i": 130, "l": 255}
# These refusals concern the instruction as a whole, so they do not speak against the operand that was tried.
COMBINATION_ERRORS = re.compile(r"constant bus|unique literal|invalid op_sel operand|inline constants are not")


def run_probes(llvm: LlvmMc, probes: Iterable[Probe[Result]]) -> list[Result]:
    results: dict[int, Result] = {}
    pending: list[tuple[int, Probe[Result], Any]] = [(n, probe, None) for n, probe in enumerate(probes)]
    while pending:
        asked = []
        for number, probe, answers in pending:
            try:
                asked.append((number, probe, probe.send(answers)))
            except StopIteration as stop:
                results[number] = stop.value
        questions = dict.fromkeys(question for _, _, some in asked for question in some)
        codes = [question for question in questions if isinstance(question, bytes)]
        lines = [question for question in questions if isinstance(question, str)]
        known: dict[Any, Any] = dict(zip(codes, llvm.disassemble(codes), strict=True))
        known.update(zip(lines, llvm.assemble(lines), strict=True))
        pending = [(number, probe, [known[question] for question in some]) for number, probe, some in asked]
    return [results[number] for number in sorted(results)]


@dataclass
class Line:
    """An instruction's text, taken apart. For a half of a VOPD pair, `frame` holds the other half."""

    mnemonic: str
    operands: list[str]
    modifiers: dict[str, str]
    frame: str = "{}"
    forced: str = ""  # _e64, for the few long forms that print like their short ones

    @classmethod
    def parse(cls, text: str, format_: Format) -> "Line":
        frame = "{}"
        if " :: " in text:
            x, y = text.split(" :: ")
            text, frame = (x, "{} :: " + y) if format_.name.endswith("X") else (y, x + " :: {}")
        mnemonic, _, rest = text.partition(" ")
        if format_.name == "SOPP":
            return cls(mnemonic, [rest] if rest else [], {})
        is_ambiguous = format_.name == "VOP3" and bool(SAME_IN_BOTH_LENGTHS.fullmatch(mnemonic))
        line = cls(mnemonic, [], {}, frame, "_e64" * is_ambiguous)
        names = {key.partition("@")[0] for key in format_.fields}
        for token in TOKEN.findall(rest):
            name = token.partition(":")[0]
            name = SPELLINGS.get(name, name)
            if name in names:
                line.modifiers[name] = token
            else:
                line.operands.append(token)
        return line

    def text(self, index: int = -1, replacement: str = "") -> str:
        operands = ", ".join(replacement if n == index else operand for n, operand in enumerate(self.operands))
        modifiers = (token for name, token in self.modifiers.items() if name not in WITH_DEFAULTS)
        return self.frame.format(" ".join((self.mnemonic + self.forced, operands, *modifiers)))


def register(text: str) -> tuple[str, int, int]:
    """The file, first number and count of registers, or ("", 0, 1) for other operands."""
    found = re.fullmatch(r"([vas])(?:(\d+)(?:\.[lh])?|\[(\d+):(\d+)\])", text)
    if not found:
        return "", 0, 2 if text == "vcc" else 1
    first = int(found[2] or found[3])
    return found[1], first, int(found[4] or first) - first + 1


def registers(file: str, first: int, count: int) -> str:
    return f"{file}{first}" if count == 1 else f"{file}[{first}:{first + count - 1}]"


def operand_code(text: str) -> int | None:
    file, first, _ = register(text)
    if file:
        return first if file == "s" else VGPR + first
    return 128 + int(text) if text.isdigit() else None


@dataclass
class Found:
    """One form of an opcode, on its way to becoming a line of the table."""

    format: Format
    conditions: dict[str, int]
    word: int
    line: Line
    has_literal: bool
    operands: list[str] = field(default_factory=list)
    modifiers: list[str] = field(default_factory=list)
    fill: int = 0

    @property
    def name(self) -> str:
        return SUFFIX.sub("", self.line.mnemonic)

    def code(self, word: int) -> bytes:
        return word.to_bytes(self.format.size, "little") + PADDING

    def pattern(self) -> tuple[tuple[Field, int], ...]:
        return condition_pattern(self.format, self.conditions)


def condition_pattern(format_: Format, conditions: dict[str, int]) -> tuple[tuple[Field, int], ...]:
    places = {**format_.operands, **format_.fields}
    return format_.space.pattern + format_.pattern + tuple((places[name], value) for name, value in conditions.items())


def find_form(format_: Format, opcode: int, conditions: dict[str, int], seeds: list[int]) -> Probe[Found | None]:
    """The first seed that LLVM can disassemble and assemble again gives the form's text and its usual bits."""
    mask, match = mask_and_match((*condition_pattern(format_, conditions), (format_.space.opcode, opcode)))
    texts = yield [(seed & ~mask | match).to_bytes(format_.size, "little") + PADDING for seed in seeds]
    lines = [Line.parse(text, format_) for text in texts if text and "/*" not in text and not NOT_COMPUTE.match(text)]
    if not lines:
        return None
    codes = yield [line.text() for line in lines]
    for line, code in zip(lines, codes, strict=True):
        if isinstance(code, str) or len(code) < format_.size:
            continue
        word = int.from_bytes(code[: format_.size], "little")
        has_literal = any(operand.endswith("1234") for operand in line.operands)
        if word & mask == match and has_literal == (len(code) > format_.size):
            found = Found(format_, conditions, word, line, has_literal)
            (text,) = yield [found.code(word)]
            found.line = Line.parse(text, format_) if text else line
            return found
    return None


def describe(found: Found) -> Probe[None]:
    """Fill in the operands and modifiers, by flipping bits and by offering each kind of operand."""
    format_ = found.format
    fixed = mask_and_match(found.pattern())[0]
    flips = {place.place(16) ^ place.place(0) for place in format_.operands.values()}
    flips |= {format_.fields[key].place(2) for key in IMMEDIATES if key in format_.fields}
    checked = {1 << position for place in format_.fields.values() for position in _telling_bits(place)}
    checked |= {_acc_bit(place) for place in format_.operands.values()}
    tried = sorted(flip for flip in flips | checked if flip and not flip & fixed)
    texts = dict(zip(tried, (yield [found.code(found.word ^ flip) for flip in tried]), strict=True))
    lines = {flip: Line.parse(text, format_) for flip, text in texts.items() if text}
    lines = {flip: line for flip, line in lines.items() if line.mnemonic == found.line.mnemonic}
    candidates = [flip for flip in lines if flip in checked and lines[flip] != found.line]
    codes = yield [texts[flip] for flip in candidates]
    legal = {
        flip: lines[flip]
        for flip, code in zip(candidates, codes, strict=True)
        if code[: format_.size] == found.code(found.word ^ flip)[: format_.size]
    }
    keys = [_place_of(found, index, lines) for index in range(len(found.line.operands))]
    roles = _roles(found, keys)
    found.fill = found.word & ~format_.space.opcode.mask & ~mask_and_match(format_.space.pattern + format_.pattern)[0]
    for index, (key, role) in enumerate(zip(keys, roles, strict=True)):
        if key in IMMEDIATES:
            found.operands.append(f"#{key}:{(yield from _immediate_style(found, index, key))}")
            found.fill &= ~format_.fields[key].mask
        elif key in ("off", "null"):
            found.operands.append(key)
        else:
            traits = yield from _traits(found, index, key, legal)
            found.operands.append(":".join((role if role == key else f"{role}={key}", *traits)))
            if key in format_.operands:
                found.fill &= ~format_.operands[key].only(0x1FF).mask
    found.modifiers = [
        text for key in format_.fields if key not in keys and (text := _modifier(found, key, roles, legal))
    ]
    if found.name == "buffer_store_lds_dword":  # its `lds` comes before the cache bits
        found.modifiers.sort(key=lambda modifier: modifier not in ("offset", "lds"))
    if "offset@hex" in found.modifiers or "offset@hex/unsigned" in found.modifiers:
        found.fill &= ~format_.fields["offset@hex"].mask
    found.fill &= ~fixed
    if format_.space.encoding == "VOPD":
        found.fill = 0


def _telling_bits(place: Field) -> tuple[int, ...]:
    return (
        place.positions
        if len(place.positions) <= 3 or place.positions[0] == 11
        else place.positions[:: len(place.positions) - 1]
    )


def _acc_bit(place: Field) -> int:
    return place.place(ACC) ^ place.place(0)


def _place_of(found: Found, index: int, lines: dict[int, Line]) -> str:
    """The key of the field that a printed operand comes from."""
    text = found.line.operands[index]

    def after(flip: int) -> str:
        operands = lines[flip].operands if flip in lines else []
        return operands[index] if index < len(operands) else text

    for key, place in found.format.operands.items():
        flip = place.place(16) ^ place.place(0)
        if operand_code(after(flip)) == place.read(found.word ^ flip) & 0x1FF and after(flip) != text:
            return key
    for key in IMMEDIATES:
        if key in found.format.fields and after(found.format.fields[key].place(2)) != text:
            return key
    if text in ("off", "null"):
        return text
    if text in ("vcc", "vcc_lo"):
        return "vcc"
    if text.endswith("1234"):
        return "literal64" if len(text) > 10 else "literal"
    raise ValueError(f"no field explains {text} in {found.line.text()} ({found.format.name} {found.conditions})")


def _roles(found: Found, keys: list[str]) -> list[str]:
    name, encoding = found.name, found.format.space.encoding
    roles, sources = [], 0
    for index, key in enumerate(keys):
        role = key.partition("@")[0]
        if role == "vcc" and index < 2:
            role = "sdst"
        elif role in ("src0", "src1", "src2", "vcc", "literal", "literal64"):
            role, sources = f"src{sources}", sources + 1
        elif role in ("vdst", "vdata") and "async" in name and encoding != "DS":
            role = "ldsaddr"
        elif role == "vdata" and encoding in ("MUBUF", "MTBUF") and "_load" in name:
            role = "vdst"
        elif role == "sdst" and encoding == "SMEM" and re.search("store|atomic", name):
            role = "sdata"
        roles.append(role)
    return roles


def _immediate_style(found: Found, index: int, key: str) -> Probe[str]:
    for style, pattern in SYMBOLIC.items():
        if re.match(pattern, found.name):
            return style
    place = found.format.fields[key]
    if key == "offset@hex":
        (code,) = yield [found.line.text(index, "-4")]
        return "signed" if isinstance(code, bytes) else "unsigned"
    texts = yield [found.code(place.write(found.word, value)) for value in (1, 100)]
    small, large = (text and Line.parse(text, found.format).operands[index].startswith("0x") for text in texts)
    return "hex" if small else "mixed" if large else "decimal"


def _traits(found: Found, index: int, key: str, legal: dict[int, Line]) -> Probe[list[str]]:
    """An operand's register count, kinds, type and peculiarities, as `lanewise.isa.table` reads them."""
    text = found.line.operands[index]
    file, first, count = register(text)
    if key == "vcc":
        return [str(count), "s"]
    if key == "literal64":
        return ["2", "L", "f64"]
    if key == "literal":
        (code,) = yield [found.line.text(index, "1.5")]
        return ["1", "l", "f16" if code[-4:] == b"\0\x3e\0\0" else "b32" if "setreg" in found.name else "f32"]
    place = found.format.operands[key]
    acc = legal.get(_acc_bit(place))
    kinds = file if file in ("v", "a") else ""
    if file == "v" and acc and acc.operands[index].startswith("a"):
        kinds += "a"
    offers = dict(_offers(found, place, file, first, count))
    answers = dict(zip(offers, (yield [found.line.text(index, offer) for offer in offers.values()]), strict=True))

    def accepted(offer: str) -> bool:
        answer = answers.get(offer, "")
        if isinstance(answer, str):
            return bool(COMBINATION_ERRORS.search(answer))
        mask, match = mask_and_match(found.pattern())
        word = int.from_bytes(answer, "little")
        # LLVM accepts some operands that it then fails to encode.
        is_encoded = offer not in OFFERED_CODES or place.read(word) & 0x1FF == OFFERED_CODES[offer]
        return word & mask == match and is_encoded and (offer != "l" or len(answer) > found.format.size)

    def same(offer: str, other: str) -> bool:
        return isinstance(answers.get(offer), bytes) and answers[offer] == answers[other]

    kinds += "".join(kind for kind in "smenxdil" if accepted(kind))
    if accepted("L") and len(answers["L"]) == found.format.size + 8:
        kinds += "L"
    if found.has_literal and count == 2:
        kinds = kinds.replace("l", "L")  # it shares the 64-bit constant of v_fmaak_f64
    traits = [str(count), kinds]
    if found.format.name == "MFMA_SCALE" and key.startswith("scale"):
        return ["1", "vi", "b32"]  # the CDNA4 guide allows an inline constant, which LLVM 22 does not
    if "i" in kinds:
        if accepted("l") and isinstance(answers["splat"], bytes) and len(answers["splat"]) == found.format.size:
            traits.append("splat")
        elif same("f16", "one") or same("bf16", "one"):
            packed = "" if same("ones16", "minus") else "v2"
            traits.append(packed + ("f16" if same("f16", "one") else "bf16"))
        elif same("f64", "one"):
            traits.append("f64" if accepted("neg") or accepted("fraction") else "b64")
        elif same("ones16", "minus") or text.endswith(".l") or ("l" in kinds and not accepted("wide")):
            traits.append("b16")
        else:
            traits.append("f32" if accepted("neg") else "b32")
    elif "l" in kinds:
        traits.append("v2f16")  # only these have literals and no inline constants
    if text.endswith(".l"):
        traits.append("half")
    if "odd" in offers and not accepted("odd"):
        traits.append("even")
    if "f8f6f4" in found.name and key in ("src0", "src1"):
        traits.append("sized")
    return traits


def _offers(found: Found, place: Field, file: str, first: int, count: int) -> Iterator[tuple[str, str]]:
    if file in ("v", "a") and (count > 1 or "gws" in found.name):
        yield "odd", registers(file, first + 1, count)
    if place.invert & VGPR and not place.value_mask & VGPR:
        return
    yield "s", registers("s", 0, count)
    if place is not found.format.operands.get("saddr"):  # there, null means `off`
        yield "n", "null"
    if count <= 2:
        yield "e", "exec" if count == 2 else "exec_lo"
    if count == 1:
        yield "m", "m0"
    if not place.value_mask & 128 or place in (
        found.format.operands.get("sdst"),
        found.format.operands.get("src2@mask"),
    ):
        return
    yield from {"i": "2", "l": "0x1234", "wide": "0x12345", "one": "1.0", "minus": "-1"}.items()
    yield from {"splat": "0x3c003c00", "f16": "0x3c00", "bf16": "0x3f80", "ones16": "0xffff", "neg": "neg(1.0)"}.items()
    if not (re.match("v_mfma|v_wmma", found.name) and place is found.format.operands["src2"]):
        yield "x", "src_shared_base"  # LLVM assembles these as a matrix's addend, but does not disassemble them
    if count == 1 and "src0" in found.format.operands and found.format.size <= 8:
        yield "d", "src_lds_direct"
    if count == 2:
        yield from {"L": "0x123456789", "f64": "0x3ff0000000000000", "fraction": "1.5"}.items()


def _modifier(found: Found, key: str, roles: list[str], legal: dict[int, Line]) -> str | None:
    """The table's entry for a modifier, if the opcode has it."""
    place, name, base = found.format.fields[key], key.partition("@")[0], found.line
    flipped = {
        bit: legal[1 << position]
        for bit, position in enumerate(place.positions)
        if position != ABSENT and 1 << position in legal
    }
    if key in SOURCE_MODIFIERS:
        sources = "".join(
            str(bit)
            for bit, line in flipped.items()
            if f"src{bit}" in roles and line.operands[roles.index(f"src{bit}")].startswith(SOURCE_MODIFIERS[key])
        )
        return f"{key}/{sources}" if sources else None
    tokens = {bit: line.modifiers.get(name) for bit, line in flipped.items()}
    tokens = {bit: token for bit, token in tokens.items() if token != base.modifiers.get(name)}
    if key in LISTS:
        order = _list_order(base.modifiers.get(name), tokens, place.read(found.word))
        if order == "01--" and found.name == "v_fmac_f16":
            order = "01-3"  # LLVM prints the result's bit, but reads it only with the unprinted addend's
        return f"{key}/{order}" if order else None
    if key == "fi" and ".dpp8" in found.format.name:
        return key
    if not tokens:
        return key if name in base.modifiers and ("@" not in key or key == "offset@hex") else None
    if name == "offset" and (key == "offset@swizzle") != ("swizzle" in found.name):
        return None
    if name == "offset" and len(place.positions) - 1 not in tokens and place.signed:
        return f"{key}/unsigned"
    if key == "dpp_ctrl" and 8 not in tokens:
        return f"{key}/rows"
    if key == "index_key" and 1 not in tokens:
        return f"{key}/0"
    return key


def _list_order(base: str | None, tokens: dict[int, str | None], usual: int) -> str:
    """For each entry of a list such as op_sel:[0,1,0], the bit that it sets, or `-`."""
    order: list[str] = []
    for bit, token in tokens.items():
        entries = re.findall(r"[01]", (token or base or "").partition(":")[2])
        order = order or ["-"] * len(entries)
        changed = [index for index, entry in enumerate(entries) if int(entry) != usual >> bit & 1]
        if len(changed) == 1:
            order[changed[0]] = str(bit)
    return "".join(order)
