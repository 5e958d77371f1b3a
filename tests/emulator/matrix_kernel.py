"""A kernel that loads its registers, runs one matrix instruction and stores D."""

import struct

import numpy as np

import lanewise as lw

FIRST = {"A": 16, "B": 32, "C": 48, "D": 80, "index": 4, "scale_a": 6, "scale_b": 8}
_BIT_LISTS = ("op_sel", "op_sel_hi", "neg_lo", "neg_hi")


def _modifier(inst, name, value):
    if name in _BIT_LISTS or (name == "blgp" and inst.a.bits == 64):
        return f"{'neg' if name == 'blgp' else name}:[{value & 1},{value >> 1 & 1},{value >> 2}]"
    return name if name == "clamp" or name.endswith("reuse") else f"{name}:{value}"


def source(inst, sources):
    """`sources` puts text, such as a constant, in place of an operand's registers."""
    target, old = inst.target, inst.target.major == 9
    in_agprs = target.has("agprs") and not target.has("unified_registers")

    def operand(name):
        file = "a" if in_agprs and name in "CD" else "v"
        return sources.get(name, f"{file}[{FIRST[name]}:{FIRST[name] + inst.registers[name] - 1}]")

    def each_register(names, template):
        numbers = (FIRST[name] + index for name in names for index in range(inst.registers[name]))
        return "\n".join(template.format(n=n, offset=n * inst.wave * 4) for n in numbers)

    word, add = ("dword", "v_add_u32") if old else ("b32", "v_add_nc_u32")
    wait = "s_waitcnt 0" if target.major < 12 else "s_wait_kmcnt 0\ns_wait_loadcnt 0"
    pause = "s_nop 15\n" * 5 if old else "v_nop\n" * 9
    accumulators = [name for name in inst.operands if name in "CD" and in_agprs]
    order = ["D", "A", "B", *(name for name in inst.operands[2:] if name != "D")]
    modifiers = " ".join(_modifier(inst, name, value) for name, value in inst.modifiers.items() if value)
    settings = [f".amdhsa_wavefront_size32 {int(inst.wave == 32)}"] * (len(target.wave_sizes) > 1)
    settings += [".amdhsa_accum_offset 112"] * target.has("unified_registers")
    return "\n".join([
        ".text\n.globl run\n.p2align 8\n.type run,@function\nrun:",
        f"s_load_{'dwordx2' if old else 'b64'} s[2:3], s[0:1], 0\nv_lshlrev_b32 v0, 2, v0\n{wait}",
        each_register(inst.operands, f"{add} v1, {{offset}}, v0\nglobal_load_{word} v{{n}}, v1, s[2:3]"),
        wait,
        each_register(accumulators, "v_accvgpr_write_b32 a{n}, v{n}"),
        f"{pause}{inst.name} {', '.join(map(operand, order))} {modifiers}\n{pause}",
        each_register(accumulators[-1:], "v_accvgpr_read_b32 v{n}, a{n}"),
        pause,
        each_register("D", f"{add} v1, {{offset}}, v0\nglobal_store_{word} v1, v{{n}}, s[2:3]"),
        "s_endpgm\n.rodata\n.p2align 6\n.amdhsa_kernel run",
        ".amdhsa_user_sgpr_kernarg_segment_ptr 1\n.amdhsa_next_free_vgpr 112\n.amdhsa_next_free_sgpr 8",
        ".amdhsa_float_denorm_mode_32 3",
        *settings,
        ".end_amdhsa_kernel",
    ])  # fmt: skip


def launch(inst, registers, **sources):
    """D's registers, and the launch's report."""
    file = np.zeros((112, inst.wave), np.uint32)
    for name, words in registers.items():
        file[FIRST[name] :][: len(words)] = words
    gpu = lw.Device(inst.target, threads=1)
    gpu.register(file)
    module = gpu.load(lw.assemble(source(inst, sources), inst.target, wave=inst.wave))
    report = module["run"][1, inst.wave](struct.pack("Q", file.ctypes.data))
    return file[FIRST["D"] :][: inst.registers["D"]], report
