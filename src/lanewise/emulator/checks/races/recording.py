"""The code that fills the logs, and that searches a workgroup's LDS log at each barrier."""

import ctypes

from lanewise.emulator.checks.races import heap, log, overlap, replay
from lanewise.emulator.checks.races.heap import Buffer
from lanewise.emulator.checks.races.log import (
    ACQUIRES,
    BUCKETS,
    CLASSES,
    ENTRY_BYTES,
    LATE,
    LOCAL,
    READS,
    RELEASES,
    WRITES,
    Entry,
    Interval,
    Notes,
    Pattern,
    Recorder,
    Shared,
    each_entry,
    mixed,
)
from lanewise.emulator.checks.races.overlap import Analysis, Region
from lanewise.emulator.lanes import chunk_lanes
from lanewise.emulator.state import Slot, Wave
from lanewise.llvm import (
    Fields,
    Operand,
    Type,
    Value,
    Variable,
    boolean,
    const,
    copy_bytes,
    for_range,
    if_,
    loop,
    ptr,
    return_,
    routine,
    trailing_zeros,
    u32,
    u64,
)


def append(
    wave: Value,
    notes: Value,
    record: Value,
    local: bool,
    address: Value,
    pattern: Value,
    kind: Operand,
    extra: Operand = 0,
) -> Value:
    own = Fields(Notes, notes)
    chosen = Fields(Interval, own.interval).log if local else Fields(Recorder, own.recorder).log
    return log.append(notes, chosen, Fields(Slot, Fields(Wave, wave).slot).index, record, address, pattern, kind, extra)


@routine(None, ptr, ptr, ptr, u64, ptr, u64, u64, u32, ptr, u32, u64)
def record_access(
    wave: Value, notes: Value, record: Value, base: Value, offsets: Value, mask: Value, size: Value, kind: Value,
    data: Value, shift: Value, data_bytes: Value, *, local: bool, type: Type, wave_size: int,
) -> None:  # fmt: skip
    """`data_bytes` of registers are kept, shifted right by `shift`."""
    own = Fields(Notes, notes)
    has_peers = Fields(Interval, own.interval).waves > 1
    with if_((mask == 0) | ~has_peers if local else mask == 0):
        return_()
    address = base + (offsets + trailing_zeros(mask) * type.size).load(type).to(u64)
    if not local:
        shared = Fields(Shared, Fields(Recorder, own.recorder).shared)
        with if_(address - shared.constants < shared.constant_bytes):
            return_()
    pattern = log.find_pattern(own.recorder, offsets, mask, size, type=type, wave_size=wave_size)
    with if_(pattern == 0, likely=False):
        return_()
    kind |= LOCAL * local
    entry = append(wave, notes, record, local, address, pattern, kind, data_bytes)
    with if_(entry != 0, likely=True), for_range(0, data_bytes, 4 * chunk_lanes()) as at:
        (entry + ENTRY_BYTES + at).store((data + at).load(u32[chunk_lanes()]) >> shift)
    # A lock in one memory can guard data in the other. A plain store may be a flag if it has only one address.
    shape = Fields(Pattern, pattern)
    is_flag = (kind & WRITES == 0) | (shape.high - shape.low == size)
    with if_((kind & (ACQUIRES | RELEASES) != 0) & is_flag & has_peers, likely=False):
        append(wave, notes, record, not local, address, pattern, kind & ~sum(CLASSES))


@routine(boolean, ptr, ptr)
def _search(pointer: Value, interval: Value) -> Value:
    """Whether no two waves met."""
    analysis = Fields(Analysis, pointer)
    Fields(Buffer, analysis.entries).used = Fields(Region, analysis.regions + ctypes.sizeof(Region)).classes = 0
    with if_(~overlap.gather(pointer, Fields(Interval, interval).log)):
        return_(0)
    return search_gathered(pointer)


@routine(boolean, ptr)
def search_gathered(pointer: Value) -> Value:
    analysis = Fields(Analysis, pointer)
    with if_(~overlap.find_contested(pointer)):
        return_(0)
    with if_(analysis.contested != 0):
        replay.find_race(pointer)
    overlap.drop_planes(analysis)
    return analysis.contested == 0


@routine(boolean, ptr, boolean)
def close_interval(notes: Value, is_last: Value) -> Value:
    """Search a workgroup's LDS log, and keep the accesses that its barrier has left in flight. True for a race.

    A loop makes the same accesses again and again, so a log like one that was cleared before needs no search.
    """
    own = Fields(Notes, notes)
    recorder, interval = Fields(Recorder, own.recorder), Fields(Interval, own.interval)
    hash, kinds = Variable(const(u64, 0)), Variable(const(u32, 0))
    with each_entry(interval.log) as address:
        entry = Fields(Entry, address)
        who = entry.wave.to(u64) << 8 | entry.kind.to(u64)
        with if_(entry.kind & sum(CLASSES) != 0, likely=True):
            hash.value += mixed(mixed(entry.origin + (who << 46)) + entry.pattern.to(u64))
            kinds.value |= entry.kind.to(u32)
    cleared = recorder.cleared + (hash.value & BUCKETS - 1) * 8
    with if_((kinds.value & sum(CLASSES) & ~READS != 0) & (cleared.load(u64, 8) != hash.value)):
        with if_(_search(recorder.analysis, own.interval)):
            cleared.store(hash.value, 8)
        with if_(Fields(Analysis, recorder.analysis).earlier != 0):
            return_(1)
    buffer, kept = Fields(Buffer, interval.log), Variable(const(u64, 0))
    with if_(~is_last), each_entry(interval.log) as address:
        entry = Fields(Entry, address)
        maker = Fields(Notes, interval.notes + entry.wave.to(u64) * ctypes.sizeof(Notes))
        with if_((entry.ticket - (maker.settled + entry.queue.to(u64) * 4).load(u32, 4)).signed > 0):
            entry.kind |= LATE
            length = entry.length.to(u64)
            copy_bytes(buffer.data + kept.value, address, length)
            kept.value += length
    buffer.used = kept.value
    return const(boolean, 0)


@routine(None, ptr)
def drop_patterns(pointer: Value) -> None:
    recorder = Fields(Recorder, pointer)
    with for_range(0, 8 * BUCKETS, 8) as offset:
        bucket = recorder.patterns + offset
        (recorder.cleared + offset).store(const(u64, 0), 8)
        with loop() as chain:
            pattern = bucket.load(ptr, 8)
            chain.exit_if(pattern == 0)
            bucket.store(Fields(Pattern, pattern).next, 8)
            heap.free(pattern)
    recorder.pattern_count = 0
