from typing import Any

import click

from lanewise.cli.catalogue import record
from lanewise.cli.options import style_options, target_option, wave_option
from lanewise.cli.tables import Table, Tinted, show, show_json
from lanewise.matrix import MatrixInstruction, instructions
from lanewise.targets import Target


@click.command()
@target_option(help="A chip, such as gfx942, MI300X or cdna3; by default all eight.")
@wave_option
@click.option("-a", "--a", metavar="FORMAT", help="A's format, such as f16, fp8 or tf32.")
@click.option("-b", "--b", metavar="FORMAT", help="B's format.")
@click.option("-d", "--d", metavar="FORMAT", help="D's format.")
@click.option("-m", "--m", type=int, help="Rows of A and D.")
@click.option("-n", "--n", type=int, help="Columns of B and D.")
@click.option("-k", "--k", type=int, help="Columns of A and rows of B.")
@click.option("--blocks", type=int, help="Independent products in one instruction.")
@click.option("--sparse/--dense", default=None, help="Only those with a 2:4 sparse A, or only the others.")
@click.option("--scaled/--unscaled", default=None, help="Only those with block scales, or only the others.")
@style_options
def command(target: Target | None, style: str | None, **filters: Any) -> None:
    """List the matrix instructions that pass every filter."""
    found = instructions(target, **filters)
    if style == "json":
        show_json([record(inst) for inst in found])
    elif found or style:
        show(overview(found, with_target=target is None), style=style)
    else:
        click.echo("No matrix instruction passes these filters.", err=True)


def overview(found: list[MatrixInstruction], with_target: bool = False) -> Table:
    columns = ["target", "instruction", "M×N×K", "blocks", "A", "B", "D", "registers", "cycles", "arithmetic", "layout"]
    rows = [
        [
            inst.target.name,
            Tinted(inst.name, 2 if inst.scaled else inst.sparse),
            f"{inst.m}×{inst.n}×{inst.k}",
            inst.blocks,
            *("f8f6f4" if inst.mixed else "/".join(map(str, each)) for each in (inst.a_formats, inst.b_formats)),
            inst.d.name,
            " ".join(str(inst.registers[operand]) for operand in "ABD"),
            inst.cycles,
            f"{inst.arithmetic.algorithm}, {inst.arithmetic_evidence.grade}",
            inst.layout_evidence.grade,
        ]
        for inst in found
    ]
    first = 0 if with_target else 1
    return Table(columns[first:], [row[first:] for row in rows])
