"""Operators that a program defines with torch.library. torch chooses their kernels by where the memory really is."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from lanewise.triton import placement

_ANYWHERE = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
_TORCHS_OWN = ("aten", "prims")
_kernels: defaultdict[tuple[str, str], dict[str, Callable[..., Any]]] = defaultdict(dict)  # by operator, then key


def _dispatch(kernels: dict[str, Callable[..., Any]], /, *arguments: object, **keywords: object) -> Any:
    wanted = "CUDA" if placement.any_on_gpu((*arguments, *keywords.values())) else "CPU"
    key = next(key for key in (wanted, *_ANYWHERE, "CUDA", "CPU") if key in kernels)
    return kernels[key](*arguments, **keywords)


def install() -> None:
    register = torch.library.Library.impl

    @wraps(register)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
        is_kernel = key.startswith(("CPU", "CUDA", "Composite", "Autograd"))
        if not is_kernel or library.ns in _TORCHS_OWN or fn is torch.library.fallthrough_kernel:
            register(library, op_name, fn, dispatch_key, **options)
            return
        kernel = placement.with_placement(fn)
        kernels = _kernels[library.ns, str(getattr(op_name, "__name__", op_name)).split("::")[-1]]
        kernels[key] = kernel
        if key != "CPU":
            register(library, op_name, kernel, dispatch_key, **options)
        if key in ("CPU", "CUDA"):
            with warnings.catch_warnings(action="ignore"):  # of replacing the same function
                register(library, op_name, partial(_dispatch, kernels), "CPU", **{**options, "allow_override": True})

    torch.library.Library.impl = impl
