import pytest

import lanewise as lw
from lanewise.targets import TARGETS
from tests.emulator.hip_kernels import CASES, code_for

BUILDS = [
    *((target.name, level) for target in TARGETS for level in ("-O0", "-O2")),
    ("gfx942", "-mcode-object-version=4"),
    ("gfx942", "-mllvm -amdgpu-kernarg-preload-count=8"),
    ("gfx1100", "-mwavefrontsize64"),
    ("gfx1201", "-mwavefrontsize64"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize(("target", "options"), BUILDS)
def test_kernel_agrees_with_numpy(case, target, options):
    case(lw.Device(target, check="all").load(code_for(case, target, *options.split())))
