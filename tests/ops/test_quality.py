"""What the kernels would cost on a GPU."""

import numpy as np
import pytest

import lanewise as lw
from tests.ops.support import NAMES, arranged, random
from tests.support import strict_findings


@pytest.mark.parametrize("target", NAMES)
def test_no_bank_conflicts_spills_or_hazards(target):
    layout = ("first", "last")[NAMES.index(target) % 2]
    x, w = (arranged(random(0, shape, np.float16), layout) for shape in ((1, 64, 14, 14), (64, 64, 3, 3)))
    q = random(1, (1, 64, 64), np.float16)
    for operator in (
        lambda: lw.ops.conv(x, w, padding=1, target=target),
        lambda: lw.ops.attention(q, q, q, target=target),
    ):
        with lw.profile() as profile:
            operator()
        (kernel,) = profile.kernels
        assert kernel.total.lds_cycles > 0 and kernel.total.lds_conflict_cycles == 0
        assert lw.ops.last_run().kernels[0].resources.scratch_bytes == 0
        assert strict_findings(lw.ops.last_run().kernels[0].code) == []
