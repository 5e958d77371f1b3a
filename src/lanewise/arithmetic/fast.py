"""The fast path: the same bits as the general path, in 32-bit lanes, for finite operands of ordinary size.

A step takes a patch and its accumulators, and gives the new ones. If it finds a lane whose result it cannot vouch
for, it says so, and the general path does the patch again.

Powers of two are handled as the bits of an f32. A product of two narrow floats is exact in f32, so multiplying it by
a power of two and converting it to an integer cuts it to a grid.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

from lanewise.arithmetic.conversion import INFINITY, MAGNITUDE, SIGN, narrow, round_to_odd, widen
from lanewise.arithmetic.general import flush
from lanewise.arithmetic.panel import NO_PRODUCT, ROWS, Patch, Plane
from lanewise.arithmetic.rule import Rule
from lanewise.formats import BF16, F16, F32
from lanewise.llvm import (
    Value,
    Variable,
    const,
    f32,
    f64,
    fma,
    for_range,
    freeze,
    i32,
    intrinsic,
    maximum,
    minimum,
    select,
    u16,
)

Doubt = Callable[[Value], None]  # takes a mask of lanes

_UNROLLED = 8


def exponent_window(rule: Rule) -> tuple[int, int] | None:
    """The exponents that non-zero factors may have, if the fast path has such a limit.

    Within it a byte holds the sum of two, and nothing computed from them, or from an ordinary C, leaves f32's range.
    """
    return {"G": (-42, 30), "R4": (-42, 30), "C2": (-42, 30), "R3": (-38, 30)}.get(rule.arithmetic.algorithm)


def products_per_step(rule: Rule) -> int:
    return rule.products if rule.arithmetic.algorithm == "F" else rule.arithmetic.step


def rows_of(value: Value) -> list[Value]:
    lanes = value.type.lanes // ROWS
    return [value[row * lanes : (row + 1) * lanes] for row in range(ROWS)]


def screen_accumulators(rule: Rule, c: Value, doubt: Doubt) -> Value:
    """What the first step takes for C. No step makes an ordinary C into one that the next step cannot take."""
    if exponent_window(rule) is not None:
        magnitude = c.unsigned & MAGNITUDE
        huge = reduce(maximum, rows_of(magnitude)).signed > _power(120)
        doubt(huge | (reduce(minimum, rows_of(magnitude - 1)) < _power(NO_PRODUCT)))
    if rule.arithmetic.algorithm == "C2":
        return c + 0.0
    return flush(c) if rule.flush == "everything" else c


def _power(exponent: int) -> int:
    return exponent + 127 << 23


def _reciprocal(power: Value, times: int) -> Value:
    """2**times / power"""
    return (_power(times) + _power(0) - power).bitcast(f32)


def _floor(x: Value) -> Value:
    return intrinsic("floor", x).to(i32)


def _shift_down(units: Value, places: Value) -> Value:
    return units >> minimum(places.unsigned, 31)


def _places(rise: Value) -> Value:
    """From a difference between powers of two."""
    return (rise.unsigned >> 23).signed


def _chain(patch: Patch, plane: Plane, count: int, start: Value) -> Value:
    """`start` plus each product in turn, by fused multiply-adds."""

    def unrolled(part: Patch, total: Value) -> Value:
        for k in range(min(count, _UNROLLED)):
            total = fma(*part.factors(plane, k), total)
            if patch.rule.flush == "everything":
                total = flush(total)
        return total

    if count <= _UNROLLED:
        return unrolled(patch, start)
    total = Variable(start)
    with for_range(0, count, _UNROLLED) as first:
        total.value = unrolled(patch.skip(first), total.value)
    return total.value


def _fused(patch: Patch, c: Value, doubt: Doubt) -> Value:
    return _chain(patch, "values", patch.rule.products, c)


def screen_results(rule: Rule, d: Value, doubt: Doubt) -> None:
    if rule.arithmetic.algorithm == "F":
        first, second, third, fourth = rows_of(d)
        doubt(first.unordered(second) | third.unordered(fourth))  # which NaN the host gives is its own affair


def _integer(patch: Patch, c: Value, doubt: Doubt) -> Value:
    # No step's products can add up to 2**24, so f32 holds their sum.
    total = _chain(patch, "values", patch.rule.arithmetic.step, const(f32[c.type.lanes], 0)).to(i32)
    return intrinsic("sadd.sat", c, total) if patch.rule.saturate else c + total


def _exact(patch: Patch, c: Value, doubt: Doubt) -> Value:
    rule, wide = patch.rule, c.to(f64)
    products = _chain(patch, "wide", rule.arithmetic.step, const(wide.type, 0))
    total = wide + products
    # By Cauchy and Schwarz, the reaches bound every partial sum in units of its lowest bit.
    doubt(~(patch.product("reach") < 2.0**105))
    doubt((total - wide != products) | (total - products != wide))
    if rule.d is F32:
        return total.to(f32)
    return widen(narrow(round_to_odd(total), rule.d, saturate=rule.saturate), rule.d)


def _flushed_tree(patch: Patch, c: Value, doubt: Doubt) -> Value:
    # Products are exact, so fusing changes nothing, and within the window nothing is subnormal.
    pairs = range(0, patch.rule.arithmetic.step, 2)
    return c + reduce(add, (fma(*patch.factors("values", k + 1), patch.product("values", k)) for k in pairs))


def _groups(rule: Rule) -> list[range]:
    step, groups = rule.arithmetic.step, rule.arithmetic.groups
    if rule.arithmetic.interleaved:
        return [range(group, step, groups) for group in range(groups)]
    return [range(first, first + step // groups) for first in range(0, step, step // groups)]


def _truncated_groups(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """Sums are in units of `top` / 2**29, where `top` is 2**(H + 5) for the products and 2**e(c) for C."""
    rule, window = patch.rule, patch.rule.arithmetic.window
    plane: Plane = "scaled" if rule.scale_block else "values"

    def group_sum(group: range) -> tuple[Value, Value]:
        top = patch.top_exponent(group, 5)
        per_unit = _reciprocal(top, window + 5)
        return top, reduce(add, ((patch.product(plane, k) * per_unit).to(i32) for k in group)) << 24 - window

    first, *others = _groups(rule)
    top, total = group_sum(first)
    for group in others:
        part_top, part = group_sum(group)
        both = maximum(top, part_top)
        top, total = both, _shift_down(total, _places(both - top)) + _shift_down(part, _places(both - part_top))
    if rule.arithmetic.step > 16:
        doubt(abs(total) > 57 << 24)  # sixteen products cannot reach this, and more would leave C no room

    # How far C raises the grid. A saturating subtraction of the upper halves gives it in one operation.
    rise = intrinsic("usub.sat", (c.unsigned & INFINITY).bitcast(u16), top.bitcast(u16)).bitcast(i32)
    per_unit, places = (_reciprocal(top, 29).signed - rise).bitcast(f32), _places(rise)
    c_units = c * per_unit
    if rule.arithmetic.cutoff:
        c_units = select(abs(c_units) < 0.5, 0.0, c_units)
    units = _floor(c_units) + _shift_down(total, places)
    # Hardware keeps 32 bits of the sum. Those that the shift lost can only break a tie, so one sticky bit stands for
    # them. Written below bit 31, they are among the 32 exactly if their leading bit is no lower than the sum's. A
    # shift of more than 31 places leaves C itself, far from any tie, and then `lost` may be anything.
    lost = freeze(total << 31 - places) & MAGNITUDE
    sticky = lost > (~lost & abs(units))
    return (units | sticky.to(i32)).to(f32) * _reciprocal(per_unit.signed, 0)


def _accumulator_top(rule: Rule, c: Value) -> Value:
    top = c.signed & INFINITY
    return maximum(top, _power(1 - F16.bias)) if rule.d is F16 else top


def _rdna_result(rule: Rule, units: Value, unit: Value, doubt: Doubt) -> Value:
    if rule.d is F16:
        # Rounding to odd what an f32 cannot hold leaves the rounding to f16 as the only one.
        odd = (units | (units & 31) + 31) & ~31
        result = widen(narrow(select(abs(units) > 1 << 24, odd, units).to(f32) * unit, F16), F16) + 0.0
        doubt(abs(result) > F16.max)
        return result
    result = fma(units.to(f32), unit, 0.0)
    return (result.unsigned & 0xFFFF_0000).bitcast(f32) if rule.d is BF16 else result


def _ones_complement(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """Units are `top` / 2**26 and have C's sign. If all is zero, so is the unit."""
    products_top = maximum(patch.product("powers", 0).signed, patch.product("powers", 1).signed)
    top = maximum((products_top.bitcast(f32) * 4.0).signed, _accumulator_top(patch.rule, c)) | c.signed & SIGN
    per_unit = _reciprocal(top, 26)
    units = (c * per_unit).to(i32)
    for k in range(2):
        term = patch.product("values", k) * per_unit
        units += term.to(i32) + (term.signed >> 31)
    return _rdna_result(patch.rule, units, top.bitcast(f32) * 2.0**-26, doubt)


def _floored_groups(patch: Patch, c: Value, doubt: Doubt) -> Value:
    """Units are `top` / 2**26, where `top` is 2**(H + 2) for a group and 2**e(c) for C."""
    rule, sums = patch.rule, []
    for group in _groups(rule):
        top = patch.top_exponent(group, 2)
        per_unit = _reciprocal(top, 26)
        sums.append((top, reduce(add, (_floor(patch.product("values", k) * per_unit) for k in group))))
    both = maximum(reduce(maximum, (top for top, _ in sums)), _accumulator_top(rule, c))
    c_units = c * _reciprocal(both, 26)
    dropped = abs(c_units) < 1.0
    if rule.d is F16:
        dropped &= both > _power(1 - F16.bias + 26)
    products = reduce(add, (_shift_down(part, _places(both - top)) for top, part in sums))
    units = _floor(select(dropped, 0.0, c_units)) + products
    return _rdna_result(rule, units, (both - (26 << 23)).bitcast(f32), doubt)


STEPS: dict[str, Callable[[Patch, Value, Doubt], Value]] = {
    "F": _fused,
    "C1": _exact,
    "C2": _flushed_tree,
    "G": _truncated_groups,
    "R3": _ones_complement,
    "R4": _floored_groups,
    "ideal": _exact,
    "integer": _integer,
}
