"""Input and output that `asm` and `disasm` share."""

import os
from collections.abc import Iterable

import click

from lanewise.cli.tables import show_json
from lanewise.errors import Error
from lanewise.isa.disassembler import Entry

MAX_INPUT_BYTES = 1 << 30


def read_input(source: str, may_be_text: bool) -> tuple[str, bytes]:
    """The name and contents of a file or of standard input, or else the argument itself."""
    if may_be_text and not os.path.exists(source):
        return "<argument>", os.fsencode(source)
    name = "<stdin>" if source == "-" else source
    try:
        with click.open_file(source, "rb") as file:
            data: bytes = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_INPUT_BYTES:
        raise Error(f"{name} is larger than the limit of {MAX_INPUT_BYTES:,} bytes")
    return name, data


def show_listing(entries: Iterable[Entry], *, as_json: bool, with_bytes: bool) -> None:
    """As text, the listing can be assembled again: addresses and bytes are in comments."""
    if as_json:
        show_json([{"address": entry.address, "bytes": entry.code.hex(), "text": entry.text} for entry in entries])
        return
    lines = [
        f"{text:<63} ; {address:#06x}: {code.hex(' ')}" if code and with_bytes else text
        for address, code, text in entries
    ]
    click.echo("\n".join(lines), nl=bool(lines))
