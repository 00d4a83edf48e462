"""The fused result equals the unfused one, and the plan has the shape that it should."""

import random

import numpy as np
import pytest
from scipy import special

import oracles
from helpers import assert_close, compute, need, noise, refused, typed, upload
from tenport.compiler import expr as E


def test_a_check_does_not_see_the_lanes_that_a_join_leaves_out(client):
    def body(a, b):
        shares = client.op("quotient", a, b)
        return [client.op("concatenate", a, shares), client.op("put_slice", long, 3, shares)]

    long = client.tensor(np.arange(9, dtype=np.int32))
    for which, want in enumerate([[8, 9, 4, 3], [0, 1, 2, 4, 3, 5, 6, 7, 8]]):
        a, b = upload(client, [np.int32([8, 9]), np.int32([2, 3])])
        function = client.compile(lambda *xs, which=which: [body(*xs)[which]], a, b)
        assert client.read(function(a, b)[0]).tolist() == want
        with refused("invalid_argument", "division by 0"):
            function(a, client.tensor([2, 0]))


def evaluate(index, values):
    args = [evaluate(arg, values) for arg in index.args]
    if index.op == "var":
        return values[index.attr[0]]
    if index.op == "affine":
        return sum(w * arg for w, arg in zip(index.attr[0], args)) + index.attr[1]
    assert np.all(args[0] >= 0)
    return args[0] // index.attr if index.op == "div" else args[0] % index.attr


def test_index_algebra_keeps_values_and_ranges():
    rng = random.Random(0)
    values = dict(zip("ab", np.indices((24, 10))))
    for _ in range(1500):
        pool = [(E.var("a", 24), values["a"]), (E.var("b", 10), values["b"])]
        for _ in range(7):
            (x, xs), (y, ys), n = (
                rng.choice(pool),
                rng.choice(pool),
                rng.choice([2, 3, 4, 6, 8, 12]),
            )
            index, want = rng.choice(
                [
                    (E.div(x, n), xs // n),
                    (E.mod(x, n), xs % n),
                    (E.linear([(x, n), (y, 1)], n % 3), n * xs + ys + n % 3),
                    (E.linear([(x, -1)], x.high), x.high - xs),
                ]
            )
            assert np.all(evaluate(index, values) == want)
            assert index.low <= want.min() and want.max() <= index.high
            pool.append((index, want))


def test_unflatten_then_flatten_costs_nothing():
    flat = E.var("i", 360)
    for shape in ((360,), (6, 60), (3, 4, 5, 6), (2, 1, 180)):
        assert E.flatten(E.unflatten(flat, shape), shape) is flat


def plan(client, body, *shapes, dtype="f32"):
    like = [client.op("zeros", shape=shape, dtype=dtype) for shape in shapes]
    return client.request("explain", client.compile(body, *like).id)


def names(explained):
    return [step["name"] for step in explained["steps"]]


def test_a_chain_with_views_is_one_kernel_with_no_temporaries(client):
    def body(a, b):
        turned = client.op("transpose", client.op("tanh", client.op("multiply", a, a)))
        return [client.op("subtract", client.op("reshape", turned, shape=[4096, 512]), b)]

    found = plan(client, body, [1024, 2048], [512])
    assert len(found["steps"]) == 1
    assert found["arena_bytes"] == 0


def test_softmax_of_a_norm_from_primitives_is_one_pass(client):
    op = client.op

    def body(x):
        centred = op("subtract", x, op("mean", x, axes=[1], keep_axes=True))
        spread = op("mean", op("multiply", centred, centred), axes=[1], keep_axes=True)
        y = op("divide", centred, op("sqrt", op("add", spread, 1e-5)))
        e = op("exp", op("subtract", y, op("reduce_max", y, axes=[1], keep_axes=True)))
        return [op("divide", e, op("sum", e, axes=[1], keep_axes=True))]

    (step,) = plan(client, body, [2048, 1000])["steps"]
    assert step["bytes"] == 2 * 2048 * 1000 * 4


def test_the_gradient_of_a_norm_is_one_kernel(client):
    def body(x, g):
        def loss(x):
            return client.op("sum", client.op("multiply", client.op("layer_norm", x), g))

        return client.value_and_grad(loss, x)[1:]

    # With WebGPU's 8 buffers a kernel, the fuser must leave room for every row statistic.
    most = 2 if client.device == "webgpu" else 1
    assert 1 <= len(plan(client, body, [2048, 768], [2048, 768])["steps"]) <= most


def test_column_sums_share_a_pass_past_another_reader(client):
    def body(x, g):
        first, between = client.op("sum", g, axes=[0]), client.op("softmax", g)
        return [first, between, client.op("sum", client.op("multiply", x, g), axes=[0])]

    x, g = arrays = [noise(2048, 768, seed=i) for i in range(2)]
    given = upload(client, arrays)
    function = client.compile(body, *given)
    wanted = g.sum(0, np.float64), special.softmax(g, 1), (x * g).sum(0, np.float64)
    for got, want in zip(function(*given), wanted, strict=True):
        assert_close(client.read(got), want, 1e-4)
    steps = client.request("explain", function.id)["steps"]
    assert sum(step["bytes"] >= g.nbytes for step in steps) == 2


def test_repeats_constants_and_dead_code_cost_nothing(client):
    w = client.tensor(noise(96, 96))

    def body(x):
        client.op("matmul", x, x)
        squared = client.op("matmul", w, w)
        return [client.op("multiply", *(client.op("matmul", x, squared) for _ in range(2)))]

    assert sum("matmul" in name for name in names(plan(client, body, [96, 96]))) == 1


def test_memory_is_reused_along_a_deep_graph(client):
    def body(x):
        for _ in range(12):
            x = client.op("tanh", client.op("matmul", x, client.op("transpose", x)))
        return [x]

    found = plan(client, body, [1024, 1024])
    assert sum("matmul" in name for name in names(found)) == 12
    assert found["arena_bytes"] <= 2 * 1024 * 1024 * 4


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16", "f64"])
def test_products_with_bias_residual_and_relu(client, dtype):
    need(client, dtype)
    arrays = [noise(*s, dtype=dtype) for s in ((2, 65, 72), (40, 73), (40,), (2, 65, 40))]
    arrays[0][0, 0, 0] = np.nan

    def body(x, w, b, rest):
        w = client.op("transpose", client.op("slice_along_axis", w, 1, length=72, axis=1))
        return [client.op("relu", client.op("add", rest, client.op("linear", x, w, b)))]

    function = client.compile(body, *upload(client, arrays))
    x, w, b, rest = (typed(a, "f64") for a in arrays)
    for _ in range(4):
        (got,) = function(*upload(client, arrays))
        assert_close(client.read(got), np.maximum(x @ w[:, 1:].T + b + rest, 0))
    if client.device != "cpu":
        assert names(client.request("explain", function.id))[0].startswith("matmul+bias+residual")


@pytest.mark.parametrize(
    "shape", [(3, 70_001), (70_001, 3), (5000, 776), (300, 2, 520), (1, 2**20), (129, 4104)]
)
def test_reductions_of_every_layout(client, shape):
    x = noise(*shape)
    for axis in range(len(shape)):
        assert_close(compute(client, "reduce_max", x, axes=[axis]), x.max(axis))
        assert_close(
            compute(client, "softmax", x, axis=axis), special.softmax(typed(x, "f64"), axis)
        )


ATTENTION = {
    "plain": (2, 128, 128, 4, 4, 32, False, None),
    "causal": (2, 200, 200, 2, 2, 64, True, None),
    "grouped": (1, 77, 77, 8, 2, 64, True, None),
    "decoding": (2, 1, 40, 4, 4, 64, True, None),
    "more keys": (1, 24, 72, 2, 2, 32, True, None),
    "padded": (3, 64, 64, 4, 4, 32, False, [64, 9, 0]),
    "padded, odd": (2, 21, 21, 2, 2, 24, True, [21, 5]),
    "padded, long": (3, 160, 160, 2, 2, 64, False, [160, 9, 0]),
    "more queries": (2, 150, 33, 2, 1, 48, True, None),
    "in chunks": (1, 1500, 1500, 8, 4, 8, True, None),
}


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_and_its_gradient(client, reference, name, dtype):
    batch, tokens, keys, heads, kv_heads, dim, causal, lengths = ATTENTION[name]
    options = {"heads": heads, "kv_heads": kv_heads, "causal": causal}
    shapes = [(tokens, heads), (keys, kv_heads), (keys, kv_heads), (tokens, heads)]
    *qkv, g = (noise(batch, n, h * dim, seed=i, dtype=dtype) * 2 for i, (n, h) in enumerate(shapes))
    qkv, g = [typed(x, dtype) for x in qkv], typed(g, dtype)
    mask = lengths and typed(np.arange(keys) < np.reshape(lengths, (-1, 1, 1, 1)), "u8")

    def run(server, as_type):
        def loss(*xs):
            outputs.append(server.op("attention", *xs, *upload(server, [mask]), **options))
            return server.op(
                "sum", server.op("multiply", outputs[0], server.tensor(typed(g, as_type)))
            )

        outputs = []
        _, *grads = server.value_and_grad(loss, *upload(server, [typed(x, as_type) for x in qkv]))
        return [server.read(x) for x in (*outputs, *grads)]

    got = run(client, dtype)
    assert_close(got[0], oracles.attention(*qkv, mask, **options))
    for mine, theirs in zip(got[1:], run(reference, "f64")[1:]):
        assert_close(mine, theirs)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_attention_and_gelu_are_recognised_when_written_out(client, dtype):
    op, lowest = client.op, -3.38e38

    def body(q, k, v, mask):
        q, k, v = (op("reshape", x, shape=[2, 256, 4, 32]) for x in (q, k, v))
        q, k, v = (op("transpose", x, axes=[0, 2, 1, 3]) for x in (q, k, v))
        batch = {"a_batch": [0, 1], "b_batch": [0, 1], "a_axes": [3]}
        scores = op("multiply", op("dot", q, k, b_axes=[3], **batch), 32**-0.5)
        scores = op("add", scores, op("as_type", op("select", mask, 0.0, lowest), dtype=dtype))
        e = op("exp", op("subtract", scores, op("reduce_max", scores, axes=[3], keep_axes=True)))
        weights = op("multiply", op("divide", 1, op("sum", e, axes=[3], keep_axes=True)), e)
        y = op("transpose", op("dot", weights, v, b_axes=[2], **batch), axes=[0, 2, 1, 3])
        y = op("reshape", y, shape=[2, 256, 128])
        return [
            op("divide", op("multiply", op("add", op("erf", op("divide", y, 2**0.5)), 1), y), 2)
        ]

    arrays = [typed(noise(2, 256, 128, seed=i) * 3, dtype) for i in range(3)]
    arrays.append(typed(np.arange(256) < np.reshape([256, 100], (2, 1, 1, 1)), "u8"))
    function = client.compile(body, *upload(client, arrays))
    want = oracles.gelu(oracles.attention(*arrays, heads=4))
    assert_close(client.read(function(*upload(client, arrays))[0]), want)
    steps = names(client.request("explain", function.id))
    if client.device == "webgpu" or (client.device, dtype) == ("cuda", "bf16"):
        assert steps[-2:] == ["attention", "fused(multiply, erf, add)"]
    else:
        # The attention op divides after the second product, and not for every score.
        assert not any("exp" in step and "divide" in step for step in steps)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("rows", [1, 136])
def test_the_gradient_of_attention_under_each_shape_of_mask(client, reference, batch, heads, rows):
    qkv = [noise(3, 136, 128, seed=i, dtype="bf16") for i in range(3)]
    mask = typed(noise(batch, heads, rows, 136) > 0.5, "u8")

    def gradients(server, dtype):
        def loss(*xs):
            return server.op("sum", server.op("attention", *xs, server.tensor(mask), heads=2))

        found = server.value_and_grad(loss, *upload(server, [typed(x, dtype) for x in qkv]))
        return map(server.read, found[1:])

    for mine, theirs in zip(gradients(client, "bf16"), gradients(reference, "f64")):
        assert_close(mine, theirs)


def test_attention_holds_no_score_matrix(client):
    def body(q, k, v):
        def loss(*xs):
            return client.op(
                "sum", client.op("tanh", client.op("attention", *xs, heads=8, causal=True))
            )

        return client.value_and_grad(loss, q, k, v)

    assert 0 < plan(client, body, *[[4096, 128]] * 3)["arena_bytes"] < 8 * 4096 * 4096 * 4 / 2


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_convolution_and_its_gradient_at_size(client, reference, dtype):
    arrays = [noise(4, 16, 19, 21, dtype=dtype), noise(24, 8, 3, 3, dtype=dtype)]

    def run(server, as_type):
        def loss(x, w):
            outputs.append(server.op("conv2d", x, w, stride=2, padding=1, groups=2))
            weights = server.tensor(typed(noise(*outputs[0].shape, dtype=dtype), as_type))
            return server.op("sum", server.op("multiply", outputs[0], weights))

        outputs = []
        _, *grads = server.value_and_grad(
            loss, *upload(server, [typed(x, as_type) for x in arrays])
        )
        return [server.read(x) for x in (*outputs, *grads)]

    for mine, theirs in zip(run(client, dtype), run(reference, "f64")):
        assert_close(mine, theirs)


def test_more_than_two_billion_elements(client):
    if client.device != "cuda":
        pytest.skip("takes 6 GB and half a minute on a CPU, and is past WebGPU's limit")
    count = 2**31 + 1027
    x = client.op("as_type", client.op("iota", shape=[count], dtype="s64"), dtype="u8")
    y = client.op("add", client.op("reverse", x), 1)
    ends = [client.op("slice", y, start, lengths=[3]) for start in (0, count - 3)]
    assert [client.read(end).tolist() for end in ends] == [[3, 2, 1], [3, 2, 1]]
    total = client.compile(lambda y: [client.op("sum", client.op("as_type", y, dtype="s64"))], y)
    assert client.read(total(y)[0]) == count // 256 * sum(range(256)) + 6
