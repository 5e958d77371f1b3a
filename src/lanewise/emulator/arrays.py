"""Where an array's bytes are."""

from typing import Any, NamedTuple

import numpy as np

from lanewise.errors import Error


class Span(NamedTuple):
    """Memory that a kernel may reach. A view's span is its own, not its base's."""

    start: int
    end: int
    writable: bool
    name: str  # for messages
    address: int = 0  # of the first element


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "data_ptr") or hasattr(value, "__dlpack__")


def span_of(array: Any, name: str) -> tuple[Span, object]:
    """The span of a NumPy, torch or DLPack array, and the object that keeps that memory alive."""
    if hasattr(array, "data_ptr") and hasattr(array, "stride"):
        if not array.is_cpu:
            raise Error(f"{name} is a tensor on {array.device}; lanewise needs it on the CPU")
        address, size, writable = array.data_ptr(), array.element_size(), True
        if array.is_contiguous():
            return Span(address, address + array.numel() * size, writable, name, address), array
        strides = [stride * size for stride in array.stride()]
    else:
        if not isinstance(array, np.ndarray):
            try:
                array = np.from_dlpack(array)
            except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
                raise Error(f"{name} is a {type(array).__name__}, which gives no CPU array: {error}") from error
        if array.dtype.hasobject:
            raise Error(f"{name} holds Python objects, not numbers")
        address, read_only = array.__array_interface__["data"]
        size, strides, writable = array.itemsize, array.strides, not read_only
        if array.flags.c_contiguous:
            return Span(address, address + array.nbytes, writable, name, address), array
    if 0 in array.shape:
        return Span(address, address, writable, name, address), array
    reaches = [(count - 1) * stride for count, stride in zip(array.shape, strides, strict=True)]
    start = address + sum(reach for reach in reaches if reach < 0)
    return Span(start, start + sum(map(abs, reaches)) + size, writable, name, address), array
