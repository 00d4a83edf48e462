"""Attention. Its definition works through the queries in chunks, so no score matrix is whole.

The `attention` node takes q `[batch, tokens, heads, dim]`, k and v `[batch, keys, kv_heads, dim]`
and perhaps a bias that broadcasts to `[batch, heads, tokens, keys]`. The bias may be wider than the
others, and is all 0 or -inf unless the node is `graded`. The node gives the output, and the log of
each row's total weight, from which a library's `attention_gradient` rebuilds the probabilities.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import ml_dtypes

from tenport import dtypes
from tenport.errors import TenportError, invalid, mismatch
from tenport.graph import Node, parts_of, several
from tenport.ops import sliding
from tenport.ops.build import (
    add,
    cast,
    common_dtype,
    common_shape,
    compare,
    count_along,
    detached,
    div,
    expand,
    fold,
    full,
    mul,
    permute,
    reshape_to,
    sub,
    unary,
    where,
    widen,
)
from tenport.ops.elementwise import is_infinity
from tenport.ops.layout import concatenate, cut_axis
from tenport.ops.primitives import PRIMITIVES, Cotangents, Primitive
from tenport.ops.products import as_sum, flip, product
from tenport.ops.table import Ints, example, op

# How many scores one chunk holds, unless that leaves it fewer queries than a product needs.
CHUNK_SCORES = 1 << 24
CHUNK_QUERIES = 32
# With so few rows, as in decoding, a fused sum is faster than widening the keys for a product.
FEW_ROWS = 8

_TOKENS = [[1.0, 0.0], [0.0, 1.0]]


@op(example(_TOKENS, _TOKENS, _TOKENS, causal=True), module="NN")
def attention(
    q: Node,
    k: Node,
    v: Node,
    *,
    heads: int = 1,
    kv_heads: int | None = None,
    causal: bool = False,
    mask: Node | None = None,
    scale: float | None = None,
    window: int | Ints | None = None,
) -> Node:
    """Scaled dot-product attention on `[..., tokens, heads * head_dim]`.

    `k` and `v` have `kv_heads` heads (by default `heads`), each shared by a run of query heads.
    `scale` is `1 / sqrt(head_dim)` by default. With `causal`, a query sees no later key; where
    there are more keys than queries, the last query lines up with the last key.

    An integer `mask` is not zero where a key may be seen, and a float `mask` is added to the
    scores. It broadcasts to `[..., heads, queries, keys]`, so a padding mask has the shape
    `[batch, 1, 1, keys]`. A query that sees no key gives zeros.

    With `window: n`, a query sees only keys fewer than `n` places from its own, and with
    `window: {before, after}`, that many on each side. Time and memory then grow with the number
    of tokens, not its square.
    """
    kv_heads = heads if kv_heads is None else kv_heads
    shapes = f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise invalid(f"heads ({heads}) must be a positive multiple of kv_heads ({kv_heads})")
    if min(q.rank, k.rank, v.rank) < 2 or k.shape[-2] != v.shape[-2]:
        raise mismatch(f"{shapes} must be [..., tokens, width], with as many values as keys")
    dim = q.shape[-1] // heads
    if not dim or q.shape[-1] % heads or k.shape[-1] != dim * kv_heads or v.shape[-1] % kv_heads:
        raise mismatch(f"the widths of {shapes} do not split into {heads} and {kv_heads} heads")

    lead = common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    batch, tokens, keys = math.prod(lead), q.shape[-2], k.shape[-2]
    result = dtypes.floating(common_dtype(q, k, v))
    # A mask needs infinities.
    dtype = dtypes.f32 if result.is_float8 else result
    inputs = [
        reshape_to(
            expand(cast(x, dtype), lead + x.shape[-2:]),
            (batch, x.shape[-2], count, x.shape[-1] // count),
        )
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    ]
    if mask is not None:
        inputs.append(_bias(mask, (*lead, heads, tokens, keys), dtype))
    shape = (*lead, tokens, heads * inputs[2].shape[-1])
    reach = None if window is None else sliding.reach(window, causal)
    if q.size == 0 or v.size == 0:
        return full(shape, 0, result)
    attrs = {
        "causal": causal and not reach,
        "scale": dim**-0.5 if scale is None else float(scale),
        "graded": mask is not None and mask.dtype.is_float,
    }

    def attend(operands: list[Node]) -> Node:
        count, length = operands[0].shape[:2]
        out = (count, length, heads, operands[2].shape[-1])
        types = [(out, dtype), ((count, heads, length, 1), dtypes.accumulator(dtype))]
        return several("attention", operands, types, attrs)[0]

    y = sliding.within(reach, inputs, attend) if reach else attend(inputs)
    return cast(reshape_to(y, shape), result)


def _bias(mask: Node, scores: tuple[int, ...], dtype: dtypes.DType) -> Node:
    try:
        expand(mask, scores)
    except TenportError:
        raise mismatch(
            f"mask {list(mask.shape)} must broadcast to [..., heads, queries, keys],"
            f" which is {list(scores)}"
        ) from None
    if not mask.dtype.is_float:
        bias = cast(where(mask, 0.0, -math.inf), dtype)
    else:
        # In a half type, the lowest f32 would become -inf.
        bias = cast(mask, dtype if mask.dtype is dtype else dtypes.accumulator(dtype))
    *lead, heads, tokens, _ = (1,) * (len(scores) - mask.rank) + mask.shape
    lead = list(scores[:-3]) if math.prod(lead) > 1 else lead
    rest = (heads, tokens, scores[-1])
    return reshape_to(expand(bias, (*lead, *rest)), (math.prod(lead), *rest))


def operands_of(node: Node) -> tuple[Node, ...]:
    """q, k, v and perhaps the bias, of an attention node or its gradient."""
    first, extra = 3 * (node.op == "attention_gradient"), 2 * ("lengths" in node.attrs)
    return node.inputs[first : len(node.inputs) - extra]


def hide_future(scores: Node, start: int, tokens: int) -> Node:
    """Gives -inf for the keys that a causal query cannot see. The first row is query `start`."""
    shape = scores.shape[-2:]
    last = add(count_along(shape, 0), start + shape[1] - tokens)
    return where(compare("less_equal", count_along(shape, 1), last), scores, -math.inf)


def absorbing(dtype: dtypes.DType) -> float:
    """The size from which neighbouring values of `dtype` lie 8 apart."""
    return 8 / float(ml_dtypes.finfo(dtype.numpy).eps)


def absorbs(peak: Node, dtype: dtypes.DType) -> Node:
    """Whether a bias is so large that a score vanishes when the two are added in `dtype`.

    A row whose greatest bias is that large attends evenly to the keys that have it.
    """
    return compare("less_equal", absorbing(dtype), unary("abs", widen(peak)))


class _Chunks:
    """The operands of an attention node, laid out for products, and its scores by chunk."""

    def __init__(self, node: Node) -> None:
        operands = operands_of(node)
        self.q, self.k, self.v = (permute(widen(x), (0, 2, 1, 3)) for x in operands[:3])
        self.bias = widen(operands[3]) if len(operands) > 3 else None
        self.is_half = operands[0].dtype.is_half
        self.causal, self.scale = node.attrs["causal"], node.attrs["scale"]
        self.batch, self.heads, self.tokens, _ = self.q.shape
        _, self.kv_heads, self.keys, _ = self.k.shape

    def ranges(self) -> Iterator[tuple[int, int]]:
        step = max(CHUNK_SCORES // (self.batch * self.heads * self.keys), CHUNK_QUERIES)
        for start in range(0, self.tokens, step):
            yield start, min(step, self.tokens - start)

    def grouped(self, x: Node) -> Node:
        """Query heads that share a key head become more rows of one product."""
        rows = x.shape[2] * self.heads // self.kv_heads
        return reshape_to(x, (self.batch, self.kv_heads, rows, x.shape[3]))

    def times(self, x: Node, other: Node) -> Node:
        y = product(self.grouped(x), other)
        if self.is_half and y.op == "matmul" and y.shape[2] <= FEW_ROWS:
            (y,) = as_sum(y)
        return reshape_to(y, (*x.shape[:3], other.shape[3]))

    def scores(self, start: int, count: int) -> Node:
        scores = mul(self.times(cut_axis(self.q, 2, start, count), flip(self.k)), self.scale)
        if self.bias is not None:
            whole = self.bias.shape[2] == 1
            scores = add(scores, self.bias if whole else cut_axis(self.bias, 2, start, count))
        return hide_future(scores, start, self.tokens) if self.causal else scores

    def weights(self, start: int, count: int) -> tuple[Node, Node, Node]:
        """Softmax's numerators and their total, and the peak that the scores were lowered by."""
        scores = self.scores(start, count)
        peak = detached(fold("max", scores, (3,), keep=True))
        peak = where(compare("equal", peak, -math.inf), 0, peak)
        weights = unary("exp", sub(scores, peak))
        total = fold("sum", weights, (3,), keep=True)
        return weights, where(compare("equal", total, 0), 1, total), peak


def _tokens_first(pieces: list[Node], dtype: dtypes.DType) -> Node:
    return cast(permute(concatenate(pieces, axis=2), (0, 2, 1, 3)), dtype)


def _forward(node: Node) -> list[Node]:
    chunks = _Chunks(node)
    outputs, logs = [], []
    for start, count in chunks.ranges():
        weights, total, peak = chunks.weights(start, count)
        outputs.append(mul(chunks.times(weights, chunks.v), div(1, total)))
        logs.append(add(peak, unary("log", total)))
    return [_tokens_first(outputs, node.parts[0][1]), concatenate(logs, axis=2)]


def _backward(node: Node) -> list[Node]:
    chunks = _Chunks(node)
    out, g = (permute(widen(node.inputs[i]), (0, 2, 1, 3)) for i in (0, 2))
    # A library may report a row that sees no key as an infinity.
    logs = where(is_infinity(node.inputs[1]), 0, node.inputs[1])
    expected = fold("sum", mul(out, g), (3,), keep=True)
    dq: list[Node] = []
    totals: list[Node] = []
    for start, count in chunks.ranges():
        q, rows, mean = (cut_axis(x, 2, start, count) for x in (chunks.q, g, expected))
        if chunks.bias is None:
            p = unary("exp", sub(chunks.scores(start, count), cut_axis(logs, 2, start, count)))
        else:
            # Beside a large bias, the log of the total has been rounded away.
            weights, total, _ = chunks.weights(start, count)
            p = mul(weights, div(1, total))
        ds = mul(mul(p, sub(chunks.times(rows, flip(chunks.v)), mean)), chunks.scale)
        dq.append(chunks.times(ds, chunks.k))
        shares = [
            product(flip(chunks.grouped(a)), chunks.grouped(b)) for a, b in ((ds, q), (p, rows))
        ]
        totals = list(map(add, totals, shares)) if totals else shares
    shape, dtype = node.parts[0]
    found = [_tokens_first(x, dtype) for x in (dq, totals[:1], totals[1:])]
    return [reshape_to(concatenate(found, axis=2), shape)] if "joined" in node.attrs else found


def _rule(node: Node, cotangents: Cotangents, wanted: tuple[bool, ...]) -> Cotangents | None:
    g, through_logs = cotangents
    if g is None or through_logs is not None or any(wanted[3:]):
        return None
    types = [(x.shape, x.dtype) for x in node.inputs[:3]]
    return several("attention_gradient", (*parts_of(node), g, *node.inputs), types, node.attrs)


PRIMITIVES["attention"] = Primitive("library", _rule, _forward)
PRIMITIVES["attention_gradient"] = Primitive("library", None, _backward)
