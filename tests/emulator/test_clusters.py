import struct

import numpy as np

import lanewise as lw
from tests.checks.assembly import source


def test_a_cluster_barrier_completes_twice_before_a_wave_has_its_turn():
    """As in Gluon's GEMMs: the first wave signals for its workgroup, and every wave waits."""
    body = """
        v_readfirstlane_b32 s12, v0
        s_mov_b32 s13, 4
    again:
        s_cmp_lg_u32 s12, 0
        s_cbranch_scc1 signalled
        s_barrier_signal -3
    signalled:
        BARRIER()
        s_barrier_wait -3
        s_sub_co_u32 s13, s13, 1
        s_cbranch_scc0 again
        v_mov_b32 v2, 1
        global_atomic_add_u32 v1, v2, s[8:9] scope:SCOPE_DEV
    """
    counts = np.zeros(128, np.uint32)
    device = lw.Device("gfx1250", check="all")
    device.register(counts)
    kernel = device.load(lw.assemble(source("gfx1250", body)))["k"]
    kernel.launch((2,), (128,), [struct.pack("<Qq", counts.ctypes.data, 0)], cluster=2)
    assert (counts == 2).all()
