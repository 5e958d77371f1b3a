"""Other libraries' arrays as NumPy's."""

from importlib import import_module
from typing import Any

import numpy as np

from lanewise.errors import Error


def as_numpy(value: Any, name: str) -> np.ndarray[Any, Any]:
    """A NumPy view of a NumPy, torch or DLPack array."""
    if isinstance(value, np.ndarray):
        return value
    try:
        if hasattr(value, "data_ptr") and hasattr(value, "detach"):
            import torch  # whose bf16 and fp8 have no DLPack route into NumPy

            bits, dtype = getattr(torch, f"int{8 * value.element_size()}"), str(value.dtype).removeprefix("torch.")
            home = np if hasattr(np, dtype) else import_module("ml_dtypes")  # which is slow to import
            return np.asarray(value.detach().view(bits).numpy().view(getattr(home, dtype)))
        return np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name} must be an array on the CPU, and this {type(value).__name__} is not: {error}") from error
