"""Transposing loads, asynchronous copies, tensor moves and scaled conversions."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from tests.emulator.machine import LDS_BYTES, run

rng = np.random.default_rng(0)


def fields(rows, bits):
    unpacked = np.unpackbits(rows.view(np.uint8), axis=-1, bitorder="little").reshape(len(rows), -1, bits)
    return (unpacked.astype(np.uint32) << np.arange(bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)


def packed(codes, bits):
    spread = (codes[..., None].astype(np.uint32) >> np.arange(bits, dtype=np.uint32) & 1).astype(np.uint8)
    return np.packbits(spread.reshape(len(codes), -1), axis=-1, bitorder="little")


@pytest.mark.parametrize(
    ("target", "name", "bits", "dwords", "source"),
    [
        ("gfx950", "ds_read_b64_tr_b16", 16, 2, lambda lane, n: lane & 48 | lane >> 2 & 3 | 4 * n),
        ("gfx950", "ds_read_b64_tr_b8", 8, 2, lambda lane, n: lane & 48 | lane >> 3 & 1 | 2 * n),
        ("gfx950", "ds_read_b64_tr_b4", 4, 2, lambda lane, n: lane & 48 | n),
        ("gfx950", "ds_read_b96_tr_b6", 6, 3, lambda lane, n: lane & 48 | n),
        ("gfx1250", "ds_load_tr16_b128", 16, 4, lambda lane, n: lane & 24 | n),
        ("gfx1250", "ds_load_tr8_b64", 8, 2, lambda lane, n: lane & 16 | lane >> 1 & 4 | n & 3 | 2 * (n & 4)),
        ("gfx1250", "ds_load_tr6_b96", 6, 3, lambda lane, n: lane >> 2 & 4 | n & 3 | 2 * (n & 12)),
        ("gfx1250", "ds_load_tr4_b64", 4, 2, lambda lane, n: lane >> 1 & 8 | n & 7 | 2 * (n & 8)),
    ],
)
def test_transposing_lds_loads(target, name, bits, dwords, source):
    wave = 64 if target == "gfx950" else 32
    data = rng.integers(0, 2**32, (wave, 4), np.uint32)
    text = f"ds_write_b128 v0, v[4:7] offset:32\n{name} v[0:{dwords - 1}], v0 offset:32"
    out = run(target, text, {0: rng.permutation(wave) * 16, 4: data})
    rows, (lane, n) = fields(data[:, :dwords].copy(), bits), np.indices((wave, 32 * dwords // bits))
    assert (fields(out.rows(0, dwords), bits) == rows[source(lane, n), lane % rows.shape[1]]).all()


@pytest.mark.parametrize("wave", [32, 64])
@pytest.mark.parametrize(("name", "dtype"), [("global_load_tr_b128", np.uint16), ("global_load_tr_b64", np.uint8)])
def test_global_transposing_loads_take_rows_from_the_first_32_lanes(name, dtype, wave):
    data = rng.integers(0, 256, (32, 8)).astype(dtype)
    dwords = 64 * data.itemsize // wave
    offsets = np.where(np.arange(wave) < 32, np.arange(wave) * 8 * data.itemsize, 1 << 30)
    out = run("gfx1201", f"{name} v[4:{3 + dwords}], v0, s[0:1]", {0: offsets}, {0: data}, wave=wave, memory=[data])
    expected = data.reshape(4, 8, 8).transpose(0, 2, 1).reshape(32, 8)
    assert (out.rows(4, dwords, dtype) == np.vstack(np.hsplit(expected, wave // 32))).all()


READ_LDS = "\n".join(f"ds_load_b128 v[{32 + 4 * n}:{35 + 4 * n}], v31 offset:{16 * n}" for n in range(8))
WRITE_LDS = "\n".join(f"ds_store_b128 v31, v[{32 + 4 * n}:{35 + 4 * n}] offset:{16 * n}" for n in range(8))


def with_lds(text, lds, v=(), s=(), **options):
    """LDS after `text`, on gfx1250."""
    v = {**dict(v), 31: np.arange(32) * 128, 32: lds.reshape(32, -1)}
    return run("gfx1250", f"{WRITE_LDS}\n{text}\n{READ_LDS}", v, s, **options).rows(32, 32).ravel()


@pytest.mark.parametrize("size", [1, 4, 8, 16])
@pytest.mark.parametrize(
    "name", ["global_load_async_to_lds", "cluster_load_async_to_lds", "global_store_async_from_lds"]
)
def test_asynchronous_copies_drop_masked_lanes_before_global_memory(name, size):
    lds, data = rng.integers(0, 256, (2, LDS_BYTES), np.uint8)
    places, offsets, masked = rng.permutation(32) * 32, rng.permutation(32) * 64, rng.random(32) < 0.3
    expected_lds, expected_data = lds.copy(), data.copy()
    for place, offset in zip(places[~masked] + 16, offsets[~masked] + 16, strict=True):
        if "load" in name:
            expected_lds[place : place + size] = data[offset : offset + size]
        else:
            expected_data[offset : offset + size] = lds[place : place + size]
    v = {0: np.where(masked, 0x7FFFFFFF, places), 1: np.where(masked, 1 << 30, offsets)}
    text = f"{name}_b{8 * size} {'v0, v1' if 'load' in name else 'v1, v0'}, s[0:1] offset:16"
    assert (with_lds(text, lds, v, {0: data}, memory=[data]) == expected_lds).all()
    assert (data == expected_data).all()


def tensor_descriptor(array, tile, lds_address=0, pad=None, extra=(0, 0, 0, 0)):
    """s[0:19] for a view, laid out as Triton's driver does."""
    extents, tile = ([*reversed(sizes), 0, 0, 0, 0] for sizes in (array.shape, tile))
    strides = [stride // array.itemsize for stride in reversed(array.strides)][1:] + [0] * 4
    padding = 1 << 20 | pad[0].bit_length() - 4 << 22 | pad[1] // 4 - 1 << 25 if pad else 0
    groups = [
        1 | lds_address << 32 | array.ctypes.data << 64 | 2 << 126,
        array.itemsize.bit_length() - 1 << 16 | padding | extents[0] << 48 | extents[1] << 80 | tile[0] << 112
        | tile[1] << 128 | tile[2] << 144 | strides[0] << 160 | strides[1] << 208,
        extents[2] | extents[3] << 32 | strides[2] << 64 | tile[3] << 112,
        strides[3] | extents[4] << 48 | tile[4] << 80,
    ]  # fmt: skip
    data = b"".join((a | b).to_bytes(n, "little") for a, b, n in zip(groups, extra, (16, 32, 16, 16), strict=True))
    return {0: np.frombuffer(data, np.uint32)}


LOAD_TENSOR, STORE_TENSOR = (
    f"tensor_{verb} s[0:3], s[4:11], s[12:15], s[16:19]" for verb in ("load_to_lds", "store_from_lds")
)


@pytest.mark.parametrize("seed", range(60))
def test_tensor_moves(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = seed % 5 + 1, [np.uint8, np.uint16, np.uint32, np.uint64][seed % 4]
    tile = [*rng.integers(1, 3 if rank > 3 else 4, rank - 1).tolist(), int(rng.choice([3, 8, 16]))]
    shape = [size if rng.random() < 0.5 else int(rng.integers(1, size + 3)) for size in tile]
    base = rng.integers(1, 256, [size + 2 for size in shape]).astype(dtype)
    array, both = base[tuple(map(slice, shape))], tuple(slice(min(pair)) for pair in zip(shape, tile, strict=True))
    lds, pad = rng.integers(0, 256, LDS_BYTES, np.uint8), [None, (8, 4), (64, 16)][seed % 3]
    descriptor, block = tensor_descriptor(array, tile, 64, pad), np.zeros(tile, dtype)

    block[both] = array[both]
    expected, at = lds.copy(), np.arange(block.nbytes)
    expected[64 + at + (at // pad[0] * pad[1] if pad else 0)] = block.view(np.uint8).ravel()
    assert (with_lds(LOAD_TENSOR, lds, s=descriptor, memory=[array]) == expected).all()

    expected = base.copy()
    expected[both] = lds[64 : 64 + block.nbytes].view(dtype).reshape(tile)[both]
    with_lds(STORE_TENSOR, lds, s=descriptor, memory=[array])
    assert (base == expected).all()


@pytest.mark.parametrize("bits", [16, 32])
def test_tensor_gather(bits):
    array, rows = rng.integers(1, 256, (9, 24), np.uint8), [8, 0, 9, 3, 3, 700, 5]
    indices = sum(row << bits * n for n, row in enumerate(rows))
    extra = (1 << 31 | (bits == 32) << 30, 0, indices % 2**128, indices >> 128)
    descriptor = tensor_descriptor(array, (len(rows), 32), extra=extra)
    lds = with_lds(LOAD_TENSOR, np.full(LDS_BYTES, 255, np.uint8), s=descriptor, memory=[array])
    assert (lds[: 32 * len(rows)].reshape(-1, 32) == np.pad(array, ((0, 700), (0, 8)))[rows]).all()
    assert (lds[32 * len(rows) :] == 255).all()


def test_tensor_iteration_and_barrier():
    array, lds = rng.integers(1, 256, (7, 8), np.uint8), np.zeros(LDS_BYTES, np.uint8)
    lds[1024:1032].view(np.uint32)[:] = 0, 5
    extra = (0, 1 << 19 | 1 << 18 | 1024 >> 3 << 32, 32 << 32 | 24 << 64 | 2 << 112, 0)
    lds = with_lds(LOAD_TENSOR, lds, s=tensor_descriptor(array, (2, 8), extra=extra), memory=[array])
    assert (lds[:96].reshape(3, 4, 8)[:, :2] == np.pad(array, ((0, 2), (0, 0))).reshape(3, 3, 8)[:, :2]).all()
    assert lds[1024:1032].view(np.uint32).tolist() == [7 << 29 | 5, 5]


@pytest.mark.parametrize(("word", "bit"), [(0, 0), (3, 31)])
def test_a_tensor_descriptor_with_no_count_or_no_type_does_nothing(word, bit):
    words = tensor_descriptor(np.ones((8, 64), np.uint8), (8, 64))[0].copy()
    words[word] ^= 1 << bit
    assert not with_lds(LOAD_TENSOR, np.zeros(LDS_BYTES, np.uint8), s={0: words}).any()


def test_tensor_moves_are_checked():
    array = np.zeros((8, 64), np.uint8)
    for text, descriptor, given, message in [
        (LOAD_TENSOR, tensor_descriptor(array, (8, 64)), array[:7], "past the end"),
        (STORE_TENSOR, tensor_descriptor(array[1:], (7, 64)), array[2:], "before the start"),
        (LOAD_TENSOR, tensor_descriptor(array, (8, 64), LDS_BYTES - 500), array, "of LDS"),
        (STORE_TENSOR, tensor_descriptor(array, (60000, 60000)), array, "64 MiB"),
    ]:
        with pytest.raises(lw.KernelError, match=message):
            run("gfx1250", text, s=descriptor, memory=[given])
    assert not array.any()


SMALL = {
    "fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2, "fp6": ml_dtypes.float6_e2m3fn,
    "bf6": ml_dtypes.float6_e3m2fn, "fp4": ml_dtypes.float4_e2m1fn,
}  # fmt: skip
WIDE = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def registers(first, bits):
    return f"v[{first}:{first + -(-bits // 32) - 1}]"


def random_codes(small, shape):
    codes = rng.integers(0, 1 << ml_dtypes.finfo(SMALL[small]).bits, shape).astype(np.uint8)
    return np.where(np.isfinite(codes.view(SMALL[small]).astype(np.float32)), codes, 1)


def padded(rows):
    return np.pad(rows.view(np.uint8), ((0, 0), (0, -rows[0].nbytes % 4)))


@pytest.mark.parametrize(
    ("target", "packing", "count", "small", "wide"),
    [
        *(("gfx950", "pk", 2, *pair) for pair in itertools.product(("fp8", "bf8", "fp4"), WIDE)),
        ("gfx950", "pk32", 32, "fp6", "f16"),
        ("gfx1250", "pk8", 8, "fp4", "bf16"),
        ("gfx1250", "pk8", 8, "bf8", "f32"),
        ("gfx1250", "pk16", 16, "bf6", "f32"),
    ],
)
def test_scaled_conversions(target, packing, count, small, wide):
    wave, info = 64 if target == "gfx950" else 32, ml_dtypes.finfo(SMALL[small])
    exponents = rng.integers(-5, 1, wave)
    scales = (2.0**exponents * rng.uniform(-1.9, -1, wave)).astype(np.float32)  # only the exponent counts
    values = (rng.uniform(-1, 1, (wave, count)) ** 5 * float(info.max) * 2.0 ** exponents[:, None]).astype(WIDE[wide])
    small_bits, wide_bits = count * info.bits, 8 * values[0].nbytes
    sources = "v8, v9" if (count, wide) == (2, "f32") else registers(8, wide_bits)
    text = f"v_cvt_scalef32_{packing}_{small}_{wide} {registers(0, small_bits)}, {sources}, v7"
    codes = (values.astype(np.float64) / 2.0 ** exponents[:, None]).astype(SMALL[small])
    out = run(target, text, {7: scales, 8: values})
    assert (out.rows(0, 6)[:, : small_bits // 8] == packed(codes.view(np.uint8), info.bits)).all()
    assert small_bits >= 32 or (out.v[0] >> 16 == 0xDEAD).all()

    codes = random_codes(small, (wave, count))
    if target == "gfx1250":
        exponents = np.tile(exponents[:16], 2)
        scales = (exponents + 127) * 0x01010101
    text = f"v_cvt_scale{'f32' * (target == 'gfx950')}_{packing}_{wide}_{small} {registers(8, wide_bits)}, "
    out = run(target, text + f"{registers(0, small_bits)}, v7", {7: scales, 0: padded(packed(codes, info.bits))})
    expected = (codes.view(SMALL[small]).astype(np.float64) * 2.0 ** exponents[:, None]).astype(WIDE[wide])
    assert (out.rows(8, wide_bits // 32) == expected.view(np.uint8)).all()


def test_scaled_conversions_choose_bytes_and_halves():
    one = np.float32(1)
    text = """
        v_cvt_scalef32_f32_fp8 v10, v0, v1 op_sel:[1,1,0]
        v_cvt_scalef32_f16_fp8 v11, v0, v1 op_sel:[0,1,1]
        v_cvt_scalef32_pk_f16_fp8 v12, v0, v1 op_sel:[1,0,0]
        v_cvt_scalef32_pk_f16_fp4 v13, v0, v1 op_sel:[1,0,0]
        v_cvt_scalef32_pk_fp8_f32 v14, v1, -v1, 0.5 op_sel:[0,0,0,1]
        v_cvt_scalef32_pk_fp4_f32 v15, v1, -v1, 0.5 op_sel:[0,0,0,1]
        v_cvt_scalef32_sr_fp8_f32 v16, v2, -1, v1 op_sel:[0,0,1,0]
        v_cvt_scalef32_sr_fp8_f32 v17, v2, 0, v1 op_sel:[0,0,1,1]
        v_cvt_scalef32_2xpk16_fp6_f32 v[18:23], v[32:47], v[48:63], 1.0
    """
    v = {0: 0x48403830, 1: one, 2: one * 1.01, 32: np.ones((64, 16), np.float32), 48: np.zeros((64, 16), np.float32)}
    assert [hex(word) for word in run("gfx950", text, v).v[10:19, 5]] == [
        "0x40800000", "0x4000000b", "0x44004000", "0x3e008000", "0xc040000e", "0xdec4000f", "0xdead3910", "0x38ad0011",
        "0x8008008",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("small", "select", "lanes", "bytes_"),
    [
        ("fp4", 0, 0, (0, 1)), ("fp4", 3, 16, (2, 3)), ("fp4", 5, 16, (0, 2)), ("fp4", 6, 0, (1, 3)),
        ("fp8", 0, 0, (0, 0)), ("fp8", 2, 0, (2, 2)), ("fp8", 5, 16, (1, 1)),
        ("fp8", 8, 0, (0, 1)), ("fp8", 11, 16, (2, 3)),
    ],
)  # fmt: skip
def test_scale_selection(small, select, lanes, bytes_):
    exponents = rng.integers(1, 255, (32, 4), np.uint8)
    text = f"v_cvt_scale_pk8_f32_{small} v[2:9], {'v0' if small == 'fp4' else 'v[0:1]'}, v2 scale_sel:{select}"
    out = run("gfx1250", text, {0: 0x22222222 if small == "fp4" else 0x38383838, 2: exponents})
    assert (out.v[2] >> 23 == np.concatenate([exponents[lanes : lanes + 16, byte] for byte in bytes_])).all()


@pytest.mark.parametrize(("bits", "sources"), [(4, "v1, v0"), (6, "v2, v[0:1]"), (8, "v[2:3], v[0:1]")])
def test_table_look_up(bits, sources):
    table, indices = rng.integers(0, 1 << bits, (32, 16)), rng.integers(0, 16, (32, 16))
    text = f"v_perm_pk16_b{bits}_u4 {registers(8, 16 * bits)}, {sources}, v[4:5]"
    out = run("gfx1250", text, {0: packed(table, bits), 4: packed(indices, 4)})
    assert (fields(out.rows(8, bits // 2), bits) == np.take_along_axis(table, indices, 1)).all()
