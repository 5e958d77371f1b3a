"""Hand-written assembly for gfx942."""

from tests.support import run_tool

LOOP = """\
start:
    s_mov_b32 s0, 3
again:
    v_add_f32 v1, -|v2|, 1.0 clamp
    global_load_dword v3, v[4:5], off offset:-16 sc1
    s_waitcnt vmcnt(0) lgkmcnt(0)
    v_mov_b32 v1, v3 row_shr:1 bound_ctrl:1
    v_add_u16 v1, v2, v3 dst_sel:WORD_1
    s_getreg_b32 s1, hwreg(HW_REG_MODE, 0, 4)
    s_cbranch_scc1 again
    s_branch done
    s_mov_b32 s2, 0xbeef
done:
    s_endpgm
"""
KERNEL = """\
    .amdgcn_target "amdgcn-amd-amdhsa--gfx942"
    .text
    .globl lookup
    .p2align 8
lookup:
    s_load_dwordx2 s[0:1], s[0:1], 0
    s_getpc_b64 s[2:3]
    s_add_u32 s2, s2, squares@rel32@lo+4
    s_addc_u32 s3, s3, squares@rel32@hi+12
    v_lshlrev_b32 v0, 2, v0
    global_load_dword v1, v0, s[2:3]
    s_waitcnt vmcnt(0) lgkmcnt(0)
    global_store_dword v0, v1, s[0:1]
    s_endpgm
    .rodata
squares:
    .long 0, 1, 2 * 2, 9
    .amdhsa_kernel lookup
        .amdhsa_user_sgpr_kernarg_segment_ptr 1
        .amdhsa_next_free_vgpr .amdgcn.next_free_vgpr
        .amdhsa_next_free_sgpr .amdgcn.next_free_sgpr
        .amdhsa_accum_offset 4
    .end_amdhsa_kernel
    .amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: lookup
    .symbol: lookup.kd
    .kernarg_segment_size: 8
    .max_flat_workgroup_size: 64
    .args:
      - {.name: on, .offset: 0, .size: 8, .value_kind: global_buffer}
    .end_amdgpu_metadata
"""

MOVE = ".macro move to:req, from=7 rest:vararg\n v_mov_b32 \\to, \\from \\rest\n.endm\n"
MACROS = {
    "arguments": MOVE + "move v1\nmove v2 v3\nmove v4,,\nmove from=3, to=v5\nmove v6, v7, row_shr:1 row_mask:3",
    "spaces": MOVE + 'n = 2\nmove v[n + 1] n * 3\nmove v1 (n  << 2)\nmove v2, 5 -1\nmove "v3" "n + 1"',
    "joining": ".macro add type, n\n v_add_\\type\\()_e32 v\\n, v\\n\\()0, v2\n.endm\nadd f32, 1\nadd u32 2",
    "labels": ".macro spin\nagain\\@: s_branch again\\@\n.endm\nstart: spin\nspin\ns_branch start",
    "recursion": ".macro down n\n.if \\n == 0\n.exitm\n.endif\ns_nop \\n\ndown (\\n - 1)\n.endm\ndown 5\ns_endpgm",
    "nesting": ".macro outer n\n.macro inner m\ns_nop \\n + \\m\n.endm\n.endm\n"
    "outer 1\ninner 2\n.purgem inner\nouter 4\ninner 2",
    "an instruction's name": ".macro s_nop n\ns_sleep \\n\n.endm\ns_nop 3\ns_nop = 4\n.long s_nop",
    "repeats": "i = 0\n.rept 3\n.rept 2\nv_mov_b32 v[i], i\ni = i + 1\n.endr\n.endr\n"
    ".rept 0\nnonsense\n.endr\n.rept 2\n.long \\+\n.endr",
    "lists": ".irp r, v1, v2 v3\nv_mov_b32 \\r, 0\n.endr\n.irpc n, 246\ns_nop \\n\n.endr",
    "branches": ".irp n, 0, 1, 2\n.if \\n == 0\ns_nop 0\n.elseif \\n == 1\n"
    ".if 0\nbad\n.else\ns_nop 1\n.endif\n.else\ns_nop 2\n.endif\n.endr",
    "skipped text": ".if 0\n.if undefined\n.error \"no\"\n.else\n.macro m\n.endif\n.endif\ns_endpgm",
    "tests": "x = 1\n" + "".join(
        f".{test}\ns_nop {number}\n.endif\n"
        for number, test in enumerate([
            "ifdef x", "ifdef y", "ifndef y", "ifb", "ifnb a", "ifc a b, a b", "ifnc a, b", 'ifeqs "a", "b"',
            'ifnes "a", "b"', "ifeq 0", "ifne 0", "ifgt -1", "ifge 0", "iflt -1", "ifle 1",
        ])
    ),
    "version": ".long .amdgcn.gfx_generation_number, .amdgcn.gfx_generation_minor, .amdgcn.gfx_generation_stepping",
    "alternate": ".altmacro\n.macro at n, text\nv_mov_b32 v\\n, \\text\n.long n\n.endm\ni = 3\nat %i * 2, <1 + 2>",
}  # fmt: skip


def llvm_bytes(text, target, tmp_path):
    run_tool(
        "llvm-mc",
        "-triple=amdgcn-amd-amdhsa",
        f"-mcpu={target}",
        "-filetype=obj",
        "-o",
        tmp_path / "a.o",
        stdin=text.encode(),
    )
    return run_tool("llvm-objcopy", "-O", "binary", "-j", ".text", tmp_path / "a.o", "-")
