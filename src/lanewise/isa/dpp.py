"""The DPP controls that each target has."""

from functools import cache

from lanewise.targets import Target

QUAD_PERM = range(256)
ROW_SHARE = range(0x150, 0x160)


@cache
def dpp_controls(target: Target) -> dict[str, dict[int | None, int]]:
    """For each word but quad_perm, the code for each of its arguments."""

    def counted(base: int, first: int) -> dict[int | None, int]:
        return {count: base + count for count in range(first, 16)}

    controls = {"row_shl": counted(0x100, 1), "row_shr": counted(0x110, 1), "row_ror": counted(0x120, 1)}
    controls |= {"row_mirror": {None: 0x140}, "row_half_mirror": {None: 0x141}}
    if target.major > 9:
        return controls | {"row_share": counted(ROW_SHARE.start, 0), "row_xmask": counted(0x160, 0)}
    controls |= {"wave_shl": {1: 0x130}, "wave_rol": {1: 0x134}, "wave_shr": {1: 0x138}, "wave_ror": {1: 0x13C}}
    controls["row_bcast"] = {15: 0x142, 31: 0x143}
    if target.has("unified_registers"):
        controls["row_newbcast"] = counted(ROW_SHARE.start, 0)
    return controls


@cache
def dpp_codes(target: Target) -> frozenset[int]:
    return frozenset(QUAD_PERM).union(*(codes.values() for codes in dpp_controls(target).values()))
