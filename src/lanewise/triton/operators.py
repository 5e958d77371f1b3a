"""Where torch's operators do more on a GPU than on the CPU. Each substitute takes the operator, then its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

_NARROW = ({torch.float16}, {torch.bfloat16})


def _sum_in_f32(operator: Any, *arguments: Any, out_dtype: Any = None, **keywords: Any) -> Any:
    """A GPU sums 16-bit floats in f32. On the CPU, torch's products of them are far slower than that, and its norms
    round their gradients as they go, which spoils the references that programs check their kernels against."""
    if arguments and isinstance(arguments[-1], torch.dtype):
        arguments, out_dtype = arguments[:-1], arguments[-1]
    if out_dtype is None:
        dtypes = {each.dtype for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)}
        if dtypes not in _NARROW or torch.is_autocast_enabled("cpu"):
            return operator(*arguments, **keywords)
        (out_dtype,) = dtypes
    out = keywords.pop("out", None)
    arguments, keywords = tree_map_only(torch.Tensor, torch.Tensor.float, (arguments, keywords))
    result = operator(*arguments, **keywords).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _sum_wider(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """A GPU sums a long row as a tree. The CPU's running sum loses two more digits over a vocabulary."""
    leaves = tree_leaves((arguments, keywords))
    floats = {each.dtype for each in leaves if isinstance(each, torch.Tensor) and each.is_floating_point()}
    names_result = "out" in keywords or any(isinstance(each, torch.dtype) for each in leaves)
    if floats not in (*_NARROW, {torch.float32}) or names_result or torch.is_autocast_enabled("cpu"):
        return operator(*arguments, **keywords)
    wider = torch.float32 if floats in _NARROW else torch.float64
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda each: each.to(wider) if each.is_floating_point() else each, (arguments, keywords)
    )
    return operator(*arguments, **keywords).to(*floats)


def _count_integers_too(histc: Any, input: Any, *arguments: Any, **keywords: Any) -> Any:
    return histc(input if input.is_floating_point() else input.double(), *arguments, **keywords).to(input.dtype)


def _with_the_cpus_backends(attention: Any, *arguments: Any, **keywords: Any) -> Any:
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return attention(*arguments, **keywords)


_NAMES: dict[Callable[..., Any], str] = {
    _sum_in_f32: "matmul __matmul__ mm bmm addmm baddbmm einsum linear layer_norm group_norm",
    _sum_wider: "softmax log_softmax cross_entropy",
    _count_integers_too: "histc",
    _with_the_cpus_backends: "scaled_dot_product_attention",
}
SUBSTITUTES = {
    getattr(home, name): substitute
    for substitute, names in _NAMES.items()
    for name in names.split()
    for home in (torch, torch.Tensor, torch.nn.functional)
    if hasattr(home, name)
}
