"""Kernels that come in pairs: `name` has a bug, and `name_mended` has not."""

import re

import pytest

import lanewise as lw
from tests.emulator.support import HIP_PRELUDE, compile_hip

TWINS = r"""
#define BODY(name) \
    template <bool MENDED> __device__ __attribute__((always_inline)) void name##_body(int* data, int* out, int n)
#define TWINS(name) \
    BODY(name); \
    KERNEL name(int* data, int* out, int n) { name##_body<false>(data, out, n); } \
    KERNEL name##_mended(int* data, int* out, int n) { name##_body<true>(data, out, n); } \
    BODY(name)
#define SOUND(name) KERNEL name(int* data, int* out, int n)
"""


def load(source, target, *options, **device_options):
    code = compile_hip(TWINS + source, target, "-gline-tables-only", *options)
    return lw.Device(target, **{"check": "all", **device_options}).load(code)


def fault(kind, launch):
    with pytest.raises(lw.KernelError) as caught:
        launch()
    assert caught.value.kind == kind, str(caught.value)
    return str(caught.value)


def labels_in(message, source):
    """The `// label` of each source line that a message names."""
    lines = (HIP_PRELUDE + TWINS + source).splitlines()
    return {lines[int(number) - 1].partition("// ")[2] for number in re.findall(r":(\d+)\)", message)}
