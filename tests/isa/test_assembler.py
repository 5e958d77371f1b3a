import pickle
import random

import numpy as np
import pytest

import lanewise as lw
from lanewise import codeobject
from tests.isa.sources import KERNEL, LOOP, llvm_bytes

SMFMAC = "v_smfmac_f32_32x32x64_bf8_fp8"


def error_of(text, target="gfx942", **options):
    with pytest.raises(lw.Error) as caught:
        lw.assemble(text, target, **options)
    return caught.value


@pytest.mark.parametrize(
    ("operands", "code"),
    [
        ("v[0:15], v[16:19], v[20:27], v28", "00 00 ce d3 10 29 72 04"),
        ("a[0:15], v[16:19], v[20:27], v28", "00 80 ce d3 10 29 72 04"),
        ("v[0:15], a[16:19], a[20:27], v28", "00 00 ce d3 10 29 72 1c"),
        ("v[0:15], v[16:19], v[20:27], v28 cbsz:3 abid:1", "00 0b ce d3 10 29 72 04"),
        ("v[0:15], v[0:3], v[8:15], v1", "00 00 ce d3 00 11 06 04"),
    ],
)
def test_smfmac_in_both_directions(operands, code):
    assert lw.assemble(f"{SMFMAC} {operands}", "gfx950") == bytes.fromhex(code)
    assert lw.assemble(f"v_smfmac_f32_32x32x64bf8fp8 {operands}", "gfx950") == bytes.fromhex(code)
    assert lw.disassemble(bytes.fromhex(code), "gfx950") == f"{SMFMAC} {operands}"


@pytest.mark.parametrize(
    ("target", "text", "culprit", "reason"),
    [
        ("gfx950", f"{SMFMAC} v[0:15], v[16:19], v[20:27], a28", "a28", "is one VGPR (v0), not a28"),
        ("gfx950", f"{SMFMAC} v[0:15], v[16:19], v[20:27], s28", "s28", "is one VGPR (v0), not s28"),
        ("gfx950", f"{SMFMAC} v[0:15], v[16:19], v[20:27], 33", "33", "is one VGPR"),
        ("gfx950", f"{SMFMAC} v[0:15], 1.0, v[20:27], v28", "1.0", "is 4 VGPRs (v[0:3]) or 4 AGPRs (a[0:3])"),
        ("gfx950", f"{SMFMAC} v[0:15], v[17:20], v[20:27], v28", "v[17", "must start at an even register"),
        ("gfx950", f"{SMFMAC} v[0:15], v[16:19], v[20:23], v28", "v[20", "is 8 VGPRs"),
        ("gfx950", f"{SMFMAC} v[0:15], v[16:19], v[20:27], v28 blgp:1", "blgp", "its modifiers are cbsz and abid"),
        ("gfx950", f"{SMFMAC} v[0:15], v[16:19], v[20:27], v28 cbsz:8", "cbsz", "must be from 0 to 7"),
        ("gfx950", f"{SMFMAC} v[0:15], v[16:19], v[20:27], v28 abid:16", "abid", "must be from 0 to 15"),
        ("gfx942", f"{SMFMAC} v[0:15], v[16:19], v[20:27], v28", "v_sm", "which exists on gfx950"),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[4:11], v[12:19], 0 cbsz:4", "v[4", "is 4 VGPRs"),
        ("gfx942", "v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], v[4:7]", "v[4", "all in VGPRs or all in AGPRs"),
        ("gfx942", "v_mfma_f32_32x32x8_f16 v[0:15], v[0:1], v[2:3], v[8:23]", "v[8", "not overlap"),
        ("gfx942", "v_add_f33 v0, v1, v2", "v_add", "did you mean v_add_f32"),
        ("gfx942", "global_load_b32 v0, v[0:1], off", "global", "here it is called global_load_dword"),
        ("gfx942", "image_load v0, v0, s[0:7]", "image", "graphics"),
        ("gfx942", "v_fma_f32_e32 v0, v1, v2, v3", "v_fma", "no _e32 form"),
        ("gfx942", "v_fma_f32 v0, v1, v2, v3, v4", "v4", "takes vdst, src0, src1, src2"),
        ("gfx942", "v_fma_f32 v0, v1, 1.5, v3", "1.5", "an inline constant"),
        ("gfx942", "v_fma_f32 v0, s1, s2, v3", "s2", "only one scalar register or literal"),
        ("gfx942", "v_add_f16 v0, 1e9, v1", "1e9", "outside the range of f16"),
        ("gfx942", "v_mov_b32 v256, 0", "v256", "v0 to v255"),
        ("gfx942", "s_load_dwordx4 s[2:5], s[0:1], 0", "s[2", "multiple of 4"),
        ("gfx942", "s_add_u32 s0, 100, 200", "200", "only one literal"),
        ("gfx942", "s_waitcnt lgkmcnt(16)", "16", "from 0 to 15"),
        ("gfx942", "ds_read_b32 v0, v1 offset:65536", "offset", "from 0 to 65535"),
        ("gfx942", "ds_read_b32 v0, v1 ofset:4", "ofset", "offset"),
        ("gfx942", "global_load_dword v0, v[0:1], off glc", "glc", "offset, sc0, nt and sc1"),
        ("gfx942", "global_load_dword v0, v1, off", "v1", "is 2 VGPRs"),
        ("gfx942", "v_mov_b32 v0, v1 row_share:1", "row_share", "row_newbcast"),
        ("gfx942", "v_mov_b32 v0, v1 row_shr:16", "16", "from 1 to 15"),
        ("gfx942", "v_mov_b32 v0, vv1", "vv1", "vv1 is not defined"),
        ("gfx942", "s_branch nowhere", "nowhere", "nowhere is not defined"),
        ("gfx942", "s_mov_b32 s0, 1 / 0", "/", "division by zero"),
        ("gfx942", ".macro twice", ".macro", "no .endm"),
        ("gfx942", ".rept 4", ".rept", "no .endr"),
        ("gfx942", ".p2algin 8", ".p2", "did you mean .p2align"),
        ("gfx942", ".fill 1 << 27, 8, 0", ".fill", "limit"),
        ("gfx942", '.amdgcn_target "amdgcn-amd-amdhsa--gfx950"', "gfx950", "for gfx950, not for gfx942"),
        ("gfx942", "s_nop 0 /* for ever", "/*", "never ends"),
        ("gfx1100", "v_mov_b32 v0, a0", "a0", "no AGPRs"),
        ("gfx1100", "v_cmp_eq_u32 vcc, v0, v1", "vcc", "wave64"),
        ("gfx1100", "v_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v2, v4", "v2", "even register"),
        ("gfx1100", "v_dual_add_f32 v0, v1, v2 :: v_dual_mov_b32 v3, v5", "v5", "different banks"),
        ("gfx1201", "global_load_b32 v0, v[0:1], off th:TH_STORE_NT", "th:", "TH_LOAD_"),
    ],
)
def test_an_error_points_at_the_cause_and_says_what_is_legal(target, text, culprit, reason):
    error = error_of(f"s_nop 0\n\n{text}\n", target, file="edited.s")
    column = text.index(culprit) + 1
    message, quoted, caret = str(error).splitlines()
    assert message.startswith(f"edited.s:3:{column}: ")
    assert reason in message
    assert (quoted.strip(), caret.index("^") - quoted.index(text)) == (text, column - 1)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace(", ", ","),
        lambda text: text.replace(":\n", ": "),
        lambda text: text.replace("\n", ' ; a "comment\n\n'),
        lambda text: text.replace("\n", " // s_nop 0 /*\n# more\n"),
        lambda text: text.replace(", ", ", /* ; */ ").replace("\n", "\n/*\ns_nop 0\n*/"),
        str.upper,
    ],
)
def test_spelling_and_layout_do_not_change_the_bytes(retyped, tmp_path):
    assert lw.assemble(retyped(LOOP), "gfx942") == llvm_bytes(LOOP, "gfx942", tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "s_mov_b32 s0, 1 + 2 * 3 << 2 | 1\ns_mov_b32 s0, -7 / 2 + -7 % 2\ns_mov_b32 s0, (3 > 2) & ~0b101 ^ 017",
        "n = 4\nv_mov_b32 v[n + 1], n\n.set n, n * 100\nv_mov_b32 v[n - 399], n\nds_read_b32 v0, v1 offset:n",
        "s_mov_b32 s0, max(3, alignto(5, 4))",
        "1: s_nop 0\ns_branch 1b\ns_branch 1f\n1: s_branch .\ns_branch 1b",
        "a: s_getpc_b64 s[0:1]\nb: s_add_u32 s0, s0, (a-b)&4294967295\ns_addc_u32 s1, s1, (a-b)>>32",
        's_nop 1\n.p2align 4\n.long 1, -1\n.byte 1, 2\n.asciz "a;\\n\\x41\\101"',
        ".long 1\n.p2alignl 5, 7\n.fill 2, 4, 9\n.float 1.5",
        "s_mov_b64 [s0, s1], [exec_lo, exec_hi]\nv_cmp_eq_u32 v0, v1\n"
        "v_add_f32 v0, neg(2.0), v1\ns_cselect_b32 s0, scc, 0",
        "s_waitcnt vmcnt_sat(99) & expcnt(1)\ns_sendmsg sendmsg(MSG_GS, GS_OP_EMIT)\ns_set_gpr_idx_on s0, gpr_idx(DST)",
        'ds_swizzle_b32 v0, v1 offset:swizzle(BITMASK_PERM, "01pip")\nv_accvgpr_write a0, 1.0\ns_load_dword s0, s[0:1]',
    ],
)
def test_expressions_labels_and_data_agree_with_llvm(text, tmp_path):
    assert lw.assemble(text, "gfx942") == llvm_bytes(text, "gfx942", tmp_path)


@pytest.mark.parametrize("op_sel", ["", "op_sel:[0,1,0,1]", "op_sel:[0,1,1,1]"])
def test_an_accumulator_in_a_high_half(op_sel):
    assert lw.assemble(f"v_fmac_f16_e64 v111.h, v20.l, v53.h {op_sel}", "gfx1100").hex() == "6f5036d5146b0200"


def test_a_value_that_is_set_later_is_a_literal():
    assert lw.assemble("s_mov_b32 s0, later\n.set later, 8", "gfx942") == lw.assemble("s_mov_b32 s0, lit(8)", "gfx942")


def test_a_buffer_address_needs_its_mode():
    assert "needs offen, idxen or both" in error_of("buffer_load_dword v1, v2, s[4:7], 0").reason
    assert "is one VGPR" in error_of("buffer_load_dword v1, v[2:3], s[4:7], 0 offen").reason


def test_a_double_that_loses_bits_is_reported():
    with pytest.warns(UserWarning, match="low half is dropped"):
        assert lw.assemble("v_ceil_f64 v[0:1], 0.1", "gfx942")[4:] == (0x3FB99999).to_bytes(4, "little")


def test_bytes_that_decode_to_nothing_are_data():
    code = bytes.fromhex("ffffffff 000081bf ff02007e 0102")
    text = lw.disassemble(code, "gfx942")
    assert text.splitlines() == [".long 0xffffffff", "s_endpgm", ".long 0x7e0002ff", ".byte 0x01, 0x02"]
    assert lw.assemble(text, "gfx942") == code
    assert (lw.assemble("", "gfx942"), lw.disassemble(b"", "gfx942")) == (b"", "")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_hand_written_kernel_runs(newline):
    code, out = lw.assemble(KERNEL.replace("\n", newline)), np.zeros(4, np.int32)
    lw.Device("gfx942").load(code)["lookup"][1, 4](out)
    assert list(out) == [0, 1, 4, 9]
    assert codeobject.read(code).kernel("lookup").metadata[".args"][0][".name"] == "on"
    assert lw.disassemble(code).splitlines()[:2] == ["lookup:", "s_load_dwordx2 s[0:1], s[0:1], 0x0"]


@pytest.mark.parametrize(
    ("old", "new", "line", "reason"),
    [
        ("accum_offset 4", "accum_offset 5", 22, "multiple of 4"),
        ("accum_offset 4", "acum_offset 4", 22, "did you mean .amdhsa_accum_offset"),
        ("    .end_amdhsa_kernel\n", "", 23, "expected .end_amdhsa_kernel"),
        ("kernel lookup", "kernel lookop", 18, "no code with the label lookop"),
        (".p2align 8", "s_nop 0", 18, ".p2align 8"),
        ("squares:", "square:", 8, "did you mean square"),
        ("[1, 2]", "[1, 2", 26, "bad YAML"),
        (".symbol: lookup.kd", ".symbol: other.kd", 24, "other.kd"),
        ("    .end_amdgpu_metadata\n", "", 24, "no .end_amdgpu_metadata"),
        ("    .text", "    .data", 6, "does not hold code"),
    ],
)
def test_mistakes_in_a_file(old, new, line, reason):
    error = error_of(KERNEL.replace(old, new))
    assert error.line == line
    assert reason in error.reason


@pytest.mark.parametrize(
    "text",
    ["s_mov_b32 s0, " + "(" * 5000, "s_mov_b32 s0, " + "-" * 5000 + "1", "s_mov_b32 s0, " + "9" * 5000,
     "a = b\nb = a\n.long a", "v_mov_b32 " + "[" * 5000, '.ascii "' + "\\" * 5001, "\0\x1b[2J", "v_mov_b32 v0, ٣"],
    ids=range(8),
)  # fmt: skip
def test_absurd_text_is_an_error(text):
    assert len(str(error_of(text))) < 1000


def test_damaged_text_never_raises_another_exception():
    rng, refused = random.Random(0), 0
    for _ in range(400):
        text = list(rng.choice((LOOP, KERNEL)))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(["", *'019-|:,.[]()@"\n =vx'])
        try:
            lw.assemble("".join(text), "gfx942")
        except lw.Error:
            refused += 1
    assert refused > 200


def test_wrong_arguments():
    for call, reason in (
        (lambda: lw.assemble(b"s_nop 0", "gfx942"), "not as bytes"),
        (lambda: lw.assemble("s_nop 0"), "a target must be given"),
        (lambda: lw.assemble("s_nop 0", "gfx942", wave=32), "no wave size 32"),
        (lambda: lw.disassemble(b"\0\0\0\0"), "a target must be given"),
        (lambda: lw.disassemble(5, "gfx942"), "not as int"),
        (lambda: lw.disassemble(lw.assemble(KERNEL), "gfx950"), "for gfx942, not for gfx950"),
        (lambda: lw.disassemble(lw.assemble(KERNEL)[:300]), "truncated"),
    ):
        with pytest.raises(lw.Error, match=reason):
            call()


@pytest.mark.parametrize(
    "use", [".data\n.quad note", "s_add_u32 s0, s0, note@rel32@lo", ".set n, note\n.data\n.quad n"]
)
def test_an_address_in_a_section_that_is_not_loaded_is_refused(use):
    assert "not loaded" in str(error_of(f"{KERNEL}\n.text\n{use}\n.section .notes\nnote:"))
