"""Seeded random programs, run as Python and as kernels."""

import random
import runpy

import numpy as np
import pytest

from tests.language.test_control_flow import each_element

PLACES = ("a", "b", "c", "items[0]", "items[1]")


def number(rng):
    x, y = (rng.choice([*PLACES, "n", str(rng.randrange(9))]) for _ in range(2))
    return rng.choice([x, f"({x} + {y}) % 101", f"({x} * 3 - {y}) % 37", f"({x} if {y} & 1 else 2)", f"{x} // 2"])


def condition(rng):
    x, y = number(rng), number(rng)
    return rng.choice([f"{x} < {y}", f"{x} % 3 == 0", f"{x} > 4 and not {y} & 2", f"{x} & 1 or 2 < {y} < 9"])


def statements(rng, depth, in_loop):
    for _ in range(rng.randint(1, 3)):
        kind, place = rng.randrange(9 if depth else 3), rng.choice(PLACES)
        if kind < 2:
            yield f"{place} = {number(rng)}"
        elif kind == 2:
            yield f"if {condition(rng)}:"
            yield "    " + rng.choice([f"return {number(rng)}", *["break", "continue"] * 2 * in_loop])
        elif kind < 6:
            for head in (f"if {condition(rng)}:", "else:")[: rng.randint(1, 2)]:
                yield head
                yield from (f"    {line}" for line in statements(rng, depth - 1, in_loop))
        elif kind < 8:
            items = rng.choice([f"range({number(rng)} % 5)", "(1, 5)", f"evens({number(rng)} % 7)"])
            yield f"for {rng.choice('abc')} in {items}:"
            yield from (f"    {line}" for line in statements(rng, depth - 1, True))
        else:
            yield from (
                f"turns{depth} = 0",
                f"while turns{depth} < 3 and ({condition(rng)}):",
                f"    turns{depth} += 1",
            )
            yield from (f"    {line}" for line in statements(rng, depth - 1, True))


PROGRAM = """\
from lanewise import language as kl

@kl.function
def evens(limit):
    for i in range(limit):
        if i % 2 == 0:
            yield i

@kl.function
def program(n):
    a, b, c, items = 1, n % 7, 3, [0, n % 5]
    {}
    return a + 3 * b + 5 * c + 7 * items[0] + 11 * items[1]
"""


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(seed, tmp_path):
    rng = random.Random(seed)
    (tmp_path / "program.py").write_text(PROGRAM.format("\n    ".join(statements(rng, 3, False))))
    program = runpy.run_path(str(tmp_path / "program.py"))["program"]
    x, out = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    each_element(x, out, program, target=("gfx942", "gfx1100")[seed % 2])
    assert out.tolist() == [program(n) for n in range(64)]
