"""Barriers. s_barrier is a signal and then a wait, as gfx12 spells it out. A wave that has ended no longer counts."""

from lanewise.emulator.handler import Handler, Site, handles
from lanewise.emulator.state import Barrier, Status
from lanewise.errors import Error
from lanewise.isa.instruction import Instruction, Kind, Operand
from lanewise.llvm import Fields, Value, if_, select, u32

_WORKGROUP, _CLUSTER = -1, -3


def lower(instruction: Instruction) -> list[Instruction]:
    return [
        instruction._replace(name="s_barrier_signal", operands={"src0": Operand(Kind.INLINE, _WORKGROUP)}, fields={}),
        instruction._replace(name="s_barrier_wait", operands={}, fields={"simm16": _WORKGROUP & 0xFFFF}),
    ]


def release_if_complete(barrier: Fields) -> None:
    with if_((barrier.arrived >= barrier.members) & (barrier.arrived != 0)):
        barrier.arrived = 0
        barrier.phase += 1


def _is_cluster(h: Handler) -> Value:
    def which(site: Site) -> int:
        operands, fields = site.instruction.operands, site.instruction.fields
        number = operands["src0"].value if "src0" in operands else (fields.get("simm16", 0) ^ 0x8000) - 0x8000
        if number not in (_WORKGROUP, _CLUSTER):
            raise Error("lanewise emulates the workgroup barrier (-1) and the cluster barrier (-3), but no named ones")
        return number == _CLUSTER

    return h.parameter("cluster", u32, which) != 0


def _barrier(h: Handler) -> Value:
    return select(_is_cluster(h), h.wave.cluster_barrier, h.wave.workgroup_barrier)


@handles("s_barrier_signal s_barrier_signal_isfirst")
def signal(h: Handler) -> None:
    barrier = Fields(Barrier, _barrier(h))
    if h.name.endswith("isfirst"):
        h.write_scalar("scc", (barrier.arrived == 0).to(u32))
    barrier.arrived += 1
    release_if_complete(barrier)


@handles("s_barrier_wait")
def wait(h: Handler) -> None:
    barrier = _barrier(h)
    waited = select(_is_cluster(h), h.wave.address("cluster_phase"), h.wave.address("workgroup_phase"))
    phase = Fields(Barrier, barrier).phase
    with if_(phase == waited.load(u32, 4)):
        h.wave.blocked_at, h.wave.blocked_phase = barrier, phase
        h.stop(Status.BLOCKED)
    waited.store(phase, 4)


@handles("s_get_barrier_state")
def get_state(h: Handler) -> None:
    barrier = Fields(Barrier, _barrier(h))
    h.write_scalar("sdst", barrier.arrived << 16 | barrier.members << 4 | 1)
