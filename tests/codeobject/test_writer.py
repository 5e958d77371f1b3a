import random

import pytest

from lanewise import Error, codeobject
from lanewise.codeobject import Binding, Descriptor, Relocation, RelocationKind, Section, Symbol, SymbolKind, elf
from lanewise.codeobject.descriptor import USER_SGPRS, fields
from lanewise.targets import GFX942, TARGETS
from tests.support import run_tool


def assemble(text, target):
    return run_tool("llvm-mc", "-triple=amdgcn-amd-amdhsa", f"-mcpu={target}", "-filetype=obj", stdin=text.encode())


def link_both_ways(data, folder):
    (folder / "k.o").write_bytes(data)
    run_tool("ld.lld", "-shared", folder / "k.o", "-o", folder / "k.so")
    return codeobject.read(codeobject.link(data)), codeobject.read(folder / "k.so")


def assert_same(ours, theirs):
    assert ours.segments == theirs.segments
    assert ours.symbols == theirs.symbols
    # Past the file header, which says where the section headers are.
    assert ours.image(1 << 32)[64:] == theirs.image(1 << 32)[64:]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_link_agrees_with_lld(relocatable, tmp_path, target):
    ours, theirs = link_both_ways(relocatable(target.name), tmp_path)
    assert_same(ours, theirs)
    entry = ours.kernel("plain").entry
    assert ours.source_line(entry) == theirs.source_line(entry) is not None
    assert elf.ElfFile(ours.data).flags == codeobject.header_flags(target)


def test_got_entries_and_preemptible_symbols_agree_with_lld(tmp_path):
    text = """
        s_add_u32 s0, s0, shown@gotpcrel32@lo+4
        s_addc_u32 s1, s1, shown@gotpcrel32@hi+12
        s_add_u32 s0, s0, kept@gotpcrel32@lo+4
        s_branch far
        .section .text.far, "ax"
        far: s_endpgm
        .data
        .globl shown, kept
        .hidden kept
        shown: .quad kept + 4
        kept: .quad shown + 8
        .section .data.rel.ro, "aw"
        .quad far
    """
    assert_same(*link_both_ways(assemble(text, GFX942), tmp_path))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_descriptors_agree_with_llvm_mc(target):
    rng, blocks = random.Random(target.name), []
    derived = ("granulated", "accum_offset", "user_sgpr_count", "wavefront_size32", "shared_vgpr_count", "kernarg_size")
    free = [field for field in fields(target).values() if not field.name.startswith(derived)]
    for _ in range(30):
        widths = {field.name: 2 if "preload" in field.name else field.width for field in rng.sample(free, 12)}
        block = {name: rng.getrandbits(width) for name, width in widths.items()}
        block |= {"next_free_vgpr": rng.randint(8, target.vgprs), "next_free_sgpr": rng.randint(20, 96)}
        block |= {"reserve_vcc": rng.getrandbits(1), "kernarg_size": 64}
        if target.has("unified_registers"):
            block["accum_offset"] = rng.randrange(4, block["next_free_vgpr"], 4)
        if not target.has("architected_scratch"):
            block["reserve_flat_scratch"] = rng.getrandbits(1)
        if not USER_SGPRS.keys() & block:
            block["user_sgpr_count"] = 13
        blocks.append(block)
    text = "".join(
        f".text\n.p2align 8\nk{index}: s_endpgm\n.rodata\n.amdhsa_kernel k{index}\n"
        + "".join(f".amdhsa_{name} {value}\n" for name, value in block.items())
        + ".end_amdhsa_kernel\n"
        for index, block in enumerate(blocks)
    )
    code = codeobject.read(assemble(text, target))
    for index, block in enumerate(blocks):
        theirs, ours = code.kernel(f"k{index}").descriptor, Descriptor.from_directives(target, block)
        assert ours.as_dict() == theirs.as_dict()
        assert ours.data[24:] == theirs.data[24:]
        assert 0 <= theirs.vgprs - block["next_free_vgpr"] < 16
        assert theirs.accum_offset == block.get("accum_offset", 0)


def test_bad_directives_are_named():
    registers = {"next_free_vgpr": 8, "next_free_sgpr": 8, "accum_offset": 4}
    for message, directives in {
        "needs .amdhsa_next_free_vgpr": {},
        "no field .amdhsa_wavefront_size32": registers | {"wavefront_size32": 1},
        "ieee_mode is 2": registers | {"ieee_mode": 2},
        "accum_offset is 12": registers | {"accum_offset": 12},
    }.items():
        with pytest.raises(Error, match=message):
            Descriptor.from_directives(GFX942, directives)


def test_llvm_reads_a_written_kernel(tmp_path):
    descriptor = Descriptor.from_directives(GFX942, {"next_free_vgpr": 8, "next_free_sgpr": 8, "accum_offset": 4})
    entry = Symbol("k", ".text", 0, 4, SymbolKind.FUNC, Binding.GLOBAL)
    data = codeobject.write(
        [Section(".text", b"\0\0\x81\xbf", elf.ALLOC | elf.EXECUTE, 256), Section(".rodata", descriptor.data)],
        [entry, Symbol("k.kd", ".rodata", 0, 64, SymbolKind.OBJECT, Binding.GLOBAL)],
        [Relocation(".rodata", 16, RelocationKind.REL64, entry, 16)],
        {"amdhsa.kernels": [{".symbol": "k.kd", ".name": "k", ".cluster_dims": [4, 1, 1]}]},
        flags=codeobject.header_flags(GFX942),
    )
    (tmp_path / "k.so").write_bytes(data)
    assert b"s_endpgm" in run_tool("llvm-objdump", "-d", tmp_path / "k.so")
    assert b"k.kd" in run_tool("llvm-readelf", "--notes", tmp_path / "k.so")
    code = codeobject.read(data)
    assert (code.kernel("k").entry, code.kernel("k").cluster_dims) == (code.functions["k"].address, (4, 1, 1))
