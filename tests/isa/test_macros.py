"""Macros, repeats and conditions give llvm-mc's bytes."""

import pytest

import lanewise as lw
from lanewise import codeobject
from tests.isa.sources import KERNEL, MACROS, MOVE, llvm_bytes
from tests.support import lanewise


@pytest.mark.parametrize("name", MACROS)
def test_expansion_agrees_with_llvm(name, tmp_path):
    assert lw.assemble(MACROS[name], "gfx942") == llvm_bytes(MACROS[name] + "\n", "gfx942", tmp_path)


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        (MOVE + "move", 4, "needs its argument to"),
        (MOVE + "move v1, (2", 4, "never closes"),
        (MOVE + "move into=v1", 4, "takes only to, from and rest"),
        (MOVE + "\nmove s1", 5, "v_mov_b32 s1, 7"),
        (MOVE + MOVE, 4, "already defined"),
        (".if 1\ns_nop 0", 1, "no .endif"),
        (".if 1\n.else\n.else", 3, "cannot follow"),
        (".macro m\n.endif\n.endm\n.if 1\nm", 5, "has no .if"),
        (".endr", 1, "nothing to end"),
        (".if later\n.endif\nlater = 1", 1, "later is not defined"),
        ('.error "wrong tile"', 1, "wrong tile"),
        (".macro m\nm\n.endm\nm", 4, "nested more than"),
        (".macro m a\nm \\a\\a\\a\\a\n.endm\nm x", 4, "more than the limit"),
        (".rept 1 << 40\n.endr", 1, "more than the limit"),
    ],
)
def test_a_mistake_is_named_at_its_line(text, line, reason):
    with pytest.raises(lw.Error, match=reason) as caught:
        lw.assemble(text, "gfx942")
    assert caught.value.line == line


def test_includes_stay_within_their_folders(tmp_path):
    source, library = tmp_path / "source" / "k.s", tmp_path / "library"
    for folder in (source.parent, library):
        folder.mkdir()
    (library / "move.inc").write_bytes(MOVE.replace("\n", "\r\n").encode())
    (source.parent / "end.inc").write_text("s_endpgm")
    source.write_text('.include "move.inc"\nmove v1\n.include "end.inc"')
    assert lanewise("asm", source, "--target", "gfx942", "-I", library, "-o", tmp_path / "k.bin").exit_code == 0
    assert (tmp_path / "k.bin").read_bytes() == lw.assemble("v_mov_b32 v1, 7\ns_endpgm", "gfx942")
    for name in ("move.inc", "../library/move.inc", library / "move.inc"):
        with pytest.raises(lw.Error, match="is not within"):
            lw.assemble(f'.include "{name}"', "gfx942", file=str(source))


def test_a_macro_may_share_its_kernels_name():
    name = codeobject.read(lw.assemble(KERNEL)).kernels.popitem()[0]
    text = KERNEL.replace("amdhsa.kernels:", f"note: {name}\namdhsa.kernels:")
    assert lw.assemble(f".macro {name}\n.error\n.endm\n{text}") == lw.assemble(text)
