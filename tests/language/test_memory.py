import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise import language as kl

WAVES = [("gfx908", 64), ("gfx950", 64), ("gfx1100", 32), ("gfx1100", 64), ("gfx1201", 64), ("gfx1250", 32)]


@lw.kernel
def copy(source: kl.View, result: kl.View, prepare: object = lambda view: view):
    view = prepare(source)
    x, y = kl.grid(kl.ceil_div(result.shape[0], 16), kl.ceil_div(result.shape[1], 64), waves=2)
    kl.tile_of(view, (16, 64)).load_checked(view, x * 16, y * 64).store_checked(result, x * 16, y * 64)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, ml_dtypes.bfloat16, np.float64, ml_dtypes.int4], ids=str)
def test_views_of_every_order_and_alignment(dtype):
    base = np.random.default_rng(0).integers(-7, 7, (48, 160)).astype(dtype)
    for view in (base, base.T, base[1:40, 3:77], base[::-1, ::2], np.broadcast_to(base[0], (3, 160)), base[:0]):
        padded = np.ones((view.shape[0] + 1, view.shape[1] + 16), dtype)
        copy(view, padded[:-1, :-16])
        np.testing.assert_array_equal(padded, np.pad(view, ((0, 1), (0, 16)), constant_values=1))


@pytest.mark.parametrize(
    "prepare", [lambda v: v[1, 2:-3, ::3], lambda v: v[:, -1].T, lambda v: v[2][5:900, 8:], lambda v: v[0, 30:10]]
)
def test_indexing_agrees_with_numpy(prepare):
    source, result = np.arange(3 * 40 * 48, dtype=np.float32).reshape(3, 40, 48), np.ones((50, 50), np.float32)
    copy(source, result, prepare)
    expected = prepare(source)
    np.testing.assert_array_equal(result, np.pad(expected, [(0, 50 - size) for size in expected.shape]))


@pytest.mark.parametrize("dtype", [kl.fp4, kl.fp6, kl.u2], ids=str)
@pytest.mark.parametrize("columns", [64, 20])
def test_packed_elements(dtype, columns):
    codes = np.random.default_rng(0).integers(0, 1 << dtype.bits, (5, columns), np.uint8)
    bits = np.unpackbits(codes[..., None], axis=-1, count=dtype.bits, bitorder="little")
    packed = np.packbits(bits.reshape(5, -1), axis=-1, bitorder="little")
    result = np.zeros(codes.shape, dtype.format.dtype)
    copy(packed, result, lambda view: view.unpacked(dtype))
    np.testing.assert_array_equal(result.view(np.uint8), codes)


def test_aligned_arrays_get_wide_accesses_through_a_mapping():
    def flipped(view):
        return view.mapped((48, 240), lambda row, k: (47 - row, k // 24, k % 24, row != 5))

    @lw.kernel
    def gather(source: kl.FixedView, result: kl.View):
        copy.function(source, result, flipped)

    source, result = np.arange(48 * 240, dtype=np.int16).reshape(48, 10, 24), np.ones((48, 240), np.int16)
    gather(source, result)
    np.testing.assert_array_equal(result, source[::-1].reshape(48, 240) * (np.arange(48) != 5)[:, None])
    accesses = [word for word in gather.compile(source, result).assembly.split() if word.startswith("buffer_")]
    assert accesses == ["buffer_load_dwordx4", "buffer_store_dwordx4"]


def test_an_array_past_four_gigabytes():
    source = np.zeros((3, 1 << 29), np.float32)[:, :64]  # untouched pages take no memory
    source[:] = np.arange(192).reshape(3, 64)
    result = np.zeros((3, 64), np.float32)
    copy(source, result)
    np.testing.assert_array_equal(result, source)


@pytest.mark.parametrize("stride", [40, -40])
def test_a_pointer_and_a_stride(stride):
    @lw.kernel
    def gram(flat, out, stride: kl.i32):
        b = flat.strided((35, 16), (stride, 1), start=1400)
        tiling = kl.Tiling(kl.instruction(a="f16"))
        tiling.product(b.T, b, *tiling.grid(16, 16)).store(out)

    flat, out = np.random.default_rng(0).integers(-3, 4, 2800).astype(np.float16), np.zeros((16, 16), np.float32)
    gram(flat, out, stride)
    b = flat[1400 + np.arange(35)[:, None] * stride + np.arange(16)]
    np.testing.assert_array_equal(out, b.T @ b)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    source, result = torch.randn(20, 30).bfloat16().T, torch.zeros(30, 20)
    copy(source, result)
    assert torch.equal(result, source.float())


@pytest.mark.parametrize(("target", "wave"), WAVES)
def test_lanes_waves_and_lds(target, wave):
    @lw.kernel
    def exchange(out: kl.View):
        thread, lds = kl.thread_id(), kl.shared(kl.i32, kl.workgroup_size())
        lds[thread] = thread
        kl.barrier()
        wide = thread.to(kl.i64) << 33 | 1
        results = lds[kl.workgroup_size() - 1 - thread], kl.shuffle(wide, thread * 5), kl.shuffle_xor(thread, 17)
        results += kl.wave_id(), kl.count_bits(kl.ballot(thread % 4 == 0)), kl.workgroup_count(1) + kl.workgroup_id(1)
        for row, result in enumerate(results):
            out.store(result, row, thread, mask=kl.workgroup_id(1) == 2)

    out, thread = np.zeros((6, 128), np.int64), np.arange(128)
    exchange[(1, 3), 128](out, target=target, wave=wave)
    shuffled = (thread // wave * wave + thread * 5 % wave) << 33 | 1
    np.testing.assert_array_equal(
        out, [127 - thread, shuffled, thread ^ 17, thread // wave, [wave // 4] * 128, [5] * 128]
    )


@pytest.mark.parametrize("target", ["gfx908", "gfx942", "gfx1201"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32, np.float64])
def test_atomics(target, dtype):
    @lw.kernel
    def gather(x: kl.View, out: kl.View, winners: kl.View):
        i = kl.workgroup_id() * 64 + kl.thread_id()
        for place, operation in enumerate(("add", "min", "max")):
            out.atomic(operation, x.load(i), place, mask=i < x.shape[0])
        if winners.compare_exchange(0, 1, 0) == 0:
            winners.atomic("or", 6, 1)
            winners.atomic("add", 1, 2)

    x, out, winners = np.arange(3, 203).astype(dtype), np.array([0, 50, 50], dtype), np.zeros(3, np.int32)
    gather[4, 64](x, out, winners, target=target)
    assert (out.tolist(), winners.tolist()) == ([x.sum(), 3, 202], [1, 6, 1])


def test_scalar_arguments():
    @lw.kernel
    def store(out, a, b, c, d: kl.f16, e: kl.u64, f: kl.Scalar, absent: kl.View | None = None, *, g: float = 0.5):
        for index, value in enumerate((a, b, c, d, e, f, absent is None, g)):
            out[index] = value

    out = np.zeros(8)
    store[1, 1](out, -3, 0.1, True, 0.1, 2**63, np.int8(-5))
    assert out.tolist() == [-3, np.float32(0.1), 1, np.float16(0.1), 2**63, -5, 1, 0.5]
