"""gfx950 and gfx1250 against published values and formulas, and what must hold for every layout."""

import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise.matrix import BLOCK, COLUMN, ROW
from lanewise.matrix.layout import fields_of
from lanewise.matrix.notation import axis_names, formulas

EVERY = [*lw.instructions(wave=32), *lw.instructions(wave=64)]
MIXED = ("fp8", "bf8", "fp6", "bf6", "fp4")


def distinct_layouts():
    mixed = [inst for name in MIXED[2:] for inst in lw.instructions(a=name)]
    found = {inst.layout(operand): (inst, operand) for inst in EVERY + mixed for operand in inst.operands}
    return list(found.values())


@pytest.mark.parametrize(
    ("target", "name", "number_format", "element", "location"),
    [
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4", "fp8", ("A", 3, 70), (3, 5, 16, 8)),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4", "fp4", ("A", 3, 70), (35, 0, 24, 4)),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "fp8", ("scale_a", 3, 2), (35, 0, 0, 8)),
        ("gfx950", "v_mfma_f32_32x32x64_f8f6f4", "fp6", ("A", 3, 37), (35, 0, 30, 6)),
        ("gfx950", "v_mfma_scale_f32_32x32x64_f8f6f4", "fp6", ("scale_a", 3, 1), (35, 0, 0, 8)),
        ("gfx950", "v_smfmac_f32_32x32x64_bf8_fp8", None, ("A", 3, 20), (3, 2, 16, 16)),
        ("gfx950", "v_smfmac_f32_32x32x64_bf8_fp8", None, ("index", 3, 20), (3, 0, 20, 4)),
        ("gfx950", "v_smfmac_f32_32x32x64_bf8_fp8", None, ("B", 21, 3), (35, 1, 8, 8)),
        ("gfx1250", "v_wmma_f32_16x16x128_f8f6f4", "fp8", ("A", 3, 53), (19, 5, 8, 8)),
        ("gfx1250", "v_wmma_f32_16x16x128_f8f6f4", "fp6", ("B", 53, 3), (19, 3, 30, 6)),
        ("gfx1250", "v_wmma_scale_f32_16x16x128_f8f6f4", "fp8", ("scale_a", 3, 1), (3, 0, 8, 8)),
        ("gfx1250", "v_wmma_scale16_f32_16x16x128_f8f6f4", "fp6", ("scale_b", 3, 3), (3, 0, 24, 8)),
        ("gfx1250", "v_swmmac_f32_16x16x128_fp8_fp8", None, ("A", 3, 40), (19, 1, 0, 16)),
        ("gfx1250", "v_swmmac_f32_16x16x128_fp8_fp8", None, ("index", 3, 40), (3, 1, 8, 4)),
    ],
)
def test_spot_values(target, name, number_format, element, location):
    assert lw.instruction(target, name, a=number_format).locate(*element) == [location]


def published_run(inst, operand):
    """The runs as the sources tabulate them, by K and format."""
    bits = inst.format(operand).bits
    if inst.mixed or bits == 4:
        return 16 if bits == 8 else 32
    if inst.target.name == "gfx950":
        return 8 if inst.a.bits == 16 else 16
    if inst.sparse:
        return {64: {"A": 8, "B": 16, "index": 16}, 128: {"A": 16, "B": 32, "index": 32}}[inst.k][operand]
    return 2 if inst.k == 4 else 8


def published_place(inst, operand, row, column):
    """Lane and first bit."""
    bits, wide = inst.format(operand).bits, inst.wave == 64
    if operand in ("C", "D"):
        if not wide:
            return column + 16 * (row // 8 % 2), (8 * (row // 16) + row % 8) * bits
        if inst.m == 16:
            return column + 16 * (row // 4), row % 4 * 32
        return column + 32 * (row // 4 % 2), (4 * (row // 8) + row % 4) * 32
    if operand.startswith("scale"):
        return (row + inst.m * column, 0 * row) if wide else (row, 8 * column)
    x, k = (column, row) if operand == "B" else (row, column)
    group, run = inst.m if wide else 16, published_run(inst, operand)
    groups = inst.wave // group
    return x % group + group * (k // run % groups), (run * (k // (run * groups)) + k % run) * bits + x // group * 256


def test_new_instructions_follow_the_published_formulas():
    inherited = {inst.name: inst for inst in lw.instructions("gfx942")}
    pairs = itertools.product(("gfx950", "gfx1250"), MIXED, MIXED)
    mixed = [inst for target, a, b in pairs for inst in lw.instructions(target, a=a, b=b) if inst.mixed]
    assert len(mixed) == 25 * 7
    for inst in lw.instructions("gfx950") + lw.instructions("gfx1250") + mixed:
        for operand in inst.operands:
            if inst.name in inherited:
                assert inst.layout(operand) == inherited[inst.name].layout(operand)
            else:
                expected = published_place(inst, operand, *np.indices(inst.stored_shape(operand)))
                assert np.array_equal(np.array(inst.layout(operand).table)[:, 0], expected), (inst, operand)


@pytest.mark.parametrize(
    ("target", "name", "operand", "modifiers", "location"),
    [
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "scale_a", {"op_sel": [1, 0], "op_sel_hi": 1}, (0, 0, 24, 8)),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "scale_b", {"op_sel": 1, "op_sel_hi": "[0,1]"}, (0, 0, 16, 8)),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4", "B", {"cbsz": 4, "blgp": 2}, (0, 0, 0, 6)),
        ("gfx950", "v_smfmac_f32_16x16x64_f16", "index", {"abid": 3}, (0, 0, 16, 4)),
        ("gfx950", "v_smfmac_f32_16x16x64_f16", "index", {"abid": 1, "cbsz": 1}, (0, 0, 0, 4)),
        ("gfx950", "v_smfmac_f32_32x32x64_bf8_fp8", "index", {"abid": 1}, (0, 0, 0, 4)),
        ("gfx1250", "v_wmma_scale_f32_32x16x128_f4", "scale_b", {"matrix_b_scale": "MATRIX_SCALE_ROW1"}, (16, 0, 0, 8)),
        ("gfx1250", "v_wmma_f32_16x16x128_f8f6f4", "A", {"matrix_a_fmt": "MATRIX_FMT_FP4"}, (0, 0, 0, 4)),
    ],
)
def test_modifiers_move_the_first_element(target, name, operand, modifiers, location):
    assert lw.instruction(target, name).locate(operand, 0, 0, **modifiers) == [location]
    assert lw.instruction(target, name, **modifiers).locate(operand, 0, 0) == [location]


def test_every_way_of_reading_a_layout_agrees():
    for inst, operand in distinct_layouts():
        layout, names = inst.layout(operand), axis_names(inst, operand)
        lanes, bits = layout.table
        slots, coordinates = bits // layout.stride, np.indices(layout.shape)
        forward, reverse = formulas(inst, operand)
        known = dict(zip(names, coordinates, strict=True)) | {"lane": lanes, "slot": slots, "bit": bits}
        for name, formula in (forward | reverse).items():
            assert (eval(formula, known) == known[name]).all(), (inst, operand, name)
        for axis in (BLOCK, ROW, COLUMN):
            shares = [(lanes >> low & mask) << shift for low, mask, shift in layout.lane_fields(axis)]
            shares += [(slots >> low & mask) << shift for low, mask, shift in fields_of(layout.slot_bits, axis)]
            assert (sum(shares) == coordinates[axis]).all(), (inst, operand)
        held = [(lane, each) for lane in range(inst.wave) for each in inst.elements(operand, lane)]
        assert len(held) == lanes.size * len(layout.copies)
        for lane, (row, col, block, *place) in held:
            assert (lane, *place) in layout.locate(block, row, col), (inst, operand)


def test_a_six_bit_value_is_in_both_of_its_registers():
    inst = lw.instruction("gfx950", a="fp6", m=32)
    assert [each.col for each in inst.elements("A", 35, 0)] == [32, 33, 34, 35, 36, 37]
    assert [each.col for each in inst.elements("A", 35, 1)] == [37, 38, 39, 40, 41, 42]


def test_a_broadcast_lane_feeds_several_blocks_and_others_feed_none():
    inst = lw.instruction("gfx942", "v_mfma_f32_16x16x1_4b_f32", cbsz=1, abid=1)
    assert [(each.row, each.block) for each in inst.elements("A", 50)] == [(2, 2), (2, 3)]
    assert inst.elements("A", 34) == []
    assert inst.layout_evidence.grade == "inferred"
