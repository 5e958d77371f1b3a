"""The operators' rates on real layers, against our own GEMM and against PyTorch on the same cores.

python -m benchmarks.operators [TARGET] [--threads N] [--dtype float16] [--only dense,depthwise,attention,memory]
"""

import argparse
import math
import time
import tracemalloc

import torch

import lanewise as lw
from benchmarks.timing import best_of, duration, print_table

# Batch, channels, filters, input sizes, taps and stride. The padding keeps the size.
DENSE = {
    "ResNet-50 stem, 7x7/2": (2, 3, 64, (224, 224), 7, 2),
    "ResNet-50 3x3, 56²": (2, 64, 64, (56, 56), 3, 1),
    "ResNet-50 1x1, 56²": (4, 64, 256, (56, 56), 1, 1),
    "ResNet-50 3x3/2, 56²": (2, 128, 128, (56, 56), 3, 2),
    "ResNet-50 1x1, 14²": (4, 1024, 256, (14, 14), 1, 1),
    "ResNet-50 3x3, 7²": (4, 512, 512, (7, 7), 3, 1),
    "3D U-Net 3x3x3, 24³": (1, 32, 64, (24, 24, 24), 3, 1),
}
DEPTHWISE = {
    "MobileNet 3x3, 112²": (8, 32, 32, (112, 112), 3, 1),
    "MobileNet 3x3, 56²": (8, 128, 128, (56, 56), 3, 1),
    "MobileNet 3x3/2, 56²": (8, 128, 128, (56, 56), 3, 2),
    "MobileNet 3x3, 14²": (8, 512, 512, (14, 14), 3, 1),
    "ConvNeXt 7x7, 28²": (8, 192, 192, (28, 28), 7, 1),
}
PRODUCTS = {"1024³": (1024, 1024, 1024), "BERT feed-forward": (512, 3072, 768), "Decoding, 16 tokens": (16, 4096, 4096)}
# Heads, heads of k and v, queries, keys, depth and whether it is causal.
ATTENTION = {
    "BERT": (12, 12, 512, 512, 64, False),
    "ViT": (12, 12, 197, 197, 64, False),
    "GPT-2, causal": (6, 6, 1024, 1024, 64, True),
    "Llama, causal, grouped": (8, 2, 512, 512, 128, True),
}
DIRECTIONS = ("forward", "data gradient", "weight gradient")
LAYOUTS = ("first", "last")


def layer(sizes, dtype, layout, groups=1):
    """x, w, dy and the options of a convolution, and its multiply-adds."""
    batch, channels, filters, image, taps, stride = sizes
    options = {"stride": stride, "padding": taps // 2, "groups": groups}
    shapes = (
        (batch, channels, *image),
        (filters, channels // groups, *[taps] * len(image)),
        (batch, filters, *(-(-size // stride) for size in image)),
    )
    x, w, dy = (torch.randn(shape).to(dtype) for shape in shapes)
    if layout == "last":
        x, w, dy = (each.movedim(1, -1).contiguous().movedim(-1, 1) for each in (x, w, dy))
    return x, w, dy, options, dy.numel() * w[0].numel()


def directions(x, w, dy, **options):
    return (
        lambda: lw.ops.conv(x, w, **options),
        lambda: lw.ops.conv_backward_data(dy, w, x.shape, **options),
        lambda: lw.ops.conv_backward_weights(dy, x, w.shape, **options),
    )


def timed(action):
    """Seconds for the first call, which compiles, and for the best of the later ones."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start, best_of(action, 3)


def products(dtype, device):
    rows, rates = [], []
    for name, (m, n, k) in PRODUCTS.items():
        a, b = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype).T
        first, seconds = timed(lambda a=a, b=b: lw.ops.gemm(a, b, device=device))
        rates.append(m * n * k / seconds)
        rows.append((name, f"{rates[-1] / 1e9:.1f}", duration(first), duration(seconds), lw.ops.last_run().instruction))
    print_table(("GEMM", "G multiply-adds/s", "first call", "later calls", "instruction"), rows)
    return rates[0]


def share(work, action, gemm_rate):
    rate = work / timed(action)[1]
    return f"{rate / 1e9:.1f} ({rate / gemm_rate:.2f})"


def dense(dtype, device, gemm_rate):
    rows = []
    for name, sizes in DENSE.items():
        for layout in LAYOUTS:
            x, w, dy, options, work = layer(sizes, dtype, layout)
            actions = directions(x, w, dy, device=device, **options)
            rows.append((name, layout, *(share(work, action, gemm_rate) for action in actions)))
    print_table(("Convolution", "channels", *DIRECTIONS), rows, "G multiply-adds/s (and the share of GEMM's rate)")


def depthwise(dtype, device, gemm_rate):
    rows = []
    for name, sizes in DEPTHWISE.items():
        for layout in LAYOUTS:
            x, w, dy, options, _ = layer(sizes, dtype, layout, groups=sizes[1])
            peers = (
                lambda x=x, w=w, options=options: torch.nn.functional.conv2d(x, w, **options),
                lambda x=x, w=w, dy=dy, options=options: backward(x, w, dy, (True, False, False), **options),
                lambda x=x, w=w, dy=dy, options=options: backward(x, w, dy, (False, True, False), **options),
            )
            pairs = zip(directions(x, w, dy, device=device, **options), peers, strict=True)
            times = [(timed(ours)[1], timed(theirs)[1]) for ours, theirs in pairs]
            rows.append((name, layout, *(f"{duration(ours)} ({ours / theirs:.1f}×)" for ours, theirs in times)))
    print_table(("Depthwise", "channels", *DIRECTIONS), rows, "Time (and its ratio to PyTorch's)")


def backward(x, w, dy, wanted, stride, padding, groups):
    steps = ([stride] * 2, [padding] * 2, [1, 1])
    return torch.ops.aten.convolution_backward(dy, x, w, None, *steps, False, [0, 0], groups, wanted)


def attention(dtype, device, gemm_rate):
    rows = []
    for name, (heads, shared, queries, keys, depth, causal) in ATTENTION.items():
        q, (k, v) = torch.randn(heads, queries, depth).to(dtype), torch.randn(2, shared, keys, depth).to(dtype)
        work = 2 * heads * depth * (math.comb(queries + 1, 2) if causal else queries * keys)
        action = lambda q=q, k=k, v=v, causal=causal: lw.ops.attention(q, k, v, causal, device=device)  # noqa: E731
        rows.append((name, share(work, action, gemm_rate)))
    print_table(("Attention", "G multiply-adds/s (and the share of GEMM's rate)"), rows)


def memory(dtype, device, gemm_rate):
    rows = []
    for batch in (2, 20):
        x, w, dy, options, _ = layer((batch, 64, 64, (56, 56), 3, 1), dtype, "first")
        cells = []
        for action, inputs in zip(
            directions(x, w, dy, device=device, **options), ((x, w), (dy, w), (dy, x)), strict=True
        ):
            result = action()
            tracemalloc.start()
            action()
            given = sum(each.nbytes for each in inputs)
            cells.append(f"{(given + tracemalloc.get_traced_memory()[1]) / (given + result.nbytes):.2f}")
            tracemalloc.stop()
        rows.append((batch, *cells))
    print_table(("Batch", *DIRECTIONS), rows, "Peak memory of ResNet-50's 3x3, 56², over the size of its operands")


def main():
    parts = {each.__name__: each for each in (dense, depthwise, attention, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="gfx942")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtype", default="float16", choices=("float16", "bfloat16", "float32"))
    parser.add_argument("--only", default=",".join(parts))
    arguments = parser.parse_args()
    device, dtype = lw.Device(arguments.target, arguments.threads), getattr(torch, arguments.dtype)
    torch.set_num_threads(device.threads)
    torch.manual_seed(0)
    print(f"{device.target}, {arguments.dtype}, {device.threads} threads\n")
    gemm_rate = products(dtype, device)
    for name in arguments.only.split(","):
        parts[name](dtype, device, gemm_rate)


if __name__ == "__main__":
    main()
