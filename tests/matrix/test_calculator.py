"""The catalogue against the answers of AMD's Matrix Instruction Calculator."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.formats import find_format
from tests.support import reference_json

CALCULATOR = reference_json("layouts/calculator.json.gz")
ENTRIES = CALCULATOR["instructions"]
GENERATIONS = sorted({(entry["arch"], entry["wave"]) for entry in ENTRIES})


def entries_of(arch, wave):
    for entry in ENTRIES:
        if (entry["arch"], entry["wave"]) == (arch, wave):
            yield entry, lw.instruction(arch, entry["name"], wave=wave)


def located(inst, operand, shape, modifiers):
    blocks, rows, columns = map(range, shape)
    inst = inst.modified(**modifiers)
    return [[[list(map(list, inst.locate(operand, r, c, b))) for c in columns] for r in rows] for b in blocks]


def test_the_reference_is_whole():
    assert (len(ENTRIES), sum(len(entry["variants"]) for entry in ENTRIES)) == (149, 1014)


@pytest.mark.parametrize(("arch", "wave"), GENERATIONS)
def test_facts(arch, wave):
    assert {inst.name for inst in lw.instructions(arch, wave=wave)} == {e["name"] for e, _ in entries_of(arch, wave)}
    for entry, inst in entries_of(arch, wave):
        for fact in ("name", "opcode", "m", "n", "k", "blocks", "sparse", "cycles", "index_sets"):
            assert getattr(inst, fact) == entry[fact], (inst, fact)
        assert inst.registers == entry["regs"], inst
        assert inst.operations == entry["ops"], inst
        assert inst.operations_per_cycle == entry["ops_per_cu_per_cycle"], inst
        assert inst.coexecution_cycles == entry["valu_coexec_cycles"], inst
        assert [inst.a, inst.b, inst.d] == [find_format(entry["types"][operand]) for operand in "ABD"], inst
        assert ("cbsz" in inst.legal_modifiers) == entry["modifiers"]["cbsz_abid"], inst
        assert ("blgp" in inst.legal_modifiers) == bool(entry["modifiers"]["blgp"]), inst
        assert "neg_lo" in inst.legal_modifiers or not entry["modifiers"]["neg"], inst


@pytest.mark.parametrize(("arch", "wave"), GENERATIONS)
def test_every_element_of_every_variant(arch, wave):
    for entry, inst in entries_of(arch, wave):
        for variant in [{"modifiers": {}, "operands": entry["operands"]}, *entry["variants"]]:
            for operand, name in variant["operands"].items():
                expected = CALCULATOR["maps"][name]
                actual = located(inst, operand, expected["shape"], variant["modifiers"])
                assert actual == expected["loc"], (inst, operand, variant["modifiers"])
            for operand in entry["operands"].keys() - variant["operands"].keys():
                assert inst.layout(operand, **variant["modifiers"]) == inst.layout(operand), (inst, operand)


@pytest.mark.parametrize(("arch", "wave"), GENERATIONS)
def test_pack_puts_codes_where_the_calculator_says(arch, wave):
    rng = np.random.default_rng(0)
    for entry, inst in entries_of(arch, wave):
        for operand, name in entry["operands"].items():
            number_format = inst.format(operand)
            shape = (inst.blocks, *inst.stored_shape(operand))
            codes = rng.integers(0, 1 << number_format.bits, shape, number_format.code_dtype)
            strings = [0] * wave
            paired = inst.sparse and operand in ("A", "index")
            for (block, row, column), code in np.ndenumerate(codes):
                k, second = (column // 2 * 4, column % 2) if paired else (column, 0)
                for lane, register, low_bit, _ in CALCULATOR["maps"][name]["loc"][block][row][k]:
                    strings[lane] |= int(code) << (32 * register + low_bit + second * number_format.bits)
            expected = [[bits >> 32 * r & 0xFFFFFFFF for bits in strings] for r in range(entry["regs"][operand])]
            assert inst.pack(operand, codes.view(number_format.dtype)).tolist() == expected, (inst, operand)
            assert inst.unpack(operand, expected).tobytes() == codes.tobytes(), (inst, operand)
