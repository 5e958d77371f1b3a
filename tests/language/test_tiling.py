import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from examples.attention import attention, reference
from examples.gemm import gemm
from lanewise import language as kl
from lanewise.targets import TARGETS
from tests.language.test_catalogue import random_matrix, random_operands

EXAMPLES = sorted(path for path in Path(__file__).parents[2].glob("examples/*.py") if "@lw.kernel" in path.read_text())


def embedded(matrix, order, padding):
    """A copy of `matrix` inside a larger array of NaNs, and that array."""
    whole = np.full((matrix.shape[0] + padding, matrix.shape[1] + padding), np.nan, matrix.dtype, order)
    view = whole[: matrix.shape[0], : matrix.shape[1]]
    view[:] = matrix
    return view, whole


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(
    ("shape", "orders", "padding", "options"),
    [
        ((136, 152, 72), "CCC", 8, {}),
        ((67, 35, 45), "FCF", 3, {"block": (32, 64, 32), "waves": (1, 2)}),
        ((100, 72, 104), "CFC", 4, {"block": (96, 64, 96), "waves": (2, 4)}),
        ((1, 1, 1), "FFF", 0, {"block": (16, 16, 32), "waves": (1, 1)}),
    ],
)
def test_the_example_gemm(target, shape, orders, padding, options):
    a, b, _ = random_operands(np.random.default_rng(0), lw.instruction(target, a="f16"), *shape)
    matrices = [embedded(*each, padding) for each in zip((a, b, np.zeros(shape[:2], np.float32)), orders, strict=True)]
    gemm(*(view for view, _ in matrices), device=lw.Device(target, check="all"), **options)
    c, whole = matrices[2]
    np.testing.assert_array_equal(c, lw.matmul(a, b, target=target))
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-3)
    assert np.isnan(whole).sum() == whole.size - c.size


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_the_main_loop_loads_each_byte_once_without_conflicts(target):
    a, c = np.ones((512, 512), np.float16), np.zeros((128, 128), np.float32)
    with lw.profile() as profile:
        gemm(a[:128], a[:, :128], c, target=target)
    (kernel,) = profile.kernels
    assert kernel.total.lds_conflict_cycles == 0
    assert kernel.total.least_cache_lines * 128 == 2 * a[:128].nbytes + c.nbytes


@pytest.mark.parametrize("staging", ["lds", "double"])
def test_ranges_of_steps_past_the_end_and_in_an_outer_loop(staging):
    @lw.kernel
    def parts(a, b, c, share):
        tiling = kl.Tiling(kl.instruction(a="f16"), (32, 32, 16), (2, 2), staging=staging)
        tiling.grid(32, 32)
        for part in range(c.shape[0]):
            tiling.product(a, b, 0, 0, part * share, (part + 1) * share).store(c[part])

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 32, 120)).astype(np.float16)
    c = np.ones((5, 32, 32), np.float32)
    parts(a, b.T, c, 3, device=lw.Device("gfx942", check="all"))
    np.testing.assert_array_equal(c, [a[:, k : k + 48] @ b.T[k : k + 48] for k in range(0, 240, 48)])


def test_an_empty_sum_is_zero():
    c = np.ones((4, 4), np.float32)
    gemm(np.ones((4, 0), np.float16), np.ones((0, 4), np.float16), c)
    assert not c.any()


@lw.kernel
def product(a, b, c, index, scale_a, scale_b, inst: object, staging: str, waves: tuple):
    block = (inst.m * waves[0] * 2, inst.n * waves[1], inst.k * 2)
    tiling = kl.Tiling(inst, block, waves, staging=staging)
    row, column = tiling.grid(*c.shape)
    tiling.product(a, b, row, column, index=index, scale_a=scale_a, scale_b=scale_b).store_checked(c, row, column)


KINDS = [
    ("gfx908", {"a": "bf16", "m": 32, "n": 32, "blocks": 1}),
    ("gfx90a", {"a": "f64"}),
    ("gfx90a", {"a": "i8"}),
    ("gfx942", {"a": "xf32"}),
    ("gfx942", {"a": "fp8", "b": "bf8"}),
    ("gfx942", {"a": "f16", "sparse": True}),
    ("gfx950", {"a": "bf16", "m": 32, "n": 32}),
    ("gfx950", {"a": "i8", "sparse": True, "m": 32}),
    ("gfx950", {"a": "fp4", "b": "bf6", "scale_block": 32, "m": 32}),
    ("gfx1100", {"a": "f16", "d": "f16", "wave": 64}),
    ("gfx1151", {"a": "i4"}),
    ("gfx1201", {"a": "bf16", "wave": 64}),
    ("gfx1201", {"a": "i4", "k": 16, "wave": 64}),
    ("gfx1201", {"a": "fp8", "sparse": True}),
    ("gfx1250", {"a": "bf16", "c": "f32", "d": "bf16"}),
    ("gfx1250", {"a": "fp8", "sparse": True}),
    ("gfx1250", {"a": "fp4", "m": 32, "scale_block": 16}),
    ("gfx1250", {"a": "f32"}),
]


@pytest.mark.parametrize(("target", "query"), KINDS, ids=str)
def test_tiled_products_have_the_bits_of_matmul(target, query):
    inst, number = lw.instruction(target, **query), KINDS.index((target, query))
    dense, b, scales = random_operands(np.random.default_rng(number), inst, 70, 48, 3 * inst.k + inst.k % 8)
    expected = lw.matmul(dense, b, instruction=inst, **scales)
    a, index = lw.compress(dense) if inst.sparse else (dense, None)
    for staging, waves, order in (("lds", (2, 2), "C"), (("double", "registers")[number % 3 == 0], (1, 2), "F")):
        c = np.zeros_like(expected)
        arguments = a, np.asarray(b, order=order), c, index, scales.get("scale_a"), scales.get("scale_b")
        with lw.profile() as profile:
            product(*arguments, inst, staging, waves, device=lw.Device(target, check="all"), wave=inst.wave)
        np.testing.assert_array_equal(c, expected)
        assert profile.kernels[0].total.lds_conflict_cycles == 0


@pytest.mark.parametrize(("target", "dtype"), [("gfx1100", kl.f32), ("gfx1201", kl.f64), ("gfx942", kl.i8)], ids=str)
def test_vector_fma(target, dtype):
    @lw.kernel
    def fallback(a, b, c):
        tiling = kl.Tiling(kl.vector_fma(a.dtype), (32, 32, 8), (2, 2))
        row, column = tiling.grid(*c.shape)
        tiling.product(a, b, row, column).store_checked(c, row, column)

    rng = np.random.default_rng(0)
    a, b, c = random_matrix(rng, dtype.format, (37, 21)), random_matrix(rng, dtype.format, (21, 40)), np.zeros((37, 40))
    fallback(a, b, c, device=lw.Device(target, check="all"))
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-12 if dtype.bits != 32 else 1e-5)


FAMILIES = [("gfx90a", 64, 32), ("gfx950", 64, 16), ("gfx1100", 32, 16), ("gfx1100", 64, 16), ("gfx1201", 64, 16)]


@pytest.mark.parametrize(("target", "wave", "size"), FAMILIES)
@pytest.mark.parametrize("waves", [(1, 1), (2, 2)])
def test_copies_between_every_pair_of_layouts(target, wave, size, waves):
    side = 32 * waves[0]

    @lw.kernel
    def convert(x: kl.FixedView, out: kl.FixedView):
        tiling = kl.Tiling(kl.instruction(a="f16", m=size, n=size, blocks=1), (side,) * 3, waves)
        part = kl.wave_id() if waves == (1, 1) else 0
        for number, (source, result) in enumerate(itertools.permutations((tiling.a, tiling.b, tiling.d), 2)):
            result.copy(source.load(x[part])).store(out[number, part])

    x = np.random.default_rng(0).standard_normal((4 // waves[0] ** 2, side, side)).astype(np.float16)
    out = np.zeros((6, *x.shape), np.float32)
    convert[1, 4 * wave](x, out, device=lw.Device(target, check="all"), wave=wave)
    assert (out == x).all()


@pytest.mark.parametrize(("target", "wave", "size"), FAMILIES)
def test_reductions_and_broadcasting(target, wave, size):
    @lw.kernel
    def statistics(x, bias, rows, columns, out):
        tiling = kl.Tiling(kl.instruction(a="f16", m=size, n=size, blocks=1), (64, 128, 32), (2, 2))
        tiling.grid(64, 128)
        tile = tiling.d.load_checked(x, other=-1000)
        tile.max(axis=1).store(rows)
        tile.T.min(-1).atomic_add(columns)
        inside = tiling.d.fill_checked(2, x.shape, 0, 0)
        (tile * inside - tile.sum(0) + tiling.d.reduced(0).load(bias)).apply(lambda v, i, j: v + i * j).store(out)

    x, bias = np.random.default_rng(0).integers(-99, 99, (60, 120), np.int32), np.arange(128, dtype=np.int32)
    rows, columns, out = np.zeros(64, np.int32), np.ones(128, np.int32), np.zeros((64, 128), np.int32)
    statistics(x, bias, rows, columns, out, device=lw.Device(target, check="all"), wave=wave)
    tile = np.pad(x, ((0, 4), (0, 8)), constant_values=-1000)
    assert (rows == tile.max(1)).all() and (columns == tile.min(0) + 1).all()
    assert (out == 2 * np.pad(x, ((0, 4), (0, 8))) - tile.sum(0) + bias + np.outer(range(64), range(128))).all()


@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_a_result_feeds_the_next_product_without_lds(target):
    @lw.kernel
    def chain(a: kl.FixedView, b: kl.FixedView, c: kl.FixedView, d: kl.FixedView):
        tiling = kl.Tiling(kl.instruction(a="f16", d="f32"), (32, 32, 32))
        tiling.grid(32, 32)
        tiling.mad(tiling.mad(a, b).to(kl.f16), c).store(d)

    a, b, c = np.random.default_rng(0).integers(-3, 4, (3, 32, 32)).astype(np.float16)
    d = np.zeros((32, 32), np.float32)
    chain(a, b, c, d, target=target)
    np.testing.assert_allclose(d, a.astype(np.float32) @ b @ c, atol=0.1)  # RDNA3 is inexact even on small integers
    compiled = chain.compile(a, b, c, d, target=target)
    assert compiled.resources.lds_bytes == 0
    assert ("bpermute" in compiled.assembly) == (target == "gfx1100")  # whose operands are repeated in both halves


@pytest.mark.parametrize("target", ["gfx950", "gfx1100", "gfx1250"])
def test_attention(target):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 100, 64)).astype(np.float16)
    out = np.empty_like(q)
    attention(q, k, v, out, True, device=lw.Device(target, check="all"))
    np.testing.assert_allclose(out, reference(q, k, v, True), atol=2e-3)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_examples_run(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
