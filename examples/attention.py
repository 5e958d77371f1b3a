"""Flash attention. The scores never leave the registers: the first product's result is the second one's A."""

import math

import numpy as np

import lanewise as lw
from lanewise import language as kl

DEPTH = 64  # of one head
QUERIES, KEYS = 64, 64  # that a workgroup takes at a time
Heads = kl.View[kl.f16, (None, None, DEPTH)]


@lw.kernel
def attention(q: Heads, k: Heads, v: Heads, out: Heads, causal: bool = False):
    inst = kl.instruction(a="f16", d="f32")
    scores = kl.Tiling(inst, (QUERIES, KEYS, DEPTH), waves=(4, 1))
    mixing = kl.Tiling(inst, (QUERIES, DEPTH, KEYS), waves=(4, 1))
    first, _, head = mixing.grid(q.shape[1], DEPTH, batch=q.shape[0])

    _, values_type = mixing.operand_types(a=scores.d)  # B with its K in the order that the scores will have
    keys = kl.Stage(k[head].T, scores.b, lambda step: (0, step * KEYS))
    values = kl.Stage(v[head], values_type, lambda step: (step * KEYS, 0))
    queries = scores.a.load_checked(q[head], first, 0)
    length = min(k.shape[1], first + QUERIES) if causal else k.shape[1]

    peak, weight, total = -math.inf, 0.0, mixing.c.fill(0)
    for step, key_tile, value_tile in kl.pipeline(0, kl.ceil_div(length, KEYS), keys, values):
        query, key = first + scores.d.coordinates(0), step * KEYS + scores.d.coordinates(1)
        visible = (key < length) & (key <= query) if causal else key < length
        logits = kl.where(visible, scores.mad(queries, key_tile) * (math.log2(math.e) / DEPTH**0.5), -math.inf)

        previous, peak = peak, kl.maximum(peak, logits.max(axis=1))
        shares, decay = kl.fast_exp2(logits - peak), kl.fast_exp2(previous - peak)
        weight = weight * decay + shares.sum(axis=1)
        total = mixing.mad(shares.to(kl.f16), value_tile, total * decay)
    (total * (1 / weight)).store_checked(out[head], first, 0)


def reference(q, k, v, causal):
    logits = q.astype(np.float64) @ k.astype(np.float64).mT / DEPTH**0.5
    if causal:
        logits = np.where(np.tri(*logits.shape[1:], dtype=bool), logits, -np.inf)
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True) @ v


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 200, DEPTH)).astype(np.float16)
    for target, causal in (("gfx942", False), ("gfx1201", True)):
        out = np.empty_like(q)
        attention(q, k, v, out, causal, target=target)
        error = abs(out - reference(q, k, v, causal)).max()
        assert error < 4e-3
        print(f"{target:8} causal={causal}: largest error {error:.1e}")
