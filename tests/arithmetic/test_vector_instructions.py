from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest

from lanewise.arithmetic.dot import dot, dot_is_exact
from lanewise.arithmetic.exp import _COEFFICIENTS, exp2
from lanewise.formats import BF16, F16, F32, find_format
from lanewise.llvm import f32
from lanewise.targets import GFX90A, GFX950, GFX1100, find_target
from tests.arithmetic.support import elementwise
from tests.support import reference_json


def run_dot(target, formats, a, b, c, lanes):
    count = len(a[0])
    return elementwise(
        lambda c, *codes: dot(target, *formats, codes[:count], codes[count:], c),
        *map(np.uint32, [c, *np.transpose(a), *np.transpose(b)]),
        lanes=lanes,
    )


@pytest.mark.parametrize("lanes", [0, 32])
def test_dot_instructions_match_every_recording(lanes):
    kinds = defaultdict(list)
    for row in reference_json("arithmetic/vectors.json.gz")["vectors"]:
        if row["instruction"].startswith("v_dot"):
            kinds[row["target"], row["a_type"], row["b_type"], row["d_type"]].append(row)
    assert sum(map(len, kinds.values())) == 260
    for (target, *formats), rows in kinds.items():
        a, b, c, d = ([row[key] for row in rows] for key in "abcd")
        assert list(run_dot(find_target(target), list(map(find_format, formats)), a, b, c, lanes)) == d, (
            target,
            formats,
        )


def test_an_unknown_dot_rounds_once_and_says_so():
    assert dot_is_exact(GFX1100, F16) and dot_is_exact(GFX950, BF16)
    assert not dot_is_exact(GFX950, F16) and not dot_is_exact(GFX90A, F16)
    # 2**24 + 1 is a tie, which only the tiny second product breaks.
    factors = [[0x3C00, 0x0001]]
    assert list(run_dot(GFX90A, (F16, F16, F32), factors, factors, [0x4B80_0000], 8)) == [0x4B80_0001]


def exp_model(x):
    """The published model, in Python's integers."""
    if abs(x) < 2.0**-24:
        return 1.0
    z = int(abs(x) * 2**29)
    z = -z - 1 if x < 0 else z
    c0, c1, c2, c3 = (row[(z >> 24) % 32] for row in _COEFFICIENTS)
    f, h = z % 2**24, z % 2**24 // 64
    u, v = c1 * f, round(Fraction(128 * c2 + c3 * h, 128)) * (h * h >> 12)
    linear = round(Fraction(u, 2**24)) if u >= 2**47 else round(Fraction(u, 2**23)) // 2
    curved = 2 * round(Fraction(v, 2**24)) if v >= 2**47 else round(Fraction(v, 2**23))
    return round(Fraction(256 * (c0 + linear) + curved, 2**13)) * 2.0 ** ((z >> 29) - 23)


@pytest.mark.parametrize("lanes", [0, 32])
def test_exp_follows_the_model_and_stays_within_one_ulp(lanes):
    random = np.random.default_rng(0)
    x = np.float32(np.r_[random.uniform(-126, 128, 2000), random.normal(size=2000) ** 9 % 1, -126:128, -(2.0**-24)])
    got = elementwise(exp2, x, types=[f32], lanes=lanes).view(np.float32)
    np.testing.assert_array_equal(got, [exp_model(float(each)) for each in x])
    assert (abs(got - np.exp2(x.astype(np.float64))) <= np.spacing(got)).all()
    special = elementwise(exp2, np.float32([128, np.inf, -126.001, -np.inf, np.nan, -0.0]), types=[f32], lanes=lanes)
    np.testing.assert_array_equal(special.view(np.float32), [np.inf, np.inf, 0, 0, np.nan, 1])
