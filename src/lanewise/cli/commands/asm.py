"""`lanewise asm`: assembly text to instruction bytes or a code object."""

from typing import BinaryIO

import click

from lanewise.cli.listings import read_input, show_listing
from lanewise.cli.options import json_option, target_option, wave_option
from lanewise.errors import Error
from lanewise.isa.assembler import assemble
from lanewise.isa.assembler.reading import declared_target, read_lines
from lanewise.isa.disassembler import entries, is_container
from lanewise.targets import Target


@click.command()
@click.argument("source")
@target_option(help="A chip, such as gfx942. By default, the one that the file names.")
@wave_option
@click.option("-o", "--output", type=click.File("wb", atomic=True), help="Write the bytes or the code object here.")
@json_option
def command(source: str, target: Target | None, wave: int | None, output: BinaryIO | None, as_json: bool) -> None:
    """Assemble SOURCE: a file, - for standard input, or an instruction in quotes.

    A file that defines a kernel becomes a code object. Without --output, each instruction is shown with its bytes.
    """
    name, data = read_input(source, may_be_text=" " in source or source.lower().startswith(("s_", "v_")))
    if is_container(data):
        raise Error(f"{name} is a code object, not assembly text; `lanewise disasm` shows its instructions")
    text = data.decode("utf-8", errors="replace")
    code = assemble(text, target, wave=wave, file=name)
    if not code:
        raise Error(f"{name} has no instructions")
    if output:
        output.write(code)
    if as_json or not output:
        shown = target if target or is_container(code) else declared_target(list(read_lines(text, name)))
        show_listing(entries(code, shown, wave), as_json=as_json, with_bytes=True)
