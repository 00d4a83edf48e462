"""Training steps as Nx derives them: op by op, with every cotangent in f32.

The oracle is the same function run one NumPy op at a time, before any rewrite.
"""

import functools

import numpy as np
import pytest

from helpers import assert_close, noise, typed
from rewriting import Builder, check, named, rewritten
from tenport import dtypes
from tenport.backends.budget import Budget
from tenport.backends.cpu.allocator import Heap
from tenport.backends.cpu.interpreter import Interpreter
from tenport.compiler import passes
from tenport.compiler.passes import make_plan
from tenport.compiler.plan import Target
from tenport.compiler.rewrites import backward_in_bf16
from tenport.compiler.simplify import expand, simplify
from tenport.graph import Graph, placeholder

SWAPPED, FLIPPED = [0, 2, 1, 3], [0, 1, 3, 2]


def run(graph, arrays):
    return Interpreter(expand(graph, lambda n: n.op == "matmul"), Heap(Budget())).run(arrays)


def in_bf16(body, arrays, slack=1):
    """The rewritten graph, once it has been seen to keep the results to bf16's precision."""
    inputs = [placeholder(x.shape, dtypes.of_numpy(x.dtype)) for x in arrays]
    plain = simplify(Graph(inputs, body(Builder(), *inputs)))
    graph = backward_in_bf16(rewritten(body, arrays))
    for got, want in zip(run(graph, arrays), run(plain, arrays), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want, slack * 1.6e-2)
    return graph


def layer(client, x, w, dtype="bf16"):
    op = client.op
    x, w = (op("as_type", y, dtype=dtype) for y in (x, w))
    g = op("cos", op("as_type", op("matmul", x, w), dtype="f32"))
    by_w = op("transpose", op("dot", g, x, a_axes=[0, 1], b_axes=[0, 1]))
    return [op("dot", g, w, a_axes=[2], b_axes=[1]), by_w]


LAYER = [noise(4, 128, 384), noise(384, 352) / 8]


def test_the_gradient_products_of_a_bf16_product_are_in_bf16(client, reference):
    assert {x.dtype.name for x in named(in_bf16(layer, LAYER), "matmul")} == {"bf16"}
    check(client, reference, layer, LAYER, slack=300 if client.device == "cuda" else 1)


def test_other_mixed_products_stay_in_f32():
    def unrelated(client, x, w):
        op, half = client.op, client.op("as_type", w, dtype="bf16")
        other = op("slice_along_axis", x, 0, length=352, axis=2)
        y = op("matmul", op("as_type", x, dtype="bf16"), half)
        return [y, op("dot", other, half, a_axes=[2], b_axes=[1])]

    for body in (unrelated, functools.partial(layer, dtype="f16")):
        graph = rewritten(body, LAYER)
        assert backward_in_bf16(graph) is graph


def attention(client, q, k, v, g, seen, forward=0.25, backward=0.25, dropped=None):
    op = client.op
    q, k, v, g = (op("transpose", x, axes=SWAPPED) for x in (q, k, v, g))
    rows = {"axes": [3], "keep_axes": True}
    bias = op("as_type", op("select", seen, 0.0, -3e38), dtype="bf16")
    scores = op("matmul", q, op("transpose", k, axes=FLIPPED))
    scores = op("add", op("multiply", scores, forward), bias)
    e = op("exp", op("subtract", scores, op("reduce_max", scores, **rows)))
    inverse = op("divide", 1, total := op("sum", e, **rows))
    weights = op("multiply", inverse, e)
    by_weights = op("matmul", g, op("transpose", v, axes=FLIPPED))
    if dropped:
        weights, by_weights = (op("select", seen, x, 0) for x in (weights, by_weights))

    slope = op("negate", op("divide", inverse, total))
    by_total = op("multiply", op("sum", op("multiply", by_weights, e), **rows), slope)
    by_scores = op("multiply", op("add", op("divide", by_weights, total), by_total), e)
    by_scores = op("multiply", by_scores, backward)
    by_v = op("matmul", op("transpose", g, axes=FLIPPED), weights)
    return [
        op("matmul", weights, v),
        op("matmul", by_scores, k),
        op("matmul", op("transpose", by_scores, axes=FLIPPED), q),
        op("transpose", by_v, axes=[0, 3, 1, 2]),
    ]


def heads(tokens):
    seen = (np.arange(tokens) < np.reshape([tokens, 9, 0], (3, 1, 1, 1))).astype(np.uint8)
    q, k, v, g = (noise(3, tokens, 2, 16, seed=seed) for seed in range(4))
    return [*(typed(x, "bf16") for x in (q, k, v)), g, seen]


@pytest.mark.parametrize("tokens", [24, 136])
def test_attention_and_its_gradient_are_fused(client, reference, tokens):
    graph = in_bf16(attention, heads(tokens))
    assert [len(named(graph, op)) for op in ("attention", "attention_gradient", "matmul")] == [
        1,
        1,
        0,
    ]
    check(client, reference, lambda *given: halved(given[0], attention(*given)), heads(tokens))


def halved(client, results):
    return [client.op("as_type", x, dtype="bf16") for x in results]


@pytest.mark.parametrize("options", [{"backward": 0.5}, {"dropped": True}])
def test_what_only_looks_like_that_gradient_keeps_its_result(options):
    assert named(in_bf16(functools.partial(attention, **options), heads(24)), "exp")


def dropout(client, bits, x, kept):
    """As `Nx.Random.uniform` makes its samples."""
    op = client.op
    ones = op("bitwise_or", op("right_shift", bits, 9), 0x3F800000)
    sample = op("max", op("subtract", op("bitcast", ones, dtype="f32"), 1.0), 0.0)
    return [op("select", op("less", sample, kept), x, 0.0)]


@pytest.mark.parametrize("kept", [1.0, 1 - 2.0**-23, 0.9, 2.0**-23, 0.0])
def test_dropout_draws_bits_only_if_they_can_matter(client, reference, kept):
    arrays = [np.uint32([0, 511, 512, 2**31, 2**32 - 513, 2**32 - 1]), noise(6)]
    body = functools.partial(dropout, kept=kept)
    assert bool(named(rewritten(body, arrays), "right_shift")) == (0 < kept < 1)
    check(client, reference, body, arrays)


def adam_like(client, x, *weights):
    """Each gradient is asked for only when its update is, as in Nx."""
    op, inputs = client.op, [x]
    for w in weights:
        inputs.append(op("tanh", op("matmul", inputs[-1], w)))
    g, cotangents = op("cos", inputs[-1]), []
    for w, y in zip(weights[::-1], inputs[::-1]):
        cotangents.insert(0, g := op("multiply", g, op("subtract", 1, op("multiply", y, y))))
        g = op("matmul", g, op("transpose", w))
    return [
        op("subtract", w, op("sin", op("matmul", op("transpose", h), g)))
        for w, h, g in zip(weights, inputs, cotangents)
    ]


def test_gradients_are_taken_early_and_updates_last(client, reference, monkeypatch):
    arrays = [
        noise(512, 8) / 8,
        *(np.eye(8, dtype="f4") + noise(8, 8, seed=i) / 8 for i in range(33)),
    ]
    check(client, reference, adam_like, arrays, slack=10)
    target = Target(lambda node: node.op == "matmul", lambda *_: True, lambda *_: 1)
    plan = make_plan(rewritten(adam_like, arrays), target, frozenset())
    assert [step.label for step in plan.steps[-33:]] == ["fused(sin, subtract)"] * 33
    monkeypatch.setattr(passes, "reorder", list)
    in_order = make_plan(rewritten(adam_like, arrays), target, frozenset())
    assert plan.arena_bytes < 0.6 * in_order.arena_bytes


def gelu_gradient(client, x, g, slope=2 / np.pi**0.5):
    op = client.op
    u, half = op("divide", x, 2**0.5), op("divide", g, 2)
    bell = op("exp", op("negate", op("multiply", u, u)))
    by_u = op("multiply", slope, op("multiply", op("multiply", half, x), bell))
    return [op("add", op("multiply", half, op("add", 1, op("erf", u))), op("divide", by_u, 2**0.5))]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("slope", [2 / np.pi**0.5, 1.2])
def test_the_gradient_of_gelu_loses_its_divisions(client, reference, dtype, slope):
    arrays = [typed(5 * noise(300), dtype), noise(300, seed=1)]
    body = functools.partial(gelu_gradient, slope=slope)
    assert bool(named(rewritten(body, arrays), "divide")) == (slope == 1.2)
    check(client, reference, body, arrays, slack=1600 if dtype == "bf16" else 1)
