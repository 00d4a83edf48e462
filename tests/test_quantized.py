"""Quantised weights. On a GPU these sizes reach each form of the kernel, and the definition."""

import numpy as np
import pytest

from cases.quantized import packed, unpack
from helpers import assert_close, compute, noise, refused, typed, upload, widest
from tenport.backends import Devices
from tenport.graph import Graph, Node, placeholder
from tenport.ops import quantized
from tenport.runtime.function import Function


@pytest.mark.parametrize("seed", range(8))
def test_each_weight_is_within_half_a_step(client, seed):
    rng = np.random.default_rng(seed)
    bits, group = 4 << seed % 2, [None, 32, 64, 96][seed // 2]
    size, columns = rng.integers(1, 300), rng.integers(4, 9)
    weight = rng.normal(size=(size, columns)) * 10.0 ** rng.integers(-30, 30, columns)
    weight[:, 0], weight[:, 1], weight[::3] = 0, abs(weight[:, 1]), 0
    weight = typed(weight, "f32")
    values, scales = compute(client, "quantize", weight, bits=bits, group_size=group)

    whole = -(-size // 32) * 32
    group = min(group or (128 if bits == 4 else whole), whole)
    groups = -(-size // group)
    assert (values.dtype, values.shape) == (np.uint32, (groups * group * bits // 32, columns))
    assert (scales.dtype, scales.shape) == (np.float32, (groups, columns))
    weight = np.pad(weight, [(0, groups * group - size), (0, 0)])
    found, steps = unpack(values, scales, bits), abs(scales).repeat(group, 0)
    assert (abs(found - weight) <= 0.5001 * steps).all()
    assert (found[weight == 0] == 0).all()
    largest = abs(weight).reshape(groups, group, columns).max(1)
    assert (abs(scales) <= 1.0001 * largest / (2 ** (bits - 1) - 1)).all()


SIZES = [
    (1, 4096, 96, 128),
    (1, 1, 1, 32),
    (5, 4736, 32, 128),
    (2, 77, 35, 32),
    (3, 384, 36, 192),
    (8, 200, 64, 64),
    (13, 1120, 33, 1120),
    (31, 1280, 40, 256),
    (70, 256, 31, 128),
    (50, 512, 8192, 128),
    (130, 130, 70, 96),
    (17, 8200, 160, 8224),
    (64, 2080, 96, 32),
    (100, 4100, 288, 96),
    (515, 330, 4256, 64),
]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("rows", "size", "columns", "group"), SIZES)
def test_linear(client, rows, size, columns, group, bits):
    values, scales = packed(size, columns, bits, group)
    weight = unpack(values, scales, bits)[:size]
    for dtype in ("f32", "bf16", "f16"):
        x = noise(rows, size, dtype=dtype)
        y = compute(client, "quantized_linear", x, values, scales, bits=bits)
        assert y.dtype == x.dtype
        assert_close(y, typed(x, "f64") @ weight)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_is_read_exactly_and_rows_stay_apart(client, bits, dtype):
    values, _ = packed(32, 256, bits, 32)
    scales, x = np.ones((1, 256), np.float32), typed(np.eye(32), dtype)
    x[5, 9] = np.nan
    want = unpack(values, scales, bits)
    assert len(np.unique(want)) == 2**bits
    want[5] = np.nan
    y = compute(client, "quantized_linear", x, values, scales, bits=bits)
    np.testing.assert_array_equal(typed(y, "f64"), want)


def test_no_rows(client):
    y = compute(client, "quantized_linear", noise(0, 2, 40), *packed(40, 3, 4, 32), bits=4)
    assert y.shape == (0, 2, 3)


def test_a_replayed_chain_with_views_and_donation(client):
    layers = [packed(128, 128, bits, 64, seed) for seed, bits in enumerate((4, 8, 4, 4))]
    held = [upload(client, layer) for layer in layers]

    def body(x):
        x = client.op("transpose", x)
        for values, scales in held:
            x = client.op("quantized_linear", x, values, scales, bits=values.shape[0] // 4)
        return [client.op("transpose", x)]

    chain = client.compile(body, client.tensor(noise(128, 2)), donated=[0])
    for seed in range(4):
        want = typed(x := noise(128, 2, seed=seed), "f64").T
        for values, scales in layers:
            want = want @ unpack(values, scales, len(values) // 4)
        assert_close(client.read(chain(client.tensor(x))[0]), want.T)


@pytest.mark.parametrize("rows", [3, 6])
def test_gradients_by_x_and_by_the_scales(client, rows):
    (values, scales), x, g = packed(70, 9, 4, 32), noise(rows, 70), noise(rows, 9)

    def body(x, scales):
        y = client.op("quantized_linear", x, client.tensor(values), scales, bits=4)
        return client.op("sum", client.op("multiply", y, client.tensor(g)))

    _, by_x, by_scales = client.value_and_grad(body, *upload(client, [x, scales]))
    assert_close(client.read(by_x), g @ unpack(values, scales, 4)[:70].T)
    terms = np.pad(x.T @ g, [(0, 26), (0, 0)]) * unpack(values, np.ones_like(scales), 4)
    assert_close(client.read(by_scales), terms.reshape(3, 32, 9).sum(1))


@pytest.mark.parametrize(("mode", "rows"), [("never", 5), ("always", 5), ("always", 2)])
def test_the_cpu_never_holds_the_whole_weight(monkeypatch, mode, rows):
    monkeypatch.setenv("TENPORT_CPU_JIT", mode)
    monkeypatch.setattr(quantized, "BLOCK_WEIGHTS", 1 << 13)
    backend, (values, scales) = Devices().get("cpu"), packed(256, 500, 4, 128)
    held = [Node("constant", (), *backend.adopt(a)[1:], {"data": a}) for a in (values, scales)]
    x = placeholder((rows, 256), held[1].dtype)
    y = quantized.quantized_linear(x, *held, bits=4)
    back = quantized._times(y, *held, bits=4, transposed=True)
    whole = quantized.dequantize(*held, bits=4, size=256)
    compiled, real = [], backend.compile
    monkeypatch.setattr(backend, "compile", lambda g, d: compiled.append(g) or real(g, d))

    function = Function(Graph([x], [y, back]), backend, reused=True)
    got = function.run([noise(rows, 256)])
    weight = unpack(values, scales, 4)
    assert_close(got[0].data, noise(rows, 256) @ weight)
    assert_close(got[1].data, noise(rows, 256) @ weight @ weight.T)
    assert function.executable.arena_bytes < whole.nbytes / 3
    assert_close(Function(Graph([], [whole]), backend, reused=True).run([])[0].data, weight)
    kept = [n.nbytes for graph in compiled for n in graph.nodes if n.op == "constant"]
    assert max(kept) == values.nbytes


def test_bad_input(client):
    values, scales = packed(64, 3, 4, 32)
    for bad in (np.nan, np.inf, -np.inf, 1e300 if widest(client) == "f64" else np.inf):
        weight = noise(40, 3, dtype="f64" if bad == 1e300 else "f32")
        weight[35, 2] = bad
        with refused("invalid_argument", "column 2", "not finite"):
            compute(client, "quantize", weight)
    for code, word, name, operands, options in [
        ("invalid_argument", "4 or 8", "quantize", [noise(4, 4)], {"bits": 3}),
        ("invalid_argument", "multiple of 32", "quantize", [noise(4, 4)], {"group_size": 48}),
        ("invalid_argument", "multiple of 32", "quantize", [noise(4, 4)], {"group_size": 0}),
        ("invalid_argument", "floats", "quantize", [values], {}),
        ("shape_mismatch", "[in, out]", "quantize", [noise(4)], {}),
        ("shape_mismatch", "not empty", "quantize", [noise(0, 4)], {}),
        (
            "shape_mismatch",
            "33 to 64",
            "quantized_linear",
            [noise(65), values, scales],
            {"bits": 4},
        ),
        ("shape_mismatch", "8 bits", "quantized_linear", [noise(64), values, scales], {"bits": 8}),
        ("invalid_argument", "integers", "dequantize", [scales, values], {"bits": 4, "size": 64}),
    ]:
        with refused(code, word):
            compute(client, name, *operands, **options)
