"""How many waves of a kernel fit on one SIMD."""

from typing import NamedTuple

from lanewise.codeobject.metadata import Kernel

_SIMDS = 4  # that share one LDS: a compute unit on CDNA, a workgroup processor on RDNA
_SGPRS_PER_SIMD = 800  # on CDNA; RDNA gives every wave a full set


class Occupancy(NamedTuple):
    waves: int
    limit: str  # what allows no more


def occupancy(kernel: Kernel, lds_bytes: int, threads: int) -> Occupancy:
    """For workgroups of `threads` work-items, with that much LDS in all."""
    descriptor, target = kernel.descriptor, kernel.descriptor.target
    registers = target.simd_vgprs * target.wave_size // descriptor.wave_size
    granule = registers // 64
    limits = {"wave slots": target.simd_waves, "VGPRs": registers // (-(-descriptor.vgprs // granule) * granule)}
    if target.major == 9:
        limits["SGPRs"] = _SGPRS_PER_SIMD // max(kernel.metadata.get(".sgpr_count", 0), 1)
    if lds_bytes:
        workgroups = (target.lds_bytes << descriptor["workgroup_processor_mode"]) // lds_bytes
        limits["LDS"] = -(-workgroups * -(-threads // descriptor.wave_size) // _SIMDS)
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(limits[limit], limit)
