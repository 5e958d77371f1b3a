import numpy as np
import pytest

from lanewise.llvm import jit
from lanewise.llvm.control import Variable, constant_table, default_float_mode, define, for_range, if_, routine
from lanewise.llvm.types import f32, i32, i64, ptr, u8, u32, u64
from lanewise.llvm.value import concatenate, const, select


@routine(f32, f32)
def scaled(x, *, factor):
    return x * factor


def test_loops_branches_and_routines_agree_with_numpy():
    def body(data, count):
        total = Variable(const(f32, 0))
        with default_float_mode(), for_range(0, count) as index:
            x = (data + index * 4).load(f32)
            with if_(x < 0) as otherwise:
                total.value -= x
                otherwise()
                total.value += scaled(x, factor=3)
        return total.value

    data = np.arange(-5, 9, dtype=np.float32)
    assert (
        jit.native(define("sum", f32, [ptr, i64], body))(data.ctypes.data, 14)
        == np.where(data < 0, -data, 3 * data).sum()
    )


def test_signedness_belongs_to_the_type():
    def body(x):
        return (x.signed >> 4).to(i64).unsigned ^ (x >> 4).to(u64) ^ select(x.signed < 0, const(u64, 1), 0)

    assert jit.native(define("shifts", u64, [u32], body))(0x80000000) == 0xFFFFFFFFF8000000 ^ 0x08000000 ^ 1


def test_vectors_and_tables():
    def body(out):
        table = constant_table(bytes(range(12))).load(u8[12]).to(i32)
        out.store(concatenate([table[8:], table[:4], table[4:8]]) * 2)

    out = np.zeros(12, np.int32)
    jit.native(define("vectors", None, [ptr], body))(out.ctypes.data)
    assert list(out) == list(np.roll(np.arange(12), 4) * 2)


def test_types_never_convert_by_themselves():
    with pytest.raises(TypeError, match="expected i32"):
        define("mixed", u32, [u32, f32], lambda a, b: a + b)
