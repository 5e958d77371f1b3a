"""Write `src/lanewise/isa/tables/names.txt` by probing llvm-mc-22: `python -m tools.make_isa_names`.

It holds the names of hardware registers, messages and buffer formats, and the other spellings of mnemonics.
Run it after `tools.make_isa_tables`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from lanewise.isa.decoder import decode
from lanewise.isa.table import TABLES, Form, mnemonics
from lanewise.targets import TARGETS, Target
from tools.isa_probe import PADDING, SUFFIX
from tools.llvm_mc import LlvmMc

Entry = tuple[str, str, str]  # kind, name, meaning

DEFAULT_FORMATS = ("BUF_DATA_FORMAT_8", "BUF_NUM_FORMAT_UNORM", "BUF_FMT_8_UNORM")  # LLVM never prints them
# Spellings that no target prints, as rewritings of those that some target does.
RESPELLINGS = (
    (r"^(v_accvgpr_\w+)_b32$", r"\1"),
    (r"^(v_s?mf\w+x\d+)_(?:\d+b_)?(\w+?)(_[bf][fp]8)?$", r"\1\2\3"),
    (r"^(v_s?mf\w+x\d+)_(\w\w8)_(\w\w8)$", r"\1\2\3"),
    (r"^(v_mfma\w+x\d+)_(?:\d+b_)?bf16$", r"\1bf16_1k"),
    (r"^(v_mfma\w+x\d+)_(?:\d+b_)?bf16$", r"\1_bf16_1k"),
    (r"_nc_", "_"),
    (r"^v_mul_lo_u32$", "v_mul_lo_i32"),
    (r"^v_add3_u32$", "v_add3_nc_u32"),
    (r"^v_xad_u32$", "v_xor_add_u32"),
    (r"^v_fma_mix_f32$", "v_fma_mix_f32_f16"),
    (r"^ds_rsub_", "ds_subrev_"),
    (r"_addtid_b32$", "_dword_addtid"),
    (r"_cmpswap_f32$", "_fcmpswap"),
    (r"_sub_clamp_u32$", "_csub_u32"),
    (r"_(and|or)_not0_", r"_\1n1_"),
    (r"_(and|or)_not1_", r"_\1n2_"),
    (r"^s_set_inst_prefetch_distance$", "s_inst_prefetch"),
    (r"_(load)_tr(\d+)_b", r"_\1_tr_b"),
    (r"_(load)_tr(\d+)_b(\d+)", r"_\1_b\3_tr_b\2"),
    (r"^(\w+_atomic)_(min|max)_(?:num_)?f32$", r"\1_f\2"),
    (r"^(\w+_atomic)_(min|max)_(?:num_)?f64$", r"\1_f\2_x2"),
    (r"_csub_u32$", "_csub"),
    (r"^v_cmp(x?)_t_", r"v_cmp\1_tru_"),
    (r"^v_(\w+)_dx9_zero_", r"v_\1_legacy_"),
)


def printed(llvm: LlvmMc, form: Form, name: str, values: Iterable[int], pattern: str) -> dict[int, str]:
    """What matches `pattern` in the text of an instruction, for each value of one of its fields."""
    words = {value: form.fields[name].write(form.fill, value) for value in values}
    texts = llvm.disassemble([word.to_bytes(form.format.size, "little") for word in words.values()])
    return {value: found[0] for value, text in zip(words, texts, strict=True) if (found := re.search(pattern, text))}


def hardware_registers(llvm: LlvmMc) -> dict[int, str]:
    return printed(llvm, mnemonics(llvm.target)["s_getreg_b32"][0], "simm16", range(64), r"HW_REG_\w+")


def named_numbers(llvm: LlvmMc, all_registers: list[str]) -> Iterator[Entry]:
    forms = mnemonics(llvm.target)
    registers = hardware_registers(llvm)
    yield from (("hwreg", name, str(value)) for value, name in registers.items())
    others = [name for name in all_registers if name not in registers.values()]
    for name, code in zip(others, llvm.assemble([f"s_getreg_b32 s0, hwreg({name})" for name in others]), strict=True):
        if isinstance(code, bytes):
            yield "hwreg_alias", name, str(code[0] & 63)
    messages = printed(
        llvm, forms["s_sendmsg"][0], "simm16", range(1024 if llvm.target.major == 9 else 256), r"MSG_[^)]+"
    )
    for name, value in {name: value for value, name in reversed(messages.items())}.items():
        yield "sendmsg", name.replace(" ", ""), str(value)
    if "tbuffer_load_format_x" in forms:
        found = printed(llvm, forms["tbuffer_load_format_x"][0], "format", range(128), r"(?<=\[)BUF_\w+(?=\])")
        yield from (("format", name, str(value)) for value, name in found.items())
        yield from (("format", name, "1") for name in DEFAULT_FORMATS if ("FMT" in name) == (llvm.target.major > 9))


def sample(form: Form) -> bytes:
    word = form.fill
    for number, slot in enumerate(form.slots):
        if slot.field.value_mask & 256 and slot.kinds[0] in "va":
            word = slot.field.write(word, 256 + 32 * number)
    return word.to_bytes(form.format.size, "little") + PADDING


def aliases(llvm: LlvmMc, spellings: list[str]) -> Iterator[Entry]:
    """LLVM says "too few operands" of a spelling that it knows; assembling it with operands shows what it means."""
    target = llvm.target
    known = mnemonics(target)
    others = [name for name in spellings if name not in known]
    accepted = [
        name
        for name, answer in zip(others, llvm.assemble(others), strict=True)
        if isinstance(answer, bytes) or "too few operands" in answer
    ]
    operands: dict[str, dict[str, None]] = defaultdict(dict)
    for text in llvm.disassemble([sample(forms[0]) for forms in known.values() if forms[0].encoding != "VOPD"]):
        operands[text.partition("_")[0]][text.partition(" ")[2]] = None
    trials = [(name, f"{name} {rest}") for name in accepted for rest in operands[name.partition("_")[0]]]
    meanings = {}
    for (name, _), code in zip(trials, llvm.assemble([line for _, line in trials]), strict=True):
        if isinstance(code, bytes) and (instruction := decode(code, 0, target, target.wave_size)):
            meanings.setdefault(name, instruction.name)
    yield from (("alias", name, meaning) for name, meaning in meanings.items())


def entries(target: Target, all_registers: list[str], spellings: list[str]) -> Iterator[Entry]:
    llvm = LlvmMc(target, target.wave_size)
    yield from named_numbers(llvm, all_registers)
    yield from aliases(llvm, spellings)


def main() -> None:
    registers = {name for t in TARGETS for name in hardware_registers(LlvmMc(t, t.wave_size)).values()}
    registers |= {name.replace("WAVE_", "") for name in registers} | {"HW_REG_HW_ID"}
    spellings = {SUFFIX.sub("", name) for target in TARGETS for name in mnemonics(target) if "_dual_" not in name}
    spellings |= {re.sub(old, new, name) for name in spellings for old, new in RESPELLINGS}
    holders: dict[Entry, list[str]] = defaultdict(list)
    for target in TARGETS:
        for entry in entries(target, sorted(registers), sorted(spellings)):
            holders[entry].append(target.name)
    sections: dict[str, list[str]] = defaultdict(list)
    for entry in sorted(holders):
        sections[" ".join(holders[entry])].append(" ".join(entry))
    lines = ["# Written by tools/make_isa_names.py from the answers of llvm-mc 22. Do not edit."]
    for heading in sorted(sections):
        lines += (f"[{heading}]", *sections[heading])
    (TABLES / "names.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
