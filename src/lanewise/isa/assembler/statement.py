"""An instruction as it is written, before any encoding is chosen."""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from lanewise.isa.instruction import Operand
from lanewise.isa.syntax.expressions import Expression, Scope
from lanewise.isa.syntax.immediates import CALL, PARSERS
from lanewise.isa.syntax.modifiers import FLAGS, Setting, parse_modifier
from lanewise.isa.syntax.registers import parse_register
from lanewise.isa.syntax.source import Cursor
from lanewise.isa.table import Form, Immediate
from lanewise.targets import Target

FLOAT = re.compile(
    r"(-?)\s*(?:((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+)|(0x[0-9a-f]*\.?[0-9a-f]+\.?p[-+]?\d{1,3}))(?![\w.])",
    re.I | re.A,
)
_WRAPPER = re.compile(r"(neg|abs|sext|lit|lit64)\s*\(", re.I)
_HALF = re.compile(r"\.([lh])\b", re.I)
_SCC = re.compile(r"scc\b", re.I)
_OFF = re.compile(r"off(?![\w.$])", re.I)
# An operand or a modifier that may mean the same wherever it stands, and what separates it from the next.
_WORD = re.compile(r"(?!scc)([-a-z\d_.:]++(?:\[[\d:,]++\])?)(?:, *+(?=[!-~])|$| ++(?=[a-z]))", re.A)
_MOST_REMEMBERED = 50_000
_NEGATED_OTHER = re.compile(r"\||abs\s*\(|lit(64)?\s*\(", re.I)


@dataclass(slots=True)
class Argument:
    position: int
    value: Operand | int | float | Expression | None = None  # None is `off`; an expression is not known yet
    half: str = ""  # l or h
    neg: bool = False
    abs: bool = False
    sext: bool = False
    literal: str = ""  # lit or lit64


class Statement(NamedTuple):
    """An instruction, or one half of a VOPD pair."""

    position: int
    forms: tuple[Form, ...]  # those that its mnemonic allows
    arguments: list[Argument]
    settings: dict[str, Setting]
    end: int


@cache
def _known_words(target: Target) -> dict[str, Argument | tuple[str, Setting]]:
    """Most operands and modifiers come again and again, so each spelling is parsed once."""
    return {}


@cache
def _styles(form: Form) -> dict[int, str]:
    """Of the operands that have a syntax of their own."""
    styles = {index: item.style for index, item in enumerate(form.syntax) if isinstance(item, Immediate)}
    return {index: style for index, style in styles.items() if style == "branch" or style in PARSERS}


def parse_statement(cursor: Cursor, position: int, forms: tuple[Form, ...], scope: Scope, target: Target) -> Statement:
    """Read what follows the mnemonic."""
    arguments: list[Argument] = []
    settings: dict[str, Setting] = {}
    text, styles, known = cursor.text, _styles(forms[0]), _known_words(target)
    while (start := cursor.position) < len(text):
        word = None if len(arguments) in styles else _WORD.match(text, start)
        if word and (item := known.get(word[1])):
            cursor.position = word.end()
        elif cursor.sees("::"):
            break
        else:
            uses = scope.uses
            item = _item(cursor, styles.get(len(arguments), ""), forms[0], scope, target)
            cursor.accept(",")
            # A symbol can take the name of a modifier that is no flag and has no value.
            is_fixed = word and (isinstance(item, Argument) or word[1] in FLAGS or ":" in word[1])
            if word and is_fixed and (cursor.position, scope.uses) == (word.end(), uses):
                if len(known) > _MOST_REMEMBERED:
                    known.clear()
                known[word[1]] = item
        if isinstance(item, Argument):
            if settings:
                raise cursor.error("expected a modifier; the operands come before them", start)
            arguments.append(Argument(start, item.value, item.half, item.neg, item.abs, item.sext, item.literal))
        else:
            name, (value, _, spelling) = item
            if name in settings:
                raise cursor.error(f"{'a DPP control' if name == 'dpp_ctrl' else name} is given twice", start)
            settings[name] = Setting(value, start, spelling)
    return Statement(position, forms, arguments, settings, cursor.position)


def _item(cursor: Cursor, style: str, form: Form, scope: Scope, target: Target) -> Argument | tuple[str, Setting]:
    """An operand, or a modifier with its name."""
    start = cursor.position
    if style == "branch":
        return Argument(start, _known_or_later(scope.parse(cursor), scope))
    if style and cursor.peek(CALL):
        return Argument(start, PARSERS[style](cursor, scope, target))
    modifier = None if _is_condition_code(cursor, form) else parse_modifier(cursor, scope, target)
    return modifier or _argument(cursor, scope, target)


def _is_condition_code(cursor: Cursor, form: Form) -> bool:
    """In an ALU instruction or after a comma, `scc` is an operand, and not gfx90a's cache bit."""
    if not cursor.peek(_SCC):
        return False
    return form.encoding.startswith(("SOP", "VOP")) or cursor.text[: cursor.position].rstrip().endswith(",")


def _known_or_later(expression: Expression, scope: Scope) -> int | Expression:
    """As in LLVM, a distance between labels is always a literal, whichever side of it the instruction is on."""
    distances = scope.distances
    value = scope.known(expression)
    return expression if value is None or scope.distances > distances else value


def _argument(cursor: Cursor, scope: Scope, target: Target) -> Argument:
    argument = Argument(cursor.position)
    if cursor.match(_OFF):
        return argument
    closers = []
    while True:
        start = cursor.position
        if found := cursor.match(_WRAPPER):
            wrapper = found[1].lower()
            closers.append(")")
        elif not argument.abs and cursor.accept("|"):
            wrapper = "abs"
            closers.append("|")
        elif cursor.sees("-") and _negates_operand(cursor, scope, target):
            cursor.accept("-")
            wrapper = "neg"
        else:
            break
        inner = argument.literal or argument.sext or (argument.abs and wrapper in ("neg", "abs", "sext"))
        if (inner and not (argument.sext and wrapper.startswith("lit"))) or (
            argument.neg and wrapper in ("neg", "sext")
        ):
            raise cursor.error(f"{wrapper} cannot stand here; write -|x|, or sext(x)", start)
        if wrapper.startswith("lit"):
            argument.literal = wrapper
        else:
            setattr(argument, wrapper, True)
    _read_value(argument, cursor, scope, target, between_bars="|" in closers)
    for closer in reversed(closers):
        cursor.expect(closer)
    return argument


def _negates_operand(cursor: Cursor, scope: Scope, target: Target) -> bool:
    """Whether the minus at the cursor is a modifier, and not the sign of a number."""
    start = cursor.position
    cursor.accept("-")
    negates = bool(cursor.peek(_NEGATED_OTHER) or parse_register(cursor, scope, target))
    cursor.move_to(start)
    return negates


def parse_float(cursor: Cursor) -> float | None:
    found = cursor.match(FLOAT)
    if not found:
        return None
    return float(found[1] + found[2]) if found[2] else float.fromhex(found[1] + found[3])


def _read_value(argument: Argument, cursor: Cursor, scope: Scope, target: Target, between_bars: bool) -> None:
    if not argument.literal and (register := parse_register(cursor, scope, target)):
        half = cursor.match(_HALF)
        argument.value, argument.half = register, half[1].lower() if half else ""
    elif (number := parse_float(cursor)) is not None:
        argument.value = number
    else:
        argument.value = _known_or_later(scope.primary(cursor) if between_bars else scope.parse(cursor), scope)
