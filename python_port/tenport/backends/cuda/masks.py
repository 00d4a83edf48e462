"""Puts attention into a form that cuDNN computes rightly.

cuDNN keeps one f32 for each row, the log of its total weight, and scales it by log2(e). Beside a
large bias that loses the total, or overflows. So each row of the bias is shifted to a peak of zero,
which softmax does not notice. But a bias may be so large that it absorbs the scores. Such a row
gets a query of zeros, and its share of the keys' gradient comes from a second call.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tenport.backends.cuda import attention, cudnn_graphs
from tenport.compiler.simplify import simplify
from tenport.dtypes import f32, s32
from tenport.graph import Graph, Node, Renamed, rewrite, several
from tenport.ops.attention import absorbs, hide_future
from tenport.ops.build import (
    add,
    cast,
    compare,
    expand,
    fold,
    full,
    mul,
    permute,
    sub,
    unary,
    where,
    widen,
    zeros_like,
)

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context

# A row whose peak is within this needs no shift, which would round a half-precision bias again.
_SMALL_PEAK = 16
# The gradient's kernel gives the keys that fill its last tile a score of zero, unless it is told
# how many are real. Their weight overflows in a row whose scores are all far below zero.
_TILE = 128


def for_cudnn(graph: Graph, context: "Context") -> Graph:
    capability = context.capability

    def takes(node: Node) -> bool:
        return node.op.startswith("attention") and cudnn_graphs.suits(node, capability)

    if not any(map(takes, graph.nodes)):
        return graph
    results: dict[Node, Sequence[Node]] = {}

    def rule(node: Node, new: Renamed) -> Node | None:
        if node.op == "part" and node.inputs[0] in results:
            return results[node.inputs[0]][int(node.attrs["index"])]
        if takes(node) and not attention.is_ours(node, capability, context.shared_bytes):
            copy = node.with_inputs([new[x] for x in node.inputs])
            results[node] = _forward(copy) if node.op == "attention" else _gradient(copy)
        return None

    return simplify(Graph(graph.inputs, rewrite(graph.nodes, graph.outputs, rule)))


def _shifted(node: Node, q: Node, bias: Node) -> tuple[Node, Node]:
    """The bias, and 1 for each query whose scores count: `[batch, tokens, heads, 1]`."""
    wide, tokens = widen(bias), q.shape[1]
    if node.attrs["causal"]:
        wide = hide_future(expand(wide, (*bias.shape[:2], tokens, bias.shape[3])), 0, tokens)
    peak = fold("max", wide, (3,), keep=True)
    peak = where(compare("equal", peak, -math.inf), 0, peak)
    is_exact = compare("less", unary("abs", peak), _SMALL_PEAK if bias.dtype is q.dtype else 0)
    counts = cast(where(absorbs(peak, f32), 0, 1), q.dtype)
    return cast(sub(wide, where(is_exact, 0, peak)), q.dtype), permute(counts, (0, 2, 1, 3))


def _attend(node: Node, *operands: Node) -> list[Node]:
    q, _, v = operands[:3]
    batch, tokens, heads, _ = q.shape
    types = [((batch, tokens, heads, v.shape[3]), q.dtype), ((batch, heads, tokens, 1), f32)]
    return several("attention", operands, types, node.attrs)


def _forward(node: Node) -> list[Node]:
    q, k, v, *bias = node.inputs
    if node.attrs["graded"]:
        bias[0], counts = _shifted(node, q, bias[0])
        q = mul(q, counts)
    return _attend(node, q, k, v, *bias)


def _gradient(node: Node) -> list[Node]:
    g, q, k, v, *bias = node.inputs[2:]
    if not node.attrs["graded"]:
        return _backward(node, g, q, k, v, *bias)
    bias[0], counts = _shifted(node, q, bias[0])
    dq, dk, dv = _backward(node, g, mul(q, counts), k, v, *bias)
    absorbed = _backward(node, mul(g, sub(1, counts)), q, zeros_like(k), v, *bias)[1]
    return [dq, add(dk, absorbed), dv]


def _backward(node: Node, g: Node, q: Node, k: Node, v: Node, *given: Node) -> list[Node]:
    (batch, tokens), keys = q.shape[:2], k.shape[1]
    out, logs = _attend(node, q, k, v, *given)
    # The gradient is wrong for a bias that one row of queries stands for, so it gets them all.
    inputs = [out, logs, g, q, k, v, *(expand(x, (*x.shape[:2], tokens, keys)) for x in given)]
    attrs = dict(node.attrs)
    if (keys % _TILE or tokens % _TILE) and (given or not attrs["causal"] or tokens != keys):
        inputs += [full((batch, 1, 1, 1), n, s32) for n in (tokens, keys)]
        attrs["lengths"] = True
    return several("attention_gradient", inputs, node.parts, attrs)
