"""The record of what waves did to memory, from which races are found afterwards.

An entry stands for one access of a whole wave. The offsets of its lanes are a pattern, stored once for all the entries
that share it, and a store is followed by its registers.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from lanewise.emulator.checks.races import heap
from lanewise.emulator.checks.races.heap import Budget, Buffer
from lanewise.emulator.lanes import chunks, each_lane, to_flags, to_mask
from lanewise.isa.counters import Queue
from lanewise.llvm import (
    Fields,
    Type,
    Value,
    Variable,
    allocate,
    const,
    copy_bytes,
    for_range,
    host,
    if_,
    intrinsic,
    loop,
    maximum,
    minimum,
    ptr,
    return_,
    routine,
    select,
    trailing_zeros,
    u32,
    u64,
)

# An entry's kind. It has at most one of the first three, which are its class.
READS, WRITES, UPDATES = CLASSES = 1, 2, 4  # plain loads, plain stores, and atomics that write
RELEASES, ACQUIRES = 8, 16
LOCAL = 32  # its address means something only within the workgroup
ENDS = 64
LATE = 128  # it was still in flight at a barrier
CONFLICTS = {READS: WRITES | UPDATES, WRITES: READS | WRITES | UPDATES, UPDATES: READS | WRITES}

BUCKETS = 4096
_LONGEST_SEARCH = 4
ODD = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, which spreads keys well


class Pattern(ctypes.Structure):
    _fields_ = (
        ("next", c_void_p),
        ("hash", c_uint64),
        ("mask", c_uint64),
        ("size", c_uint64),  # bytes for each lane
        ("starts", c_uint64),  # the lanes that do not carry on where the last one ended
        ("low", c_uint64),  # the first byte, and the one after the last
        ("high", c_uint64),
        ("offsets", c_uint64 * 64),  # from the first active lane, modulo 2^64
    )


class Entry(ctypes.Structure):
    _fields_ = (
        ("origin", c_uint64),  # the address of its first lane
        ("pattern", c_void_p),
        ("record", c_void_p),
        ("group", c_uint64),  # the workgroup, or the cluster
        ("stamp", c_uint32),  # the launch's clock
        ("ticket", c_uint32),  # its number in its queue
        ("length", c_uint16),  # with the registers that follow
        ("wave", c_uint16),
        ("twin", c_uint16),  # one more than a wave that is known to make the same load
        ("kind", c_uint8),
        ("queue", c_uint8),
    )


ENTRY_BYTES = ctypes.sizeof(Entry)


class Shared(ctypes.Structure):
    """What all threads of a launch share."""

    _fields_ = (
        ("budget", Budget),
        ("constants", c_uint64),  # where the arguments are, whose loads are not worth recording
        ("constant_bytes", c_uint64),
        ("fenced", c_uint32),  # whether any wave has written back or invalidated a cache that workgroups share
        ("clock", c_uint32),  # each acquire moves it on, which orders the logs of different threads
    )


class Recorder(ctypes.Structure):
    """One for each slot."""

    _fields_ = (
        ("shared", c_void_p),
        ("log", Buffer),  # of global memory, for the whole launch
        ("analysis", c_void_p),  # of LDS
        ("point", c_void_p),
        ("pattern_count", c_uint64),
        ("patterns", c_void_p * BUCKETS),
        ("cleared", c_uint64 * BUCKETS),  # the hashes of LDS logs in which no two waves met
    )


class Interval(ctypes.Structure):
    """A workgroup's LDS accesses that no barrier separates."""

    _fields_ = (("log", Buffer), ("phase", c_uint32), ("waves", c_uint32), ("notes", c_void_p))


class Notes(ctypes.Structure):
    """One for each wave. They lie in the order of the slot's waves."""

    _fields_ = (
        ("recorder", c_void_p),
        ("interval", c_void_p),
        ("wave", c_uint16),
        ("queue", c_uint8),  # of the running instruction
        ("ticket", c_uint32),
        ("issued", c_uint32 * len(Queue)),
        ("done", c_uint32 * len(Queue)),
        ("settled", c_uint32 * len(Queue)),  # what was done when the wave last arrived at its workgroup's barrier
    )


POINT = Pattern(mask=1, size=1, starts=1, high=1)  # for barriers


def mixed(value: Value) -> Value:
    product = value * ODD
    return product ^ product >> 32


@routine(ptr, ptr, ptr, u64, u64, u64, u64)
def _add_pattern(pointer: Value, offsets: Value, mask: Value, size: Value, hash: Value, wave_size: Value) -> Value:
    recorder = Fields(Recorder, pointer)
    address = heap.zeroed(recorder.shared, ctypes.sizeof(Pattern))
    with if_(address == 0):
        return_(0)
    pattern, bucket = Fields(Pattern, address), recorder.patterns + (hash & BUCKETS - 1) * 8
    copy_bytes(pattern.offsets, offsets, wave_size * 8)
    starts, low, high, expected = (Variable(const(u64, 0)) for _ in range(4))
    with each_lane(mask) as lane:
        offset = (offsets + lane * 8).load(u64)
        starts.value |= (offset != expected.value).to(u64) << lane
        low.value, high.value = minimum(low.value.signed, offset), maximum(high.value.signed, offset)
        expected.value = offset + size
    pattern.starts, pattern.low, pattern.high = starts.value | mask & ~(mask << 1), low.value, high.value + size
    pattern.next, pattern.hash, pattern.mask, pattern.size = bucket.load(ptr), hash, mask, size
    bucket.store(address)
    recorder.pattern_count += 1
    return address


@routine(ptr, ptr, ptr, u64, u64)
def find_pattern(pointer: Value, offsets: Value, mask: Value, size: Value, *, type: Type, wave_size: int) -> Value:
    """The mask must not be 0. The result is null once the budget is spent."""
    lanes = host().vector_bits // 64
    relative, origin = allocate(8 * wave_size), (offsets + trailing_zeros(mask) * type.size).load(type).to(u64)
    total = Variable(const(u64[lanes], 0))
    with chunks(wave_size, lanes) as first:
        some = (offsets + first * type.size).load(type[lanes]).to(u64) - origin
        some = select(to_flags(mask, 8, first)[:lanes], some, 0)
        (relative + first * 8).store(some, 8 * lanes)
        rotated = intrinsic("fshl", total.value, total.value, 7)
        total.value = rotated + some
    turns = const(u64, [64 // lanes * lane + lane for lane in range(lanes)])
    hash = mixed(mixed(intrinsic("fshl", total.value, total.value, turns).reduce("add") + size) + mask)
    candidate = Variable((Fields(Recorder, pointer).patterns + (hash & BUCKETS - 1) * 8).load(ptr))
    with for_range(0, _LONGEST_SEARCH), if_(candidate.value != 0):
        pattern = Fields(Pattern, candidate.value)
        with if_((pattern.hash == hash) & (pattern.mask == mask) & (pattern.size == size), likely=True):
            total.value = 0
            with chunks(wave_size, lanes) as first:
                total.value |= (pattern.offsets + first * 8).load(u64[lanes]) ^ (relative + first * 8).load(u64[lanes])
            with if_(to_mask(total.value != 0) == 0, likely=True):
                return_(candidate.value)
        candidate.value = pattern.next
    return _add_pattern(pointer, relative, mask, size, hash, wave_size)


@routine(ptr, ptr, ptr, u64, ptr, u64, ptr, u32, u64)
def append(
    pointer: Value, log: Value, group: Value, record: Value, address: Value, pattern: Value, kind: Value, extra: Value
) -> Value:
    """The new entry, with room for `extra` bytes after it, or null.

    A release is recorded before it happens and an acquire after, so one that saw the other has the later stamp.
    """
    notes = Fields(Notes, pointer)
    budget = Fields(Recorder, notes.recorder).shared
    with if_(heap.is_spent(budget), likely=False):
        return_(0)
    place = heap.extend(budget, log, extra + ENTRY_BYTES)
    entry, clock = Fields(Entry, place), Fields(Shared, budget).address("clock")
    entry.origin, entry.pattern, entry.record, entry.group = address, pattern, record, group
    entry.length, entry.kind = (extra + ENTRY_BYTES).to(entry.length.type), kind.to(entry.kind.type)
    entry.wave, entry.twin, entry.queue, entry.ticket = notes.wave, 0, notes.queue, notes.ticket
    with if_(kind & (ACQUIRES | LOCAL) == ACQUIRES, likely=False) as otherwise:
        entry.stamp = clock.atomic("add", const(u32, 2)) + 1
        otherwise()
        entry.stamp = clock.load_atomic(u32, "acquire")
    return place


@contextmanager
def each_entry(log: Value) -> Iterator[Value]:
    """The body may overwrite the entry."""
    buffer = Fields(Buffer, log)
    at, data, used = Variable(const(u64, 0)), buffer.data, buffer.used
    with loop() as this:
        this.exit_if(at.value >= used)
        entry = data + at.value
        at.value += Fields(Entry, entry).length.to(u64)
        yield entry


@contextmanager
def each_run(entry: Fields) -> Iterator[tuple[Value, Value, Value]]:
    """The address, length and first lane of each stretch of adjacent lanes."""
    pattern, address = Fields(Pattern, entry.pattern), entry.origin
    starts, stops, size = pattern.starts, pattern.starts | ~pattern.mask, pattern.size
    with each_lane(starts) as lane:
        count = minimum(trailing_zeros(stops >> lane >> 1) + 1, 64 - lane)
        yield address + (pattern.offsets + lane * 8).load(u64), count * size, lane


def conflicts_of(kind: Value) -> Value:
    """The classes that race with an entry's."""
    table = sum(others << 4 * own for own, others in CONFLICTS.items())
    return table >> (kind.to(u32) & sum(CLASSES)) * 4 & 15
