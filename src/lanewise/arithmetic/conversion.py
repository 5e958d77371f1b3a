"""Conversion between f32 and the narrower floats. Everything is elementwise and has no branches."""

import math
from typing import Literal

from lanewise.formats import BF16, E8M0, F16, F32, XF32, Format
from lanewise.llvm import Value, const, f16, f32, f64, host, maximum, minimum, select, u16, u32

Rounding = Literal["nearest", "zero", "up", "down"]

SIGN = 0x8000_0000
MAGNITUDE = 0x7FFF_FFFF
INFINITY = 0x7F80_0000
QUIET = 0x0040_0000


def greatest_code(format: Format) -> int:
    """The code of the greatest finite value."""
    reserved = {"ieee": 1 << format.fraction_bits, "all_ones": 1}.get(format.non_finite, 0)
    return (1 << format.exponent_bits + format.fraction_bits) - 1 - reserved


def widens_by_half(format: Format) -> bool:
    """Whether the host converts an f16, and a code can pass for one. `widen` then takes lanes of any width."""
    like_half = format.exponent_bits == F16.exponent_bits and format.non_finite == "ieee"
    return format.is_float and (like_half or format.exponent_bits < F16.exponent_bits) and host().converts_half


def widen(codes: Value, format: Format) -> Value:
    """The f32 that the low bits of each u32 stand for. A NaN is quieted, unless it is just the top of an f32."""
    if format.is_integer:
        return (codes.signed if format.signed else codes).field(0, format.bits).signed.to(f32)
    if format in (F32, XF32, BF16):
        return (codes << 16 if format is BF16 else codes & -(1 << 13) if format is XF32 else codes).bitcast(f32)
    if format is F16 and widens_by_half(format):
        return codes.to(u16).bitcast(f16).to(f32)
    if format is E8M0:
        # Only the least value, which is subnormal, and the NaN need the top fraction bit.
        bits = codes.field(0, 8) << 23
        return select((bits == 0) | (bits == INFINITY), bits | QUIET, bits).bitcast(f32)

    width = format.exponent_bits + format.fraction_bits
    by_half = widens_by_half(format)
    codes = codes.to(u16) if by_half else codes
    magnitude, is_nan = codes.field(0, width), None
    if format.non_finite in ("all_ones", "negative_zero"):
        is_nan = magnitude == (1 << width) - 1 if format.non_finite == "all_ones" else codes.field(0, 8) == 0x80
    if by_half:
        half = magnitude << F16.fraction_bits - format.fraction_bits
        half = half if is_nan is None else select(is_nan, 0x7E00, half)
        half = half | codes << 15 - width & 0x8000 if format.signed else half
        return half.bitcast(f16).to(f32) * 2.0 ** (F16.bias - format.bias)

    aligned = magnitude << 23 - format.fraction_bits
    normal = (aligned + (127 - format.bias << 23)).bitcast(f32)
    # A subnormal has no leading 1, so its value is this, which is the smaller of the two only for subnormals.
    bits = minimum(normal + normal - 2.0 ** (1 - format.bias), normal).unsigned
    if format.non_finite == "ieee":
        infinity = greatest_code(format) + 1
        special = aligned | select(magnitude.signed > infinity, const(u32, INFINITY | QUIET), INFINITY)
        bits = select(magnitude.signed >= infinity, special, bits)
    elif is_nan is not None:
        bits = select(is_nan, INFINITY | QUIET, bits)
    return (bits | (codes << 31 - width) & SIGN if format.signed else bits).bitcast(f32)


def narrow(
    x: Value, format: Format, *, rounding: Rounding = "nearest", saturate: bool = False, random: Value | None = None
) -> Value:
    """The code of each f32 in `format`, as a u32.

    `saturate` is MODE.FP16_OVFL: finite values that overflow, and FNUZ's infinities, give the greatest value. Formats
    with neither infinity nor NaN always saturate. With `random`, its top bits are added below the bits that are kept.
    """
    if format is F16 and rounding == "nearest" and random is None and host().converts_half:
        if saturate:
            x = select((abs(x) > F16.max) & (abs(x) < math.inf), _with_sign_of(const(f32, F16.max), x), x)
        return x.to(f16).unsigned.to(u32)

    width, greatest = format.exponent_bits + format.fraction_bits, greatest_code(format)
    magnitude, negative = x.unsigned & MAGNITUDE, x.signed < 0
    away = {"up": ~negative, "down": negative}.get(rounding)
    code = _round_magnitude(magnitude, format, rounding, away, random)
    is_nan, is_finite = magnitude.signed > INFINITY, magnitude.signed < INFINITY
    beyond = {"negative_zero": 1 << width, "none": greatest}.get(format.non_finite, greatest + 1)
    if saturate or rounding == "zero":
        code = minimum(code, greatest)
    else:
        code = minimum(code, beyond if away is None else select(away, const(u32, beyond), greatest))
    if not (saturate and format.non_finite == "negative_zero"):
        code = select(is_finite, code, beyond)
    sign = x.unsigned >> 31 << width if format.signed else 0
    if format.non_finite == "negative_zero":
        return select(is_nan, 1 << width, select(code == 0, code, code | sign))
    if format.bits == 16:
        payload = magnitude.field(23 - format.fraction_bits, format.fraction_bits) | 1 << format.fraction_bits - 1
        return select(is_nan, code | payload, code) | sign
    if format.bits == 8:
        return select(is_nan, 0xFE if format.non_finite == "ieee" else 0xFF, code | sign)
    return code | sign


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return (x.unsigned & SIGN | magnitude.unsigned).bitcast(f32)


def _round_magnitude(
    magnitude: Value, format: Format, rounding: Rounding, away: Value | None, random: Value | None
) -> Value:
    """The code that a finite magnitude would have if exponents had no upper limit."""
    shift = const(magnitude.type, 23 - format.fraction_bits)
    if format.exponent_bits < F32.exponent_bits:
        least_normal = 128 - format.bias
        field = minimum(maximum(magnitude >> 23, 1), least_normal)
        magnitude -= field - 1 << 23
        unlimited = shift + least_normal - field
        shift = minimum(unlimited, 31)
        if random is not None:
            magnitude >>= minimum(unlimited - shift, 31)
    dropped = (1 << shift) - 1
    if random is not None:
        magnitude += random >> 32 - shift
    elif rounding == "nearest":
        magnitude += (dropped >> 1) + (magnitude >> shift & 1)
    elif away is not None:
        magnitude += select(away, dropped, 0)
    return magnitude >> shift


def make_odd(rounded: Value, too_far: Value, inexact: Value) -> Value:
    """Turns a result rounded to nearest into one rounded to odd. `too_far` says that its magnitude was rounded up."""
    bits = rounded.unsigned
    return (bits - too_far.to(bits.type.element) | inexact.to(bits.type.element)).bitcast(rounded.type)


def round_to_odd(x: Value) -> Value:
    """An f64 as an f32 that is odd if it is inexact, so that rounding it again to 22 bits or fewer rounds only once."""
    rounded = x.to(f32)
    back = rounded.to(f64)
    return make_odd(rounded, abs(back) > abs(x), (back < x) | (back > x))
