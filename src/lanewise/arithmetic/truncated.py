"""The fast path of algorithm G. A step is three short passes, each over many patches.

In one loop, each stage would wait for the one before, and fill the processor's queues as it did. The passes hand on
the *scale* of each output: the bits of the f32 2**(24 - H), which turns a product into units of the last bit kept.
"""

import math
from functools import reduce
from operator import add

from lanewise.arithmetic.conversion import INFINITY
from lanewise.arithmetic.fast import (
    Doubt,
    chain,
    doubt_tiny,
    floor,
    groups,
    places_of,
    power,
    reciprocal,
    rows_of,
    shift_down,
)
from lanewise.arithmetic.panel import NO_PRODUCT, ROWS, ZERO_EXPONENT, Patch, powers_of
from lanewise.arithmetic.rule import Rule
from lanewise.llvm.control import if_
from lanewise.llvm.types import f32, i8, i32
from lanewise.llvm.value import Value, const, freeze, intrinsic, maximum, minimum, select

# `rebase` brings each row's greatest exponent in a step to 1, and raises any that is then below the least to it.
REBASED_GREATEST, REBASED_LEAST = 1, -62
_GREATEST_TOP = 75  # above this H, a C that is not tiny could underflow when it is scaled


def _is_never_cut(rule: Rule) -> bool:
    """Whether no product of these formats has a bit below the window. That is so for some of 6 and 4 bits."""
    spans = (math.floor(math.log2(each.max)) - (1 - each.bias) + each.fraction_bits for each in (rule.a, rule.b))
    return sum(spans) <= rule.arithmetic.window


def _groups(rule: Rule) -> list[range]:
    return [range(rule.arithmetic.step)] if _is_never_cut(rule) else groups(rule)


class Notes:
    """Where the passes over one patch leave things for each other."""

    def __init__(self, rule: Rule, memory: Value, patch_number: Value) -> None:
        self.type, count = i32[ROWS * rule.lanes], len(_groups(rule))
        start = memory + patch_number * Notes.size(rule)
        arrays = range(2 + _has_own_scale(rule) + count)
        self.total, *scales, self.top = (start + index * self.type.size for index in arrays)
        self.scale, self.group_scales = scales[0], scales[-count:]

    @staticmethod
    def size(rule: Rule) -> int:
        return i32[rule.lanes].size * (1 + ROWS * (1 + _has_own_scale(rule) + len(_groups(rule))))


def _has_own_scale(rule: Rule) -> bool:
    """Whether a step's scale can differ from its first group's."""
    return len(_groups(rule)) > 1 or rule.scale_block > 0


def _scale(top: Value) -> Value:
    return powers_of(127 + 24 - maximum(top, NO_PRODUCT))


def _strangeness(top: Value) -> Value:
    """Orders each H so that `any_strange` need only see the greatest."""
    return top + (i8.least - (NO_PRODUCT + 1))


def any_strange(greatest: Value) -> Value:
    """Whether some output has no product to cut a tiny C, or so small a scale that a tiny C underflows."""
    return (greatest > _strangeness(const(i8, 24))).any()


def find_scales(patch: Patch, notes: Notes) -> Value:
    """The first pass. Returns the strangeness of each output."""
    tops = [patch.top_exponent(group) for group in _groups(patch.rule)]
    for top, scale in zip(tops, notes.group_scales, strict=True):
        scale.store(_scale(top), 16)
    top = reduce(maximum, tops)
    if patch.rule.scale_block:
        top = _from_bases(patch, top, none=top <= NO_PRODUCT)
    elif patch.has_bases:
        notes.top.store(top, 16)
    if _has_own_scale(patch.rule):
        notes.scale.store(_scale(top), 16)
    return _strangeness(top)


def _from_bases(patch: Patch, relative: Value, *, none: Value) -> Value:
    """H, from one that counts from the operands' bases. The greatest byte sends the patch down the general path."""
    top = intrinsic("sadd.sat", intrinsic("sadd.sat", *patch.bytes("bases", 0)), relative)
    return select(none, NO_PRODUCT, select(top > _GREATEST_TOP, i8.greatest, top))


def sum_products(patch: Patch, notes: Notes) -> None:
    """The second pass: the chopped products as an int32, in the units of the group with the greatest H.

    Flooring each group just once is the same as the rule: only formats too narrow to be cut here have more than two.
    """
    scales = [each.load(notes.type, 16) for each in notes.group_scales]
    least, parts = reduce(minimum, scales), []
    for group, scale in zip(_groups(patch.rule), scales, strict=True):
        part = _group_sum(patch, group, scale)
        parts.append(part if scale is least else shift_down(part, places_of(scale - least)))
    notes.total.store(reduce(add, parts), 16)


def _group_sum(patch: Patch, group: range, scale: Value) -> Value:
    spare = 24 - patch.rule.arithmetic.window
    per_unit = (scale - (spare << 23)).bitcast(f32)
    if _is_never_cut(patch.rule):  # and the sum has no more than 20 bits
        return (chain(patch, "values", group, const(per_unit.type, 0)) * per_unit).to(i32) << spare
    return reduce(add, ((patch.product("values", k) * per_unit).to(i32) for k in group)) << spare


def undo_rebase(patch: Patch, notes: Notes) -> Value:
    """A further pass, after `rebase`. Returns the strangeness of each output, as it now is."""
    relative = notes.top.load(i8[ROWS * patch.lanes], 16)
    none = relative <= ZERO_EXPONENT + REBASED_GREATEST
    # A product whose exponent was raised has to lie wholly below the window.
    doubtful = ~none & (relative < REBASED_LEAST + REBASED_GREATEST + 2 + 24)
    top = select(doubtful, i8.greatest, _from_bases(patch, relative, none=none))
    notes.scale.store(_scale(top), 16)
    return _strangeness(top)


def add_accumulators(patch: Patch, notes: Notes, c: Value, strange: Value, doubt: Doubt) -> Value:
    """The last pass. The sum is an int32 in units of 2**(H - 24), or of 2**(e(c) - 29) if that is more."""
    total, products_scale = notes.total.load(notes.type, 16), notes.scale.load(notes.type, 16)
    scale = minimum(reciprocal(c.unsigned & INFINITY, 29).unsigned, products_scale.unsigned).signed
    with if_(strange, likely=False):
        doubt_tiny(c, doubt)
        if patch.has_bases:  # products too small for a scale of their own are right only if they count for nothing
            counts = power(24 - NO_PRODUCT - 33)
            with if_((reduce(maximum, rows_of(scale)) > counts).any(), likely=False):
                doubt((products_scale == power(24 - NO_PRODUCT)) & (scale > counts) & (total != 0))
    doubt(reduce(minimum, rows_of(scale)) < power(29 - 120))
    if patch.rule.arithmetic.step > 16:
        doubt(abs(total) > 57 << 24)  # sixteen products cannot reach this, and more would leave C no room

    places, c_units = places_of(products_scale - scale), c * scale.bitcast(f32)
    if patch.rule.arithmetic.cutoff:
        c_units = select(abs(c_units) < 0.5, 0.0, c_units)
    units = floor(c_units) + shift_down(total, places)
    # Hardware keeps 32 bits of the sum. Those that the shift lost can only break a tie, so one sticky bit stands for
    # them. Written below bit 31, they are among the 32 exactly if their leading bit is no lower than the sum's. If
    # bit 31 is set, the sum is odd already. A shift of more than 31 leaves C, far from any tie, whatever `lost` is.
    lost = freeze(total << 31 - places)
    sticky = lost > (~lost & abs(units))
    return (units | sticky.to(i32)).to(f32) * reciprocal(scale, 0)
