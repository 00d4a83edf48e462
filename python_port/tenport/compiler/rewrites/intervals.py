"""Decides a comparison from the range of its operand, as that of a uniform sample with 1.

So dropout at a rate of zero draws no random bits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tenport.compiler.patterns import Match, Rewrite, any_node, node
from tenport.compiler.simplify import uniform_value
from tenport.dtypes import DType
from tenport.graph import Node
from tenport.ops.build import full
from tenport.ops.primitives import PRIMITIVES

_DEPTH = 24
# Given a number as their second operand, these never fall as their first rises.
_RISING: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "max": np.maximum,
    "min": np.minimum,
}


def _ends(x: Node, depth: int = _DEPTH) -> Any:
    """An array of the least and the greatest value. None for a float that may be anything."""
    found = _from_operand(x, depth - 1) if depth and x.inputs else None
    if found is None and not x.dtype.is_float:
        return np.array([x.dtype.lowest, x.dtype.highest], x.dtype.numpy)
    return found if found is not None and np.isfinite(found).all() else None


def _from_operand(y: Node, depth: int) -> Any:
    x, *others = y.inputs
    if y.op in ("add", "max", "min", "bitwise_and", "bitwise_or") and uniform_value(x) is not None:
        x, others = others[0], [x]
    if (ends := _ends(x, depth)) is None or PRIMITIVES[y.op].kind == "view":
        return ends
    if y.op == "relu":
        return np.maximum(ends, y.dtype.scalar(0))
    if y.op == "cast":
        return ends.astype(y.dtype.numpy) if y.dtype.is_float and x.dtype.is_float else None
    if y.op == "bitcast":
        # Between floats that are not negative, bits are in the same order as values.
        found = ends.view(y.dtype.numpy)
        return None if np.signbit(ends).any() or np.signbit(found).any() else found
    number = uniform_value(others[0]) if len(others) == 1 else None
    return None if number is None else _with_number(y.op, ends, number, y.dtype)


def _with_number(op: str, ends: Any, number: float, dtype: DType) -> Any:
    if dtype.is_float:
        return _RISING[op](ends, dtype.scalar(number)) if op in _RISING else None
    if dtype.is_signed:
        return None
    (low, high), n = map(int, ends), int(number)
    if op == "right_shift":
        return np.array([low >> n, high >> n], dtype.numpy)
    if op == "bitwise_or":
        return np.array([max(low, n), n | (1 << high.bit_length()) - 1], dtype.numpy)
    return np.array([0, min(high, n)], dtype.numpy) if op == "bitwise_and" else None


_x = any_node(lambda x: x.dtype.is_float)
_bound = any_node(lambda x: uniform_value(x) is not None)


def _decided(match: Match) -> Node | None:
    with np.errstate(all="ignore"):
        ends = _ends(match[_x])
    if ends is None:
        return None
    least, greatest = ends < match[_x].dtype.scalar(uniform_value(match[_bound]) or 0)
    return full(match.root.shape, int(least), match.root.dtype) if least == greatest else None


TABLE = [Rewrite(node("less", _x, _bound), _decided)]
