"""The catalogue against LLVM: names, opcodes, register counts, modifiers and cycles."""

import re
import subprocess

import pytest

import lanewise as lw
from lanewise.targets import TARGETS
from tests.support import llvm_tool, run_tool

BIT_LISTS = ("op_sel", "op_sel_hi", "neg_lo", "neg_hi", "neg")
SYMBOLS = {
    "fmt": [f"MATRIX_FMT_{name}" for name in ("FP8", "BF8", "FP6", "BF6", "FP4")],
    "scale": ["MATRIX_SCALE_ROW0", "MATRIX_SCALE_ROW1"],
    "scale_fmt": [f"MATRIX_SCALE_FMT_{name}" for name in ("E8", "E5M3", "E4M3")],
}


def modifier_text(inst, name, value):
    name = "neg" if name == "blgp" and inst.a.bits == 64 else name
    if name in BIT_LISTS:
        return f"{name}:[{value & 1},{value >> 1 & 1},{value >> 2}]"
    if name == "clamp" or name.endswith("reuse"):
        return name
    return f"{name}:{SYMBOLS[name[9:]][value] if name.startswith('matrix') else value}"


def assembly(inst, modifiers):
    def registers(operand, first):
        file = "a" if operand in "CD" and inst.target.has("agprs") else "v"
        return f"{file}[{first}:{first + inst.registers[operand] - 1}]"

    order = ["D", *(operand for operand in inst.operands if operand != "D")]
    operands = ", ".join(registers(operand, 32 * position) for position, operand in enumerate(order))
    return " ".join([inst.name, operands, *(modifier_text(inst, *each) for each in modifiers.items() if each[1])])


def variants(inst):
    for a in inst.a_formats:
        for b in inst.b_formats:
            chosen = lw.instruction(inst.target, inst.name, a=a, b=b, wave=inst.wave)
            yield chosen, chosen.modifiers
    for name, (values, meaning) in inst.legal_modifiers.items():
        if name not in inst.modifiers and meaning != "ignored":
            yield inst, {name: values[-1]}


@pytest.mark.parametrize(("target", "wave"), [(t, wave) for t in TARGETS for wave in t.wave_sizes], ids=str)
def test_llvm_assembles_every_form_to_our_opcode(target, wave):
    cases = [case for inst in lw.instructions(target, wave=wave) for case in variants(inst)]
    text = "\n".join(assembly(*case) for case in cases)
    arguments = ("-triple=amdgcn", f"-mcpu={target}", f"-mattr=+wavefrontsize{wave}", "-show-encoding")
    printed = re.findall(r"(v_\w+) .*encoding: \[(.*)\]", run_tool("llvm-mc", *arguments, stdin=text.encode()).decode())
    for (inst, _), (name, encoding) in zip(cases, printed, strict=True):
        opcode = int(encoding.split(",")[-6], 16) & (0x7F if target.major == 9 else 0xFF)
        assert (name, opcode) == (inst.name, inst.opcode)


def test_gfx950_passes_are_those_of_llvms_scheduler():
    # llvm-mca does not look at the formats of an f8f6f4 instruction, and gives the time of the narrow ones.
    cases = [inst for inst in lw.instructions("gfx950") if not inst.mixed] + lw.instructions("gfx950", a="fp4")
    text = "\n".join(assembly(inst, inst.modifiers) for inst in cases)
    report = run_tool("llvm-mca", "-mtriple=amdgcn", "-mcpu=gfx950", "-iterations=1", stdin=text.encode()).decode()
    passes = map(int, re.findall(r"^ \d+ +\d+ +(\d+)\.00 +U +v_", report, re.MULTILINE))
    assert {inst: inst.passes for inst in cases} == dict(zip(cases, passes, strict=True))
    assert lw.instruction("gfx950", a="fp4", b="fp8").passes == 8


def test_llvm_knows_every_intrinsic():
    # The verifier objects to a wrong signature only if it knows the name.
    names = {inst.intrinsic for inst in lw.instructions()}
    module = "".join(
        f"declare void @{name}()\ndefine void @f{number}() {{\ncall void @{name}()\nret void\n}}\n"
        for number, name in enumerate([*names, "llvm.amdgcn.mfma.f32.16x16x16.f16"])
    )
    result = subprocess.run([llvm_tool("llvm-as"), "-disable-output"], input=module, capture_output=True, text=True)
    assert set(re.findall(r"incorrect .*\nptr @(\S+)", result.stderr)) == names
