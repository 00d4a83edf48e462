"""Quantised weights, against the documented layout read one integer at a time."""

import numpy as np

from cases.table import case, r


def unpack(values, scales, bits):
    count, group = 32 // bits, len(values) * 32 // bits // len(scales)
    rows = [
        ((values[i // count].astype(np.int64) >> bits * (i % count)) % 2**bits - 2 ** (bits - 1))
        * scales[i // group].astype(np.float64)
        for i in range(len(values) * count)
    ]
    return np.stack(rows)


def packed(size, columns, bits, group, seed=0):
    """Random words, which use every code, and scales of both signs."""
    groups, rng = -(-size // group), np.random.default_rng([seed, size, columns])
    values = rng.integers(0, 2**32, (groups * group * bits // 32, columns), np.uint32)
    return values, (rng.uniform(-1, 1, (groups, columns)) / 2**bits).astype(np.float32)


for bits in (4, 8):
    case(
        "quantized_linear",
        lambda x, v, s, b, bits=bits: x @ unpack(v, s, bits)[:50] + b,
        r(2, 3, 50),
        *packed(50, 5, bits, 32),
        r(5),
        bits=bits,
    )
    case(
        "dequantize",
        lambda v, s, bits=bits: unpack(v, s, bits)[:70],
        *packed(70, 3, bits, 64),
        bits=bits,
        size=70,
    )

case(
    "quantize",
    lambda _: [np.array([[0x8888_F9C0], *[[0x8888_8888]] * 3]), np.array([[-0.25]])],
    np.array([[2.0], [-1.0], [-0.3], [-1.7]], np.float32),
    bits=4,
)

case(
    "scaled_matmul",
    lambda a, b, by_row, by_column: a @ b * by_row * by_column,
    np.float32([[1, -2, 0.5], [3, 0, 1.5]]),
    np.float32([[2, 1], [-4, 0.25], [6, -1]]),
    r(2, 1),
    r(2),
    smooth=False,
)
