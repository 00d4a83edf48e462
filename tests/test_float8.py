"""8-bit floats, against ml_dtypes. It gives NaN where e4m3 saturates, so the oracle clips first."""

import numpy as np
import pytest

from cases import CASES
from files import load, save
from helpers import assert_close, compute, noise, plugin, refused, typed, upload
from rewriting import check
from tenport import dtypes
from test_safetensors import framed

pytestmark = pytest.mark.parametrize("dtype", dtypes.FLOAT8)


def rounded(values, dtype):
    values = typed(values, "f32")
    return typed(np.clip(values, -448, 448) if dtype == "f8_e4m3" else values, dtype)


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtypes.named(dtype).numpy)


def assert_same(got, want):
    assert got.dtype == want.dtype
    got, want = typed(got, "f32"), typed(want, "f32")
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


def test_every_value_widens_exactly(client, dtype):
    x = every_value(dtype)
    for wide in ("f32", "bf16"):
        assert_same(compute(client, "as_type", x, dtype=wide), typed(typed(x, "f32"), wide))
    assert compute(client, "bitcast", x, dtype="u8").tolist() == list(range(256))


def test_every_tie_and_its_neighbours_round_to_nearest_even(client, dtype):
    values = np.unique(typed(every_value(dtype), "f32"))
    values = values[np.isfinite(values)]
    ties = np.append((values[1:] + values[:-1]) / 2, np.float32([464, 61440, -61440]))
    ends = np.float32([0, -0.0, 1e-40, 3e38, np.inf, -np.inf, np.nan])
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), ends])
    assert_same(compute(client, "as_type", x, dtype=dtype), rounded(x, dtype))
    whole = np.int32([-1000, -19, 0, 17, 100_000])
    assert_same(compute(client, "as_type", whole, dtype=dtype), rounded(whole, dtype))


def test_arithmetic_rounds_once(client, dtype):
    x = every_value(dtype)
    wide = typed(x, "f32")
    with np.errstate(invalid="ignore"):
        assert_same(compute(client, "add", x[:, None], x), rounded(wide[:, None] + wide, dtype))
    np.testing.assert_array_equal(compute(client, "less", x, np.inf), wide < np.inf)
    assert_same(compute(client, "multiply", x, 1.5), rounded(wide * 1.5, dtype))
    a, b = (rounded(np.round(4 * noise(40, 40, seed=i)) / 2, dtype) for i in range(2))
    product = typed(a, "f32") @ typed(b, "f32")
    assert_same(compute(client, "matmul", a, b), rounded(product + 0, dtype))
    assert_same(compute(client, "matmul", typed(a, "bf16"), b), typed(product + 0, "bf16"))
    assert_same(compute(client, "sum", a, axes=[1]), rounded(typed(a, "f32").sum(1), dtype))


def test_every_op_comes_near_its_f32_result(reference, dtype):
    """Composites round between their steps, so this allows a few steps of the largest value."""
    for case in CASES:
        floats = [isinstance(x, np.ndarray) and x.dtype == np.float64 for x in case.operands]
        if not any(floats) or case.name == "bitcast":
            continue
        small = [rounded(x, dtype) if is_it else x for x, is_it in zip(case.operands, floats)]
        wide = [typed(x, "f32") if is_it else x for x, is_it in zip(small, floats)]
        found = [compute(reference, case.name, *given, **case.params) for given in (small, wide)]
        for got, want in zip(*(x if isinstance(x, list) else [x] for x in found), strict=True):
            want = rounded(want, dtype) if got.dtype == dtypes.named(dtype).numpy else want
            got, want = typed(got, "f64"), typed(want, "f64")
            slack = 0.26 * np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, atol=slack, err_msg=case.name)


def test_a_cache_is_written_in_place_in_a_loop(client, reference, dtype):
    def body(client, cache, rows):
        op = client.op

        def turn(i, cache):
            row = op("as_type", op("slice_along_axis", rows, i, length=1), dtype=dtype)
            both = (lambda: [op("put_slice", cache, i, 0, row)]), lambda: [cache]
            return [op("add", i, 1), *client.branch(op("remainder", i, 2), *both)]

        cache = client.while_loop([0, cache], lambda i, _: op("less", i, 4), turn)[1]
        return [op("bitcast", cache, dtype="u8")]

    cache, rows = rounded(noise(512, 64), dtype), noise(4, 64)
    function = check(client, reference, body, [cache, rows])
    (got,) = function(*upload(client, [cache, rows]))
    cache[1:4:2] = rounded(rows[1::2], dtype)
    np.testing.assert_array_equal(client.read(got), cache.view(np.uint8))
    if client.device != "cpu":
        steps = client.request("explain", function.id)["steps"]
        assert all(step["bytes"] < 1000 for step in steps if "while" in step["name"])


def test_captured_weights_are_not_kept_widened(client, dtype):
    w, x = client.tensor(rounded(noise(256, 256), dtype)), client.tensor(noise(2, 256))
    before = client.request("memory")["live_bytes"]
    client.compile(lambda x: [client.op("matmul", x, w)], x)(x)
    assert client.request("memory")["live_bytes"] - before < 256 * 256


def test_two_dtypes_meet_in_one_that_holds_both(reference, dtype):
    other = next(name for name in dtypes.FLOAT8 if name != dtype)
    for second, result in {other: "f16", "f16": "f16", "bf16": "bf16", "s32": dtype}.items():
        found = compute(reference, "add", typed([3], dtype), typed([2], second))
        assert_same(found, typed([5], result))


def test_files_hold_them_under_the_format_s_names(reference, tmp_path, dtype):
    x, path = every_value(dtype), tmp_path / "model"
    entry = {"dtype": dtype.upper(), "shape": [256], "data_offsets": [0, 256]}
    path.write_bytes(framed({"w": entry}, x.tobytes()))
    assert_same(load(reference, path)["w"], x)
    assert_same(load(reference, path, floats="f32")["w"], typed(x, "f32"))
    save(reference, path, {"w": x})
    assert f'"{dtype.upper()}"'.encode() in path.read_bytes()
    assert path.read_bytes().endswith(x.tobytes())
    save(reference, path, {"w": np.float32([0.3, -448])})
    assert_same(load(reference, path, floats=dtype)["w"], rounded([0.3, -448], dtype))
    save(reference, path, {"w": np.float32([1e6])})
    with refused("invalid_argument", f"does not fit {dtype}"):
        load(reference, path, floats=dtype)


def test_a_plugin_is_not_lent_them(client, dtype):
    with refused("unsupported", dtype, "as_type"):
        plugin(client, "keep", client.tensor(every_value(dtype)))


@pytest.mark.parametrize("result", ["f32", "bf16"])
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(("inner", "columns"), [(272, 96), (50, 7)])
def test_a_scaled_product(client, dtype, inner, columns, by_row, result):
    a = rounded(100 * noise(3, 11, inner), dtype)
    b = rounded(100 * noise(columns, inner), "f8_e4m3")
    scales = (noise(3, 11, 1), noise(columns)) if by_row else (noise(), noise(1, seed=1))
    want = typed(a, "f64") @ typed(b, "f64").T * scales[0] * scales[1]

    def body(a, b, *scales):
        return [client.op("scaled_matmul", a, client.op("transpose", b), *scales, dtype=result)]

    function = client.compile(body, *upload(client, [a, b, *scales]))
    # Tensor cores keep fewer bits of these sums.
    tolerance = 1e-3 if client.device == "cuda" and result == "f32" else None
    for _ in range(3):
        (y,) = function(*upload(client, [a, b, *scales]))
        assert y.dtype == result
        assert_close(client.read(y), want, tolerance)
    with refused("shape_mismatch", f"[{columns}, {inner}]"):
        compute(client, "scaled_matmul", a, b, 1.0, 1.0)
