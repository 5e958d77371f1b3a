"""The names of registers."""

import re
from functools import cache

from lanewise.isa.instruction import EXEC, M0, TTMP, VCC, Kind, Operand, Special
from lanewise.isa.operands import GFX9_SGPRS, scalar_alignment, scalar_bank, specials
from lanewise.isa.syntax.expressions import Scope
from lanewise.isa.syntax.source import NAME, Cursor
from lanewise.targets import Target

_NUMBERED = re.compile(r"(v|s|a|acc|ttmp)(?:(\d{1,9})(?![\w$])|\s*\[(?:(\d{1,9}):(\d{1,9})\])?)", re.I | re.A)
_FILES = {"v": Kind.VGPR, "a": Kind.AGPR, "acc": Kind.AGPR, "s": Kind.SGPR, "ttmp": Kind.SGPR}
_TTMPS = 16


@cache
def named_registers(target: Target) -> dict[str, Operand]:
    pairs = {"vcc": VCC, "exec": EXEC}
    if target.major == 9:
        pairs |= {"flat_scratch": GFX9_SGPRS, "xnack_mask": GFX9_SGPRS + 2}
    names = {"m0": Operand(Kind.SGPR, M0)}
    for name, first in pairs.items():
        names[name] = Operand(Kind.SGPR, first, 2)
        names[f"{name}_lo"] = Operand(Kind.SGPR, first)
        names[f"{name}_hi"] = Operand(Kind.SGPR, first + 1)
    if target.major > 9:
        names["null"] = Operand(Kind.NULL, 0)
    for special in specials(target):
        names[special.name.lower()] = names[f"src_{special.name.lower()}"] = Operand(Kind.SPECIAL, special)
    return names


@cache
def _scalar_names(target: Target) -> dict[Operand, str]:
    return {operand: name for name, operand in named_registers(target).items()}


def span(prefix: str, first: int, count: int) -> str:
    return f"{prefix}{first}" if count == 1 else f"{prefix}[{first}:{first + count - 1}]"


def register_text(operand: Operand, target: Target) -> str:
    kind, first = operand.kind, int(operand.value)
    if kind in (Kind.VGPR, Kind.AGPR):
        return span("v" if kind is Kind.VGPR else "a", first, operand.dwords)
    if kind is Kind.NULL:
        return "null"
    if kind is Kind.SPECIAL:
        return f"src_{Special(first).name.lower()}"
    if name := _scalar_names(target).get(operand):
        return name
    return span("ttmp", first - TTMP, operand.dwords) if first >= TTMP else span("s", first, operand.dwords)


def parse_register(cursor: Cursor, scope: Scope, target: Target) -> Operand | None:
    start = cursor.position
    if cursor.accept("["):
        return _parse_list(cursor, scope, target, start)
    word = cursor.peek(NAME)
    if not word or (not word[0].islower() and word[0] in scope.variables):
        return None
    if found := cursor.match(_NUMBERED):
        if found[2] or found[3]:
            first, last = int(found[2] or found[3]), int(found[2] or found[4])
        else:
            first = scope.integer(cursor, "the register's number", 0, 1023)
            last = scope.integer(cursor, "the register's number", 0, 1023) if cursor.accept(":") else first
            cursor.expect("]")
        return _numbered(found[1].lower(), first, last, target, cursor, start)
    if operand := named_registers(target).get(word[0].lower()):
        cursor.move_to(word.end())
    return operand


def _numbered(prefix: str, first: int, last: int, target: Target, cursor: Cursor, position: int) -> Operand:
    kind, count = _FILES[prefix], last - first + 1
    if kind is Kind.AGPR and not target.has("agprs"):
        raise cursor.error(f"{target} has no AGPRs", position)
    if count < 1:
        raise cursor.error("a range of registers goes from the lowest to the highest", position)
    limit = {"s": len(scalar_bank(0, target)), "ttmp": _TTMPS}.get(prefix, 256)
    if first >= limit or last >= (target.vgprs if prefix == "v" else limit):
        hint = "; s_set_vgpr_msb reaches the others" if prefix == "v" and target.vgprs > limit else ""
        raise cursor.error(f"an instruction of {target} can name {prefix}0 to {prefix}{limit - 1}{hint}", position)
    if kind is Kind.SGPR and first % scalar_alignment(count):
        raise cursor.error(f"{count} scalar registers must start at a multiple of {scalar_alignment(count)}", position)
    return Operand(kind, first + (TTMP if prefix == "ttmp" else 0), count)


def _parse_list(cursor: Cursor, scope: Scope, target: Target, start: int) -> Operand:
    """[s0, s1] is s[0:1]."""
    members: list[Operand] = []
    while not members or cursor.accept(","):
        position = cursor.position
        member = None if cursor.sees("[") else parse_register(cursor, scope, target)
        if not member or member != (
            members[-1]._replace(value=members[-1].value + 1) if members else member._replace(dwords=1)
        ):
            raise cursor.error("a list holds consecutive single registers of one kind", position)
        members.append(member)
    cursor.expect("]")
    kind, first, count = members[0].kind, int(members[0].value), len(members)
    if kind is Kind.SGPR and (first % scalar_alignment(count) or first + count - 1 not in scalar_bank(first, target)):
        raise cursor.error(f"{count} scalar registers must start at a multiple of {scalar_alignment(count)}", start)
    return Operand(kind, first, count)
