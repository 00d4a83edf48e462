"""Products, convolutions and attention at sizes that reach a GPU's own kernels.

The oracle is each op's definition, run in f64 by NumPy.
"""

import functools
import math

import numpy as np
import pytest

from helpers import assert_close, noise, typed, upload
from tenport import autodiff, dtypes
from tenport.backends import Devices
from tenport.backends.budget import Budget
from tenport.backends.cpu.allocator import Heap
from tenport.backends.cpu.interpreter import Interpreter
from tenport.compiler.channels_last import to_channels_last
from tenport.compiler.rewrites.projections import join_gradients
from tenport.compiler.simplify import expand, simplify
from tenport.graph import Graph, placeholder, weak_literal
from tenport.ops.table import OPS


def op(name, *operands, **params):
    nodes = [weak_literal(x) if isinstance(x, int | float) else x for x in operands]
    found = OPS[name].build(nodes, params)
    return found if len(found) > 1 else found[0]


def traced(program, arrays):
    inputs = [placeholder(x.shape, dtypes.of_numpy(x.dtype)) for x in arrays]
    return simplify(Graph(inputs, program(op, *inputs)))


def interpreted(graph, arrays):
    return Interpreter(expand(graph, lambda n: n.op == "matmul"), Heap(Budget())).run(arrays)


def oracle(program, arrays):
    wide = [x if x.dtype == np.uint8 else typed(x, "f64") for x in arrays]
    return interpreted(traced(program, wide), wide)


def operands(dtype, *shapes):
    """The weights, which come second, are small enough for sums near 1."""
    arrays = [noise(*shape, seed=i) for i, shape in enumerate(shapes)]
    arrays[1] *= 4 / np.sqrt(arrays[1].size / min(shapes[1][0], shapes[1][-1]))
    return [typed(x, dtype) for x in arrays]


def check(client, program, arrays):
    """A GPU's second call is recorded, and its third finds its operands elsewhere."""
    first, moved = (upload(client, arrays) for _ in range(2))
    function = client.compile(lambda *xs: program(client.op, *xs), *first)
    want = oracle(program, arrays)
    for given in (first, first, moved):
        for got, expected in zip(function(*given), want, strict=True):
            assert_close(client.read(got), expected)


def check_on(backend, program, arrays):
    """As `check`, in this process. It gives the steps' names."""
    graph = traced(program, arrays)
    executable, wanted = backend.compile(graph, frozenset()), oracle(program, arrays)
    blocks = [backend.allocate(x.shape, x.dtype) for x in graph.inputs]
    for data, array in zip(blocks, arrays):
        backend.write(data, 0, memoryview(array.tobytes()))
    for _ in range(3):
        for y, data, want in zip(graph.outputs, executable.run(blocks), wanted):
            raw = b"".join(map(bytes, backend.read(data, y.nbytes, 1 << 16)))
            assert_close(np.frombuffer(raw, y.dtype.numpy).reshape(y.shape), want)
    return [step.name for step in executable.steps()]


@pytest.fixture
def gpu(client):
    if client.device != "cuda":
        pytest.skip("these sizes are for CUDA's kernels")
    return client


@pytest.fixture
def backend(gpu):
    found = Devices(Budget()).get("cuda")
    if "H100" not in (name := found.info()["device_name"]) and "H200" not in name:
        pytest.skip("only Hopper has these kernels")
    return found


def gelu(op, x, w, bias, residual):
    return [op("gelu", op("add", op("matmul", x, w), bias))]


def kept(op, x, w, bias, residual):
    y = op("add", op("add", op("matmul", x, w), bias), residual)
    return [y, op("tanh", y), op("less", y, 100.0)]


def gated(op, x, w, bias, residual):
    other = op("matmul", op("reverse", x, axes=(0,)), w)
    return [op("add", op("multiply", op("silu", other), op("matmul", x, w)), residual)]


def rotary(op, x, w, bias, residual):
    return [op("rope", op("matmul", x, w), heads=w.shape[1] // 64)]


def flipped(op, x, w, bias, residual):
    """It reads the product at other places, and so cannot be an epilogue."""
    return [op("multiply", op("reverse", op("relu", op("matmul", x, w))), residual)]


def summed(op, x, w, bias, residual):
    """As the gradient of an activation, and of the bias before it."""
    y = op("multiply", op("matmul", x, w), op("tanh", residual))
    sums = op("sum", op("as_type", y, dtype="f32"), axes=(0,))
    return [y, op("as_type", op("divide", sums, 64.0), dtype="bf16")]


def spread(op, x, w, bias, residual):
    """Each element needs its column's sum, which an epilogue does not have."""
    y = op("as_type", op("matmul", x, w), dtype="f32")
    return [op("as_type", op("subtract", y, op("mean", y, axes=(0,))), dtype="bf16")]


def product_of(program, across):
    if across:
        return program
    return lambda op, x, w, *rest: program(op, x, op("transpose", w), *rest)


def matrices(m, k, n, across, dtype):
    return operands(dtype, (m, k), (k, n) if across else (n, k), (n,), (m, n))


@pytest.mark.parametrize("across", [True, False])
@pytest.mark.parametrize(
    ("program", "m", "k", "n", "dtype"),
    [
        *((gelu, m, 1096, 200, "bf16") for m in (1, 9, 64, 65)),
        (kept, 5, 520, 9000, "f16"),
        (kept, 33, 4104, 136, "bf16"),
        (gated, 17, 264, 4800, "bf16"),
        (rotary, 3, 512, 576, "f16"),
        (flipped, 8, 512, 576, "bf16"),
        (gelu, 2, 1100, 200, "bf16"),
        (kept, 9, 4104, 8200, "bf16"),
        (spread, 128, 1096, 2048, "bf16"),
        *((program, 1100, 456, 576, "bf16") for program in (gelu, kept, gated, rotary, flipped)),
    ],
)
def test_products_with_epilogues(gpu, program, m, k, n, dtype, across):
    check(gpu, product_of(program, across), matrices(m, k, n, across, dtype))


@pytest.fixture(params=[64, 128, 192, 256])
def width(backend, monkeypatch, request):
    from tenport.backends.cuda import choice, products

    monkeypatch.setattr(products, "fastest", lambda *_: request.param)
    monkeypatch.setattr(choice.Chooser, "_pays", lambda *_: True)


def test_every_tile(backend, width):
    cases = [
        (product_of(kept, True), matrices(9300, 72, 1000, True, "f16")),
        (product_of(rotary, False), matrices(650, 1096, 576, False, "bf16")),
        (block(stride=2, padding=1), images((5, 41, 39, 72), (3, 3), 200, stride=2)),
    ]
    for program, arrays in cases:
        assert any("+fused" in name for name in check_on(backend, program, arrays))


@pytest.mark.parametrize("extras", [("bias",), ("residual",), ("bias", "residual", "relu")])
def test_our_product_in_the_place_of_the_library(backend, monkeypatch, extras):
    from tenport.backends.cuda.workbench import Workbench

    def program(op, x, w, bias, residual):
        y = op("matmul", x, w)
        y = op("add", y, bias) if "bias" in extras else y
        y = op("add", y, residual) if "residual" in extras else y
        return [op("relu", y) if "relu" in extras else y]

    chosen = []

    def first(_bench, _problem, _step, rivals):
        chosen.append(next(iter(rivals)))
        return chosen[-1]

    monkeypatch.setattr(Workbench, "choose", first)
    names = check_on(backend, program, matrices(4100, 456, 584, True, "bf16"))
    assert (names, chosen) == (["+".join(["matmul", *extras])], ["short product"])


def test_an_epilogue_sums_its_columns(backend, width):
    names = check_on(backend, summed, matrices(4096, 72, 3000, True, "bf16"))
    assert names[0].startswith("matmul+fused") and "reduce_sum" in names[0]


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((96, 72), (1, 0), "f32"),
        ((67, 131), (1, 0), "f32"),
        ((6, 24, 20, 28), (0, 2, 3, 1), "bf16"),
        ((5, 18, 10, 48), (0, 3, 1, 2), "f16"),
        ((12, 30, 40), (2, 1, 0), "f32"),
    ],
)
def test_transposes_in_tiles(client, shape, axes, dtype):
    x, y = (typed(noise(*shape, seed=seed), dtype) for seed in (0, 1))

    def program(op, x, y):
        return [op("add", op("transpose", x, axes=axes), y)]

    check(client, program, [x, np.ascontiguousarray(y.transpose(axes))])


@pytest.mark.parametrize(
    ("name", "shape", "sizes", "options"),
    [
        ("window_max", (3, 31, 30, 24), (1, 3, 3, 1), {"strides": (1, 2, 2, 1), "padding": "same"}),
        ("window_mean", (2, 5, 45, 41), (1, 1, 7, 5), {}),
        ("window_sum", (8200, 12), (1, 12), {}),
    ],
)
def test_many_small_windows(client, name, shape, sizes, options):
    def program(op, x):
        y = op(name, x, sizes=sizes, **options)
        return [y, op("softmax", y)]

    check(client, program, [noise(*shape)])


@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_attention_that_a_child_has_built(backend, monkeypatch, options):
    from tenport.backends.cuda import cudnn_graphs

    def program(op, q, k, v, g):
        y = op("attention", q, k, v, heads=2, **options)
        return [y, *autodiff.pull_back([y], [g], [q, k, v])]

    monkeypatch.setattr(cudnn_graphs.background, "has_other_callers", lambda: True)
    monkeypatch.setattr(cudnn_graphs.cudnn_plans, "build", None)
    arrays = [typed(noise(2, 200, 160, seed=seed), "bf16") for seed in range(4)]
    assert "attention_gradient" in check_on(backend, program, arrays)


def block(**options):
    """As Axon writes it: channels last, then a batch norm and an activation."""

    def program(op, x, kernel, mean, spread):
        x, kernel = (
            op("transpose", x, axes=(0, 3, 1, 2)),
            op("transpose", kernel, axes=(3, 2, 0, 1)),
        )
        y = op("transpose", op("conv2d", x, kernel, **options), axes=(0, 2, 3, 1))
        return [op("relu", op("multiply", op("subtract", y, mean), op("exp", spread)))]

    return program


def images(shape, taps, out, dtype="bf16", groups=1, **_options):
    return operands(dtype, shape, (*taps, shape[-1] // groups, out), (out,), (out,))


@pytest.mark.parametrize(
    ("shape", "taps", "out", "options"),
    [
        ((3, 14, 14, 64), (3, 3), 64, {"padding": 1}),
        ((3, 15, 18, 24), (3, 2), 40, {"padding": (2, 0), "stride": (1, 3), "dilation": (2, 3)}),
        ((2, 16, 15, 136), (1, 1), 72, {"stride": 2}),
        ((2, 9, 9, 8), (2, 2), 8, {"padding": 3}),
        ((2, 37, 40, 3), (7, 7), 64, {"padding": 3, "stride": 2}),
        ((2, 32, 32, 16), (3, 3), 16, {"padding": "same", "stride": 2}),
        ((2, 12, 12, 12), (3, 3), 10, {}),
        ((2, 12, 12, 32), (7, 7), 32, {"padding": 3, "groups": 32}),
        ((1, 3, 3, 16), (3, 3), 16, {}),
    ],
)
def test_convolutions_with_epilogues(client, shape, taps, out, options):
    check(client, block(**options), images(shape, taps, out, **options))


def chain(op, x, first, second, bias):
    y = op("relu", op("conv", x, first, bias, padding=1, strides=2))
    y = op("add", op("max_pool", y, size=3, stride=1, padding=1), y)
    y = op("add", op("conv", op("tanh", y), second, padding="same"), y)
    return [op("conv", op("concatenate", y, y, axis=1), op("concatenate", second, second, axis=1))]


@pytest.mark.parametrize("sizes", [(21,), (11, 12), (7, 8, 9)])
def test_channels_stay_last_between_convolutions(sizes):
    taps = (3,) * len(sizes)
    arrays = operands("f64", (2, 3, *sizes), (8, 3, *taps), (8, 8, *taps), (8,))

    def with_gradients(op, *inputs):
        (y,) = chain(op, *inputs)
        return [y, *autodiff.pull_back([y], [y], inputs)]

    graph = traced(with_gradients, arrays)
    moved = simplify(to_channels_last(graph, lambda _: True))
    for got, want in zip(interpreted(moved, arrays), interpreted(graph, arrays)):
        assert_close(got, want)
    forward = Graph(moved.inputs, moved.outputs[:1])
    first = next(node for node in forward.nodes if node.op == "conv")
    later = {first}
    for node in forward.nodes:
        if not later.isdisjoint(node.inputs):
            later.add(node)
    assert [node for node in later if node.op == "transpose"] == list(forward.outputs)


def test_a_line_of_sound(client):
    def program(op, x, kernel, bias):
        return [op("gelu", op("conv1d", x, kernel, bias, padding=1, stride=2))]

    check(client, program, operands("f16", (2, 80, 301), (48, 80, 3), (48,)))


@pytest.mark.parametrize("hidden", [None, "flags", -3e4, "causal"])
@pytest.mark.parametrize(
    ("dtype", "batch", "tokens", "keys", "heads", "groups", "dim"),
    [
        ("bf16", 1, 1, 333, 8, 2, 64),
        ("f16", 3, 3, 41, 10, 2, 128),
        ("bf16", 1, 2, 4001, 4, 4, 96),
        ("f16", 70, 1, 150, 4, 4, 32),
        ("bf16", 1, 1, 700, 16, 1, 256),
        ("bf16", 2, 197, 197, 3, 3, 64),
        ("f16", 2, 130, 1090, 4, 2, 64),
        ("bf16", 1, 700, 512, 2, 1, 64),
        ("bf16", 3, 65, 20, 2, 1, 64),
        # More spans than blocks. Causal ones have from one tile of keys up.
        ("bf16", 25, 260, 136, 8, 4, 64),
        ("f32", 8, 330, 70, 2, 1, 32),
        ("f32", 8, 150, 200, 4, 2, 64),
        ("f32", 8, 257, 130, 2, 2, 128),
    ],
)
def test_attention(gpu, dtype, batch, tokens, keys, heads, groups, dim, hidden):
    sizes = (tokens, heads), (keys, groups), (keys, groups)
    arrays = [typed(3 * noise(batch, n, h * dim, seed=i), dtype) for i, (n, h) in enumerate(sizes)]
    seen = noise(batch, heads, tokens, keys) > 0
    seen[..., : keys // 2] = False
    if hidden == "flags":
        seen[0, 1] = False
        arrays.append(seen.astype(np.uint8))
    elif isinstance(hidden, float):
        arrays.append(typed(np.where(seen, noise(*seen.shape, seed=1), hidden), dtype))

    def program(op, *xs):
        return [op("attention", *xs, heads=heads, kv_heads=groups, causal=hidden == "causal")]

    check(gpu, program, arrays)


@pytest.mark.parametrize("spoilt", [None, "key", "value"])
def test_attention_over_padding_that_fills_whole_tiles(client, spoilt):
    batch = 50 if client.device == "cuda" else 3
    q, k, v = (typed(3 * noise(batch, 330, 128, seed=i), "bf16") for i in range(3))
    seen = np.arange(330) < np.resize([330, 70, 129], (batch, 1, 1, 1))
    if spoilt:
        (k if spoilt == "key" else v)[1, 200, 5] = np.nan

    def program(op, *xs):
        return [op("attention", *xs, heads=2)]

    check(client, program, [q, k, v, typed(np.where(seen, 0, -3e38), "bf16")])


@pytest.mark.parametrize("hidden", [None, "flags", -3e38, "causal"])
@pytest.mark.parametrize(
    ("dtype", "tokens", "keys", "dim", "wanted"),
    [("bf16", 128, 128, 64, (0, 1, 2)), ("f16", 37, 90, 32, (0, 2)), ("bf16", 50, 7, 48, (1,))],
)
def test_the_gradient_of_short_attention(backend, dtype, tokens, keys, dim, wanted, hidden):
    lengths = tokens, keys, keys, tokens
    arrays = [typed(2 * noise(3, n, 2 * dim, seed=i), dtype) for i, n in enumerate(lengths)]
    seen = noise(3, 1, tokens, keys) > -0.5
    seen[0, 0, 1] = False
    if hidden == "flags":
        arrays.append(seen.astype(np.uint8))
    elif isinstance(hidden, float):
        arrays.append(typed(np.where(seen, noise(*seen.shape, seed=1), hidden), "f32"))

    def program(op, q, k, v, g, *mask):
        y = op("attention", q, k, v, *mask, heads=2, causal=hidden == "causal")
        return autodiff.pull_back([y], [g], [(q, k, v)[i] for i in wanted])

    assert "attention_gradient" in check_on(backend, program, arrays)


@pytest.mark.parametrize("direction", ["asc", "desc"])
@pytest.mark.parametrize("dtype", ["f32", "s32", "bf16"])
def test_a_long_sort_keeps_the_bits_and_the_order_of_equal_values(client, dtype, direction):
    x = typed(np.round(200 * noise(70_001, 2)), dtype)
    if dtype != "s32":
        x[::97] = np.nan
    (y,) = client.compile(
        lambda x: [client.op("sort", x, direction=direction)], given := client.tensor(x)
    )(given)
    keys = np.nan_to_num(typed(x, "f64"), nan=1e9) * (1 if direction == "asc" else -1)
    want = np.take_along_axis(x, np.argsort(keys, 0, kind="stable"), 0)
    assert client.read(y).tobytes() == want.tobytes()


def self_attention(op, x, g, *weights, order=(0, 1, 2)):
    """With one projection, or three."""
    made = [op("matmul", x, w) for w in weights]
    if len(made) == 1:
        made = [op("slice_along_axis", made[0], 64 * i, length=64, axis=2) for i in order]
    y = op("attention", *made, heads=2, causal=True)
    return autodiff.pull_back([y], [g], [x, *weights])


def projections(dtype, tokens, count):
    weights = (noise(40, 192 // count, seed=i) / 4 for i in range(count))
    return [typed(x, dtype) for x in (noise(2, tokens, 40), noise(2, tokens, 64), *weights)]


@pytest.mark.parametrize(
    ("count", "order", "products", "copies"),
    [(1, (0, 1, 2), 3, 0), (1, (1, 0, 2), 3, 3), (1, (0, 1, 1), 3, 3), (3, (), 5, 0)],
)
def test_joined_gradients_need_no_copy_and_fewer_products(count, order, products, copies):
    arrays, program = projections("f64", 9, count), functools.partial(self_attention, order=order)
    graph = join_gradients(traced(program, arrays), bool)
    for got, want in zip(interpreted(graph, arrays), oracle(program, arrays), strict=True):
        assert_close(got, want)
    ops = [node.op for node in graph.nodes]
    assert (ops.count("matmul"), ops.count("put_slice")) == (products, copies)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("tokens", [100, 256])
def test_kernels_write_gradients_side_by_side(backend, tokens, count):
    names = check_on(backend, self_attention, projections("bf16", tokens, count))
    assert "attention_gradient" in names


def test_the_slope_of_gelu_is_right_from_end_to_end(client):
    x = np.concatenate([np.linspace(-12, 12, 4001), [-3e38, -1e20, 1e20, 3e38]]).astype(np.float32)
    wide, given = x.astype(np.float64), client.tensor(x)
    _, got = client.value_and_grad(lambda x: client.op("sum", client.op("gelu", x)), given)
    bell = np.exp(-(wide**2) / 2) / math.sqrt(2 * math.pi)
    want = np.vectorize(math.erfc)(-wide / 2**0.5) / 2 + wide * bell
    np.testing.assert_allclose(client.read(got), want, rtol=0, atol=1e-6)


def test_gelu_in_bf16_is_within_a_step_of_every_value(client):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtypes.bf16.numpy)
    x = x[abs(typed(x, "f32")) > 1e-30]
    got, wide = typed(client.read(client.op("gelu", client.tensor(x))), "f64"), typed(x, "f64")
    with np.errstate(invalid="ignore"):
        want = wide * np.vectorize(math.erfc)(-wide / 2**0.5) / 2
    np.testing.assert_allclose(got, want, rtol=2**-7, atol=1e-6)
