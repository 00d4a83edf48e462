"""Sorts, running sums and windows, at lengths that reach each kernel. NumPy is the oracle."""

import numpy as np
import pytest

from helpers import assert_close, compute, need, noise, typed
from tenport import dtypes

SHAPES = [(3, 1), (300, 5), (70, 100), (3, 600), (2, 2049), (2, 4096), (3, 4097), (1, 40_001)]


@pytest.mark.parametrize("dtype", ["s32", "u32", "s64", "u64", "f32", "f64"])
def test_sorts_keep_ties_in_order_and_extremes_in_place(client, dtype):
    need(client, dtype)
    kind, rng = dtypes.named(dtype), np.random.default_rng(0)
    values = rng.integers(0, 256, 200 * kind.size, np.uint8).view(kind.numpy)
    values[:4] = kind.lowest, kind.highest, 0, 1
    if kind.is_float:
        # Some devices take a subnormal number for zero.
        values[np.isnan(values) | (abs(values) < 1e-30)] = 0
        values[4:7] = np.nan, -np.nan, -0.0
    for shape in SHAPES:
        x = rng.choice(values, shape)
        x[:, -1] = kind.highest
        got = compute(client, "argsort", x, axis=1)
        np.testing.assert_array_equal(got, np.argsort(x, 1, "stable"))


@pytest.mark.parametrize("dtype", ["s32", "u64"])
def test_running_sums_of_integers_wrap(client, dtype):
    kind, rng = dtypes.named(dtype), np.random.default_rng(0)
    for shape in SHAPES:
        x = rng.integers(kind.lowest, kind.highest, shape, kind.numpy)
        assert_close(compute(client, "cumulative_sum", x, axis=1), x.cumsum(1, kind.numpy))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_an_infinity_spoils_only_the_sums_after_it(client, dtype):
    need(client, dtype)
    for shape in SHAPES:
        x = noise(*shape, dtype=dtype)
        x[0, shape[1] * 2 // 3] = np.inf
        assert_close(compute(client, "cumulative_sum", x, axis=1), typed(x, "f64").cumsum(1))


@pytest.mark.parametrize(("shape", "k"), [((3, 2049), 1), ((2, 30_011), 50), ((70_001,), 700)])
@pytest.mark.parametrize("dtype", ["f32", "s8"])
def test_the_top_of_a_long_row_keeps_ties_in_order(client, shape, k, dtype):
    x = typed(np.round(noise(*shape) * 120), dtype)
    if dtype == "f32":
        x[..., -1], x[..., 5] = np.nan, np.inf
    for row in (x, np.full_like(x, -128), np.sort(x)):
        rank = np.nan_to_num(typed(row, "f64"), nan=1e9, posinf=1e8)
        want = np.argsort(-rank, -1, "stable")[..., :k]
        values, positions = compute(client, "top_k", row, k=k)
        np.testing.assert_array_equal(positions, want)
        np.testing.assert_array_equal(values, np.take_along_axis(row, want, -1))


@pytest.mark.parametrize(("size", "gap"), [(33, 1), (64, 3), (301, 2)])
def test_long_windows(client, size, gap):
    x = noise(4, 1500)
    x[1, 700] = np.inf
    options = {"sizes": (2, size), "dilations": (1, gap), "padding": ((0, 0), (5, 9))}
    whole = np.pad(typed(x, "f64"), options["padding"])
    windows = np.lib.stride_tricks.sliding_window_view(whole, (2, (size - 1) * gap + 1))
    assert_close(compute(client, "window_mean", x, **options), windows[..., ::gap].mean((2, 3)))
