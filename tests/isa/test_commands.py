import json

import pytest
from click.testing import CliRunner

import lanewise as lw
from lanewise.cli import main
from tests.isa.sources import KERNEL


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin)


def test_an_instruction_is_shown_with_its_bytes():
    result = run("asm", "-t", "MI300X", "V_MOV_B32 V0, 1")
    assert result.output.split() == ["v_mov_b32_e32", "v0,", "1", ";", "0x0000:", "81", "02", "00", "7e"]
    assert run("asm", "-t", "MI300X", "v_mov_b32", "v0,", "1").output == result.output
    result = run("asm", "--target", "gfx1100", "--wave", 64, "--json", "-", stdin="v_cmp_eq_u32 vcc, v0, v1\r\n")
    assert json.loads(result.output) == [{"address": 0, "bytes": "0003947c", "text": "v_cmp_eq_u32_e32 vcc, v0, v1"}]


def test_a_file_becomes_a_code_object_and_text_again(tmp_path):
    (tmp_path / "k.s").write_text(KERNEL, encoding="utf-8-sig")
    assert run("asm", tmp_path / "k.s", "-o", tmp_path / "k.co").output == ""
    assert (tmp_path / "k.co").read_bytes() == lw.assemble(KERNEL)
    assert run("disasm", tmp_path / "k.co").output == lw.disassemble(lw.assemble(KERNEL)) + "\n"
    listing = run("disasm", "--bytes", tmp_path / "k.co").output
    assert lw.assemble(listing, "gfx942") == lw.assemble(lw.disassemble(tmp_path / "k.co"), "gfx942")


@pytest.mark.parametrize("digits", ["81 02 00 7e", "7E000281", "[0x81,0x02,0x0,0x7e]", "0x7e000281"])
def test_hex_as_tools_print_it(digits):
    assert run("disasm", "-t", "gfx942", *digits.split()).output == "v_mov_b32_e32 v0, 1\n"
    assert run("disasm", "-t", "gfx942", "-", stdin=digits + "\r\n").output == "v_mov_b32_e32 v0, 1\n"


def test_raw_bytes_in_a_file(tmp_path):
    run("asm", "-t", "gfx942", "s_endpgm", "-o", tmp_path / "code.bin")
    assert run("disasm", "-t", "gfx942", tmp_path / "code.bin").output == "s_endpgm\n"


def test_a_failure_names_the_place_and_keeps_the_old_output(tmp_path):
    (tmp_path / "k.s").write_text("s_nop 0\ns_nopp 0\n")
    (tmp_path / "k.co").write_bytes(b"old")
    result = run("asm", "-t", "gfx942", tmp_path / "k.s", "-o", tmp_path / "k.co")
    assert result.exit_code == 1
    assert "k.s:2:1: unknown instruction s_nopp" in result.output
    assert (tmp_path / "k.co").read_bytes() == b"old"


def test_mixed_up_inputs(tmp_path):
    (tmp_path / "k.s").write_text(KERNEL)
    (tmp_path / "k.co").write_bytes(lw.assemble(KERNEL))
    assert "lanewise disasm" in run("asm", tmp_path / "k.co").output
    assert "lanewise asm" in run("disasm", "-t", "gfx942", tmp_path / "k.s").output
    assert "cannot read" in run("asm", tmp_path / "missing.s").output
    assert "cannot read" in run("disasm", tmp_path).output
    assert "cannot read v_add.s" in run("asm", "v_add.s").output
    assert "give one file" in run("disasm", tmp_path / "k.co", tmp_path / "k.co").output
    assert "k.co: the code is for gfx942" in run("disasm", "-t", "gfx950", tmp_path / "k.co").output
    assert "Is a directory" in run("asm", tmp_path / "k.s", "-o", tmp_path).output
    assert "over the source" in run("asm", tmp_path / "k.s", "-o", tmp_path / "k.s").output
    assert (tmp_path / "k.s").read_text() == KERNEL
    assert "neither a byte" in run("disasm", "-t", "gfx942", "123").output
