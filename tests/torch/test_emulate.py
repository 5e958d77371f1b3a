import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import lanewise as lw
import lanewise.torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def names(emulation):
    return {name for name, _, _ in emulation.intercepted}


def gradients(function, *inputs):
    inputs = [each.detach().clone().requires_grad_() for each in inputs]
    result = function(*inputs)
    weights = torch.linspace(-1, 1, result.numel(), dtype=result.dtype).view(result.shape)
    return result, *torch.autograd.grad(result, inputs, weights)


def compare(function, *shapes, target="gfx942", dtype=torch.float32, tolerance=1e-5):
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    with lanewise.torch.emulate(target) as emulation:
        results = gradients(function, *inputs)
    for result, expected in zip(results, gradients(function, *(each.double() for each in inputs)), strict=True):
        assert result.dtype == dtype
        assert (result - expected).abs().max() <= tolerance * expected.abs().max()
    return emulation


def test_a_product_has_the_chips_bits():
    a, b = torch.randn(20, 32), torch.randn(32, 24)
    with lanewise.torch.emulate("gfx942", tf32=True) as emulation:
        result = a @ b
    np.testing.assert_array_equal(result, lw.matmul(a, b, instruction="v_mfma_f32_16x16x8_xf32"))
    assert emulation.intercepted == {("aten.mm", "xf32", "v_mfma_f32_16x16x8_xf32"): 1}
    assert not torch.equal(result, a @ b)


def test_a_training_step():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ReLU(inplace=True), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(72, 5)
    )
    exact, x = copy.deepcopy(model).double(), torch.randn(4, 3, 8, 8)
    with lanewise.torch.emulate("MI350", tf32=True) as emulation:
        model(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    for parameter, expected in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad.double(), expected.grad, rtol=1e-3, atol=1e-3)
    assert names(emulation) == {"aten.convolution", "aten.convolution_backward", "aten.addmm", "aten.mm"}
    assert {mode for _, mode, _ in emulation.intercepted} == {"bf16x3"}
    assert {"aten.relu_", "aten.native_batch_norm"} <= emulation.not_intercepted.keys()
    assert "aten.relu" in str(emulation).split("Not intercepted")[1]


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (torch.matmul, [(2, 3, 5, 7), (3, 7, 4)], "aten.bmm"),
        (torch.mv, [(5, 7), (7,)], "aten.mv"),
        (torch.dot, [(7,), (7,)], "aten.dot"),
        (lambda *x: torch.baddbmm(*x, beta=0.5, alpha=2), [(5, 4), (2, 5, 7), (2, 7, 4)], "aten.baddbmm"),
        (torch.addbmm, [(5, 4), (2, 5, 7), (2, 7, 4)], "aten.addbmm"),
        (lambda c, a, b: (c * 1).addmm_(a, b), [(5, 4), (5, 7), (7, 4)], "aten.addmm_"),
        (lambda *x: functional.conv1d(*x, groups=4), [(2, 4, 9), (4, 1, 3), (4,)], "aten.convolution_backward"),
        (
            lambda *x: functional.conv_transpose1d(*x, dilation=3, output_padding=2),
            [(2, 4, 9), (4, 5, 3), (5,)],
            "aten.convolution_backward",
        ),
    ],
)
def test_operators_forward_and_backward(function, shapes, expected):
    assert expected in names(compare(function, *shapes))


@pytest.mark.parametrize(
    ("dtype", "tolerance", "options"),
    [
        (torch.float32, 1e-5, {"attn_mask": torch.ones(9, 12, dtype=torch.bool).tril(-1)}),
        (torch.bfloat16, 2e-2, {"is_causal": True}),
        (torch.float64, 1e-11, {"scale": 0.3}),
    ],
)
def test_attention_forward_and_backward(dtype, tolerance, options):
    def attention(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    emulation = compare(attention, (2, 4, 9, 8), (2, 2, 12, 8), (2, 2, 12, 8), dtype=dtype, tolerance=tolerance)
    assert len([name for name in names(emulation) if "attention" in name]) == 2


def test_attention_lies_in_memory_as_torchs_does():
    q = torch.randn(2, 9, 4, 8).transpose(1, 2)
    with lanewise.torch.emulate():
        result = functional.scaled_dot_product_attention(q, q, q)
    assert result.stride() == functional.scaled_dot_product_attention(q, q, q).stride()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fused_layers_show_their_products(context):
    layer, lstm, x = (
        nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval(),
        nn.LSTM(16, 4),
        torch.randn(2, 5, 16),
    )
    with context():
        with lanewise.torch.emulate("gfx1201") as emulation:
            result = lstm(layer(x))[0]
        torch.testing.assert_close(result, lstm(layer(x))[0])
    assert {"aten.addmm", "aten._scaled_dot_product_flash_attention_for_cpu"} <= names(emulation)
    assert not [
        name for name in emulation.not_intercepted if any(word in name for word in ("linear", "rnn", "layer_fwd"))
    ]
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.mkldnn.enabled


def test_autocast_out_and_types_left_to_torch():
    a, out = torch.randn(4, 4), torch.empty(0)
    with lanewise.torch.emulate("gfx90a") as emulation:
        torch.mm(a, a, out=out)
        with torch.autocast("cpu", torch.bfloat16):
            assert (a @ a).dtype == torch.bfloat16
        a.long() @ a.long()
    torch.testing.assert_close(out, a @ a)
    assert {mode for _, mode, _ in emulation.intercepted} == {"f32", "bf16"}
    assert emulation.not_intercepted["aten.mm (torch.int64)"] == 1


def test_the_example_draws_its_plot(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "layer_errors.py"
    command = [sys.executable, example, tmp_path / "errors.svg"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    errors = {tuple(line.split()[:2]): float(line.split()[-1]) for line in lines[:12]}
    assert errors["MI300", "f32"] < errors["MI350", "TF32"] < errors["MI300", "TF32"] < errors["MI300", "bf16"]
    assert errors["MI200", "TF32"] == errors["MI200", "f32"]
    assert "RDNA4" in (tmp_path / "errors.svg").read_text()


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['torch'] = None; import lanewise.torch"
    assert "pip install torch" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
