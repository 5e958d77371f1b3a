"""What a compiled kernel takes of a compute unit."""

from typing import NamedTuple

from lanewise.codeobject import Kernel

_SIMDS = 4  # that share one LDS: a compute unit on CDNA, a workgroup processor on RDNA
_SGPRS_PER_SIMD = 800  # on CDNA; RDNA gives every wave a full set


class Resources(NamedTuple):
    vgprs: int
    agprs: int
    sgprs: int
    lds_bytes: int
    scratch_bytes: int  # for each lane
    spilled_vgprs: int
    spilled_sgprs: int
    occupancy: int  # waves on one SIMD


def _occupancy(kernel: Kernel) -> int:
    descriptor, target = kernel.descriptor, kernel.descriptor.target
    registers = target.simd_vgprs * target.wave_size // descriptor.wave_size
    granule = registers // 64
    limits = [target.simd_waves, registers // (-(-descriptor.vgprs // granule) * granule)]
    if target.major == 9:
        limits.append(_SGPRS_PER_SIMD // max(kernel.metadata[".sgpr_count"], 1))
    if lds_bytes := descriptor["group_segment_fixed_size"]:
        workgroups = (target.lds_bytes << descriptor["workgroup_processor_mode"]) // lds_bytes
        limits.append(-(-workgroups * -(-kernel.max_workgroup_size // descriptor.wave_size) // _SIMDS))
    return min(limits)


def read_resources(kernel: Kernel) -> Resources:
    metadata, descriptor = kernel.metadata, kernel.descriptor
    agprs = metadata.get(".agpr_count", 0)
    return Resources(
        vgprs=metadata[".vgpr_count"] - agprs * descriptor.target.has("unified_registers"),
        agprs=agprs,
        sgprs=metadata[".sgpr_count"],
        lds_bytes=descriptor["group_segment_fixed_size"],
        scratch_bytes=descriptor["private_segment_fixed_size"],
        spilled_vgprs=metadata[".vgpr_spill_count"],
        spilled_sgprs=metadata[".sgpr_spill_count"],
        occupancy=_occupancy(kernel),
    )
