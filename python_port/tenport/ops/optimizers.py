"""One optimizer step for one tensor. No gradient flows through a step."""

from __future__ import annotations

import math

from tenport.errors import invalid, mismatch
from tenport.graph import Node, describe
from tenport.ops.build import add, cast, detached, div, mul, need_scalar, sub, unary, widen
from tenport.ops.table import example, op


def _operands(weight: Node, rate: Node, *others: Node) -> list[Node]:
    if not weight.dtype.is_float:
        raise invalid(f"the weight must be floats, got {describe(weight.shape, weight.dtype)}")
    for other in others:
        if other.shape != weight.shape:
            raise mismatch(
                f"weight {list(weight.shape)} has a gradient or state of shape {list(other.shape)}"
            )
    wide = widen(weight)
    return [wide, *(cast(x, wide.dtype) for x in (need_scalar("the rate", rate), *others))]


def _like(new: Node, old: Node) -> Node:
    return detached(cast(new, old.dtype))


def _fraction(name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise invalid(f"{name} must be at least 0 and below 1, got {value}")
    return float(value)


@op(example([1.0, 2.0], [0.5, -1.0], rate=0.1), module="Optim")
def sgd_step(weight: Node, gradient: Node, *, rate: Node, weight_decay: float = 0.0) -> Node:
    """`weight - rate * (gradient + weight_decay * weight)`."""
    w, rate, g = _operands(weight, rate, gradient)
    g = add(g, mul(w, weight_decay)) if weight_decay else g
    return _like(sub(w, mul(rate, g)), weight)


@op(example([1.0], [0.5], [1.0], rate=0.1), module="Optim")
def momentum_step(
    weight: Node,
    gradient: Node,
    velocity: Node,
    *,
    rate: Node,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
) -> tuple[Node, Node]:
    """SGD with momentum. Gives the new weight and velocity."""
    w, rate, g, v = _operands(weight, rate, gradient, velocity)
    g = add(g, mul(w, weight_decay)) if weight_decay else g
    v = add(mul(v, _fraction("momentum", momentum)), g)
    return _like(sub(w, mul(rate, v)), weight), _like(v, velocity)


@op(example([1.0], [0.5], [0.0], [0.0], step=1, rate=0.1), module="Optim")
def adamw_step(
    weight: Node,
    gradient: Node,
    mean: Node,
    square: Node,
    *,
    step: Node,
    rate: Node,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> tuple[Node, Node, Node]:
    """AdamW. `step` counts from 1. Gives the new weight, mean and mean square."""
    w, rate, g, m, v = _operands(weight, rate, gradient, mean, square)
    count = cast(need_scalar("the step", step), w.dtype)

    def warmed(beta: float) -> Node:
        """`1 - beta ** step`, which a plain power would lose to rounding near 1."""
        return unary("negate", unary("expm1", mul(count, math.log(beta) if beta else -math.inf)))

    m = add(mul(m, _fraction("beta1", beta1)), mul(g, 1 - beta1))
    v = add(mul(v, _fraction("beta2", beta2)), mul(mul(g, g), 1 - beta2))
    spread = add(mul(unary("sqrt", v), unary("rsqrt", warmed(beta2))), eps)
    change = mul(div(rate, warmed(beta1)), div(m, spread))
    w = sub(mul(w, sub(1, mul(rate, weight_decay))), change)
    return _like(w, weight), _like(m, mean), _like(v, square)
