"""Rotary position embeddings."""

from __future__ import annotations

import math

from tenport import dtypes
from tenport.errors import invalid, mismatch
from tenport.graph import Node
from tenport.ops.build import (
    add,
    binary,
    cast,
    count_along,
    expand,
    mul,
    per_axis,
    reshape_to,
    sub,
    unary,
    widen,
)
from tenport.ops.layout import concatenate, cut_axis, new_axis, reverse
from tenport.ops.table import Ints, example, op


def _by_head(x: Node, heads: int) -> Node:
    if x.rank < 2 or heads < 1 or x.shape[-1] % heads:
        raise mismatch(f"shape {list(x.shape)} is not [..., tokens, {heads} heads * head_dim]")
    return reshape_to(widen(x), (*x.shape[:-1], heads, x.shape[-1] // heads))


def _turned(x: Node, cos: Node, sin: Node) -> Node:
    """Turns each pair (c, c + half) of the last axis. The tables broadcast to one half."""
    pairs = reshape_to(x, (*x.shape[:-1], 2, x.shape[-1] // 2))
    signs = sub(mul(count_along((2, 1), 0, x.dtype), 2), 1)
    cos, sin = (new_axis(cast(table, x.dtype), -2) for table in (cos, sin))
    crossed = mul(reverse(pairs, axes=(-2,)), mul(sin, signs))
    return reshape_to(add(mul(pairs, cos), crossed), x.shape)


@op(example([[1.0, 2.0]], [[0.0]], [[1.0]]), module="NN")
def rotate(x: Node, cos: Node, sin: Node, *, heads: int = 1) -> Node:
    """RoPE from given tables, on `[..., tokens, heads * head_dim]`.

    In each head, channel `c` pairs with `c + head_dim / 2`. The tables are
    `[..., tokens, head_dim / 2]`.
    """
    split = _by_head(x, heads)
    if split.shape[-1] % 2:
        raise mismatch(f"{heads} heads of shape {list(x.shape)} have an odd number of channels")
    shape = (*x.shape[:-1], split.shape[-1] // 2)
    cos, sin = (new_axis(expand(table, shape), -2) for table in (cos, sin))
    return cast(reshape_to(_turned(split, cos, sin), x.shape), dtypes.floating(x.dtype))


@op(example([[1.0] * 6] * 2, grid=(1, 1, 2)), module="NN")
def rope_3d(x: Node, *, grid: Ints, heads: int = 1, base: float = 10000.0) -> Node:
    """RoPE for tokens on a `{time, height, width}` grid, with width running fastest.

    A head splits into three groups of `g = 2 * div(head_dim, 6)` channels, one for each axis of
    the grid, and any rest passes through. In a group, channel `c` pairs with `c + g / 2`, and the
    pair turns by `position * base ** (-2 * c / g)`.
    """
    split = _by_head(x, heads)
    grid = per_axis("grid", grid, 3)
    tokens, dim = x.shape[-2], split.shape[-1]
    if math.prod(grid) != tokens:
        raise mismatch(f"grid {list(grid)} does not have the {tokens} tokens of {list(x.shape)}")
    if not base > 0:
        raise invalid(f"base must be positive, got {base}")
    half = dim // 6
    if half == 0:
        return cast(x, dtypes.floating(x.dtype))
    places = [reshape_to(count_along(grid, a, split.dtype), (tokens, 1, 1, 1)) for a in range(3)]
    rates = binary("pow", float(base), mul(count_along((half,), 0, split.dtype), -1 / half))
    angles = mul(concatenate(places, axis=2), rates)
    groups = reshape_to(cut_axis(split, -1, 0, 6 * half), (*split.shape[:-1], 3, 2 * half))
    turned = _turned(groups, unary("cos", angles), unary("sin", angles))
    rest = cut_axis(split, -1, 6 * half, dim - 6 * half)
    joined = concatenate([reshape_to(turned, (*split.shape[:-1], 6 * half)), rest], axis=-1)
    return cast(reshape_to(joined, x.shape), dtypes.floating(x.dtype))
