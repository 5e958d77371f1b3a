"""A macro's parameters and arguments, and putting the one in place of the other."""

import re
from typing import NamedTuple

from lanewise.isa.syntax.expressions import Scope
from lanewise.isa.syntax.source import NAME, Cursor, listing

# White space ends an argument, unless it is beside an operator.
_PIECE = re.compile(r'"((?:[^"\\]|\\.)*+)"|\s*+([-+~/*=|^&!<>]+)\s*|[^\s,"()+~/*=|^&!<>-]+|[()]')
_NESTED = re.compile(r"[^()]+|[()]")
_BRACKETED = re.compile(r"<((?:[^!>]|!.)*+)>")
_KEYWORD = re.compile(rf"({NAME.pattern})\s*=(?!=)", re.ASCII)
_REFERENCE = re.compile(r"\\(\(\)|[@+]|[\w.$]+)", re.ASCII)
_ALTERNATE_REFERENCE = re.compile(r"\\(\(\)|[@+])|\\?([\w.$]+)&?", re.ASCII)


class Parameter(NamedTuple):
    name: str
    qualifier: str  # req, vararg or nothing
    default: str


def read_parameters(cursor: Cursor) -> list[Parameter]:
    parameters = []
    while not cursor.at_end:
        name = cursor.name("a parameter's name")
        qualifier = cursor.choice("a qualifier", ("req", "vararg")) if cursor.accept(":") else ""
        parameters.append(Parameter(name, qualifier, _argument(cursor, None) if cursor.accept("=") else ""))
        cursor.accept(",")
    return parameters


def _argument(cursor: Cursor, alternate: Scope | None) -> str:
    """`alternate` is given under .altmacro, where `%` evaluates an expression and `<...>` quotes."""
    if alternate and cursor.accept("%"):
        return str(alternate.integer(cursor))
    if alternate and (quoted := cursor.match(_BRACKETED)):
        return re.sub("!(.)", r"\1", quoted[1])
    pieces, position, depth = [], cursor.position, 0
    while piece := (_NESTED if depth else _PIECE).match(cursor.text, position):
        depth += (piece[0] == "(") - (piece[0] == ")" and depth > 0)
        pieces.append(piece[piece.lastindex or 0])
        position = piece.end()
    if depth or cursor.text.startswith('"', position):
        raise cursor.error("this argument has a bracket or a quote that never closes")
    cursor.move_to(position)
    return "".join(pieces)


def read_arguments(cursor: Cursor, alternate: Scope | None) -> list[str]:
    arguments = []
    while not cursor.at_end:
        arguments.append(_argument(cursor, alternate))
        cursor.accept(",")
    return arguments


def bind(parameters: list[Parameter], cursor: Cursor, alternate: Scope | None) -> dict[str, str]:
    by_name, given = {parameter.name: parameter for parameter in parameters}, {}
    in_order = iter(parameters)
    while not cursor.at_end:
        start, keyword = cursor.position, cursor.match(_KEYWORD)
        parameter = by_name.get(keyword[1]) if keyword else next(in_order, None)
        if parameter is None:
            raise cursor.error(f"the macro takes only {listing(by_name or ['no arguments'], 'and')}", start)
        if parameter.qualifier == "vararg":
            given[parameter.name] = cursor.text[cursor.position :]
            break
        given[parameter.name] = _argument(cursor, alternate)
        cursor.accept(",")
    for name, qualifier, _ in parameters:
        if qualifier == "req" and not given.get(name):
            raise cursor.error(f"the macro needs its argument {name}")
    return {name: given.get(name) or default for name, _, default in parameters}


def substitute(text: str, values: dict[str, str], alternate: bool) -> list[str]:
    """The pieces of a line of the body. Under .altmacro a parameter needs no backslash, and `&` may follow it."""
    pieces, position = [], 0
    for found in (_ALTERNATE_REFERENCE if alternate else _REFERENCE).finditer(text):
        name = found[found.lastindex or 0]
        if name in values or name == "()":
            pieces += [text[position : found.start()], values.get(name, "")]
            position = found.end()
    return [*pieces, text[position:]]
