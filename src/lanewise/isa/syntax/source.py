"""A place in assembly text, and errors that point at it."""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple

from lanewise.errors import Error

NAME = re.compile(r"[A-Za-z_.$][\w.$]*", re.ASCII)
_QUOTED_WIDTH = 160


class Line(NamedTuple):
    file: str
    number: int
    text: str


class SourceError(Error):
    """Bad assembly text. `line` and `column` count from 1."""

    def __init__(self, source: Line, position: int, reason: str) -> None:
        super().__init__(source, position, reason)
        self.file, self.line, self.column, self.reason = source.file, source.number, position + 1, reason
        self._text = source.text

    def __str__(self) -> str:
        start = max(0, self.column - _QUOTED_WIDTH)
        quoted = "".join(c if c.isprintable() else " " for c in self._text[start : start + 2 * _QUOTED_WIDTH])
        caret = " " * (self.column - 1 - start) + "^"
        return f"{self.file}:{self.line}:{self.column}: {self.reason}\n    {quoted.rstrip()}\n    {caret}"


class Cursor:
    """Reads a line from left to right. It always rests on something other than white space.

    `text` is the line with its comments blanked out, so that positions are those of the original.
    """

    __slots__ = ("line", "position", "text")

    def __init__(self, line: Line, text: str) -> None:
        self.line = line
        self.text = text
        self.position = len(text) - len(text.lstrip())

    def move_to(self, position: int) -> None:
        text = self.text
        while text[position : position + 1].isspace():
            position += 1
        self.position = position

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def sees(self, start: str | tuple[str, ...]) -> bool:
        return self.text.startswith(start, self.position)

    def accept(self, literal: str) -> bool:
        if self.text.startswith(literal, self.position):
            self.move_to(self.position + len(literal))
            return True
        return False

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.move_to(found.end())
        return found

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise self.error(f"expected '{literal}'")

    def expect_end(self) -> None:
        if not self.at_end:
            raise self.error("expected the end of the line")

    def name(self, what: str = "a name") -> str:
        found = self.match(NAME)
        if not found:
            raise self.error(f"expected {what}")
        return found[0]

    def choice(self, what: str, choices: Iterable[str]) -> str:
        """One of `choices`, typed in any letter case."""
        start = self.position
        by_spelling = {choice.lower(): choice for choice in choices}
        found = self.match(NAME)
        if not found or found[0].lower() not in by_spelling:
            names = list(by_spelling.values())
            closest = difflib.get_close_matches(found[0][:100].lower() if found else "", by_spelling, 6, 0)
            near = [by_spelling[spelling] for spelling in closest] if len(names) > 12 else names
            more = ", ..." if len(near) < len(names) else ""
            raise self.error(f"expected {what}: {', '.join(near)}{more}", start)
        return by_spelling[found[0].lower()]

    def error(self, reason: str, position: int | None = None) -> SourceError:
        return SourceError(self.line, self.position if position is None else position, reason)


def near_miss(word: str, names: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    near = difflib.get_close_matches(word[:100], list(names), 3, 0.75)
    return f"; did you mean {listing(near)}?" if near else ""


def listing(words: Iterable[object], conjunction: str = "or") -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
