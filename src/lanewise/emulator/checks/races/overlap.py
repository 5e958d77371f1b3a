"""The quick half of the search: which bytes do two waves touch in ways that could race, whatever orders them?

In most kernels there are none. Each class of access has a plane with a bit for each byte. A wave's entries are first
tested against the planes and then added to them, so that it never meets itself.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_uint32, c_uint64, c_void_p

from lanewise.emulator.checks.races import heap
from lanewise.emulator.checks.races.heap import Buffer
from lanewise.emulator.checks.races.log import CLASSES, ENDS, Entry, Pattern, conflicts_of, each_entry, each_run
from lanewise.llvm import (
    Fields,
    Value,
    Variable,
    allocate,
    boolean,
    const,
    fill_bytes,
    for_range,
    if_,
    intrinsic,
    loop,
    minimum,
    ptr,
    return_,
    routine,
    select,
    trailing_zeros,
    u32,
    u64,
)

CONTESTED = len(CLASSES)  # the last plane
MAX_WAVES = 512  # in a slot: 16 workgroups of 32
_CLASSIFY, _TEST, _ADD = range(3)


class Region(ctypes.Structure):
    """Memory that can be written."""

    _fields_ = (
        ("start", c_uint64),
        ("end", c_uint64),
        ("position", c_uint64),  # of its first bit in a plane
        ("classes", c_uint64),  # of the entries that touch it
    )


class Analysis(ctypes.Structure):
    _fields_ = (
        ("budget", c_void_p),
        ("entries", Buffer),  # pointers, workgroup by workgroup
        ("order", c_void_p),  # their indices in the order in which they happened, if that is another
        ("regions", c_void_p),  # in order, after an empty one
        ("region_count", c_uint64),
        ("plane_bytes", c_uint64),
        ("planes", c_void_p),
        ("contested", c_uint64),  # bytes
        ("alignment", c_uint64),  # the bits of all addresses and sizes that matter
        ("wave_size", c_uint64),
        ("is_lds", c_uint32),
        ("fenced", c_uint32),
        ("table", c_void_p),  # the rest belongs to the replay
        ("table_mask", c_uint64),
        ("touches", Buffer),
        ("nodes", Buffer),
        ("searched", c_uint32),
        ("search_count", c_uint32),
        ("search_head", c_uint32),
        ("search_tail", c_uint32),
        ("earlier", c_void_p),  # the race
        ("later", c_void_p),
        ("byte", c_uint64),
    )


def entry_count(analysis: Fields) -> Value:
    return Fields(Buffer, analysis.entries).used >> 3


def entry_at(analysis: Fields, index: Value) -> Value:
    return (Fields(Buffer, analysis.entries).data + index.to(u64) * 8).load(ptr, 8)


@routine(boolean, ptr, ptr)
def gather(pointer: Value, log: Value) -> Value:
    """Add a log's entries to the analysis."""
    analysis = Fields(Analysis, pointer)
    with each_entry(log) as entry:
        heap.extend(analysis.budget, analysis.entries, 8).store(entry, 8)
    return const(boolean, 1)


def find_region(analysis: Fields, address: Value) -> Value:
    """The last that starts at or before `address`."""
    region, count = Variable(analysis.regions), Variable(analysis.region_count)
    with loop() as search:
        search.exit_if(count.value <= 1)
        half = count.value >> 1
        middle = region.value + half * ctypes.sizeof(Region)
        region.value = select(Fields(Region, middle).start <= address, middle, region.value)
        count.value -= half
    return region.value


@contextmanager
def each_stretch(
    analysis: Fields, entry: Fields, all_regions: bool = False
) -> Iterator[tuple[Fields, Value, Value, Value]]:
    """The region, address, length and first lane of each run, in the regions where the entry has any rival."""
    pattern, rivals = Fields(Pattern, entry.pattern), conflicts_of(entry.kind).to(u64)

    def matters(region: Fields) -> Value:
        return const(boolean, 1) if all_regions else region.classes & rivals != 0

    found = Variable(find_region(analysis, entry.origin + pattern.high - 1))
    last = Fields(Region, found.value)
    is_alone = last.start <= entry.origin + pattern.low
    reaches = entry.origin + pattern.low < last.end
    with if_((rivals != 0) & (~is_alone | reaches & matters(last))), each_run(entry) as (address, length, lane):
        with if_(~is_alone, likely=False):
            found.value = find_region(analysis, address)
        region = Fields(Region, found.value)
        with if_((address < region.end) & matters(region)):
            yield region, address, minimum(length, region.end - address), lane
            if all_regions:
                with if_(is_alone):
                    return_()


def plane(analysis: Fields, number: Value | int) -> Value:
    return analysis.planes + analysis.plane_bytes * number


@contextmanager
def each_word(region: Fields, address: Value, length: Value) -> Iterator[tuple[Value, Value]]:
    """The offset in a plane of each word that has bits for these bytes, and those bits."""
    start = region.position + (address - region.start)
    with for_range(start & -64, start + length, 64) as bit:
        below, above = intrinsic("usub.sat", start, bit), intrinsic("usub.sat", bit + 64, start + length)
        yield bit >> 3, const(u64, -1) << below & const(u64, -1) >> above


@routine(None, ptr, ptr)
def _sweep(pointer: Value, address: Value, *, task: int) -> None:
    analysis, entry = Fields(Analysis, pointer), Fields(Entry, address)
    own, rivals = entry.kind.to(u64) & sum(CLASSES), conflicts_of(entry.kind).to(u64)
    with each_stretch(analysis, entry, task == _CLASSIFY) as (region, start, length, _):
        if task == _CLASSIFY:
            region.classes |= own
        elif task == _ADD:
            words = plane(analysis, trailing_zeros(own))
            with each_word(region, start, length) as (offset, bits):
                (words + offset).store((words + offset).load(u64, 8) | bits, 8)
        else:
            analysis.alignment |= start | Fields(Pattern, entry.pattern).size
            present = region.classes & rivals
            with each_word(region, start, length) as (offset, bits):
                met = Variable(const(u64, 0))
                for number, rival in enumerate(CLASSES):
                    with if_(present & rival != 0):
                        met.value |= (plane(analysis, number) + offset).load(u64, 8) & bits
                with if_(met.value != 0, likely=False):
                    word = plane(analysis, CONTESTED) + offset
                    analysis.contested += intrinsic("ctpop", met.value & ~word.load(u64, 8))
                    word.store(word.load(u64, 8) | met.value, 8)


@routine(None, ptr, u64)
def _sweep_wave(pointer: Value, first: Value, *, task: int) -> None:
    analysis = Fields(Analysis, pointer)
    start = Fields(Entry, entry_at(analysis, first))
    group, wave = start.group, start.wave
    with for_range(first, entry_count(analysis)) as index:
        address = entry_at(analysis, index)
        entry = Fields(Entry, address)
        with if_((entry.group != group) | (entry.wave == wave) & (entry.kind & ENDS != 0)):
            return_()
        with if_((entry.wave == wave) & (entry.kind & sum(CLASSES) != 0)):
            _sweep(pointer, address, task=task)


@routine(boolean, ptr)
def find_contested(pointer: Value) -> Value:
    """False if there is no memory for the planes. Otherwise the caller must `drop_planes`."""
    analysis = Fields(Analysis, pointer)
    analysis.contested, analysis.alignment, analysis.earlier = 0, 0, 0
    analysis.planes = planes = heap.zeroed(analysis.budget, analysis.plane_bytes * (CONTESTED + 1))
    with if_(planes == 0):
        return_(0)
    with for_range(0, entry_count(analysis)) as index:
        _sweep(pointer, entry_at(analysis, index), task=_CLASSIFY)
    group, seen = Variable(const(u64, -1)), allocate(MAX_WAVES // 8)
    with for_range(0, entry_count(analysis)) as index:
        entry = Fields(Entry, entry_at(analysis, index))
        with if_(entry.group != group.value):
            group.value = entry.group
            fill_bytes(seen, 0, MAX_WAVES // 8)
        word, bit = seen + (entry.wave.to(u32) >> 5) * 4, 1 << (entry.wave.to(u32) & 31)
        with if_(word.load(u32) & bit == 0):
            word.store(word.load(u32) | bit)
            for task in (_TEST, _ADD):
                _sweep_wave(pointer, index, task=task)
    return const(boolean, 1)


def drop_planes(analysis: Fields) -> None:
    heap.give_back(analysis.budget, analysis.planes, analysis.plane_bytes * (CONTESTED + 1))
