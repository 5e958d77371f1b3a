"""Buffer instructions: addressing through a descriptor, and its range check.

A lane out of range loads zeros and stores nothing, which is no fault: Triton masks that way. The usual access, with
no index or swizzle and no lane half in range, takes a quick path. Any other runs again carefully, dword by dword.
"""

from functools import partial

from lanewise.emulator import state
from lanewise.emulator.handler import EMITTERS, Handler
from lanewise.emulator.lanes import chunk_lanes, chunks, copy_lanes, each_lane, to_mask
from lanewise.emulator.memory import access
from lanewise.emulator.memory.access import AccessKind, Lanes
from lanewise.emulator.memory.transfer import Width
from lanewise.emulator.state import Wave
from lanewise.llvm import (
    Fields,
    Operand,
    Value,
    Variable,
    boolean,
    const,
    for_range,
    if_,
    intrinsic,
    minimum,
    ptr,
    routine,
    select,
    u32,
    u64,
)
from lanewise.targets import Target


class Descriptor:
    """The fields of a buffer resource, read from the four SGPRs at `address`."""

    def __init__(self, address: Value, target: Target) -> None:
        low, high = address.load(u64, 4), (address + 8).load(u64, 4)
        word3 = high >> 32
        if target.has("wide_buffers"):
            self.base, self.records = low.field(0, 57), low >> 57 | high.field(0, 38) << 7
            self.stride, self.swizzled = word3.field(12, 14) << word3.field(26, 2) * 2, word3.field(28, 1) != 0
            self.index_stride, self.adds_lane = const(u64, 32), const(boolean, 0)
        else:
            self.base, self.records, self.stride = low.field(0, 48), high.field(0, 32), low.field(48, 14)
            self.swizzled = low >> (63 if target.major == 9 else 62) != 0
            self.index_stride, self.adds_lane = 8 << word3.field(21, 2), word3.field(23, 1) != 0
        self.element_size = const(u64, 4)
        self.range_rule: Value | None = None
        if target.major == 9:
            self.stride |= select(self.adds_lane, word3.field(15, 4) << 14, 0)
        elif not target.has("wide_buffers"):
            self.element_size, self.range_rule = select(low >> 62 == 3, const(u64, 16), 4), word3.field(28, 2)

    @property
    def is_raw(self) -> Value:
        plain = ~(self.swizzled | self.adds_lane)
        return plain if self.range_rule is None else plain & (self.range_rule == _RAW)


# OOB_SELECT on RDNA: what is compared with NUM_RECORDS.
_INDEX_AND_OFFSET, _INDEX, _NOTHING, _RAW = range(4)


def _scalar_offset(h: Handler) -> Value:
    return h.scalar("soffset").to(u64) if h.has("soffset") else const(u64, 0)


@routine(boolean, ptr, ptr, u32, u64, u32, u64)
def _place_raw(
    pointer: Value, addresses: Value, addend: Value, room: Value, size: Value, mask: Value, *, wave_size: int
) -> Value:
    """Set the offsets and the lanes in range. False if a lane is only partly in range."""
    whole, begun = Variable(const(u64, 0)), Variable(const(u64, 0))
    starts = minimum(intrinsic("usub.sat", room + 1, size.to(u64)), u32.greatest).to(u32)
    with chunks(wave_size) as first:
        some = (addresses + first * 4).load(u32[chunk_lanes()], 32) + addend
        (pointer + state.ADDRESSES + first * 4).store(some, 32)
        whole.value |= to_mask(some < starts, first)
    Fields(Wave, pointer).in_range = whole.value & mask
    with if_(mask & ~whole.value != 0), chunks(wave_size) as first:
        some = (pointer + state.ADDRESSES + first * 4).load(u32[chunk_lanes()], 32)
        begun.value |= to_mask(some <= minimum(room - 1, u32.greatest).to(u32), first)
    return (begun.value & mask & ~whole.value == 0) | (room == 0)


def _locate_quickly(h: Handler, size: int, kind: AccessKind) -> Lanes:
    descriptor, soffset = Descriptor(h.sgpr("srsrc"), h.target), _scalar_offset(h)
    addresses = h.vgpr("vaddr") if h.field("offen") else access.zeros()
    room = intrinsic("usub.sat", descriptor.records, soffset)
    placed = _place_raw(h.pointer, addresses, h.immediate("offset"), room, size, h.exec, wave_size=h.wave_size)
    with if_(~(placed & descriptor.is_raw), likely=False):
        h.retry_carefully()
    lanes = Lanes("global", (descriptor.base + soffset).to(ptr), access.address_buffer(h), u32, h.wave.in_range)
    return access.check_global(h, lanes, size, kind)


@routine(None, ptr, ptr, ptr, ptr, u32, u64, u64, u64)
def _place(
    pointer: Value, resource: Value, indices: Value, offsets: Value, addend: Value, soffset: Value, size: Value,
    mask: Value, *, target: Target, indexed: bool,
) -> None:  # fmt: skip
    """Set each lane's address, and the lanes in range, for any descriptor."""
    descriptor, in_range = Descriptor(resource, target), Variable(mask)
    records, stride = descriptor.records, descriptor.stride
    with each_lane(mask) as lane:
        offset = ((offsets + lane * 4).load(u32, 4) + addend).to(u64)
        index = (indices + lane * 4).load(u32, 4).to(u64) + select(descriptor.adds_lane, lane, 0)
        group, element = descriptor.index_stride, descriptor.element_size
        swizzled = (index // group * stride + offset // element * element) * group + index % group * element
        place = select(descriptor.swizzled, swizzled + offset % element, index * stride + offset)
        (pointer + state.ADDRESSES + lane * 8).store(descriptor.base + soffset + place, 8)
        by_index, by_offset = index < records, offset + soffset + size <= records
        if (rule := descriptor.range_rule) is not None:
            in_record = by_index & (offset + size <= stride)
            inside = select(rule == _RAW, by_offset, select(rule == _INDEX, by_index, in_record))
            inside = select(rule == _NOTHING, records != 0, inside)
        elif target.has("wide_buffers"):
            inside = place + soffset + size <= records
        else:
            inside = select(stride != 0, by_index, by_offset) if indexed else by_offset | descriptor.adds_lane
        in_range.value &= ~((~inside).to(u64) << lane)
    Fields(Wave, pointer).in_range = in_range.value


def locate_carefully(h: Handler, size: int, kind: AccessKind, addend: Operand = 0) -> Lanes:
    """All of `size` is in range or none is."""
    indexed = bool(h.field("idxen"))
    indices = h.vgpr("vaddr") if indexed else access.zeros()
    offsets = h.vgpr("vaddr") + indexed * h.machine.register_bytes if h.field("offen") else access.zeros()
    _place(
        h.pointer, h.sgpr("srsrc"), indices, offsets, h.immediate("offset") + addend, _scalar_offset(h), size, h.exec,
        target=h.target, indexed=indexed,
    )  # fmt: skip
    return access.check_global(
        h, Lanes("global", const(ptr, 0), access.address_buffer(h), u64, h.wave.in_range), size, kind
    )


def _locate_scratch(h: Handler, size: int, kind: AccessKind) -> Lanes:
    """The scalar parts of a scratch address count whole waves, so they are 64 times a lane's."""
    base = Descriptor(h.sgpr("srsrc"), h.target).base
    addend = ((base + _scalar_offset(h)).to(u32).signed >> 6).unsigned + h.immediate("offset")
    return access.in_window(h, "scratch", h.vgpr("vaddr") if h.field("offen") else access.zeros(), addend, size, h.exec)


def _transfer(kind: AccessKind, width: Width, h: Handler) -> None:
    whole = access.load if kind == "load" else access.store
    if not h.field("careful") and not h.field("idxen"):
        if not h.target.has("architected_scratch"):
            with if_(Descriptor(h.sgpr("srsrc"), h.target).base >= state.SCRATCH_DESCRIPTOR_BASE):
                whole(_locate_scratch, width, h)
                h.proceed()
        whole(_locate_quickly, width, h)
    elif width.dwords == 1:
        whole(locate_carefully, width, h)
    else:
        results, size = h.spare(state.MERGE_SPARE), h.machine.register_bytes
        with for_range(0, width.dwords) as dword:
            lanes = locate_carefully(h, 4, kind, dword.to(u32) * 4)
            if kind == "load":
                access.read(h, lanes, results + dword * size, Width(4))
            else:
                access.write(h, lanes, h.vgpr("vdata") + dword * size, Width(4))
        if h.has("vdst"):
            copy_lanes(h.vgpr("vdst"), results, h.exec, wave_size=h.wave_size, registers=width.dwords)
        elif kind == "load":
            access.write_to_lds(h, results, width)


def _locate_atomic(h: Handler, size: int, kind: AccessKind) -> Lanes:
    return (locate_carefully if h.field("careful") or h.field("idxen") else _locate_quickly)(h, size, kind)


access.define_family("buffer", _locate_atomic)
for _name, _width in access.LOADS.items():
    EMITTERS[f"buffer_load_{_name}"] = EMITTERS[f"buffer_load_lds_{_name}"] = partial(_transfer, "load", _width)
for _name, _width in access.STORES.items():
    EMITTERS[f"buffer_store_{_name}"] = partial(_transfer, "store", _width)
