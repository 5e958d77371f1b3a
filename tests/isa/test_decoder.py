import csv
import itertools
import random
import re

import pytest

import lanewise as lw
from lanewise.isa.decoder import decode
from lanewise.isa.instruction import EXEC, M0, VCC, Kind, Operand, Special
from lanewise.isa.table import mnemonics, table
from lanewise.targets import find_target
from tests.isa.sweep import COLUMNS
from tests.support import reference_path


def decoded(text, target, wave=None):
    target = find_target(target)
    code = lw.assemble(text, target, wave=wave)
    instruction = decode(memoryview(bytearray(code)), 0, target, wave or target.wave_size)
    assert instruction.size == len(code)
    return instruction


def nonzero(instruction):
    return {name: value for name, value in instruction.fields.items() if value}


def v(first, count=1):
    return Operand(Kind.VGPR, first, count)


def s(first, count=1):
    return Operand(Kind.SGPR, first, count)


@pytest.mark.parametrize(
    ("target", "text", "encoding", "operands", "fields"),
    [
        ("gfx942", "v_addc_co_u32 v0, vcc, -3, v2, vcc", "VOP2",
         {"vdst": v(0), "sdst": s(VCC, 2), "src0": Operand(Kind.INLINE, -3), "src1": v(2), "src2": s(VCC, 2)}, {}),
        ("gfx942", "v_fmamk_f32 v0, v1, 1.5, v2", "VOP2",
         {"vdst": v(0), "src0": v(1), "src1": Operand(Kind.LITERAL, 0x3FC00000), "src2": v(2)}, {}),
        ("gfx942", "v_fma_f32 v0, -v1, |m0|, -|0.5| div:2", "VOP3",
         {"vdst": v(0), "src0": v(1), "src1": s(M0), "src2": Operand(Kind.INLINE, 0.5)},
         {"neg": 5, "abs": 6, "omod": 3}),
        ("gfx1201", "s_mov_b32 m0, src_scc", "SOP1", {"sdst": s(M0), "src0": Operand(Kind.SPECIAL, Special.SCC)}, {}),
        ("gfx942", "v_cvt_f32_fp8_sdwa v0, s1 src0_sel:BYTE_2", "VOP1",
         {"vdst": v(0), "src0": s(1)}, {"src0_sel": 2, "dst_sel": 6}),
        ("gfx942", "buffer_atomic_cmpswap a[2:3], off, s[4:7], exec_lo offset:8 sc0", "MUBUF",
         {"vdata": Operand(Kind.AGPR, 2, 2), "vdst": Operand(Kind.AGPR, 2), "srsrc": s(4, 4), "soffset": s(EXEC)},
         {"offset": 8, "sc0": 1}),
        ("gfx942", "global_load_dword v1, v[2:3], off offset:-8", "GLOBAL",
         {"vdst": v(1), "vaddr": v(2, 2)}, {"offset": -8}),
        ("gfx1100", "v_add_f16 v1.h, v2.l, v3.h", "VOP2",
         {"vdst": v(1), "src0": v(2), "src1": v(3)}, {"op_sel": 0b1010}),
        ("gfx1100", "v_add_f16 v200.h, v2.l, v3.h", "VOP3",
         {"vdst": v(200), "src0": v(2), "src1": v(3)}, {"op_sel": 0b1010}),
        ("gfx1100", "v_cmpx_eq_u32 v1, v2", "VOPC", {"src0": v(1), "src1": v(2)}, {}),
        ("gfx1100", "s_waitcnt_vscnt null, 3", "SOPK", {}, {"simm16": 3}),
        ("gfx1250", "s_mov_b64 s[0:1], 0x123456789", "SOP1",
         {"sdst": s(0, 2), "src0": Operand(Kind.LITERAL64, 0x123456789, 2)}, {}),
        ("gfx1250", "global_load_async_to_lds_b32 v1, v2, s[4:5]", "GLOBAL",
         {"ldsaddr": v(1), "vaddr": v(2), "saddr": s(4, 2)}, {}),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[4:7], v[8:13], 0, v20, v21 "
         "op_sel:[0,1,0] cbsz:4 blgp:2",
         "VOP3P", {"vdst": v(0, 4), "src0": v(4, 4), "src1": v(8, 6), "src2": Operand(Kind.INLINE, 0, 4),
                   "scale_src0": v(20), "scale_src1": v(21)}, {"op_sel": 2, "cbsz": 4, "blgp": 2}),
    ],
)  # fmt: skip
def test_operands_are_named_by_role(target, text, encoding, operands, fields):
    instruction = decoded(text, target)
    assert (instruction.encoding, instruction.operands, nonzero(instruction)) == (encoding, operands, fields)


def test_a_pair_has_both_halves_and_one_literal():
    x = decoded("v_dual_cndmask_b32 v0, v1, v2 :: v_dual_mov_b32 v5, 0x1234", "gfx1201")
    assert (x.name, x.size, x.operands["src2"]) == ("v_dual_cndmask_b32", 12, s(VCC))
    assert x.pair.operands == {"vdst": v(5), "src0": Operand(Kind.LITERAL, 0x1234)}


@pytest.mark.parametrize("wave", [32, 64])
def test_a_lane_mask_has_the_width_of_the_wave(wave):
    mask = "s[2:3]" if wave == 64 else "s2"
    assert decoded(f"v_cmp_eq_u32 {mask}, v0, v1", "gfx1100", wave).operands["sdst"] == s(2, wave // 32)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("000035cc01050204 000033cc0831a204", "000035cc01050202 000033cc0831a204"),
        ("000035cc01050204 000033cc0831a204", "000035cc01050200 000033cc0831a204"),
        ("010071d0 0000007c 00047c7c", "000031d0 00000000 00047c7c"),
        ("004088cc0831a21c", "000088cc0831a204"),
        ("02002cd702350000", "02002cd702350002"),
    ],
)
def test_unused_bits_are_ignored_and_written_as_llvm_22_writes_them(usual, other):
    text = lw.disassemble(bytes.fromhex(other), "gfx1250")
    assert "\n" not in text
    assert lw.assemble(text, "gfx1250") == bytes.fromhex(usual)


def test_a_scale_prefix_alone_does_not_hide_the_pair():
    pair = bytes.fromhex("0000acd318330200 0008add304195204")
    names = [decode(code, 0, find_target("gfx950"), 64).name for code in (pair[:8], pair, pair[:8])]
    assert names == ["v_mfma_ld_scale_b32", "v_mfma_scale_f32_16x16x128_f8f6f4", "v_mfma_ld_scale_b32"]


@pytest.mark.parametrize(("target", "wave"), COLUMNS, ids=str)
def test_any_bytes_decode_or_give_none_and_can_be_printed(target, wave):
    rng, found = random.Random(0), 0
    for _ in range(4000):
        code = bytes(byte & rng.choice((0xFF, 0xFF, 0x7C)) for byte in rng.randbytes(20))
        if instruction := decode(code, 0, target, wave):
            found += 1
            assert decode(code[: instruction.size - 1], 0, target, wave) is None
            assert lw.disassemble(code[: instruction.size], target, wave=wave).startswith(instruction.name)
    assert found > 1000
    assert [decode(b"\0" * 8, offset, target, wave) for offset in (-4, 6, 8, 100)] == [None] * 4


@pytest.mark.parametrize(("target", "wave"), COLUMNS, ids=str)
def test_forms_overlap_only_where_one_is_a_special_case_of_the_other(target, wave):
    opcodes = table(target, wave)
    for space, opcode in itertools.chain(*opcodes.names.values()):
        for first, second in itertools.combinations(opcodes.by_opcode(space, opcode), 2):
            shared = first.mask & second.mask
            if not (first.match ^ second.match) & shared and first.mask != second.mask:
                # gfx11's scalar loads have a form for the intersection too.
                assert shared in (first.mask, second.mask) or space == "SMEM", (first, second)
            else:
                assert (first.match ^ second.match) & shared, (first, second)


@pytest.mark.parametrize(("target", "wave"), COLUMNS, ids=str)
def test_matrix_instructions_are_those_of_the_catalogue(target, wave):
    known = mnemonics(target, wave)
    for instruction in lw.instructions(target, wave=wave):
        form = known[instruction.name][0]
        assert form.opcode == instruction.opcode


def test_every_mnemonic_of_real_kernels_is_known():
    with reference_path("real-kernels/opcodes.tsv").open() as file:
        used = {(row["target"], row["mnemonic"]) for row in csv.DictReader(file, delimiter="\t")}
    known = {target: table(find_target(target), find_target(target).wave_size).names for target, _ in used}
    assert {pair for pair in used if re.sub(r"(_dpp|_sdwa| ?\(lds\))$", "", pair[1]) not in known[pair[0]]} == set()
