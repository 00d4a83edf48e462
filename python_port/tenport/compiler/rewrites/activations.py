"""Activations as libraries write them out. Tenport's own GELU works in f32, and rounds once.

Softmax and the norms need no pattern: the fuser makes one kernel of any computation along rows.
"""

import math

from tenport import autodiff
from tenport.compiler.patterns import Match, Rewrite, any_node, is_float_cast, node, one_of
from tenport.compiler.rewrites.numbers import Scaled, exactly
from tenport.compiler.simplify import uniform_value
from tenport.graph import Node
from tenport.ops.build import cast, mul, unary
from tenport.ops.neural import gelu

_x = any_node(lambda x: x.dtype.is_float)

_root_half = Scaled(_x)
_erf = node("erf", _root_half.pattern)

_cube = one_of(node("pow", _x, exactly(3)), node("multiply", _x, node("multiply", _x, _x)))
_cubic = Scaled(_cube)
_slope = Scaled(node("add", _x, _cubic.pattern))

_twice_cdf = node("add", one_of(_erf, node("tanh", _slope.pattern)), exactly(1))
_half_of_all = Scaled(node("multiply", _x, _twice_cdf))
_half_of_x, _cdf = Scaled(_x), Scaled(_twice_cdf)
_halved_first = node("multiply", _half_of_x.pattern, _twice_cdf)


def _gelu(match: Match) -> Node | None:
    x, dtype = match[_x], match.root.dtype
    if math.prod(half.factor(match) for half in (_half_of_all, _half_of_x, _cdf)) != 0.5:
        return None
    is_own = _halved_first in match and not dtype.is_half
    if _erf in match:
        fits = _root_half.is_by(match, 0.5**0.5, x)
    else:
        fits = _cubic.is_by(match, 0.044715, x) and _slope.is_by(match, (2 / math.pi) ** 0.5, x)
        is_own = is_own and match[_cube].op != "pow"
    if is_own or not fits:
        return None
    return gelu(cast(x, dtype), approximate="none" if _erf in match else "tanh")


GELU = [
    Rewrite(
        one_of(_half_of_all.pattern, _halved_first, node("multiply", _x, _cdf.pattern)),
        _gelu,
        through=is_float_cast,
    )
]

# As Nx derives it from Axon's GELU, with an erf and three divisions for each element.
_g, _u = any_node(), Scaled(_x)
_half_g = Scaled(_g)
_bell = node("exp", node("negate", node("multiply", _u.pattern, _u.pattern)))
_of_u = Scaled(node("multiply", node("multiply", _half_g.pattern, _x), _bell))
_through_erf = Scaled(_of_u.pattern)
_direct = node("multiply", _half_g.pattern, node("add", node("erf", _u.pattern), exactly(1)))


def _gelu_gradient(match: Match) -> Node | None:
    x, dtype = match[_x], match.root.dtype
    factors = {_u: 0.5**0.5, _through_erf: 0.5**0.5, _of_u: 2 / math.pi**0.5}
    if _half_g.factor(match) != 0.5 or not all(k.is_by(match, v, x) for k, v in factors.items()):
        return None
    wide = unary("watch", cast(x, dtype))
    return autodiff.pull_back([gelu(wide)], [cast(match[_g], dtype)], [wide])[0]


GELU_GRADIENT = [Rewrite(node("add", _direct, _through_erf.pattern), _gelu_gradient, is_float_cast)]
_square = any_node(lambda x: not x.dtype.is_half)
# A norm that divides by its root would divide once for each element.
NORMS = [
    Rewrite(
        node("divide", _x, node("broadcast", node("sqrt", _square))),
        lambda match: mul(match[_x], unary("rsqrt", match[_square])),
    )
]
RELU = [
    Rewrite(
        node("max", _x, any_node(lambda zero: uniform_value(zero) == 0)),
        lambda match: unary("relu", match[_x]),
    )
]
