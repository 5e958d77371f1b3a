import json

import pytest

import lanewise as lw
from tests.isa.sources import KERNEL
from tests.support import lanewise


def test_an_instruction_is_shown_with_its_bytes():
    result = lanewise("asm", "-t", "MI300X", "V_MOV_B32 V0, 1")
    assert result.output.split() == ["v_mov_b32_e32", "v0,", "1", ";", "0x0000:", "81", "02", "00", "7e"]
    assert lanewise("asm", "-t", "MI300X", "v_mov_b32", "v0,", "1").output == result.output
    result = lanewise("asm", "--target", "gfx1100", "--wave", 64, "--json", "-", input="v_cmp_eq_u32 vcc, v0, v1\r\n")
    assert json.loads(result.output) == [{"address": 0, "bytes": "0003947c", "text": "v_cmp_eq_u32_e32 vcc, v0, v1"}]


def test_a_file_becomes_a_code_object_and_text_again(tmp_path):
    (tmp_path / "k.s").write_text(KERNEL, encoding="utf-8-sig")
    assert lanewise("asm", tmp_path / "k.s", "-o", tmp_path / "k.co").output == ""
    assert (tmp_path / "k.co").read_bytes() == lw.assemble(KERNEL)
    assert lanewise("disasm", tmp_path / "k.co").output == lw.disassemble(lw.assemble(KERNEL)) + "\n"
    listing = lanewise("disasm", "--bytes", tmp_path / "k.co").output
    assert lw.assemble(listing, "gfx942") == lw.assemble(lw.disassemble(tmp_path / "k.co"), "gfx942")


@pytest.mark.parametrize("digits", ["81 02 00 7e", "7E000281", "[0x81,0x02,0x0,0x7e]", "0x7e000281"])
def test_hex_as_tools_print_it(digits):
    assert lanewise("disasm", "-t", "gfx942", *digits.split()).output == "v_mov_b32_e32 v0, 1\n"
    assert lanewise("disasm", "-t", "gfx942", "-", input=digits + "\r\n").output == "v_mov_b32_e32 v0, 1\n"


def test_raw_bytes_in_a_file(tmp_path):
    lanewise("asm", "-t", "gfx942", "s_endpgm", "-o", tmp_path / "code.bin")
    assert lanewise("disasm", "-t", "gfx942", tmp_path / "code.bin").output == "s_endpgm\n"


def test_a_failure_names_the_place_and_keeps_the_old_output(tmp_path):
    (tmp_path / "k.s").write_text("s_nop 0\ns_nopp 0\n")
    (tmp_path / "k.co").write_bytes(b"old")
    result = lanewise("asm", "-t", "gfx942", tmp_path / "k.s", "-o", tmp_path / "k.co")
    assert result.exit_code == 1
    assert "k.s:2:1: unknown instruction s_nopp" in result.output
    assert (tmp_path / "k.co").read_bytes() == b"old"


def test_mixed_up_inputs(tmp_path):
    (tmp_path / "k.s").write_text(KERNEL)
    (tmp_path / "k.co").write_bytes(lw.assemble(KERNEL))
    assert "lanewise disasm" in lanewise("asm", tmp_path / "k.co").output
    assert "lanewise asm" in lanewise("disasm", "-t", "gfx942", tmp_path / "k.s").output
    assert "cannot read" in lanewise("asm", tmp_path / "missing.s").output
    assert "cannot read" in lanewise("disasm", tmp_path).output
    assert "cannot read v_add.s" in lanewise("asm", "v_add.s").output
    assert "UTF-16" in lanewise("asm", "-", input=KERNEL.encode("utf-16")).output
    assert "give one file" in lanewise("disasm", tmp_path / "k.co", tmp_path / "k.co").output
    assert "k.co: the code is for gfx942" in lanewise("disasm", "-t", "gfx950", tmp_path / "k.co").output
    assert "Is a directory" in lanewise("asm", tmp_path / "k.s", "-o", tmp_path).output
    assert "over the source" in lanewise("asm", tmp_path / "k.s", "-o", tmp_path / "k.s").output
    assert (tmp_path / "k.s").read_text() == KERNEL
    assert "neither a byte" in lanewise("disasm", "-t", "gfx942", "123").output
