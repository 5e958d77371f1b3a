"""Finding the code objects in a file. Source: clang's "Offload Bundler" page."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from struct import Struct

from lanewise.codeobject import elf
from lanewise.codeobject.elf import cut
from lanewise.errors import Error
from lanewise.host_memory import require_memory

MAX_DECOMPRESSED_BYTES = 1 << 31
_BUNDLE, _COMPRESSED, _BITCODE = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB", b"BC\xc0\xde"
_ENTRY = Struct("<QQQ")  # offset, size, length of the name
_COMPRESSED_SIZES = {2: Struct("<II8s"), 3: Struct("<QQ8s")}  # by version: whole size, inflated size, start of an MD5
_NOT_LINKED = "holds LLVM bitcode, not machine code; link it first, or compile without -fgpu-rdc"


def translation_units(data: bytes) -> Iterator[list[bytes]]:
    """For each translation unit in the file, its code objects: one for each target that it was compiled for."""
    if data.startswith((_BUNDLE, _COMPRESSED)):
        return _bundles(data, 0, len(data))
    if not data.startswith(elf.MAGIC):
        raise Error(_describe_foreign(data))
    file = elf.ElfFile(data)
    if file.machine == elf.EM_AMDGPU:
        return iter([[data]])
    for section in file.sections:
        if section.name == ".hip_fatbin":
            return _bundles(data, section.offset, section.offset + section.size)
    if any(section.name.startswith((_BUNDLE.decode(), ".llvm.offloading")) for section in file.sections):
        raise Error(f"the host object {_NOT_LINKED}")
    raise Error(f"not a code object: an ELF file for another processor (machine {file.machine}) with no GPU code in it")


def _describe_foreign(data: bytes) -> str:
    if not data:
        return "not a code object: the file is empty"
    if data.startswith(_BITCODE):
        return f"the file {_NOT_LINKED}"
    if any(magic.startswith(data) for magic in (elf.MAGIC, _BUNDLE, _COMPRESSED)):
        return f"truncated file: it has only {len(data)} bytes"
    if data.startswith(b"version https://git-lfs"):
        return "not a code object but a Git LFS pointer to one; run `git lfs pull`"
    hint = "; assembly text needs lw.assemble first" if b".amd" in data[:4096] else ""
    return f"not a code object: it starts with {data[:16]!r}, and is neither an ELF file nor an offload bundle{hint}"


def _bundles(data: bytes, end: int, stop: int) -> Iterator[list[bytes]]:
    """A host linker joins the bundles of its inputs, with zeros between them."""
    cut(data, stop, 0, "the section of bundles")
    while following := re.compile(rb"[^\0]").search(data, end, stop):
        start = following.start()
        if data.startswith(_COMPRESSED, start):
            inflated, end = _decompress(data, start)
            yield _entries(inflated, 0)[0]
        else:
            entries, end = _entries(data, start)
            yield entries


def _entries(data: bytes, start: int) -> tuple[list[bytes], int]:
    header = cut(data, start, len(_BUNDLE) + 8, "the bundle's header")
    if not header.startswith(_BUNDLE):
        raise Error(f"damaged file: no offload bundle starts at byte {start:,}")
    entries, position, end = [], start + len(header), 0
    total = 0
    for _ in range(int.from_bytes(header[-8:], "little")):
        offset, size, name_length = _ENTRY.unpack(cut(data, position, _ENTRY.size, "the bundle's index"))
        name = cut(data, position + _ENTRY.size, name_length, "the bundle's index")
        position += _ENTRY.size + name_length
        contents = cut(data, start + offset, size, "a bundle entry")
        end, total = max(end, start + offset + size), total + size
        if total > len(data):
            raise Error("damaged file: the bundle's entries overlap")
        if b"-amdgcn-" in name:
            if contents.startswith(_BITCODE):
                raise Error(f"the bundle {_NOT_LINKED}")
            entries.append(contents)
    return entries, max(end, position)


def _decompress(data: bytes, start: int) -> tuple[bytes, int]:
    import zstandard

    version, method = Struct("<4xHH").unpack(cut(data, start, 8, "the compressed bundle's header"))
    if version not in _COMPRESSED_SIZES or method > 1:
        raise Error(f"compressed bundle of version {version}, method {method}; only versions 2 and 3 can be read")
    sizes = _COMPRESSED_SIZES[version]
    whole_size, size, digest = sizes.unpack(cut(data, start + 8, sizes.size, "the compressed bundle's header"))
    if not 0 < size <= MAX_DECOMPRESSED_BYTES:
        raise Error(f"the bundle decompresses to {size:,} bytes; the limit is {MAX_DECOMPRESSED_BYTES:,}")
    stream = cut(data, start, whole_size, "the compressed bundle")[8 + sizes.size :]
    require_memory(size, "decompressing the bundle")
    try:
        if method == 0:
            inflated = zlib.decompressobj().decompress(stream, size)
        else:
            inflated = zstandard.ZstdDecompressor().stream_reader(stream).read(size)
    except (zlib.error, zstandard.ZstdError) as error:
        raise Error(f"damaged compressed bundle: {error}") from error
    if not hashlib.md5(inflated, usedforsecurity=False).digest().startswith(digest):
        raise Error("damaged compressed bundle: its checksum is wrong")
    return inflated, start + whole_size
