"""Finding a C++ kernel or variable by the name that its author wrote. Source: the Itanium C++ ABI."""

import difflib
import re
from collections.abc import Collection
from contextlib import suppress

from lanewise.errors import Error

_BUILTINS = {
    "v": "void", "b": "bool", "c": "char", "a": "signed char", "h": "unsigned char", "s": "short",
    "t": "unsigned short", "i": "int", "j": "unsigned int", "l": "long", "m": "unsigned long", "x": "long long",
    "y": "unsigned long long", "n": "__int128", "o": "unsigned __int128", "f": "float", "d": "double",
    "Dh": "half", "DF16_": "_Float16", "DF16b": "__bf16",
}  # fmt: skip
_QUALIFIERS = {"P": "*", "R": "&", "K": " const", "V": " volatile"}
_MOST_LISTED = 12
_LONGEST_NAME = 1 << 14  # substitutions can double a name's length with every few characters


class _Demangler:
    """Reads a name's scopes and template arguments. Parameters are ignored; anything exotic is a ValueError."""

    def __init__(self, mangled: str) -> None:
        self.text, self.position = mangled, len("_Z")
        self.substitutions: list[str] = []
        self.scopes: list[str] = []  # of the outermost name, as far as it could be read
        self.is_static = False

    def take(self, pattern: str) -> str:
        match = re.compile(pattern).match(self.text, self.position)
        self.position = match.end() if match else self.position
        return match[0] if match else ""

    def remember(self, name: str) -> str:
        if len(name) > _LONGEST_NAME:
            raise ValueError(self.text)
        self.substitutions.append(name)
        return name

    def identifier(self) -> str:
        self.is_static |= bool(self.take("L"))
        length = int(self.take("[0-9]+"))
        self.position += length
        word = self.text[self.position - length : self.position]
        return "(anonymous namespace)" if word.startswith("_GLOBAL__N") else word

    def name(self, scopes: list[str]) -> str:
        is_nested, name = self.take("N"), ""
        while True:
            if self.take("St"):
                name = "std"
            if substitution := self.take("S[0-9A-Z]*_"):
                name = self.substitutions[int(substitution[1:-1] or "-1", 36) + 1]
            else:
                scopes.append(self.identifier())
                name = self.remember(f"{name}::{scopes[-1]}" if name else scopes[-1])
            if self.take("I"):
                name = self.remember(f"{name}<{self.arguments()}>")
            if not is_nested or self.take("E"):
                return name

    def arguments(self) -> str:
        arguments = []
        while not self.take("E"):
            arguments.append(self.arguments() if self.take("J") else self.literal() if self.take("L") else self.type())
        return ", ".join(filter(None, arguments))

    def literal(self) -> str:
        kind, value = self.type(), int(self.take("n?[0-9]+E")[:-1].replace("n", "-"))
        return str(bool(value)).lower() if kind == "bool" else str(value)

    def type(self) -> str:
        if builtin := self.take("|".join(_BUILTINS)):
            return _BUILTINS[builtin]
        if qualifier := self.take("[PRKV]"):
            return self.remember(self.type() + _QUALIFIERS[qualifier])
        return self.name([])


def _demangled(symbol: str) -> tuple[_Demangler, str]:
    demangler, full = _Demangler(symbol), ""
    with suppress(ValueError, IndexError, RecursionError):
        full = demangler.name(demangler.scopes)
    return demangler, full


def has_internal_linkage(symbol: str) -> bool:
    """Whether another translation unit may use the same symbol for something else."""
    return symbol.startswith("_Z") and ("_GLOBAL__N" in symbol or _demangled(symbol)[0].is_static)


def plain_names(symbol: str) -> list[str]:
    """The ways to write `symbol` in C++, fullest first: `ns::k<int, 3>`, `k<int, 3>`, `ns::k`, `k`."""
    if not symbol.startswith("_Z"):
        return [symbol]
    demangler, full = _demangled(symbol)
    names = ["::".join(demangler.scopes[start:]) for start in range(len(demangler.scopes))]
    if full and names and full.startswith(names[0]):
        return [name + full.removeprefix(names[0]) for name in names] + names
    return list(filter(None, [full, *names])) or [symbol]


def _listing(symbols: Collection[str]) -> str:
    shown = [
        symbol if (plain := plain_names(symbol)[0]) == symbol else f"{plain} ({symbol})"
        for symbol in list(symbols)[:_MOST_LISTED]
    ]
    return ", ".join(shown) + (f" and {len(symbols) - len(shown)} more" if len(symbols) > len(shown) else "")


def find_symbol(name: str, symbols: Collection[str], what: str) -> str:
    """The one symbol that `name` means."""
    if not isinstance(name, str):
        raise Error(f"a {what}'s name is a string, not {name!r}")
    if name in symbols:
        return name
    wanted = "".join(name.split()).removeprefix("::")
    spellings = {symbol: [plain.replace(" ", "") for plain in plain_names(symbol)] for symbol in symbols}
    matches = [symbol for symbol in symbols if wanted == spellings[symbol][0]]
    matches = matches or [symbol for symbol in symbols if wanted in spellings[symbol]]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise Error(f"the {what} name {name!r} is ambiguous; it could be {_listing(matches)}")
    known = {plain for symbol in symbols for plain in (symbol, *spellings[symbol])}
    hint = "".join(f" (did you mean {close!r}?)" for close in difflib.get_close_matches(wanted, known, 1))
    choices = f"it has {_listing(symbols)}" if symbols else f"it has no {what}s"
    raise Error(f"no {what} named {name!r} in the code object{hint}; {choices}")
