"""v_exp_f32 as RDNA3 and RDNA4 compute it: a cubic in each of 32 pieces, in fixed point.

The model and its coefficients are those that rocjitsu (ROCm/rocm-systems, MIT) fitted to gfx1100 and gfx1201.
"""

import math
import struct

from lanewise.arithmetic.conversion import QUIET
from lanewise.llvm import Value, boolean, call, const, constant_table, f32, i32, intrinsic, select, u32, u64

# From the constant term to the cubic one.
_COEFFICIENTS = (
    (
        268435456, 274313427, 280320109, 286458319, 292730941, 299140913, 305691246, 312385013, 319225354, 326215479,
        333358667, 340658273, 348117717, 355740503, 363530205, 371490480, 379625062, 387937769, 396432501, 405113242,
        413984066, 423049137, 432312707, 441779122, 451452826, 461338356, 471440350, 481763549, 492312797, 503093043,
        514109347, 525366876,
    ),
    (
        5814541, 5941862, 6071972, 6204931, 6340801, 6479647, 6621533, 6766525, 6914693, 7066105, 7220833, 7378948,
        7540526, 7705642, 7874374, 8046800, 8223002, 8403062, 8587066, 8775098, 8967247, 9163605, 9364261, 9569312,
        9778853, 9992982, 10211799, 10435409, 10663914, 10897424, 11136046, 11379894,
    ),
    (
        8060268, 8236765, 8417127, 8601438, 8789785, 8982256, 9178942, 9379934, 9585328, 9795219, 10009707, 10228891,
        10452874, 10681762, 10915663, 11154685, 11398940, 11648545, 11903614, 12164270, 12430633, 12702828, 12980984,
        13265230, 13555701, 13852532, 14155863, 14465836, 14782597, 15106293, 15437078, 15775106,
    ),
    (
        29, 29, 30, 31, 31, 32, 33, 33, 34, 35, 36, 36, 37, 38, 39, 40, 41, 42, 42, 43, 44, 45, 46, 47, 48, 49, 50,
        52, 53, 54, 55, 56,
    ),
)  # fmt: skip


def _coefficient(degree: int, piece: Value) -> Value:
    addresses = constant_table(struct.pack("<32I", *_COEFFICIENTS[degree])) + piece.signed * 4
    if not piece.type.lanes:
        return addresses.load(u32)
    name = f"llvm.masked.gather.{piece.type.mangled}.{addresses.type.mangled}"
    everywhere = const(boolean[piece.type.lanes], 1)
    return call(name, piece.type, addresses, const(u32, 4), everywhere, const(piece.type, 0))


def _nearest(value: Value, bits: int) -> Value:
    """`value` / 2**bits, with ties to even."""
    return value + ((1 << bits - 1) - 1) + (value >> bits & 1) >> bits


def exp2(x: Value) -> Value:
    """2**x, elementwise on f32. Subnormal results are flushed."""
    ordinary = (x >= -126.0) & (x < 128.0)
    magnitude = abs(select(ordinary, x, 0.0))
    whole = intrinsic("trunc", magnitude)
    # A negative x is taken in ones' complement, with 29 fraction bits.
    complement = x.signed >> 31
    exponent = whole.to(i32) ^ complement
    fraction = (((magnitude - whole) * 2.0**29).to(i32) ^ complement).unsigned
    piece, rest, coarse = fraction.field(24, 5), fraction.field(0, 24), fraction.field(6, 18)
    constant, slope, square, cube = (_coefficient(degree, piece) for degree in range(4))

    first = slope.to(u64) * rest.to(u64)
    linear = select(first.signed >= 1 << 47, _nearest(first, 24), _nearest(first, 23) >> 1)
    second = _nearest((square << 7) + cube * coarse, 7).to(u64) * (coarse.to(u64) * coarse.to(u64) >> 12)
    curved = select(second.signed >= 1 << 47, _nearest(second, 24) << 1, _nearest(second, 23))
    significand = _nearest((constant.to(u64) + linear << 8) + curved, 13).to(i32)
    result = (significand + (exponent + 126 << 23)).bitcast(f32)

    result = select(abs(x) < 2.0**-24, 1.0, result)
    result = select(ordinary, result, select(x > 0.0, const(f32, math.inf), 0.0))
    return select(x.is_nan, (x.unsigned | QUIET).bitcast(f32), result)
