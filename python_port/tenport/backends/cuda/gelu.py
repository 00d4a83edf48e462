"""Finds GELU and its gradient, as the op spells them, so that shorter code can take their place."""

import math

from tenport.compiler import expr as E
from tenport.compiler.expr import Expr
from tenport.dtypes import f32

_ROOT_HALF = 0.5**0.5


def _of(op: str, *args: Expr | float) -> Expr:
    parts = [x if isinstance(x, Expr) else E.constant(f32.scalar(x).item(), f32) for x in args]
    return E.make(op, parts, f32)


def _twice_cdf(x: Expr) -> Expr:
    return _of("add", _of("erf", _of("multiply", x, _ROOT_HALF)), 1)


def _past_products(y: Expr, *positions: int) -> Expr | None:
    for position in positions:
        if y.op != "multiply" or y.dtype is not f32:
            return None
        y = y.args[position]
    return y


def argument(y: Expr) -> Expr | None:
    x = _past_products(y, 0, 0)
    return x if x and y is _of("multiply", _of("multiply", x, 0.5), _twice_cdf(x)) else None


def gradient_arguments(y: Expr) -> tuple[Expr, Expr] | None:
    """The cotangent, and GELU's argument."""
    paths = (0, 0, 0), (0, 0, 1, 0)
    g, x = (_past_products(y.args[0], *path) if y.op == "add" else None for path in paths)
    if g is None or x is None:
        return None
    u, halved = _of("multiply", x, _ROOT_HALF), _of("multiply", g, _of("multiply", x, 0.5))
    bell = _of("multiply", _of("exp", _of("negate", _of("multiply", u, u))), 2 / math.pi**0.5)
    through_erf = _of("multiply", _of("multiply", halved, bell), _ROOT_HALF)
    direct = _of("multiply", _of("multiply", g, _twice_cdf(x)), 0.5)
    return (g, x) if y.args == (through_erf, direct) else None
