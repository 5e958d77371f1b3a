"""The listing that `asm` and `disasm` print."""

from collections.abc import Iterable

import click

from lanewise.cli.tables import show_json
from lanewise.isa.disassembler import Entry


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
