"""The assembler: LLVM's syntax to instruction bytes, or to a loadable code object."""

from lanewise.errors import Error
from lanewise.host_memory import reporting_shortage
from lanewise.isa.assembler.directives import run_directive
from lanewise.isa.assembler.program import Program
from lanewise.isa.assembler.reading import declared_target, declared_wave_size, read_lines
from lanewise.isa.table import column_name
from lanewise.targets import Target, find_target

MAX_CHARACTERS = 1 << 28


def assemble(text: str, target: Target | str | None = None, *, wave: int | None = None, file: str = "<text>") -> bytes:
    """The bytes of some instructions or, if `text` defines a kernel, a code object that `Device.load` takes.

    `target` and `wave` default to what the text declares. `file` is the name that errors show.
    """
    return assemble_program(text, target, wave=wave, file=file)[0]


@reporting_shortage("the assembly")
def assemble_program(text: str, target: Target | str | None, *, wave: int | None, file: str) -> tuple[bytes, Program]:
    """The same bytes, with what the assembler has learnt about the text."""
    if not isinstance(text, str):
        raise Error(f"assembly text is given as a str, not as {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise Error(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    if text.count("\0", 0, 256) > 4:
        raise Error(f"{file} is UTF-16 or not text; assembly is read as UTF-8")
    lines = list(read_lines(text, file))
    chosen = declared_target(lines) if target is None else find_target(target)
    wave_size = declared_wave_size(lines, chosen, wave)
    column_name(chosen, wave_size)
    program = Program(chosen, wave_size)
    return program.assemble(lines, run_directive), program
