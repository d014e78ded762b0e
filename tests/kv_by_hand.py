"""What a quantized cache should return, in NumPy, from the manual's description of the formats."""

import re

import numpy as np


def round_trip(x, bits, axis):
    x = np.float32(x)
    low, high = x.min(axis, keepdims=True), x.max(axis, keepdims=True)
    # A quotient may differ in its last bit, which matters where the step has just 8 bits.
    least_step = (high - low) * np.float32(1 / (2**bits - 1))
    fraction, exponent = np.frexp(np.maximum(least_step, 2.0**-63))
    step = np.float32(np.ldexp(np.ceil(fraction * 256) / 256, exponent))  # 8 significant bits
    step_bits = (step.view(np.uint32) >> 16) - (64 << 7)
    minimum = (low.view(np.uint32) // 2**14 * 2**14 + step_bits).view(np.float32)
    codes = np.clip(np.round((x - minimum) / step), 0, 2**bits - 1)
    return np.where(low == high, x, minimum + codes * step)


def as_stored(k, v, kv):
    """The keys and values of [n, kv_heads, d] that the newest position attends to."""
    k, v = np.float64(k), np.float64(v)
    if kv == "exact":
        return k, v
    key_bits, value_bits, window = (
        int(x or 32) for x in re.match(r"k(.)v(.)(?:-r(\d+))?", kv).groups()
    )
    group = next(size for size in range(32, 0, -1) if k.shape[-1] % size == 0)

    def by_position(x, bits):
        return round_trip(x.reshape(-1, group), bits, 1).reshape(x.shape)

    if kv.endswith("tokenwise"):
        return by_position(k, key_bits), by_position(v, value_bits)
    for start in range(0, len(k) - window - 31, 32):
        page = slice(start, start + 32)
        k[page], v[page] = round_trip(k[page], key_bits, 0), by_position(v[page], value_bits)
    return k, v


def attention_by_hand(q, k, v, kv="exact"):
    if not len(k):
        return np.zeros(q.shape)
    k, v = (np.repeat(x, len(q) // x.shape[1], 1) for x in as_stored(k.copy(), v.copy(), kv))
    weights = np.exp(np.einsum("hd,nhd->hn", np.float64(q), k) / np.sqrt(q.shape[-1]))
    return np.einsum("hn,nhd->hd", weights / weights.sum(1, keepdims=True), v)
