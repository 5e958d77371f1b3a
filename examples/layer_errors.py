"""One model's error by layer on four chips, in f32, TF32 and bf16. Needs the extras `torch` and `plot`.

python examples/layer_errors.py errors.png
"""

import copy
import sys

import torch
from matplotlib.figure import Figure
from torch import nn

import lanewise.torch

CHIPS = ("MI200", "MI300", "MI350", "RDNA4")
PRECISIONS = {"f32": (torch.float32, False), "TF32": (torch.float32, True), "bf16": (torch.bfloat16, False)}


def outputs(model, x):
    """What each convolution and linear layer gives, by name."""
    found = {}
    for layer in model:
        x = layer(x)
        if isinstance(layer, nn.Conv2d | nn.Linear):
            found[f"{len(found) + 1} {type(layer).__name__}"] = x.double()
    return found


@torch.no_grad()
def main(path):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(layer for _ in range(4) for layer in (nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.ReLU())),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 10),
    )
    x = torch.randn(4, 16, 8, 8)
    exact = outputs(copy.deepcopy(model).double(), x.double())

    figure = Figure(figsize=(13, 4), layout="constrained")
    for chip, axes in zip(CHIPS, figure.subplots(1, len(CHIPS), sharey=True), strict=True):
        for (precision, (dtype, tf32)), style in zip(PRECISIONS.items(), ("o-", "x--", "s-"), strict=True):
            with lanewise.torch.emulate(chip, tf32=tf32) as emulation:
                found = outputs(copy.deepcopy(model).to(dtype), x.to(dtype))
            errors = [float((found[name] - exact[name]).norm() / exact[name].norm()) for name in exact]
            _, mode, instruction = next(iter(emulation.intercepted))
            axes.semilogy(list(exact), errors, style, label=f"{precision}, run as {mode}")
            print(f"{chip:6} {precision:5} {mode:7} {instruction:30} error of the last layer {errors[-1]:.2e}")
        axes.set_title(chip)
        axes.tick_params(axis="x", rotation=45)
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.3), frameon=False)
    figure.axes[0].set_ylabel("relative error against float64")
    figure.savefig(path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "layer_errors.png")
