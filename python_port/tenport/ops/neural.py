"""Layers and losses. Half types are computed in f32 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable

from tenport import dtypes
from tenport.errors import invalid, mismatch
from tenport.graph import Node
from tenport.ops.build import (
    add,
    axis_of,
    cast,
    common_dtype,
    compare,
    count_along,
    detached,
    div,
    expand,
    fold,
    mul,
    reshape_to,
    sub,
    unary,
    where,
    widen,
)
from tenport.ops.creation import random_words, unit_interval
from tenport.ops.indexing import in_range
from tenport.ops.primitives import Cotangents, primitive
from tenport.ops.products import matmul
from tenport.ops.reduction import average
from tenport.ops.table import choice, example, op


def _in_float(x: Node, body: Callable[[Node], Node]) -> Node:
    return cast(body(widen(x)), dtypes.floating(x.dtype))


@op(example([[1.0, 2.0]], [[1.0], [3.0]], [0.5]), module="NN")
def linear(x: Node, weight: Node, bias: Node | None = None, *, precision: str = "full") -> Node:
    """`x` times `weight`, which is `[in, out]`, plus `bias`. `precision` is as in `matmul`."""
    if weight.rank != 2:
        raise mismatch(f"the weight must be [in, out], got {list(weight.shape)}")
    y = matmul(x, weight, precision=precision)
    return y if bias is None else add(y, expand(bias, y.shape))


@op(example([-1.0, 0.0, 2.0]), module="NN")
def gelu(x: Node, *, approximate: str = "none") -> Node:
    """`x` times the normal distribution function. `approximate: :tanh` gives the tanh form."""

    def by_tanh(x: Node) -> Node:
        inner = mul(add(x, mul(mul(mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi))
        return mul(mul(x, 0.5), add(unary("tanh", inner), 1))

    def by_erf(x: Node) -> Node:
        return mul(mul(x, 0.5), add(unary("erf", mul(x, math.sqrt(0.5))), 1))

    exact = choice("approximate", approximate, "none", "tanh") == "none"
    return _in_float(x, by_erf if exact else by_tanh)


@op(example([-1.0, 0.0, 2.0]), module="NN")
def silu(x: Node) -> Node:
    """`x * sigmoid(x)`."""
    return _in_float(x, lambda x: mul(x, unary("sigmoid", x)))


def _shifted(x: Node, axis: int) -> Node:
    return sub(x, detached(fold("max", x, (axis,), keep=True)))


def _log_softmax(x: Node, axis: int) -> Node:
    shifted = _shifted(x, axis)
    return sub(shifted, unary("log", fold("sum", unary("exp", shifted), (axis,), keep=True)))


@op(example([1.0, 2.0, 3.0]), module="NN")
def softmax(x: Node, *, axis: int = -1) -> Node:
    """Turns scores into probabilities along `axis`."""
    axis = axis_of(x, axis)

    def body(x: Node) -> Node:
        weights = unary("exp", _shifted(x, axis))
        return mul(weights, div(1, fold("sum", weights, (axis,), keep=True)))

    return _in_float(x, body)


@op(example([1.0, 2.0, 3.0]), module="NN")
def log_softmax(x: Node, *, axis: int = -1) -> Node:
    """The logarithm of `softmax`, with no underflow."""
    return _in_float(x, lambda wide: _log_softmax(wide, axis_of(x, axis)))


def _moments(x: Node, eps: float, centre: bool) -> tuple[Node, Node]:
    """`x` normalised along its last axis, and the factor that scaled it."""
    last = (x.rank - 1,)
    centred = sub(x, average(x, last)) if centre else x
    factor = unary("rsqrt", add(average(mul(centred, centred), last), eps))
    return mul(centred, factor), factor


def _normalize_expansion(y: Node) -> list[Node]:
    return [_moments(y.inputs[0], **y.attrs)[0]]


@primitive("normalize", "inline", expand=_normalize_expansion)
def _normalize_rule(y: Node, g: Node) -> Cotangents:
    # Its two sums are independent, where differentiating the expansion would chain them.
    last = (y.rank - 1,)
    unit, factor = _moments(y.inputs[0], **y.attrs)
    rest = sub(g, average(g, last)) if y.attrs["centre"] else g
    return [mul(sub(rest, mul(unit, average(mul(g, unit), last))), factor)]


def _norm(x: Node, weight: Node | None, bias: Node | None, eps: float, centre: bool) -> Node:
    axis_of(x, -1)
    if not eps >= 0:
        raise invalid(f"eps must be at least 0, got {eps}")
    wide = widen(x)
    y = Node("normalize", (wide,), x.shape, wide.dtype, {"eps": float(eps), "centre": centre})
    for combine, term in ((mul, weight), (add, bias)):
        if term is not None:
            y = combine(y, expand(cast(term, y.dtype), x.shape))
    return cast(y, dtypes.floating(x.dtype))


@op(example([1.0, 2.0, 3.0]), module="NN")
def layer_norm(
    x: Node, *, weight: Node | None = None, bias: Node | None = None, eps: float = 1e-5
) -> Node:
    """Gives the last axis mean 0 and variance 1, then applies `weight` and `bias`.

    The result has the dtype of `x`.
    """
    return _norm(x, weight, bias, eps, centre=True)


@op(example([1.0, 2.0, 3.0]), module="NN")
def rms_norm(x: Node, *, weight: Node | None = None, eps: float = 1e-6) -> Node:
    """Divides the last axis by its root mean square, then applies `weight`."""
    return _norm(x, weight, None, eps, centre=False)


@op(example([1.0, 1.0, 1.0, 1.0], rate=0.5, seed=1), module="NN")
def dropout(x: Node, *, seed: Node, rate: float = 0.5) -> Node:
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean."""
    if not 0 <= rate <= 1:
        raise invalid(f"rate must be between 0 and 1, got {rate}")
    keep = compare("less_equal", float(rate), unit_interval(random_words(x.shape, seed)[0]))
    return _in_float(x, lambda x: where(keep, mul(x, 1 / (1 - rate) if rate < 1 else 0), 0))


def _mean_of_all(x: Node) -> Node:
    return reshape_to(average(x, tuple(range(x.rank))), ())


@op(example([1.0, 2.0], [0.0, 4.0]), module="NN")
def mse(prediction: Node, target: Node) -> Node:
    """The mean squared error. The shapes must be equal, unless `target` is a number."""
    if target.shape and target.shape != prediction.shape:
        raise mismatch(
            f"prediction {list(prediction.shape)} and target {list(target.shape)} differ in shape"
        )
    dtype = dtypes.floating(common_dtype(prediction, target))
    wide = dtypes.accumulator(dtype)
    error = sub(cast(prediction, wide), cast(target, wide))
    return cast(_mean_of_all(mul(error, error)), dtype)


@op(example([[2.0, 0.0], [0.0, 1.0]], [0, 0]), module="NN")
def cross_entropy(logits: Node, target: Node) -> Node:
    """The mean cross entropy, with classes on the last axis of `logits`.

    `target` holds integer labels, with one axis fewer, or probabilities, with the same shape.
    """
    last = axis_of(logits, -1)
    log_p = _log_softmax(widen(logits), last)
    if target.shape == logits.shape:
        weights = cast(target, log_p.dtype)
        # A class that is ruled out (-infinity) and has no weight adds 0, not NaN.
        ruled_out = where(compare("equal", weights, 0), compare("equal", log_p, -math.inf), 0)
        terms = mul(weights, where(ruled_out, 0, log_p))
    elif target.shape == logits.shape[:-1] and not target.dtype.is_float:
        classes = logits.shape[-1]
        labels = in_range("cross_entropy", target, classes, f"{classes} classes")
        chosen = compare(
            "equal", count_along(logits.shape, last), reshape_to(labels, (*target.shape, 1))
        )
        terms = where(chosen, log_p, 0)
    else:
        raise mismatch(
            f"logits {list(logits.shape)} need integer labels {list(logits.shape[:-1])}"
            f" or probabilities of their own shape, got {target.dtype}{list(target.shape)}"
        )
    loss = unary("negate", _mean_of_all(fold("sum", terms, (last,))))
    return cast(loss, dtypes.floating(logits.dtype))
