"""Random instruction streams end, or raise lw.Error. They never crash, hang or write outside what they were given.

LANEWISE_STREAMS=100000 runs that many, in place of a quick sample.
"""

import ctypes
import mmap
import os
import random
import sys
from collections import Counter

import numpy as np
import pytest

import lanewise as lw
from lanewise.isa.instruction import Kind
from lanewise.targets import find_target
from tests.emulator import sampling
from tests.emulator.machine import LDS_BYTES, WAVES, kernel_file

STREAMS = int(os.environ.get("LANEWISE_STREAMS", 880)) // len(WAVES)
POOL = min(STREAMS // 3, 400)  # each member costs a compilation
ROOM, VGPRS = 256, 64  # bytes of random code, and registers
CHECKS = ["none", "none", "default"] + ["all"] * (STREAMS > 1000)
PAGE = mmap.PAGESIZE
RECORD_FIELDS = ("offset", "offset0", "offset1", "simm16", "row_mask", "bank_mask")

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect"),
    pytest.mark.filterwarnings("ignore::lanewise.errors.TimingWarning"),
]


class Guarded:
    """Pages: a guard, an array, a guard, a read-only array, a guard, and an array that no kernel is given."""

    def __init__(self):
        self.pages = np.frombuffer(mmap.mmap(-1, 6 * PAGE), np.uint8).reshape(6, PAGE)
        self.writable, self.constant, self.private = self.pages[1], self.pages[3], self.pages[5]
        self.constant.flags.writeable = False
        protect = ctypes.CDLL(None).mprotect
        for page, rights in ((0, 0), (2, 0), (3, mmap.PROT_READ), (4, 0)):
            assert protect(ctypes.c_void_p(self.pages[page].ctypes.data), ctypes.c_size_t(PAGE), rights) == 0


class Pool:
    """Instructions whose modifiers and kinds of operand are settled. Registers and offsets are drawn at each use."""

    def __init__(self, target, wave, seed):
        self.target, self.wave, self.random = target, wave, random.Random(seed)
        by_encoding = {}
        for forms in sampling.all_forms(target, wave).values():
            by_encoding.setdefault(forms[0].encoding, []).append(forms)
        weights = [len(each) ** 0.5 for each in by_encoding.values()]
        groups = self.random.choices(list(by_encoding.values()), weights, k=POOL)
        self.members = [(self.random.choice(self.random.choice(group)), self.random.random()) for group in groups]

    def draw(self):
        form, seed = self.random.choice(self.members)
        settled, fresh = random.Random(seed), self.random

        def pick(form, slot):
            by_kind = sampling.choices(slot, self.target)
            kind = settled.choice(
                [Kind.VGPR] * 4 * (Kind.VGPR in by_kind) + [Kind.SGPR] * 2 * (Kind.SGPR in by_kind) + list(by_kind)
            )
            codes, sensible = list(by_kind[kind]), sampling.plain_operand(form, slot, self.target)
            if kind is Kind.SPECIAL:
                return settled.choice(codes)
            if sensible in by_kind[kind] and sensible & 255 and fresh.random() < 0.8:
                return sensible
            return fresh.choice(codes[: max(1, VGPRS - slot.dwords + 1)] if fresh.random() < 0.98 else codes)

        def setting(name, field):
            if name in RECORD_FIELDS and "mode" not in form.name and "setreg" not in form.name:
                return fresh.choice([0, 0, 4, 16, fresh.randrange(64), fresh.getrandbits(24)]) & field.value_mask
            return settled.getrandbits(32) & field.value_mask if settled.random() < 0.3 else None

        encoded = sampling.encode(form, self.target, self.wave, random.Random(seed), pick, setting)
        return encoded[0] if encoded else b""

    def stream(self):
        code = b"".join(self.draw() for _ in range(self.random.randint(1, 12)))
        return (
            code
            + ((0xBF810000 if self.target.major == 9 else 0xBFB00000).to_bytes(4, "little") * ROOM)[len(code) : ROOM]
        )


def registers(rng, target, wave, memory):
    """32 SGPRs and 64 VGPRs of small numbers, wild ones, and addresses at and around the edges of the arrays."""

    def address(count):
        pages = (
            memory.pages.ctypes.data + PAGE * rng.choice([1, 1, 1, 1, 2, 3, 4, 5]) + rng.choice([0, -8, 64, PAGE - 64])
        )
        return np.uint64(pages) + np.arange(count, dtype=np.uint64) * np.uint64(rng.choice([0, 0, 4, 16, 64]))

    shape = 1 + wave, VGPRS
    limits = rng.choice([1, 64, LDS_BYTES + 8, 2**32], VGPRS)
    block = (rng.integers(0, limits, shape) & rng.choice([-1, -4, -16])).astype(np.uint32)
    scalars, vectors = block[0], block[1:].T
    vectors[60:62] = address(wave).view(np.uint32).reshape(wave, 2).T
    vectors[62:] = rng.integers(0, rng.choice([1, 16, 17, 255, 257]), (2, wave)) * 16
    records, stride = int(rng.choice([0, 100, PAGE, 2**32 - 1])), int(rng.choice([0, 0, 16]))
    word3 = int(rng.integers(2**32)) if rng.random() < 0.3 else None
    scalars[24:28] = sampling.buffer_descriptor(target, int(address(1)[0]), records, stride, word3)
    scalars[28:32] = rng.choice([0, 0, 1]), rng.choice([0, 64]), *(address(1) | np.uint64(2 << 62)).view(np.uint32)
    return block


def template(target, wave):
    """A code object whose kernel loads its registers and then has room for a stream, and where that room is."""
    arguments, marker = "s[0:1]" if target.has("architected_scratch") else "s[4:5]", 0x13572468
    wait = "s_wait_idle" if target.major == 12 else "s_waitcnt 0"
    lines = [
        f"s_load_dwordx2 s[40:41], {arguments}, 0\nv_and_b32 v64, {wave - 1}, v0\nv_lshlrev_b32 v64, 8, v64\n{wait}",
        "s_load_dwordx16 s[0:15], s[40:41], 0\ns_load_dwordx16 s[16:31], s[40:41], 64",
        *(f"global_load_dwordx4 v[{n}:{n + 3}], v64, s[40:41] offset:{256 + 4 * n}" for n in range(0, VGPRS, 4)),
        f"{wait}\ns_mov_b32 m0, s29\ns_nop 4\n.long {marker}\n.zero {ROOM - 4}",
    ]
    sizes = {"next_free_vgpr": VGPRS + 4}
    if target.has("unified_registers"):
        sizes = {"accum_offset": VGPRS + 4, "next_free_vgpr": 2 * VGPRS + 4}
    code = lw.assemble(kernel_file(target, wave, {"k": "\n".join(lines)}, **sizes), target)
    return code, code.index(marker.to_bytes(4, "little"))


def outcomes(name, wave, count, seed=0):
    target, memory, rng, tally = find_target(name), Guarded(), np.random.default_rng(seed), Counter()
    pool, (code, start) = Pool(target, wave, f"{name} {wave} {seed}"), template(target, wave)
    devices = [lw.Device(name, threads=1, check=check, max_instructions=2000) for check in CHECKS]
    for index in range(count):
        stream, block = pool.stream(), registers(rng, target, wave, memory)
        kernel = devices[index % len(devices)].load(code[:start] + stream + code[start + ROOM :])["k"]
        arrays = [block, memory.writable, memory.constant]
        block.flags.writeable = False
        try:
            kernel.launch(
                1, wave * pool.random.randint(1, 2), [block.ctypes.data.to_bytes(8, "little")], reachable=arrays.copy
            )
            tally["finished"] += 1
        except lw.KernelError as error:
            tally[error.kind] += 1
        except Exception as error:
            error.add_note(lw.disassemble(stream, name, wave=wave))
            raise
        assert not memory.private.any()
    return tally


def test_dpp_with_no_operands_passes_the_checks():
    code = lw.assemble(kernel_file("gfx908", 64, {"k": "v_mov_b32 v1, 0\nv_nop row_shl:1 row_mask:0x0"}), "gfx908")
    assert lw.Device("gfx908", check="all").load(code)["k"][1, 64](bytes(8)).instructions == 3


@pytest.mark.parametrize(("name", "wave"), WAVES)
def test_random_streams(name, wave):
    tally = outcomes(name, wave, STREAMS)
    assert tally["finished"] > STREAMS // 20, tally
    assert tally["bounds"] > 0, tally
