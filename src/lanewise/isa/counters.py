"""The counters of memory operations in flight: what raises each, and what waits for it.

Operations in one queue finish in order, except in the scalar queue. Several queues may share a counter. A wait for
at most N outstanding operations therefore covers an operation exactly when N or more have followed it in its own
queue, and covers a scalar one only when N is 0. Sources: the ISA guides' chapters on data dependencies, and LLVM's
SIInsertWaitcnts.
"""

import re
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from lanewise.isa.effects import Effects, Trait
from lanewise.isa.instruction import Instruction
from lanewise.isa.syntax.immediates import wait_counters
from lanewise.targets import Target


class Queue(IntEnum):
    LOAD = 0  # vector memory; on gfx9 stores too
    STORE = 1
    LDS = 2
    SCALAR = 3
    ASYNC_LOAD = 4
    ASYNC_STORE = 5
    TENSOR = 6


class Counter(NamedTuple):
    name: str
    most: int  # it cannot count higher, so a wave stalls until an earlier operation has finished


_ASYNCHRONOUS = Counter("asynccnt", 63)
COUNTERS = {
    9: {Queue.LOAD: Counter("vmcnt", 63), Queue.LDS: Counter("lgkmcnt", 15), Queue.SCALAR: Counter("lgkmcnt", 15)},
    11: {
        Queue.LOAD: Counter("vmcnt", 63), Queue.STORE: Counter("vscnt", 63),
        Queue.LDS: Counter("lgkmcnt", 63), Queue.SCALAR: Counter("lgkmcnt", 63),
    },
    12: {
        Queue.LOAD: Counter("loadcnt", 63), Queue.STORE: Counter("storecnt", 63),
        Queue.LDS: Counter("dscnt", 63), Queue.SCALAR: Counter("kmcnt", 31),
        Queue.ASYNC_LOAD: _ASYNCHRONOUS, Queue.ASYNC_STORE: _ASYNCHRONOUS, Queue.TENSOR: Counter("tensorcnt", 63),
    },
}  # fmt: skip
_SCALAR_RESULTS = ("s_sendmsg_rtn", "s_barrier_signal_isfirst", "s_get_barrier_state")
_UNCOUNTED = r"\w+_prefetch|ds_nop|buffer_gl\d_inv|ds_atomic_async_barrier"


@cache
def _queues(name: str, traits: int, returns: bool, major: int) -> tuple[Queue, ...]:
    if traits & Trait.SMEM or name.startswith(_SCALAR_RESULTS):
        return (Queue.SCALAR,)
    if not traits & (Trait.VMEM | Trait.DS) or re.match(_UNCOUNTED, name):
        return ()
    if traits & Trait.DS:
        return (Queue.LDS,)
    if name.startswith("tensor_"):
        return (Queue.TENSOR,)
    if "_async_" in name:
        return (Queue.ASYNC_LOAD if traits & Trait.COPIES_TO_LDS else Queue.ASYNC_STORE,)
    loads = major == 9 or returns or traits & Trait.COPIES_TO_LDS or name == "global_inv"
    queue = Queue.LOAD if loads else Queue.STORE
    return (queue, Queue.LDS) if name.startswith("flat_") else (queue,)


def queues_of(effects: Effects, target: Target) -> tuple[Queue, ...]:
    """The queues that an instruction joins. A flat one joins two, and each lane finishes in one of them."""
    return _queues(effects.instruction.name, effects.traits, "vdst" in effects.operands, target.major)


@cache
def _waits(name: str, value: int, target: Target) -> tuple[tuple[Queue, int], ...]:
    counters = COUNTERS[target.major]
    if name == "s_wait_idle":
        return tuple((queue, 0) for queue in counters)
    if name == "s_waitcnt" and target.major > 11:  # kept from gfx11; the guide makes it wait for everything
        return _waits("s_wait_idle", 0, target)
    if name == "s_waitcnt":
        counts = {counter: place.read(value) for counter, place in wait_counters(target).items()}
    else:
        counts = {counter: value >> 8 * n & 63 for n, counter in enumerate(reversed(name.split("_")[2:]))}
    return tuple(
        (queue, counts[counter]) for queue, (counter, most) in counters.items() if counts.get(counter, most) < most
    )


def waits_of(instruction: Instruction, target: Target) -> tuple[tuple[Queue, int], ...]:
    """Each queue that an instruction waits for, with the number of operations that it lets stay in flight."""
    if not instruction.name.startswith("s_wait"):
        return ()
    # gfx11 can add a register to the count. Its value is not known here, so it is taken as 0.
    return _waits(instruction.name, instruction.fields.get("simm16", 0), target)


def wait_text(queue: Queue, count: int, target: Target) -> str:
    """The instruction that waits until at most `count` operations of a queue are in flight."""
    name = COUNTERS[target.major][queue].name
    return f"s_wait_{name} {count:#x}" if target.major > 11 else f"s_waitcnt {name}({count})"
