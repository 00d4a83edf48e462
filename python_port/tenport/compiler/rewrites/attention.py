"""Finds `softmax(scale * q k' + bias) v`, and gives its mask the form that kernels can use.

Written out, attention differs from the `attention` node at its edges, and the rewrite keeps those
differences. A row that sees no key is NaN if its bias is -inf, and attends evenly to every key if
the bias is merely huge. A hidden key still spoils a row if it is not finite.
"""

import math
from typing import NamedTuple

from tenport import dtypes
from tenport.compiler.patterns import (
    Match,
    Pattern,
    Rewrite,
    any_node,
    is_float_cast,
    node,
    one_of,
    used_once,
)
from tenport.compiler.rewrites.masks import AXES, Bias, Facts
from tenport.compiler.rewrites.numbers import Scaled, exactly, positive
from tenport.compiler.rewrites.repeats import Repeat, without_repeated_heads
from tenport.compiler.simplify import uniform_value
from tenport.graph import Node, Shape, several
from tenport.ops.attention import absorbing, absorbs
from tenport.ops.build import (
    add,
    binary,
    cast,
    compare,
    count_along,
    div,
    fold,
    mul,
    permute,
    reshape_to,
    sub,
    where,
    widen,
)
from tenport.ops.layout import cut, cut_axis

# With fewer queries, a dense bias costs less than the passes that a causal mask needs beside it.
_LONG = 256
# With no axis for heads, wider rows than this are some other use of softmax.
_WIDEST_HEAD = 128
_SWAPPED = (0, 2, 1, 3)

PRODUCT = node("matmul", where=lambda x: x.dtype.is_float)
SCALE = Scaled(PRODUCT)
_plain = one_of(SCALE.pattern, PRODUCT)

_test, _fill, _bias = any_node(), any_node(lambda x: (uniform_value(x) or 0) < 0), any_node()
_kept = node("select", _test, _plain, _fill)
_selected = one_of(_kept, node("select", _test, _fill, _plain))
_scores = one_of(node("add", _plain, _bias), _selected, _plain)


def by_row(name: str, x: Pattern) -> Pattern:
    def is_it(y: Node) -> bool:
        return (y.attrs["fn"], y.attrs["axes"]) == (name, (y.inputs[0].rank - 1,))

    return node("reduce", x, where=is_it)


def along_rows(x: Pattern) -> Pattern:
    return node("broadcast", x, where=lambda y: y.inputs[0].shape == (*y.shape[:-1], 1))


_peak = by_row("max", _scores)
EXP = node("exp", node("subtract", _scores, along_rows(_peak)))
TOTAL = by_row("sum", EXP)
SOFTMAX = one_of(
    node("divide", EXP, along_rows(TOTAL)),
    node("multiply", EXP, along_rows(node("divide", exactly(1), TOTAL))),
)
# PyTorch's exporter zeroes the weights that are NaN.
_safe = node(
    "select",
    node("not_equal", SOFTMAX, SOFTMAX),
    any_node(lambda x: uniform_value(x) == 0),
    SOFTMAX,
)


class _Operands(NamedTuple):
    """Each is `[batch, positions, heads, dim]`."""

    q: Node
    k: Node
    v: Node
    scale: float

    def attend(self, bias: Node | None, causal: bool = False, graded: bool = False) -> "_Result":
        (batch, tokens, heads, _), dtype = self.q.shape, self.q.dtype
        out, wide = (batch, tokens, heads, self.v.shape[3]), dtypes.accumulator(dtype)
        attrs = {"causal": causal, "scale": self.scale, "graded": graded}
        types = [(out, dtype), ((batch, heads, tokens, 1), wide)]
        y, logs = several("attention", [*self[:3], *filter(None, [bias])], types, attrs)
        return _Result(y, permute(compare("not_equal", logs, logs), _SWAPPED))

    def by_head(self, x: Node) -> Node:
        """Something for each key head, as it is for each query head."""
        return Repeat(x, 2, self.q.shape[2] // x.shape[2]).whole()


class _Result(NamedTuple):
    y: Node
    # Whether a row's weights are NaN, `[batch, tokens, heads, 1]`.
    is_lost: Node


def _unscaled(x: Node) -> tuple[Node, float]:
    """An operand less a factor that it was given ahead of the product."""
    if x.op in ("transpose", "reshape"):
        inner, factor = _unscaled(x.inputs[0])
        return (x, 1.0) if factor == 1 else (x.with_inputs([inner]), factor)
    if is_float_cast(x):
        inner, factor = _unscaled(x.inputs[0])
        if factor != 1 and is_float_cast(inner) and inner.inputs[0].dtype is x.dtype:
            return inner.inputs[0], factor
    if x.op in ("multiply", "divide") and (number := positive(x.inputs[1])):
        return x.inputs[0], number if x.op == "multiply" else 1 / number
    if x.op == "multiply" and (number := positive(x.inputs[0])):
        return x.inputs[1], number
    return x, 1.0


def _score_shape(match: Match, v: Node) -> Shape | None:
    """`[batch, heads, tokens, keys]`, if no reshape on the way has changed what a row is."""
    product = match[PRODUCT]
    spread = match[_peak].inputs[0], match[TOTAL].inputs[0], match[EXP]
    if any(x.shape[-1] != product.shape[-1] for x in spread):
        return None
    for x in (product, match[_scores]):
        if x.rank == 4 and x.shape[2:] == product.shape[-2:]:
            return x.shape
    is_narrow = max(product.inputs[0].shape[-1], v.shape[-1]) <= _WIDEST_HEAD
    return (math.prod(product.shape[:-2]), 1, *product.shape[-2:]) if is_narrow else None


def _attention(match: Match) -> Node | None:
    product, (weights, v) = match[PRODUCT], match.root.inputs
    if product.shape != weights.shape or match[SOFTMAX].shape[-1] != product.shape[-1]:
        return None
    if product.dtype is not v.dtype or match.uses[match[SOFTMAX]] > (3 if _safe in match else 1):
        return None
    return attended(match, product.inputs[0], product.inputs[1], v)


def attended(match: Match, q: Node, k: Node, v: Node) -> Node | None:
    """The weights that were matched, times `v`. `q` and `k` stand for their product's operands."""
    result = (*q.shape[:-1], v.shape[-1])
    if (shape := _score_shape(match, v)) is None:
        return None
    (q, of_q), (k, of_k) = _unscaled(q), _unscaled(k)
    q, k, v = (reshape_to(x, (*shape[:2], *x.shape[-2:])) for x in (q, k, v))
    k, v = without_repeated_heads(permute(k, (0, 3, 1, 2)), permute(v, _SWAPPED))
    operands = _Operands(permute(q, _SWAPPED), k, v, SCALE.factor(match) * of_q * of_k)

    found: _Result | None
    if _bias in match:
        found = _biased(operands, reshape_to(match.operand(_bias), shape))
    elif _selected in match:
        found = _masked(operands, match, shape)
    else:
        found = operands.attend(None)
    if found is None:
        return None
    y = found.y
    if _safe in match:
        y = where(found.is_lost, operands.by_head(fold("sum", mul(v, 0), (1,), keep=True)), y)
    return reshape_to(permute(y, _SWAPPED), result)


def _compact(bias: Node, facts: Facts) -> Node:
    """The bias with one place along each axis that it does not vary on, but for the keys'."""
    lengths = [n if axis in facts.axes or axis == "key" else 1 for axis, n in zip(AXES, bias.shape)]
    # The last query is the one that a causal mask hides nothing from.
    return cut(bias, [n - length for n, length in zip(bias.shape, lengths)], lengths)


class _Causal(NamedTuple):
    reach: int
    fill: float
    # Whether each key within reach is seen, `[batch, heads, 1, keys]`. None if all are.
    padding: Node | None


def _as_causal(bias: Node, known: Bias) -> _Causal | None:
    """A bias that is one huge value ahead of each query, and behind it that or 0, key by key."""
    if (reach := known.reach) is None:
        return None
    ahead, behind = known.facts(low=reach + 1), known.facts(high=reach)
    if not ahead.values or not behind.values or len(ahead.values) > 1 or "query" in behind.axes:
        return None
    (fill,) = ahead.values
    if fill > -absorbing(bias.dtype) or behind.values - {fill} != {0}:
        return None
    row = cut_axis(_compact(bias, behind), 3, 0, reach + bias.shape[2])
    return _Causal(reach, fill, compare("equal", row, 0) if fill in behind.values else None)


def _biased(operands: _Operands, bias: Node) -> _Result:
    known = Bias(bias)
    if (facts := known.facts()).is_zero:
        return operands.attend(None)
    if bias.shape[2] >= _LONG and (causal := _as_causal(bias, known)):
        y, is_lost = _causally(operands, causal)
        # It may be that only some queries are spoilt by an infinite key. This takes all to be.
        is_bad = _is_ahead(operands, causal, fold("max", _last_not_finite(operands.k), (3,), True))
        return _Result(where(is_bad, math.nan, y), binary("bitwise_or", is_lost, is_bad))
    return _densely(operands, _compact(bias, facts), facts)


def _masked(operands: _Operands, match: Match, shape: Shape) -> _Result | None:
    """A score that is replaced takes nothing from its query and key, so those are zeroed."""
    test, yes, no = match[_selected].inputs
    bias = reshape_to(where(test, 0, no) if _kept in match else where(test, yes, 0), shape)
    known = Bias(bias)
    facts, causal = known.facts(), _as_causal(bias, known)
    behind = known.facts(high=causal.reach) if causal else facts
    is_by_head = "head" in behind.axes and operands.k.shape[2] < shape[1]
    if "query" in behind.axes or is_by_head:
        return None
    row = _compact(bias, behind)
    if not behind.is_zero:
        is_seen = permute(compare("equal", row, 0), (0, 3, 1, 2))
        sees = _sees_a_key(operands, causal) if causal else fold("max", is_seen, (1,), keep=True)
        operands = operands._replace(q=where(sees, operands.q, 0), k=where(is_seen, operands.k, 0))
    return _causally(operands, causal) if causal else _densely(operands, row, facts)


def _densely(operands: _Operands, bias: Node, facts: Facts) -> _Result:
    q, dtype, values = operands.q, bias.dtype, facts.values
    peak = fold("max", bias, (3,), keep=True)
    if not values or -math.inf in values:
        bias = where(compare("equal", peak, -math.inf), math.nan, bias)
    # The kernels add in f32, where a bias absorbs less.
    between = not values or any(absorbing(dtype) <= abs(x) < absorbing(dtypes.f32) for x in values)
    if dtype.is_half and between:
        q = mul(q, permute(cast(where(absorbs(peak, dtype), 0, 1), q.dtype), _SWAPPED))
    bias = bias if dtype is q.dtype else cast(bias, dtypes.accumulator(q.dtype))
    return operands._replace(q=q).attend(bias, graded=True)


def _last_not_finite(x: Node) -> Node:
    """The last position at which each feature is NaN or infinite, or -1."""
    found = where(compare("equal", sub(x, x), 0), -1, count_along(x.shape, 1))
    return fold("max", found, (1,), keep=True)


def _last_seen(operands: _Operands, causal: _Causal) -> Node:
    return add(count_along((1, operands.q.shape[1], 1, 1), 1), causal.reach)


def _is_ahead(operands: _Operands, causal: _Causal, position: Node) -> Node:
    return compare("less", _last_seen(operands, causal), operands.by_head(position))


def _sees_a_key(operands: _Operands, causal: _Causal) -> Node:
    assert causal.padding
    keys = count_along(causal.padding.shape, 3)
    first = fold("min", where(causal.padding, keys, keys.shape[3]), (3,), keep=True)
    return compare("less_equal", permute(first, _SWAPPED), _last_seen(operands, causal))


def _causally(operands: _Operands, causal: _Causal) -> _Result:
    q, k, v, _ = operands
    k_seen, v_seen = (cut_axis(x, 1, 0, causal.reach + q.shape[1]) for x in (k, v))
    bias = causal.padding and cast(where(causal.padding, 0.0, -math.inf), q.dtype)
    found, is_lost = operands._replace(k=k_seen, v=v_seen).attend(bias, causal=True)
    y = where(_is_ahead(operands, causal, _last_not_finite(v)), math.nan, found)
    if causal.padding is None:
        return _Result(y, is_lost)
    sees = _sees_a_key(operands, causal)
    if causal.fill == -math.inf:
        return _Result(where(sees, y, math.nan), where(sees, is_lost, 1))
    mean = div(fold("sum", widen(v), (1,), keep=True), v.shape[1])
    mean = operands.by_head(cast(mean, v.dtype))
    # The kernel gives such a row zeros, unless its scores are NaN.
    evenly = where(compare("equal", sub(mean, mean), 0), add(mean, found), mean)
    return _Result(where(sees, y, evenly), is_lost)


def is_transparent(x: Node) -> bool:
    return is_float_cast(x) or (x.op == "reshape" and x.flag is None)


TABLE = [Rewrite(node("matmul", used_once(one_of(_safe, SOFTMAX))), _attention, is_transparent)]
