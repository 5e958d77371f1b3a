"""The fast path: the same bits as the general path, in 32-bit lanes, for finite operands of ordinary size.

A step takes a patch and its accumulators, and gives the new ones. Where the result of any lane is in doubt, the
general path does the patch again. Algorithm G has a module of its own, `truncated`.

Powers of two are handled as the bits of an f32. A product of two narrow floats is exact in f32, so multiplying it by
a power of two and converting it to an integer cuts it to a grid.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

from lanewise.arithmetic.conversion import INFINITY, MAGNITUDE, SIGN, narrow, widen
from lanewise.arithmetic.general import flush, rounded
from lanewise.arithmetic.panel import NO_PRODUCT, ROWS, Patch, Plane, powers_of
from lanewise.arithmetic.rule import Rule
from lanewise.formats import BF16, F16
from lanewise.llvm.control import Variable, for_range, if_
from lanewise.llvm.types import f32, f64, i32
from lanewise.llvm.value import Value, const, fma, freeze, intrinsic, maximum, minimum, select

Doubt = Callable[[Value], None]  # takes a mask of lanes
Stage = Callable[[Patch, Value, Doubt], Value]

_UNROLLED = 8


def exponent_window(rule: Rule) -> tuple[int, int] | None:
    """The exponents that non-zero factors may have, if the fast path has such a limit.

    Within it a byte holds the sum of two, and nothing computed from them, or from an ordinary C, leaves f32's range.
    """
    return {"G": (-42, 30), "R4": (-42, 30), "C2": (-42, 30), "R3": (-38, 30)}.get(rule.arithmetic.algorithm)


def rows_of(value: Value) -> list[Value]:
    lanes = value.type.lanes // ROWS
    return [value[row * lanes : (row + 1) * lanes] for row in range(ROWS)]


def power(exponent: int) -> int:
    return exponent + 127 << 23


def reciprocal(bits: Value, times: int) -> Value:
    """2**times / the power of two that has these bits"""
    return (power(times) + power(0) - bits).bitcast(f32)


def floor(x: Value) -> Value:
    return intrinsic("floor", x).to(i32)


def shift_down(units: Value, places: Value) -> Value:
    return units >> minimum(places.unsigned, 31)


def places_of(rise: Value) -> Value:
    """From a difference between powers of two."""
    return (rise.unsigned >> 23).signed


def _unchanged(patch: Patch, c: Value, doubt: Doubt) -> Value:
    return c


def doubt_tiny(c: Value, doubt: Doubt) -> None:
    zero_last = (c.signed & MAGNITUDE) + MAGNITUDE  # as signed numbers, the least non-zero magnitude now comes first
    doubt(reduce(minimum, rows_of(zero_last)) < power(NO_PRODUCT) - SIGN)


def _start_ordinary(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """C must be zero, or neither tiny nor huge. No step makes such a C into one that the next step cannot take."""
    doubt_tiny(c, doubt)
    doubt(reduce(maximum, rows_of(c.signed & INFINITY)) > power(120))
    return c


def chain(patch: Patch, plane: Plane, products: range, start: Value) -> Value:
    """`start` plus each product in turn, by fused multiply-adds."""

    def unrolled(part: Patch, total: Value) -> Value:
        for k in products[:_UNROLLED]:
            total = fma(*part.factors(plane, k), total)
            if patch.rule.flush == "everything":
                total = flush(total)
        return total

    if len(products) <= _UNROLLED:
        return unrolled(patch, start)
    total = Variable(start)
    with for_range(0, len(products), _UNROLLED) as first:
        total.value = unrolled(patch.skip(first), total.value)
    return total.value


def _start_fused(patch: Patch, c: Value, doubt: Doubt) -> Value:
    return flush(c) if patch.rule.flush == "everything" else c


def _fused(patch: Patch, c: Value, doubt: Doubt) -> Value:
    return chain(patch, "values", range(patch.rule.products), c)


def _finish_fused(patch: Patch, d: Value, doubt: Doubt) -> Value:
    first, second, third, fourth = rows_of(d)
    doubt(first.unordered(second) | third.unordered(fourth))  # the host picks among NaNs in its own way
    return d


def _integer(patch: Patch, c: Value, doubt: Doubt) -> Value:
    # No step's products can add up to 2**24, so f32 holds their sum.
    total = chain(patch, "values", range(patch.rule.arithmetic.step), const(f32[c.type.lanes], 0)).to(i32)
    return intrinsic("sadd.sat", c, total) if patch.rule.saturate else c + total


def _norms(patch: Patch) -> list[tuple[Value, Value]]:
    """Those of each block. By Cauchy and Schwarz, no sum of a block's products exceeds the product of its norms."""
    rule = patch.rule
    return [patch.factors("norm", block) for block in range(rule.products // (rule.scale_block or rule.products))]


def _may_round(patch: Patch, c: Value) -> Value:
    """An f64 holds every partial sum exactly if none has over 53 bits, counted from the lowest bit of any term."""
    bound, size = reduce(add, (a * b for a, b in _norms(patch))), abs(c)
    return ~((bound + size < patch.product("lowest_bit") * 2.0**52) & ((bound < size * 2.0**28) | (c == 0)))


def _start_exact(patch: Patch, c: Value, doubt: Doubt) -> Value:
    doubt(_may_round(patch, c))
    return c


def _exact(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """A whole instruction. Between its steps the sum stays in f64."""
    rule, step = patch.rule, patch.rule.arithmetic.step
    total = chain(patch, "wide", range(step), (c + 0.0).to(f64))
    for first in range(step, rule.products, step):
        # Veltkamp's split rounds to 24 bits, with ties to even, in less time than two conversions take.
        spread = total * (2.0**29 + 1)
        total = chain(patch, "wide", range(first, first + step), spread - (spread - total))
    return total.to(f32)


def _ideal(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """A sum that an f64 cannot hold is still right if its error cannot change how it rounds."""
    total, unsure = chain(patch, "wide", range(patch.rule.products), (c + 0.0).to(f64)), _may_round(patch, c)
    with if_(unsure.any(), likely=False):
        norms = ([norm.to(f64) + 2.0**-126 for norm in pair] for pair in _norms(patch))  # an f32 may have underflowed
        error = reduce(add, (a * b for a, b in norms), abs(c).to(f64)) * (patch.rule.products * 2.0**-52)
        low, high = (rounded(end, patch.rule).unsigned for end in (total - error, total + error))
        doubt(unsure & ((low != high) | ~(error < math.inf)))
    return rounded(total, patch.rule)


def _start_tree(patch: Patch, c: Value, doubt: Doubt) -> Value:
    return _start_ordinary(patch, c, doubt) + 0.0


def _flushed_tree(patch: Patch, c: Value, doubt: Doubt) -> Value:
    # Products are exact, so fusing changes nothing, and within the window nothing is subnormal.
    pairs = range(0, patch.rule.arithmetic.step, 2)
    return c + reduce(add, (fma(*patch.factors("values", k + 1), patch.product("values", k)) for k in pairs))


def groups(rule: Rule) -> list[range]:
    step, groups = rule.arithmetic.step, rule.arithmetic.groups
    if rule.arithmetic.interleaved:
        return [range(group, step, groups) for group in range(groups)]
    return [range(first, first + step // groups) for first in range(0, step, step // groups)]


def _accumulator_top(rule: Rule, c: Value) -> Value:
    top = c.signed & INFINITY
    return maximum(top, power(1 - F16.bias)) if rule.d is F16 else top


def _rdna_result(rule: Rule, units: Value, unit: Value) -> Value:
    if rule.d is F16:
        # Rounding to odd what an f32 cannot hold leaves the rounding to f16 as the only one.
        odd = (units | (units & 31) + 31) & ~31
        exact = freeze(select(abs(units) > 1 << 24, odd, units)).to(f32) * unit
        return widen(narrow(exact, F16), F16) + 0.0
    result = fma(units.to(f32), unit, 0.0)
    return (result.unsigned & 0xFFFF_0000).bitcast(f32) if rule.d is BF16 else result


def _ones_complement(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """Units are `top` / 2**26 and have C's sign. If all is zero, so is the unit."""
    products_top = maximum(patch.product("powers", 0).signed, patch.product("powers", 1).signed)
    top = maximum(products_top, _accumulator_top(patch.rule, c)) | c.signed & SIGN
    per_unit = reciprocal(top, 26)
    units = (c * per_unit).to(i32)
    for k in range(2):
        term = patch.product("values", k) * per_unit
        units += term.to(i32) + (term.signed >> 31)
    return _rdna_result(patch.rule, units, top.bitcast(f32) * 2.0**-26)


def _floored_groups(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """Units are `top` / 2**26, where `top` is 2**(H + 2) for a group and 2**e(c) for C."""
    rule = patch.rule
    tops = [(group, powers_of(maximum(patch.top_exponent(group), NO_PRODUCT) + (127 + 2))) for group in groups(rule)]
    both = maximum(reduce(maximum, (top for _, top in tops)), _accumulator_top(rule, c))
    c_units = c * reciprocal(both, 26)
    dropped = abs(c_units) < 1.0
    if rule.d is F16:
        dropped &= both > power(1 - F16.bias + 26)
    units = floor(select(dropped, 0.0, c_units))
    for group, top in tops:
        per_unit = reciprocal(top, 26)
        part = reduce(add, (floor(patch.product("values", k) * per_unit) for k in group))
        units += shift_down(part, places_of(both - top))
    return _rdna_result(rule, units, both.bitcast(f32) * 2.0**-26)


def _finish_rdna(patch: Patch, d: Value, doubt: Doubt) -> Value:
    if patch.rule.d is F16:
        # After an overflow the unit is infinite, so no later step gives a finite number.
        doubt(reduce(maximum, rows_of(d.signed & MAGNITUDE)) >= INFINITY)
    return d


class Path(NamedTuple):
    step: Stage
    start: Stage = _unchanged
    finish: Stage = _unchanged
    whole_instruction: bool = False  # `step` does all of an instruction's steps


PATHS = {
    "F": Path(_fused, _start_fused, _finish_fused, whole_instruction=True),
    "C1": Path(_exact, _start_exact, whole_instruction=True),
    "C2": Path(_flushed_tree, _start_tree),
    "R3": Path(_ones_complement, _start_ordinary, _finish_rdna),
    "R4": Path(_floored_groups, _start_ordinary, _finish_rdna),
    "ideal": Path(_ideal, whole_instruction=True),
    "integer": Path(_integer),
}
