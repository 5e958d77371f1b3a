"""`lanewise check`: missing waits and wait states, found without running anything."""

import sys

import click

from lanewise.cli.files import naming, read_input
from lanewise.cli.options import json_option, target_option, wave_option
from lanewise.cli.tables import show_json
from lanewise.isa.ordering.files import Checked, Verdict, check_file
from lanewise.targets import Target


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _as_json(file: str, checked: Checked, verdict: Verdict) -> dict[str, object]:
    finding = verdict.finding
    return {
        "file": file,
        "kernel": checked.name,
        "kind": finding.kind,
        "level": "warning" if verdict.is_warning else "error",
        "address": finding.second,
        "earlier_address": finding.first,
        "missing_wait_states": finding.severity if finding.kind == "hazard" else None,
        "message": "\n".join(verdict.lines),
    }


@click.command(short_help="Find missing waits and wait states.")
@click.argument("files", nargs=-1, required=True)
@target_option(help="A chip, such as gfx942. By default, the one that each file names.")
@wave_option
@click.option("--strict", is_flag=True, help="Show the warnings too, and fail if there are any.")
@json_option
def command(files: tuple[str, ...], target: Target | None, wave: int | None, strict: bool, as_json: bool) -> None:
    """Find missing waits and wait states in code objects or assembly files, on every path through them.

    The exit status is 1 if there are errors. Warnings are shortfalls that AMD's own hand-written kernels also have.
    """
    shown, instructions, errors, warnings = [], 0, 0, 0
    for file in files:
        name, data = read_input(file)
        with naming(name):
            parts = list(check_file(name, data, target, wave))
        for checked in parts:
            instructions += checked.instructions
            for verdict in checked.verdicts:
                errors, warnings = errors + (not verdict.is_warning), warnings + verdict.is_warning
                if verdict.is_warning and not strict:
                    continue
                shown.append(_as_json(name, checked, verdict))
                if not as_json:
                    heading = f"{name}: {'warning: ' * verdict.is_warning}{verdict.finding.kind}: "
                    click.echo(heading + "\n  ".join(verdict.lines))
    if as_json:
        show_json(shown)
    else:
        summary = f"{_count(instructions, 'instruction')} checked: {_count(errors, 'error')}"
        click.echo(
            summary + f", {_count(warnings, 'warning')}{' (--strict shows them)' * (not strict)}" * bool(warnings)
        )
    sys.exit(bool(errors or (strict and warnings)))
