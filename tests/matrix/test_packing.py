import itertools

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw

F16 = lw.instruction("gfx942", a="f16")
SPARSE = lw.instruction("gfx942", a="f16", sparse=True)
SCALED = lw.instruction("gfx950", a="fp6", b="fp8", scaled=True)


def test_every_operand_makes_the_round_trip():
    rng = np.random.default_rng(0)
    for inst in lw.instructions() + lw.instructions(a="bf6", b="fp4") + lw.instructions(a="u4"):
        for operand in inst.operands:
            number_format = inst.format(operand)
            shape = (inst.blocks,) * (inst.blocks > 1) + inst.stored_shape(operand)
            codes = rng.integers(0, 1 << number_format.bits, shape, number_format.code_dtype)
            registers = inst.pack(operand, codes)
            assert (registers.dtype, registers.shape) == (np.uint32, (inst.registers[operand], inst.wave))
            matrix = inst.unpack(operand, registers)
            assert (matrix.dtype, matrix.shape, matrix.tobytes()) == (number_format.dtype, shape, codes.tobytes())


def test_six_bit_values_cross_registers():
    codes = np.zeros((16, 128), np.uint8)
    codes[3, 5], codes[3, 10] = 0b101101, 0b110011
    assert SCALED.pack("A", codes)[:3, 3].tolist() == [0b01 << 30, 0b1011 | 0b0011 << 28, 0b11]


def test_values_are_converted():
    assert F16.pack("A", [[1 + 2**-12] * 16] * 16)[0, 0] == 0x3C003C00
    assert F16.pack("A", np.full((16, 16), -np.inf, ">f2"))[0, 0] == 0xFC00FC00
    assert F16.pack("A", np.full((16, 16), 2, ml_dtypes.bfloat16))[0, 0] == 0x40004000
    assert SCALED.pack("scale_a", np.full((16, 4), 2.0), op_sel=1)[0, 0] == 128 << 8
    nibbles = lw.instruction("gfx1201", a="i4")
    registers = nibbles.pack("A", np.full((16, 32), -2))
    assert (registers[0, 0], int(nibbles.unpack("A", registers)[0, 0])) == (0xEEEEEEEE, -2)


@pytest.mark.parametrize(
    ("inst", "operand", "matrix", "message"),
    [
        (F16, "A", np.zeros((16, 8)), r"has shape \(16, 16\), not \(16, 8\)"),
        (F16, "A", np.full((16, 16), 1e6), r"-65504 to 65504, but element \[0\]\[0\] is 1000000"),
        (F16, "A", np.full((16, 16), "1"), "must hold real numbers"),
        (F16, "A", np.zeros((16, 16), complex), "must hold real numbers"),
        (F16, "A", [[1], [1, 2]], "cannot read A"),
        (F16, "index", np.zeros((16, 16)), "has no operand 'index'; it has A, B, C, D"),
        (SPARSE, "C", np.zeros((16, 16)), "adds to D"),
        (SPARSE, "index", np.full((16, 16), 4), "integers from 0 to 3"),
        (SCALED, "A", np.full((16, 128), 64, np.uint8), "codes of 6 bits"),
        (SCALED, "A", np.full((16, 128), np.nan), "is nan"),
        (SCALED, "B", np.zeros((128, 16), ml_dtypes.float8_e4m3fnuz), "OCP E4M3.*FNUZ E4M3"),
        (SCALED, "scale_a", np.full((16, 4), 127), "or codes as uint8"),
        (lw.instruction("gfx942", a="i8"), "A", np.full((16, 32), 128), "from -128 to 127"),
        (lw.instruction("gfx942", a="i8"), "A", np.full((16, 32), 0.5), "integers"),
        (lw.instruction("gfx942", a="f32", blgp=1), "B", np.eye(4, 16), "from the same bits as another element"),
    ],
)
def test_bad_matrices(inst, operand, matrix, message):
    with pytest.raises(lw.Error, match=message):
        inst.pack(operand, matrix)


@pytest.mark.parametrize("registers", [np.zeros((64, 4), np.uint32), np.zeros((4, 64)), np.full((4, 64), 2**32)])
def test_bad_registers(registers):
    with pytest.raises(lw.Error, match=r"uint32\[4, 64\]|32 bits"):
        F16.unpack("D", registers)


def test_rdna3_copies_must_agree():
    inst = lw.instruction("gfx1100", a="f16", wave=64)
    registers = inst.pack("A", np.ones((16, 16)))
    registers[1, 35] += 1
    with pytest.raises(lw.Error, match=r"lanes 3 and 35 hold different values of A\[3\]\[2\]"):
        inst.unpack("A", registers)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e4m3fnuz, ml_dtypes.int4, np.int8])
def test_compression_of_every_legal_group(dtype):
    masks = [mask for mask in itertools.product((0, 1), repeat=4) if sum(mask) <= 2]
    dense = np.asfortranarray((np.array(masks) * [1, 2, 3, 4]).astype(dtype))
    values, positions = lw.compress(dense)
    assert (positions[:, 0] < positions[:, 1]).all()
    assert values.dtype == dtype
    assert (lw.decompress(values, positions) == dense).all()


def test_a_dense_matrix_packs_into_values_and_indices():
    dense = np.tile(np.float16([0, 1, 0, np.nan, 2, 0, 3, 0]), (16, 4))
    index = SPARSE.pack("index", dense, abid=1)
    assert (index == 0b10_00_11_01 << 8).all()
    np.testing.assert_array_equal(SPARSE.unpack("A", SPARSE.pack("A", dense), index=index, abid=1), dense)


def test_compression_names_the_row_and_group():
    dense = np.zeros((16, 32))
    dense[5, 8:11] = 1
    with pytest.raises(lw.Error, match=r"row 5, group 2 \(columns 8 to 11\) has 3 non-zero"):
        SPARSE.pack("A", dense)
    with pytest.raises(lw.Error, match="multiple of 4"):
        lw.compress(np.zeros((4, 6)))
    with pytest.raises(lw.Error, match="row 0, group 1 have the same position"):
        lw.decompress([[1, 2, 3, 4]], [[0, 1, 2, 2]])
