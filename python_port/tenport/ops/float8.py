"""8-bit floats as the bytes that devices hold, and their scaled product.

The `scaled_matmul` node takes `[rows, inner]`, `[columns, inner]` and an f32 factor. Its operands
are of its `formats`, or are the bytes of those.
"""

from __future__ import annotations

import math

from tenport import dtypes
from tenport.dtypes import DType, bf16, f8_e5m2, f16, f32, u8, u16
from tenport.errors import invalid, mismatch
from tenport.graph import Flag, Node
from tenport.ops.build import (
    add,
    binary,
    cast,
    common_dtype,
    compare,
    expand,
    full,
    mul,
    reshape_to,
    sub,
    where,
)
from tenport.ops.elementwise import bitcast
from tenport.ops.primitives import PRIMITIVES, Primitive
from tenport.ops.products import flip, product
from tenport.ops.table import example, op


def decoded(x: Node, dtype: DType) -> Node:
    """Bytes as f32, by way of f16, which e5m2 is the top half of.

    Captured weights are not kept in that form.
    """
    top = binary("left_shift", cast(x, u16).flagged(Flag.TRANSIENT), 8)
    if dtype is f8_e5m2:
        return cast(bitcast(top, f16), f32)
    size = binary("bitwise_and", top, 0x7F00)
    bits = add(sub(top, size), binary("right_shift", size, 1))
    value = mul(cast(bitcast(bits, f16), f32), 256)
    return where(compare("equal", size, 0x7F00), math.nan, value)


@op(example([[1.0, 2.0]], [[3.0], [4.0]], 0.5, 0.25))
def scaled_matmul(
    a: Node, b: Node, a_scale: Node, b_scale: Node, *, dtype: str | None = None
) -> Node:
    """`[..., in]` by `[in, out]` in 8-bit floats, times two scales that broadcast to the result.

    Wider operands are first rounded to `:f8_e4m3`. The result has `dtype`, or else the scales'.

    From Ada on, CUDA has tensor cores for this, if `in` and `out` are multiples of 16 and the
    operands are not both `:f8_e5m2`. Their sums are good to about 1 part in 2,000. They read `b`
    in place if it is the transpose of an `[out, in]` tensor.
    """
    result = dtypes.named(dtype) if dtype else dtypes.floating(common_dtype(a_scale, b_scale))
    if not a.rank or b.rank != 2 or a.shape[-1] != b.shape[0]:
        raise mismatch(
            f"cannot multiply {list(a.shape)} by {list(b.shape)} as [..., in] by [in, out]"
        )
    if not (a.dtype.is_float and b.dtype.is_float and result.is_float):
        raise invalid(f"needs floats, got {a.dtype} and {b.dtype} for a result of {result}")
    a, b = (x if x.dtype.is_float8 else cast(x, dtypes.f8_e4m3) for x in (a, b))
    shape, rows = (*a.shape[:-1], b.shape[1]), math.prod(a.shape[:-1])
    factor = mul(*(cast(x, dtypes.accumulator(result)) for x in (a_scale, b_scale)))
    spread, is_one = expand(factor, shape), factor.size == 1 and result in (f32, bf16, f16)
    if not (a.size and b.size):
        return full(shape, 0, result)
    factor = reshape_to(factor, ()) if is_one else full((), 1, f32)
    inputs = reshape_to(a, (rows, b.shape[0])), flip(b), factor
    attrs = {"formats": (a.dtype, b.dtype)}
    y = Node("scaled_matmul", inputs, (rows, b.shape[1]), result if is_one else f32, attrs)
    return reshape_to(y, shape) if is_one else cast(mul(reshape_to(y, shape), spread), result)


def _definition(y: Node) -> list[Node]:
    a, b = (
        decoded(x, dtype) if x.dtype is u8 else cast(x, f32)
        for x, dtype in zip(y.inputs, y.attrs["formats"])
    )
    # TF32 holds the operands exactly.
    return [cast(mul(product(a, flip(b), tf32=True), y.inputs[2]), y.dtype)]


PRIMITIVES["scaled_matmul"] = Primitive("library", lambda *_: None, _definition)
