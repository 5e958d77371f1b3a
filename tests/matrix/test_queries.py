import pickle

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.matrix import Arithmetic
from lanewise.targets import TARGETS
from tools.instruction_docs import generated_files


def test_counts():
    assert [len({inst.name for inst in lw.instructions(t)}) for t in TARGETS] == [20, 27, 46, 68, 6, 6, 22, 43]
    assert len(lw.instructions()) == 238
    assert len(lw.instructions("gfx1200", wave=64)) == 22
    assert lw.instructions("gfx950", a="tf32") == []


@pytest.mark.parametrize(
    ("target", "query", "name"),
    [
        ("gfx90a", {"a": "f32"}, "v_mfma_f32_16x16x4f32"),
        ("gfx90a", {"a": "f32", "m": 32}, "v_mfma_f32_32x32x2f32"),
        ("gfx90a", {"a": "f32", "m": 32, "k": 1}, "v_mfma_f32_32x32x1f32"),
        ("gfx90a", {"a": "bf16"}, "v_mfma_f32_16x16x16bf16_1k"),
        ("gfx90a", {"a": np.float64}, "v_mfma_f64_16x16x4f64"),
        ("MI300X", {}, "v_mfma_f32_16x16x16_f16"),
        ("gfx942", {"a": "sint8"}, "v_mfma_i32_16x16x32_i8"),
        ("gfx942", {"a": "tf32"}, "v_mfma_f32_16x16x8_xf32"),
        ("gfx942", {"b": "bf8"}, "v_mfma_f32_16x16x32_bf8_bf8"),
        ("gfx950", {"a": "bf8", "b": "fp8", "m": 32, "sparse": True}, "v_smfmac_f32_32x32x64_bf8_fp8"),
        ("gfx950", {"a": "fp8", "b": "fp4"}, "v_mfma_f32_16x16x128_f8f6f4"),
        ("gfx1201", {"a": "u8", "b": "i8", "wave": 64}, "v_wmma_i32_16x16x16_iu8"),
        ("gfx1250", {"a": "bf16", "d": "bf16"}, "v_wmma_bf16_16x16x32_bf16"),
        ("gfx1250", {"a": "bf16", "c": "f32", "d": "bf16"}, "v_wmma_bf16f32_16x16x32_bf16"),
        ("gfx1250", {"a": "fp4", "scale_block": 16}, "v_wmma_scale16_f32_16x16x128_f8f6f4"),
    ],
)
def test_defaults(target, query, name):
    assert lw.instruction(target, **query).name == name


def test_every_instruction_is_found_by_its_name_and_by_its_own_description():
    facts = ("a", "b", "c", "d", "m", "n", "k", "blocks", "sparse", "scale_block", "wave")
    for inst in lw.instructions():
        assert lw.instruction(inst.target, f" {inst.name.upper()}\r\n") == inst == pickle.loads(pickle.dumps(inst))
        described = {fact: getattr(inst, fact) for fact in facts}
        found = lw.instruction(inst.target, **described)
        assert {fact: getattr(found, fact) for fact in facts} == described


def test_every_default_passes_its_own_validation():
    for target in TARGETS:
        for a in {each for inst in lw.instructions(target) for each in inst.a_formats}:
            default = lw.instruction(target, a=a)
            assert lw.instruction(target, a=a, b=a, d=default.d, m=default.m, n=default.n, k=default.k) == default


@pytest.mark.parametrize(
    "alias", ["v_mfma_f32_32x32x4bf16_1k", "llvm.amdgcn.mfma.f32.32x32x4bf16.1k", "v_mfma_f32_32x32x4_2b_bf16_e64"]
)
def test_aliases(alias):
    assert lw.instruction("gfx942", alias).name == "v_mfma_f32_32x32x4_2b_bf16"


def test_fp8_follows_the_target():
    assert lw.instruction("gfx942", a="fp8").a.dtype == ml_dtypes.float8_e4m3fnuz
    assert lw.instruction("gfx950", a="fp8").a.dtype == ml_dtypes.float8_e4m3fn


def test_modifiers_and_formats_select_each_other():
    assert lw.instruction("gfx950", a="fp4", b="bf6").modifiers == {"cbsz": 4, "blgp": 3}
    assert lw.instruction("gfx1100", a="u8", b="i8", clamp=True).modifiers == {"neg_lo": 2, "clamp": 1}
    assert lw.instruction("gfx1100", a="i8").modified(neg_lo=1) == lw.instruction("gfx1100", a="i8", b="u8")


@pytest.mark.parametrize(
    ("target", "name", "query", "message"),
    [
        ("gfx950", None, {"a": "xf32"}, r"(?s)no xf32.*16x16x4_f32.*Targets that have it: gfx942\."),
        ("gfx950", None, {"a": ml_dtypes.float8_e4m3fnuz}, r"(?s)astype\(ml_dtypes.float8_e4m3fn\).*gfx942"),
        ("gfx90a", None, {"a": "f32", "m": 32, "n": 32, "k": 4}, r"(?s)v_mfma_f32_32x32x2f32.*No target has it"),
        ("gfx942", None, {"a": "f16", "m": 16, "k": 32}, r"(?s)sparse=True.*gfx950, gfx1250"),
        ("gfx942", None, {"m": "16"}, "give an integer"),
        ("gfx942", None, {"wave": 32}, "waves of 64 lanes, not 32"),
        ("gfx942", "v_smfmac_f32_32x32x64_bf8_fp8", {}, "it exists on gfx950"),
        ("gfx942", "v_mfma_f32_16x16x61_f16", {}, "nearest names are .*v_mfma_f32_16x16x16_f16"),
        ("gfx942", "v_mfma_f32_16x16x16_f16", {"a": "bf16"}, "has a=f16, not bf16"),
        ("gfx942", "v_mfma_f32_16x16x16_f16", {"blgp": 1}, "no modifier blgp; it takes none"),
        ("gfx942", "v_mfma_f32_16x16x16_f16", {"colour": 0}, "no modifier colour"),
        ("gfx942", "v_mfma_f32_16x16x4_4b_f16", {"cbsz": 3}, "takes 0 to 2"),
        ("gfx942", "v_mfma_f32_16x16x4_4b_f16", {"cbsz": 1, "abid": 2}, "must be below 2"),
        ("gfx942", "v_mfma_f32_16x16x4_4b_f16", {"cbsz": 0.5}, "give a whole number"),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4", {"a": "fp8", "cbsz": 4}, "contradicts a=fp8"),
        ("gfx1250", "v_swmmac_f32_16x16x64_f16", {"index_key": 1}, "no modifier index_key"),
        ("gfx1250", None, {"a": "fp6", "scaled": True, "matrix_a_scale_fmt": 2}, "must be E8M0"),
        ("gfx1250", None, {"a": "fp4", "scaled": True, "matrix_a_scale_fmt": 2}, "the same format"),
    ],
)
def test_errors_say_what_is_legal(target, name, query, message):
    with pytest.raises(lw.Error, match=message):
        lw.instruction(target, name, **query)


@pytest.mark.parametrize("element", [(16, 0), (0, -1), (0.5, 0), (0, 0, 1)])
def test_elements_out_of_range(element):
    with pytest.raises(lw.Error, match=r"there is no .* has (rows 0 to 15|columns 0 to 15|only block 0)"):
        lw.instruction("gfx942", a="f16").locate("a", *element)


@pytest.mark.parametrize(
    ("target", "query", "arithmetic"),
    [
        ("gfx908", {"a": "f16"}, Arithmetic("C1", 4)),
        ("gfx908", {"a": "bf16"}, Arithmetic("C1", 2)),
        ("gfx908", {"a": "i8"}, Arithmetic("integer", 16)),
        ("gfx90a", {"a": "bf16"}, Arithmetic("C2", 4)),
        ("gfx90a", {"a": "bf16", "k": 8, "m": 16}, Arithmetic("C2", 2)),
        ("gfx90a", {"a": "f64"}, Arithmetic("F", 1)),
        ("gfx942", {"a": "xf32"}, Arithmetic("G", 4, window=24)),
        ("gfx942", {"a": "f16", "k": 4}, Arithmetic("G", 4, window=24)),
        ("gfx942", {"a": "fp8"}, Arithmetic("G", 16, 2, True, 24, True)),
        ("gfx942", {"a": "i8", "sparse": True}, Arithmetic("integer", 32, saturation="FP16_OVFL")),
        ("gfx950", {"a": "bf16"}, Arithmetic("G", 8, window=24)),
        ("gfx950", {"a": "fp4", "b": "fp8"}, Arithmetic("G", 16, 2, False, 13, True)),
        ("gfx950", {"a": "fp4", "b": "fp6"}, Arithmetic("G", 32, 4, False, 13, True)),
        ("gfx1100", {"a": "bf16"}, Arithmetic("R3", 2)),
        ("gfx1100", {"a": "i4"}, Arithmetic("integer", 4, saturation="clamp")),
        ("gfx1201", {"a": "fp8"}, Arithmetic("R4", 8, 2, window=24)),
        ("gfx1201", {"a": "i8", "sparse": True}, Arithmetic("integer", 8, saturation="clamp")),
        ("gfx1250", {"a": "f16"}, Arithmetic("ideal", 32)),
    ],
)
def test_arithmetic(target, query, arithmetic):
    assert lw.instruction(target, **query).arithmetic == arithmetic


def test_only_gfx1250s_floats_are_approximate():
    approximate = [inst for inst in lw.instructions() if not inst.exact]
    assert approximate == [inst for inst in lw.instructions("gfx1250") if inst.a.is_float]


def test_the_generated_docs_are_current():
    for path, text in generated_files().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m tools.instruction_docs"
