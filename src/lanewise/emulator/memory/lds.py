"""DS instructions: the local data share."""

from functools import partial

from lanewise.emulator import state
from lanewise.emulator.handler import EMITTERS, Handler, handles
from lanewise.emulator.lanes import write_vector
from lanewise.emulator.memory import access, atomics
from lanewise.emulator.memory.access import AccessKind, Lanes
from lanewise.emulator.memory.transfer import Width
from lanewise.emulator.numbers import NUMBERS
from lanewise.errors import Error
from lanewise.llvm import Value, const, if_, intrinsic, lane_numbers, u32, u64


def _window(h: Handler, addresses: Value, addend: Value, size: int, second: bool = False) -> Lanes:
    if h.field("gds"):
        raise Error("lanewise has no global data share: no ROCm launch can allocate it")
    return access.in_window(h, "lds", addresses, addend, size, h.exec, access.address_buffer(h, second))


def locate(h: Handler, size: int, kind: AccessKind) -> Lanes:
    return _window(h, h.vgpr("vaddr"), h.immediate("offset"), size)


def _locate_by_lane(h: Handler, size: int, kind: AccessKind) -> Lanes:
    addresses = h.spare(state.CONSTANT_SPARE)
    addresses.store(lane_numbers(h.wave_size, u32) * 4, 64)
    return _window(
        h, addresses, h.immediate("offset") + h.scalar("m0").field(0, 20 if h.target.major > 11 else 16), size
    )


def _two_addresses(kind: AccessKind, size: int, stride: int, h: Handler) -> None:
    # Both are located first, as the result may overwrite the address.
    both = [_window(h, h.vgpr("vaddr"), h.immediate(f"offset{n}") * (size * stride), size, bool(n)) for n in (0, 1)]
    for index, (lanes, role) in enumerate(zip(both, ("vdata", "vdata1"), strict=True)):
        if kind == "store":
            access.write(h, lanes, h.vgpr(role), Width(size))
            continue
        result = h.vgpr("vdst") + index * size * h.wave_size
        if kind == "load":
            access.read(h, lanes, result, Width(size))
        else:
            access.update(h, lanes, atomics.BY_SUFFIX[f"swap_b{8 * size}"], result, h.vgpr(role), h.vgpr(role))


for _verb in ("read", "load"):
    EMITTERS[f"ds_{_verb}_addtid_b32"] = partial(access.load, _locate_by_lane, Width(4))
    EMITTERS.update({f"ds_{_verb}_{name}": partial(access.load, locate, width) for name, width in access.LOADS.items()})
for _verb in ("write", "store"):
    EMITTERS[f"ds_{_verb}_addtid_b32"] = partial(access.store, _locate_by_lane, Width(4))
    EMITTERS.update(
        {f"ds_{_verb}_{name}": partial(access.store, locate, width) for name, width in access.STORES.items()}
    )
for _suffix, _operation in atomics.BY_SUFFIX.items():
    _stem, _, _type = _suffix.rpartition("_")
    EMITTERS[f"ds_{_suffix}"] = EMITTERS[f"ds_{_stem}_rtn_{_type}"] = partial(access.atomic, locate, _operation)

_PAIRS: dict[AccessKind, tuple[str, str]] = {
    "load": ("read2{}", "load_2addr{}"),
    "store": ("write2{}", "store_2addr{}"),
    "atomic": ("wrxchg2{}_rtn", "storexchg_2addr{}_rtn"),
}
for _kind, _patterns in _PAIRS.items():
    for _pattern, _strided in zip(_patterns, ("st64", "_stride64"), strict=True):
        for _size in (4, 8):
            EMITTERS[f"ds_{_pattern.format('')}_b{8 * _size}"] = partial(_two_addresses, _kind, _size, 1)
            EMITTERS[f"ds_{_pattern.format(_strided)}_b{8 * _size}"] = partial(_two_addresses, _kind, _size, 64)


@handles("ds_append ds_consume")
def count_lanes(h: Handler) -> None:
    """One counter moves by the number of active lanes, and all of them get its old value."""
    start = h.immediate("offset") + (h.scalar("m0") & 0xFFFF)
    lanes = access.in_window(h, "lds", access.zeros(), start, 4, const(u64, 1))
    counter, count = lanes.base + start, intrinsic("ctpop", h.exec).to(u32)
    with if_(lanes.mask != 0):
        old = counter.load(u32)
        counter.store(old + count if h.name == "ds_append" else old - count)
        write_vector(h, old.splat(h.wave_size))


@handles("ds_condxchg32_rtn_b64")
def exchange_flagged(h: Handler) -> None:
    access.atomic(locate, atomics.Atomic("condxchg", NUMBERS["u64"]), h)
