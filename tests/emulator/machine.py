"""Running a few instructions on one wave whose registers are given, and reading them all back."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

import lanewise as lw
from lanewise.targets import TARGETS, find_target

VGPRS, LDS_BYTES, SCRATCH_BYTES = 64, 4096, 256
VCC, EXEC, M0, SCC = 32, 34, 36, 37  # where they wait among the SGPRs
WAVES = [(target.name, size) for target in TARGETS for size in target.wave_sizes]


def kernel_file(target, wave, bodies, **directives):
    """A kernel for each of `bodies`, by name, with the address of its arguments in s[0:1] (s[4:5] on gfx908/90a)."""
    target = find_target(target)
    settings = {
        "user_sgpr_kernarg_segment_ptr": 1, "next_free_vgpr": target.vgprs, "next_free_sgpr": 100,
        "float_denorm_mode_32": 3, "group_segment_fixed_size": LDS_BYTES, "private_segment_fixed_size": SCRATCH_BYTES,
        "enable_private_segment" if target.has("architected_scratch") else "user_sgpr_private_segment_buffer": 1,
        **({"accum_offset": 256, "next_free_vgpr": 512} if target.has("unified_registers") else {}),
        **({"wavefront_size32": int(wave == 32)} if len(target.wave_sizes) > 1 else {}),
        **directives,
    }  # fmt: skip
    fields = "".join(f".amdhsa_{name} {value}\n" for name, value in settings.items())
    return "".join(
        f".text\n.globl {name}\n.p2align 8\n.type {name},@function\n{name}:\n{body}\ns_endpgm\n"
        f".rodata\n.p2align 6\n.amdhsa_kernel {name}\n{fields}.end_amdhsa_kernel\n"
        for name, body in bodies.items()
    )


def framed(target, wave, text):
    """`text` between code that loads the registers from the block that the first argument points to, and saves them."""
    arguments = "s[0:1]" if find_target(target).has("architected_scratch") else "s[4:5]"

    def quads(line):
        address = "s_movk_i32 s98, {}\nv_mad_u32_u24 v101, v100, 16, s98\n"
        return [address.format(256 + 4 * wave * n) + line.format(f"v[{n}:{n + 3}]") for n in range(0, VGPRS, 4)]

    pairs = [("vcc_lo", VCC), ("vcc_hi", VCC + 1), ("m0", M0), ("exec_lo", EXEC), ("exec_hi", EXEC + 1)]
    pairs = pairs[: 4 + (wave == 64)]
    return "\n".join(
        [
            "s_mov_b64 s[92:93], s[0:1]\ns_mov_b64 s[94:95], s[2:3]",  # the scratch descriptor, where there is one
            f"s_load_dwordx2 s[96:97], {arguments}, 0\nv_mov_b32 v100, v0",
            *quads("global_load_dwordx4 {}, v101, s[96:97]"),
            *(f"s_load_dwordx16 s[{n}:{n + 15}], s[96:97], {4 * n}" for n in (0, 16, 32)),
            *(f"s_mov_b32 {name}, s{n}" for name, n in pairs),
            f"s_cmp_lg_u32 s{SCC}, 0",
            text,
            f"s_cselect_b32 s{SCC}, 1, 0",
            *(f"s_mov_b32 s{n}, {name}" for name, n in pairs),
            "s_mov_b64 exec, -1" if wave == 64 else "s_mov_b32 exec_lo, -1",
            *quads("global_store_dwordx4 v101, {}, s[96:97]"),
            *(f"v_writelane_b32 v{n // 32}, s{n}, {n % 32}" for n in range(SCC + 1)),
            "v_lshlrev_b32 v101, 2, v100\n" + ("s_mov_b32 exec_hi, 0" if wave == 64 else ""),
            "global_store_dword v101, v0, s[96:97]\nglobal_store_dword v101, v1, s[96:97] offset:128",
        ]
    )


@lru_cache(maxsize=64)
def _kernel(target, wave, text, directives):
    device = lw.Device(target, threads=1, check="none", max_instructions=100_000)
    source = kernel_file(target, wave, {"k": framed(target, wave, text)}, **dict(directives))
    return device.load(lw.assemble(source, target))["k"]


@dataclass
class State:
    v: np.ndarray  # [register, lane]
    s: np.ndarray
    approximate: tuple = ()

    def pair(self, first):
        return int(self.s[first]) | int(self.s[first + 1]) << 32

    def wide(self, first, dtype=np.uint64):
        return np.ascontiguousarray(self.v[first : first + 2].T).view(dtype)[:, 0]

    def rows(self, first, count, dtype=np.uint8):
        """Each lane's registers as one row of `dtype`."""
        return np.ascontiguousarray(self.v[first : first + count].T).view(dtype)


def words(value):
    """An int, an array's address, or a list of dwords."""
    if isinstance(value, np.ndarray) and value.dtype != np.uint32:
        value = value.ctypes.data
    return [value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF][: 1 + (value >> 32 > 0)] if isinstance(value, int) else value


def run(target, text, v=(), s=(), *, wave=None, exec=-1, vcc=0, m0=0, scc=0, memory=(), **directives):
    """`v` maps a first register to a value or a row of them for each lane. Other registers start as 0xdead0000 + n."""
    wave = wave or find_target(target).wave_size
    vectors = np.repeat(0xDEAD0000 + np.arange(VGPRS, dtype=np.uint32)[:, None], wave, 1)
    for first, value in dict(v).items():
        value = np.asarray(value)
        value = value.astype(np.uint32) if value.dtype == np.int64 else value
        rows = np.ascontiguousarray(np.broadcast_to(value, (wave, *value.shape[1:]))).reshape(wave, -1).view(np.uint32)
        vectors[first : first + rows.shape[1]] = rows.T
    block = np.zeros(64 + VGPRS * wave, np.uint32)
    masks = {place: [mask & 0xFFFFFFFF, mask >> 32 & 0xFFFFFFFF] for place, mask in ((VCC, vcc), (EXEC, exec))}
    for first, value in {**dict(s), **masks, M0: m0, SCC: scc}.items():
        block[first : first + len(words(value))] = words(value)
    quads = block[64:].reshape(VGPRS // 4, wave, 4).transpose(0, 2, 1)
    quads[:] = vectors.reshape(quads.shape)
    kernel = _kernel(target, wave, text, tuple(directives.items()))
    report = kernel.launch(1, wave, [block.ctypes.data.to_bytes(8, "little")], reachable=lambda: [block, *memory])
    return State(quads.reshape(VGPRS, wave), block[:64], report.approximate)


def flags(mask, wave):
    return np.array([mask >> lane & 1 for lane in range(wave)], bool)


def mask_of(booleans):
    return sum(int(flag) << lane for lane, flag in enumerate(booleans))
