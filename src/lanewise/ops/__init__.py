"""GEMM, convolution and attention as kernels that run on the emulator. See docs/operators.md."""

from lanewise.ops.convolution import conv, conv_backward_data, conv_backward_weights, conv_transpose
from lanewise.ops.flash import attention
from lanewise.ops.product import gemm
from lanewise.ops.runs import Run, last_run

__all__ = [
    "Run",
    "attention",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "gemm",
    "last_run",
]
