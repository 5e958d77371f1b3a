import pickle

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise import formats
from lanewise.formats import find_format
from lanewise.targets import GFX942, GFX950

WITH_DTYPE = [each for each in formats.FORMATS if each not in (formats.XF32, formats.E5M3, formats.U2)]


def decoded(number_format, code):
    """A code's value, from the format's fields alone."""
    rest, fraction = divmod(code, 1 << number_format.fraction_bits)
    sign, exponent = divmod(rest, 1 << number_format.exponent_bits)
    top = exponent == (1 << number_format.exponent_bits) - 1
    if top and number_format.non_finite == "ieee":
        return np.nan if fraction else (-1) ** sign * np.inf
    if top and number_format.non_finite == "all_ones" and fraction == (1 << number_format.fraction_bits) - 1:
        return np.nan
    if number_format.non_finite == "negative_zero" and (sign, exponent, fraction) == (1, 0, 0):
        return np.nan
    normal = exponent > 0 or not number_format.subnormals
    significand = normal + fraction / (1 << number_format.fraction_bits)
    return (-1) ** sign * significand * 2.0 ** ((exponent if normal else 1) - number_format.bias)


@pytest.mark.parametrize("number_format", [each for each in WITH_DTYPE if each.is_float and each.bits <= 16], ids=str)
def test_fields_decode_every_code_as_the_dtype_does(number_format):
    codes = np.arange(1 << number_format.bits).astype(number_format.code_dtype)
    with np.errstate(invalid="ignore"):
        expected = codes.view(number_format.dtype).astype(np.float64)
    np.testing.assert_array_equal([decoded(number_format, code) for code in codes.tolist()], expected)


@pytest.mark.parametrize("number_format", WITH_DTYPE, ids=str)
def test_range_and_lookup(number_format):
    info = (ml_dtypes.finfo if number_format.is_float else ml_dtypes.iinfo)(number_format.dtype)
    assert (number_format.min, number_format.max) == (float(info.min), float(info.max))
    for name in (number_format.name.upper(), number_format.dtype, number_format.dtype.type):
        assert find_format(name) is number_format
    assert pickle.loads(pickle.dumps(number_format)) is number_format


def test_names_follow_the_target_but_dtypes_do_not():
    assert find_format("e4m3", GFX942) is find_format("fp8", GFX942) is formats.FP8_FNUZ
    assert find_format("bf8", GFX950) is formats.BF8
    assert find_format(ml_dtypes.float8_e4m3fn, GFX942) is formats.FP8
    assert find_format(" TF32 ") is formats.XF32
    assert find_format("torch.bfloat16") is formats.BF16


@pytest.mark.parametrize("name", ["f17", np.complex64, ml_dtypes.float8_e4m3, np.dtype(ml_dtypes.float8_e4m3), 3])
def test_unknown_formats(name):
    with pytest.raises(lw.Error, match=r"unknown number format.*bf16"):
        find_format(name)
