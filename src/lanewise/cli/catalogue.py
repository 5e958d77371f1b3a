"""What `list`, `info` and `layout` share: choosing an instruction, and its facts as a record."""

from typing import Any

import click

from lanewise.cli.options import Command, target_option, wave_option
from lanewise.errors import Error
from lanewise.matrix import MatrixInstruction, instruction
from lanewise.matrix.modifiers import NAMES
from lanewise.matrix.queries import targets_with, unknown_name
from lanewise.targets import Target


def instruction_options(command: Command) -> Command:
    """The arguments of `chosen_instruction`."""
    for modifier in reversed(NAMES):
        flags = dict.fromkeys(f"--{each}" for each in (modifier.replace("_", "-"), modifier))
        command = click.option(*flags, modifier, hidden=True)(command)
    command = click.option("-b", "--b", metavar="FORMAT", help="B's format; by default A's.")(command)
    command = click.option("-a", "--a", metavar="FORMAT", help="A's format, where there is a choice.")(command)
    return click.argument("name")(target_option()(wave_option(command)))


MODIFIER_HELP = (
    "Modifiers are options under LLVM's names, with a number or a list of bits: --cbsz 1 --abid 1, --neg-lo [1,0,0]. "
    "`lanewise info` lists those that an instruction takes."
)


def chosen_instruction(name: str, target: Target | None, **choices: Any) -> MatrixInstruction:
    if target is None:
        having = targets_with(name)
        if not having:
            raise unknown_name(None, name)
        if len({chip.generation for chip in having}) > 1:
            raise Error(f"{name} exists on {', '.join(map(str, having))}; choose one with --target")
        target = having[0]
    return instruction(target, name, **{key: value for key, value in choices.items() if value is not None})


def record(inst: MatrixInstruction) -> dict[str, Any]:
    """The facts about an instruction, ready for JSON."""
    plain = (
        "target name wave opcode intrinsic m n k blocks a b c d a_formats b_formats sparse index_sets scale_block "
        "registers cycles passes operations operations_per_cycle coexecution_cycles modifiers exact"
    )
    return {fact: getattr(inst, fact) for fact in plain.split()} | {
        fact: getattr(inst, fact)._asdict() for fact in ("arithmetic", "arithmetic_evidence", "layout_evidence")
    }
