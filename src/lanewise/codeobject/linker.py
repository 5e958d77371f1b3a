"""Linking one relocatable object, which is all that LLVM's back end emits, into a loadable one."""

from lanewise.codeobject import elf
from lanewise.codeobject.elf import ElfFile, Section, SectionHeader, Symbol, SymbolKind
from lanewise.codeobject.writer import Relocation, write
from lanewise.errors import Error

_MERGED = (".text", ".rodata", ".data.rel.ro", ".data", ".bss", ".init_array", ".fini_array")
_INIT_ARRAY, _FINI_ARRAY = 14, 15
_KEPT_KINDS = (elf.PROGBITS, elf.NOBITS, elf.NOTE, _INIT_ARRAY, _FINI_ARRAY)
_COMPRESSED, _EXCLUDE = 0x800, 0x80000000


def _output_name(header: SectionHeader) -> str:
    return next((name for name in _MERGED if f"{header.name}.".startswith(f"{name}.")), header.name)


def _is_kept(header: SectionHeader) -> bool:
    return header.kind in _KEPT_KINDS and not header.flags & _EXCLUDE and header.name != ".note.GNU-stack"


def _merge_sections(file: ElfFile) -> tuple[list[Section], dict[int, tuple[str, int]]]:
    """The output sections, and for each input section's index the name and offset at which it went."""
    kept = {index: header for index, header in enumerate(file.sections) if _is_kept(header)}
    size = sum(header.size + header.alignment for header in kept.values())
    if size > elf.MAX_IMAGE_BYTES:
        raise Error(f"the code object needs {size:,} bytes; the limit is {elf.MAX_IMAGE_BYTES:,}")
    sections: dict[str, Section] = {}
    places = {}
    for index, header in kept.items():
        if header.flags & _COMPRESSED:
            raise Error(f"section {header.name} of the unlinked object is compressed; compile without -gz")
        name, flags = _output_name(header), header.flags & (elf.ALLOC | elf.WRITE | elf.EXECUTE)
        section = sections.setdefault(name, Section(name, bytearray(), flags, kind=header.kind))
        if (section.kind == elf.NOBITS) != (header.kind == elf.NOBITS):
            raise Error(f"damaged file: only some parts of section {name} have contents")
        section.alignment = max(section.alignment, header.alignment)
        start = elf.align(section.size, header.alignment)
        places[index] = name, start
        if header.kind == elf.NOBITS:
            section.zeros = start + header.size
        else:
            section.data += bytes(start - section.size) + file.contents(header)
    return list(sections.values()), places


def link(relocatable: bytes) -> bytes:
    """What `ld.lld -shared` makes of one relocatable AMDGPU object."""
    file = ElfFile(relocatable)
    if (file.machine, file.kind) != (elf.EM_AMDGPU, elf.ET_REL):
        raise Error("only a relocatable AMDGPU object can be linked")
    sections, places = _merge_sections(file)

    def moved(symbol: Symbol, index: int) -> Symbol:
        if index not in places:
            return symbol if symbol.section == elf.ABSOLUTE else symbol._replace(section=elf.UNDEFINED)
        name, start = places[index]
        return symbol._replace(section=name, address=start + symbol.address)

    tables = [header for header in file.sections if header.kind == elf.SYMTAB]
    symbols = [moved(*entry) for table in tables[:1] for entry in file.symbols(table)]
    relocations = [
        Relocation(places[table.info][0], places[table.info][1] + offset, kind, symbol, addend)
        for table in file.sections
        if table.kind in (elf.RELA, elf.REL) and table.info in places
        for offset, kind, symbol, addend in file.relocations(table, symbols)
    ]
    named = [symbol for symbol in symbols if symbol.name and symbol.kind != SymbolKind.SECTION]
    return write(sections, named, relocations, flags=file.flags, version=file.abi_version + 2)
