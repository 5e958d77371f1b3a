"""The disassembler: instruction bytes, or a whole code object, to LLVM's syntax."""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from lanewise import codeobject
from lanewise.codeobject import CodeObject, elf
from lanewise.errors import Error
from lanewise.host_memory import reporting_shortage
from lanewise.isa.decoder import LONGEST, decoder
from lanewise.isa.printer import format_instruction
from lanewise.isa.syntax.source import NAME
from lanewise.targets import Target, find_target

_CONTAINERS = (elf.MAGIC, b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
Code = bytes | bytearray | memoryview | CodeObject | str | os.PathLike[str]


class Entry(NamedTuple):
    """A line of a listing. A label has no bytes."""

    address: int
    code: bytes
    text: str


@reporting_shortage("the listing")
def disassemble(code: Code, target: Target | str | None = None, *, wave: int | None = None) -> str:
    """One instruction a line. Bytes that decode to nothing appear as `.long`.

    `code` is instruction bytes, or a code object, bundle or host binary as bytes or a path. These name their own
    target and wave size, and their functions are labelled.
    """
    return "\n".join([entry.text for entry in entries(code, target, wave)])


def entries(code: Code, target: Target | str | None = None, wave: int | None = None) -> Iterator[Entry]:
    if isinstance(code, CodeObject):
        code = code.data
    if not isinstance(code, str | os.PathLike):
        try:
            code = memoryview(code).tobytes()
        except TypeError:
            raise Error(f"code is given as bytes or as a path, not as {type(code).__name__}") from None
        if not is_container(code):
            if target is None:
                raise Error("these bytes are not a code object, so a target must be given")
            chosen = find_target(target)
            yield from _instructions(code, 0, chosen, chosen.wave_size if wave is None else wave, {})
            return
    for unit in codeobject.read_all(code, target):
        yield from _functions(unit, wave)


def is_container(data: bytes) -> bool:
    return data.startswith(_CONTAINERS)


def _functions(unit: CodeObject, wave: int | None) -> Iterator[Entry]:
    wave_sizes = {kernel.entry: kernel.descriptor.wave_size for kernel in unit.kernels.values()}
    usual = wave or next(iter(wave_sizes.values()), unit.target.wave_size)
    labels = {symbol.address: name for name, symbol in unit.functions.items()}
    labels |= {kernel.entry: kernel.name for kernel in unit.kernels.values()}
    texts: dict[int, dict[bytes, str]] = {}
    for section in elf.ElfFile(unit.data).sections:
        if not section.flags & elf.EXECUTE or section.kind == elf.NOBITS:
            continue
        data = elf.cut(unit.data, section.offset, section.size, f"section {section.name}")
        end = section.address + section.size
        starts = sorted({section.address, end, *(address for address in labels if section.address < address < end)})
        for start, stop in pairwise(starts):
            if name := labels.get(start):
                yield Entry(start, b"", f"{name}:" if NAME.fullmatch(name) else f"{_quoted(name)}:")
            wave_size = wave_sizes.get(start, usual)
            code = data[start - section.address : stop - section.address]
            yield from _instructions(code, start, unit.target, wave_size, texts.setdefault(wave_size, {}))


def _quoted(name: str) -> str:
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else "?" for c in name) + '"'


def _instructions(code: bytes, address: int, target: Target, wave_size: int, known: dict[bytes, str]) -> list[Entry]:
    decode = decoder(target, wave_size).decode
    found = []
    offset, end = 0, len(code)
    while offset < end:
        instruction = decode(code[offset : offset + LONGEST])
        piece = code[offset : offset + (instruction.size if instruction else 4)]
        text = known.get(piece) if instruction else _data_text(piece)
        if text is None:
            assert instruction
            text = known[piece] = format_instruction(instruction, target, wave_size)
        found.append(Entry(address + offset, piece, text))
        offset += len(piece)
    return found


def _data_text(piece: bytes) -> str:
    if len(piece) == 4:
        return f".long {int.from_bytes(piece, 'little'):#010x}"
    return ".byte " + ", ".join(f"{byte:#04x}" for byte in piece)
