"""What the compiler writes, as LLVM's own tools see it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from examples.fragments_f32 import matmul_f32
from examples.gemm import gemm
from examples.sparse import sparse_gemm
from lanewise import codeobject
from lanewise.llvm.backend import emit_amdgpu
from lanewise.targets import SIBLINGS, TARGETS
from tests.support import lanewise, run_tool

GEMM = Path(__file__).parents[2] / "examples" / "gemm.py"
A, C = np.zeros((64, 64), np.float16), np.zeros((64, 64), np.float32)


def disassembly(compiled, folder):
    (folder / "k.hsaco").write_bytes(compiled.code)
    return run_tool("llvm-objdump", "-d", folder / "k.hsaco").decode()


@pytest.mark.parametrize("target", [*TARGETS, SIBLINGS[1]], ids=str)
def test_objects_agree_with_lld_and_llc(target, tmp_path):
    compiled = gemm.compile(A, A, C, block=(64, 64, 32), target=target)
    text = disassembly(compiled, tmp_path)
    assert lw.instruction(target, a="f16").name in text and "<unknown>" not in text
    assert b"a.stride0" in run_tool("llvm-readelf", "--all", tmp_path / "k.hsaco")

    features = "+wavefrontsize32" * (len(target.wave_sizes) > 1)
    dual_issue = "v_dual" in text
    (tmp_path / "k.o").write_bytes(emit_amdgpu(compiled.source_ir, target.name, features, dual_issue=dual_issue))
    run_tool("ld.lld", "-shared", tmp_path / "k.o", "-o", tmp_path / "k.so")
    ours, theirs = codeobject.read(compiled.code), codeobject.read(tmp_path / "k.so")
    assert (ours.segments, ours.symbols) == (theirs.segments, theirs.symbols)
    assert ours.image(0)[64:] == theirs.image(0)[64:]  # with the descriptor and the metadata

    listing = run_tool("llc", "-O3", f"-mcpu={target}", stdin=compiled.ir.encode()).decode()
    assert compiled.resources.occupancy == int(re.search(r"; Occupancy: (\d+)", listing)[1])
    assert compiled.resources.spilled_vgprs == 0


def test_the_examples_use_their_instructions(tmp_path):
    assert "v_mfma_f32_16x16x4f32" in disassembly(matmul_f32.compile(size=16, target="gfx90a"), tmp_path)
    assert "v_mfma_f32_32x32x2f32" in disassembly(matmul_f32.compile(size=32, target="gfx90a"), tmp_path)
    assert "v_smfmac_f32_32x32x64_bf8_fp8" in disassembly(sparse_gemm.compile(target="gfx950"), tmp_path)


def test_a_compiled_file_runs_by_itself(tmp_path):
    result = lanewise("compile", f"{GEMM}:gemm", "--target", "gfx1201", "-o", tmp_path / "gemm.hsaco", "--json")
    summary = json.loads(result.stdout)
    assert (summary["wave_size"], summary["lds_bytes"], summary["spilled_vgprs"]) == (32, 16384, 0)
    a, b, c = np.ones((5, 7), np.float16), np.ones((7, 3), np.float16), np.zeros((5, 3), np.float32)
    kernel = lw.Device("gfx1201").load(tmp_path / "gemm.hsaco")["gemm"]
    kernel[1, summary["threads"]](a, 5, 7, 7, b, 7, 3, 3, c, 5, 3, 3)
    assert (c == 7).all()


@pytest.mark.parametrize(("name", "expected"), [("k.s", "buffer_load_dwordx4"), ("k.ll", "amdgpu_kernel")])
def test_assembly_and_ir(tmp_path, name, expected):
    examples = ["a=f16[64,64]", "b=f16[64, 64].T", "c=f32[64,64]", "block=64,64,32"]
    result = lanewise("compile", GEMM, "-o", tmp_path / name, *(f"--arg={each}" for each in examples))
    assert "occupancy" in result.stdout
    assert expected in (tmp_path / name).read_text()


def test_compile_names_what_is_wrong(tmp_path):
    (tmp_path / "broken.py").write_text("import lanewise\nvalue = 1 / 0\n")
    (tmp_path / "syntax.py").write_text("def (:\n")
    (tmp_path / "exits.py").write_text("raise SystemExit\n")
    (tmp_path / "k.hip").write_text("__global__ void k() {}\n")
    for message, arguments in {
        "its kernels are gemm": [f"{GEMM}:gem"],
        "no file": [tmp_path / "absent.py:k"],
        "value = 1 / 0": [tmp_path / "broken.py:k"],
        "SyntaxError": [tmp_path / "syntax.py:k"],
        "exits when it is imported": [tmp_path / "exits.py"],
        "is not Python": [tmp_path / "k.hip"],
        "written as f16": [GEMM, "-a", "a=f16[64x64]"],
        "NAME=VALUE": [GEMM, "-a", "blocks=3"],
        "the block is a multiple": [GEMM, "-a", "block=8,8,8"],
        "over a Python file": [GEMM, "-o", tmp_path / "broken.py"],
        "cannot write": [GEMM, "-o", tmp_path / "absent" / "k.s", "-a", "block=32,32,16"],
    }.items():
        result = lanewise("compile", *arguments)
        assert result.exit_code == 1 and message in result.output, result.output


def test_a_file_saved_on_windows(tmp_path):
    (tmp_path / "größe.py").write_bytes(b"\xef\xbb\xbf" + GEMM.read_bytes().replace(b"\n", b"\r\n"))
    results = [lanewise("compile", path, "-a", "block=32,32,16") for path in (GEMM, tmp_path / "größe.py")]
    assert results[0].stdout == results[1].stdout != ""


def test_demo():
    result = json.loads(lanewise("demo", "--size", 200, "--json").stdout)
    assert 0 < result["differing"] < result["outputs"] == 40_000
    assert "differ from an ordinary f32 matmul" in lanewise("demo", "--size", 200).stdout
