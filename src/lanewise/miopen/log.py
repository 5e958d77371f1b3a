"""Finding MIOpenDriver's command lines in a log. They are only ever split into words: no shell sees them."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from lanewise.errors import Error
from lanewise.miopen.flags import FLAG, TF32_VARIABLE

LONGEST_LINE = 1 << 20  # characters
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x00")  # and the NULs that a crash leaves
_TYPOGRAPHY = str.maketrans("\u2013\u2014\u2212\u2011\u2018\u2019\u201c\u201d\ufeff\u200b", "----''\"\"  ")
_PROGRAM = re.compile(r"""MIOpenDriver(?:\.exe)?["']?(?=\s|$)|^\s*(?=conv\w{0,8}\s+(?:-\S|\\))""", re.IGNORECASE)
# Where a shell, Markdown, a JSON string or another thread's message would take over.
_END = re.compile(r"""[;|&<`]|\s\d?>|>|\s#|\\[nr]|["'][,}]|MIOpen[(:]""")
_SETTING = re.compile(rf"""\b({TF32_VARIABLE})=["']?(\w*)""")


class Command(NamedTuple):
    line: int
    words: list[str]  # the base command and its flags
    environment: dict[str, str]  # what the line itself sets

    def __str__(self) -> str:
        text = " ".join([*(f"{name}={value}" for name, value in self.environment.items()), *self.words])
        return "".join(character if character.isprintable() else "?" for character in text)


def words_of(text: str) -> list[str]:
    """Without the quotes and backslashes that a shell needs around flags such as -$."""
    return [word for each in _END.split(text, maxsplit=1)[0].split() if (word := re.sub(r"""["'\\]""", "", each))]


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise Error(f"line {number} of the log has more than {LONGEST_LINE:,} characters")
        if number == 1 and line.count("\0") > len(line) // 4:
            raise Error("the log is UTF-16 or not text; save it as UTF-8")
        if line.strip():
            plain = _COLOUR.sub("", line)
            yield number, (plain if plain.isascii() else plain.translate(_TYPOGRAPHY)).rstrip()


def _continuation(command: Command, line: str, prefix: int) -> list[str]:
    """A continued line's words. Up to `prefix` of them may be a timestamp or a rank, as on the first line."""
    words = line.split()
    first = next(
        (at for at, word in enumerate(words) if FLAG.match(word.strip("\"'"))), len(words) - line.endswith("\\")
    )
    awaits_value = not command.words or (FLAG.match(command.words[-1]) and "=" not in command.words[-1])
    if not awaits_value and first == len(words):
        return []  # the backslash was one too many
    return words_of(" ".join(words[min(max(first - bool(awaits_value), 0), prefix) :]))


def _started_on(number: int, line: str) -> list[tuple[Command, int]]:
    """The commands that start on a line, each with the number of words before it. Ranks may share a line."""
    return [
        (Command(number, words_of(text), dict(_SETTING.findall(before))), len(before.split()) + 1)
        for before, text in itertools.pairwise(_PROGRAM.split(line))
    ]


def _candidates(file: TextIO) -> Iterator[Command]:
    pending: list[tuple[Command, int]] = []  # the last one may go on
    for number, line in _lines(file):
        started = _started_on(number, line)
        if pending and not (started and pending[-1][0].words):
            command, prefix = pending[-1]
            command.words.extend(_continuation(command, line, prefix))
        else:
            yield from (command for command, _ in pending)
            pending = started
        if not line.endswith("\\"):
            yield from (command for command, _ in pending)
            pending = []
    yield from (command for command, _ in pending)


def read_log(file: TextIO) -> Iterator[Command]:
    """Every command line, of any base command. Prose that only mentions the driver is left out."""
    for command in _candidates(file):
        words = command.words
        if any(map(FLAG.match, words[1:3])) or (len(words) == 1 and words[0].startswith("conv")):
            yield command
