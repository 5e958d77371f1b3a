"""The arrays that operators take and give."""

import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.errors import Error
from lanewise.formats import Format, find_format
from lanewise.host_memory import reporting_shortage, require_memory
from lanewise.runtime.arrays import as_numpy

Array = NDArray[Any]


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def read_array(value: Any, name: str) -> Array:
    """A NumPy view of the argument. It is copied only if a GPU could not address its elements."""
    if isinstance(value, list | tuple | int | float | np.generic):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise Error(f"{name} is not an array: {error}") from None
    array = np.asarray(as_numpy(value.resolve_neg() if is_tensor(value) else value, name))
    if array.dtype.isnative and array.flags.aligned and not any(s % (array.itemsize or 1) for s in array.strides):
        return array
    return array.astype(array.dtype.newbyteorder("="))


@functools.cache
def _find_format(dtype: Any) -> Format:
    return find_format(str(dtype) if str(dtype).startswith("torch.") else dtype)


def format_of(dtype: Any, name: str) -> Format:
    try:
        return _find_format(dtype)
    except (Error, TypeError):
        raise Error(
            f"{name} is {dtype}, which the operators do not take; use float64, float32, float16, int8, uint8, int32, "
            "or one of ml_dtypes' bfloat16, float8, float6, float4 and int4 types"
        ) from None


def whole_numbers(value: Any, name: str, count: int | None, least: int) -> tuple[int, ...]:
    """`count` of them, for which one may stand."""
    try:
        numbers = tuple(map(operator.index, value if isinstance(value, Sequence) or np.ndim(value) else [value]))
    except TypeError:
        raise Error(f"{name} takes whole numbers, not {value!r:.60}") from None
    if count is not None and len(numbers) not in (1, count):
        raise Error(f"{name} takes {'one number' if count == 1 else f'one number or {count}'}, not {value!r:.60}")
    if not all(least <= number < 1 << 30 for number in numbers):
        raise Error(f"{name} must be at least {least} and below 2**30, not {value!r:.60}")
    return numbers * count if count and len(numbers) == 1 else numbers


@reporting_shortage("the result")
def zeros(shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int] | None = None) -> Array:
    """`order` lists the axes from the outermost in memory to the innermost."""
    require_memory(math.prod(shape) * dtype.itemsize, f"a result of shape {tuple(shape)}")
    if order is None:
        return np.zeros(shape, dtype)
    return np.zeros([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def as_tensor(array: Array) -> Any:
    import torch

    dtype = getattr(torch, array.dtype.name, None)
    if dtype is None:
        raise Error(f"torch has no {array.dtype}; pass NumPy arrays, or choose another dtype")
    if not array.size:
        return torch.zeros(array.shape, dtype=dtype)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
