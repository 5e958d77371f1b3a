"""Hand-written assembly for gfx942."""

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
