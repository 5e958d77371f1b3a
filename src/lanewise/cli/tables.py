"""Tables for the terminal, or as CSV, Markdown or JSON."""

import re
import sys
from collections.abc import Sequence
from io import StringIO
from typing import NamedTuple

import click

_COLOURS = ("cyan", "yellow", "green", "magenta", "bright_blue", "bright_red", "bright_cyan", "bright_yellow")
_PAINTS = [click.style("%s", fg=colour) for colour in _COLOURS]


class Tinted(NamedTuple):
    """A cell that a terminal shows in colour. Cells with the same `group` have the same colour."""

    text: str
    group: int

    def __str__(self) -> str:
        return self.text


class Table(NamedTuple):
    columns: Sequence[object]
    rows: Sequence[Sequence[object]]  # None is an empty cell
    title: str = ""

    def cells(self) -> list[list[str]]:
        return [["" if cell is None else str(cell) for cell in row] for row in (self.columns, *self.rows)]


def show(*tables: Table, style: str | None = None) -> None:
    """Prints tables in a style of `options.style_options`. JSON is one list, with an object for each row."""
    if style == "json":
        show_json([dict(zip(map(str, table.columns), row, strict=True)) for table in tables for row in table.rows])
    else:
        render = {"csv": as_csv, "markdown": as_markdown}.get(style or "", as_text)
        click.echo("\n\n".join(map(render, tables)))


def show_json(value: object) -> None:
    """Targets, formats and paths print as their names. A list has one item on each line."""
    import json

    if isinstance(value, list) and value:
        encode = json.JSONEncoder(default=str).encode
        click.echo("[\n  " + ",\n  ".join(map(encode, value)) + "\n]")
    else:
        click.echo(json.dumps(value, indent=2, default=str))


def as_text(table: Table) -> str:
    """Aligned columns, never wrapped or cut short. `click.echo` drops the colours unless it writes to a terminal."""
    header, *body = cells = table.cells()
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [all(isinstance(row[at], int | float | None) for row in table.rows) for at in range(len(widths))]

    def line(row: Sequence[object], texts: list[str]) -> str:
        padded = []
        for cell, text, width, right in zip(row, texts, widths, numeric, strict=True):
            gap = " " * (width - len(text))
            shown = _PAINTS[cell.group % len(_PAINTS)] % text if isinstance(cell, Tinted) else text
            padded.append(gap + shown if right else shown + gap)
        return "  ".join(padded).rstrip()

    heading = [click.style(text, bold=True) for text in (table.title, line(header, header)) if text]
    return "\n".join([*heading, *map(line, table.rows, body)])


def in_bands(table: Table) -> list[Table]:
    """A grid as several that each fit the terminal and repeat its first column. Other output gets it whole."""
    if not sys.stdout.isatty() or len(table.columns) < 3:
        return [table]
    from shutil import get_terminal_size

    first, *others = (max(map(len, column)) + 2 for column in zip(*table.cells(), strict=True))
    fitting = max(1, (get_terminal_size().columns - first) // max(others))
    count = 1 << (fitting.bit_length() - 1)
    return [
        Table(
            [table.columns[0], *table.columns[start : start + count]],
            [[row[0], *row[start : start + count]] for row in table.rows],
            table.title if start == 1 else "",
        )
        for start in range(1, len(table.columns), count)
    ]


def as_markdown(table: Table) -> str:
    header, *body = (
        "| " + " | ".join(re.sub(r"([\\|<*])", r"\\\1", " ".join(cell.split())) for cell in row) + " |"
        for row in table.cells()
    )
    title = [table.title, ""] if table.title else []
    return "\n".join([*title, header, "|" + "---|" * len(table.columns), *body])


def as_csv(table: Table) -> str:
    import csv

    text = StringIO()
    csv.writer(text, lineterminator="\n").writerows(table.cells())
    return text.getvalue().removesuffix("\n")
