"""Turns 8-bit floats into bytes, and arithmetic on them into f32's. So no device need know them.

What only moves elements moves the bytes. Any other node reads its operands as f32, and its result
is rounded once, to the nearest value.
"""

import ml_dtypes
import numpy as np

from tenport.dtypes import DType, f32, u8, u32
from tenport.errors import unsupported
from tenport.graph import Graph, Node, Renamed, placeholder, rewrite
from tenport.ops.build import add, binary, cast, compare, literal, sub, unary, where
from tenport.ops.elementwise import bitcast
from tenport.ops.float8 import decoded
from tenport.ops.primitives import PRIMITIVES
from tenport.regions import Regions, all_nodes, regions_of

_MOVES = frozenset({"constant", "select", "bitcast", "loop", "cond", "scaled_matmul"})


def as_bytes(graph: Graph) -> Graph:
    """Takes a graph that has been simplified. Gives the same one if it has no 8-bit floats."""
    if not any(x.dtype.is_float8 for x in (*graph.inputs, *all_nodes(graph))):
        return graph
    return _converted([graph])[0]


def _converted(graphs: list[Graph]) -> list[Graph]:
    """The graphs have their inputs in common."""
    given = graphs[0].inputs
    inputs = {x: placeholder(x.shape, u8) for x in given if x.dtype.is_float8}

    def rule(x: Node, new: Renamed) -> Node | None:
        return inputs.get(x) or _rule(x, [new[i] for i in x.inputs])

    retyped = [inputs.get(x, x) for x in given]
    return [Graph(retyped, rewrite(graph.nodes, graph.outputs, rule)) for graph in graphs]


def _rule(x: Node, inputs: list[Node]) -> Node | None:
    types = [x.dtype, *(i.dtype for i in x.inputs), *(dtype for _, dtype in x.parts)]
    small = next((dtype for dtype in types if dtype.is_float8), None)
    if small is None and not regions_of(x):
        return None
    if x.op == "custom":
        raise unsupported(f"the custom op {x.attrs['name']} cannot take {small}; bitcast it to u8")
    if x.op == "literal":
        return literal(int(x.dtype.scalar(x.attrs["value"]).view(np.uint8)), u8)
    if x.op == "bitcast":
        return bitcast(inputs[0], x.dtype.storage)

    source = x.inputs[0] if x.op == "part" else x
    moves = source.op in _MOVES or PRIMITIVES[source.op].kind in ("view", "mix")
    attrs, stand_in = x.attrs, u8 if moves else f32
    if regions_of(x):
        attrs = {**attrs, "regions": Regions(_converted(list(regions_of(x))))}
    elif not moves:
        inputs = [
            decoded(new, old.dtype) if old.dtype.is_float8 else new
            for new, old in zip(inputs, x.inputs)
        ]
    if x.op == "matmul":
        # TF32 holds the operands exactly.
        attrs = {**attrs, "tf32": True}
    dtype = stand_in if x.dtype.is_float8 else x.dtype
    parts = tuple((shape, stand_in if t.is_float8 else t) for shape, t in x.parts)
    y = Node(x.op, inputs, x.shape, dtype, attrs, parts, x.flag)
    y = cast(inputs[0], dtype) if x.op == "cast" else y
    return _encoded(y, x.dtype) if x.dtype.is_float8 and not moves else y


def _encoded(x: Node, dtype: DType) -> Node:
    """Past its range, e5m2 is infinite. e4m3 has no infinity, and gives its largest value."""
    info = ml_dtypes.finfo(dtype.numpy)
    dropped, size = 23 - info.nmant, unary("abs", x)
    bits = bitcast(size, u32)
    # Ties go to even, and a carry goes on into the exponent.
    is_odd = binary("bitwise_and", binary("right_shift", bits, dropped), 1)
    rounded = binary("right_shift", add(add(bits, is_odd), (1 << dropped - 1) - 1), dropped)
    normal = sub(rounded, (126 + info.minexp) << info.nmant)
    # Beside this power of two, f32 has the spacing of the subnormals.
    power = np.float32(2.0 ** (info.minexp + dropped))
    subnormal = sub(bitcast(add(size, float(power)), u32), int(power.view(np.uint32)))
    code = where(compare("less", size, float(info.smallest_normal)), subnormal, normal)
    code = binary("min", code, int(dtype.scalar(np.inf).view(np.uint8)))
    code = where(compare("not_equal", x, x), 0x7F, code)
    sign = binary("bitwise_and", binary("right_shift", bitcast(x, u32), 24), 0x80)
    return cast(binary("bitwise_or", code, sign), u8)
