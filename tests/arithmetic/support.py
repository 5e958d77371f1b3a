"""Running elementwise emitters on arrays, and operands that exercise the arithmetic."""

import numpy as np

from lanewise.llvm import define, for_range, i64, jit, ptr, u32


def elementwise(emit, *arrays, types=None, lanes=8):
    """The 32-bit results of `emit` on arrays, taken `lanes` at a time (0 for scalars), as uint32."""
    types = [type[lanes] for type in types or [u32] * len(arrays)]
    count = len(arrays[0])
    groups = -(-count // (lanes or 1))

    def body(out, count, *sources):
        with for_range(0, count) as index:
            result = emit(
                *((source + index * type.size).load(type) for source, type in zip(sources, types, strict=True))
            )
            (out + index * result.type.size).store(result)

    padded = [np.resize(array, groups * (lanes or 1)) for array in arrays]
    out = np.zeros(len(padded[0]), np.uint32)
    function = define("elementwise", None, [ptr, i64, *[ptr] * len(arrays)], body)
    jit.native(function)(out.ctypes.data, groups, *(array.ctypes.data for array in padded))
    return out[:count]
