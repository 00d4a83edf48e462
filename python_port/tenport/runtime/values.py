"""Tensors, as the server holds them."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tenport import limits
from tenport.backends.base import Backend, Data
from tenport.dtypes import DType, Number
from tenport.graph import Node, Shape, describe, weak_literal
from tenport.runtime import ownership


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType
    backend: Backend
    nbytes: int

    def on_wire(self) -> list[Any]:
        return [self.shape, self.dtype.name, self.backend.name]

    def __str__(self) -> str:
        return f"{describe(self.shape, self.dtype)} on {self.backend.name}"


# Equal types are mostly one object, which a call with many operands compares sooner.
@functools.lru_cache(maxsize=4096)
def tensor_type(shape: Shape, dtype: DType, backend: Backend) -> TensorType:
    return TensorType(shape, dtype, backend, math.prod(shape) * dtype.size)


class Tensor:
    """An immutable value, in one of three states.

    Plain: it has data. Tracked: it also has a node, which says how it came from a parameter or a
    watched tensor. Traced: it has only a node, and stands for a value inside a function.
    """

    __slots__ = ("__weakref__", "_share", "data", "node", "type")

    def __init__(self, type_: TensorType, data: Data | None, node: Node | None = None) -> None:
        self.type = type_
        self.data = data
        self.node = node
        self._share = ownership.share(data)

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    def read(self, size: int | None = None) -> Iterator[memoryview]:
        """Its bytes, or the first `size`, in pieces. No call overwrites them in the meantime."""
        size = self.nbytes if size is None else size
        pieces = self.type.backend.read(self.data, size, limits.CHUNK_BYTES)
        return ownership.while_shared(ownership.share(self.data), pieces)


Operand = Tensor | Number


def filled(
    shape: Shape, dtype: DType, backend: Backend, pieces: Iterable[bytes | memoryview]
) -> Tensor:
    """A new tensor, from its bytes in order."""
    data, at = backend.allocate(shape, dtype), 0
    for piece in pieces:
        backend.write(data, at, memoryview(piece))
        at += len(piece)
    return Tensor(tensor_type(shape, dtype, backend), data)


class _Captured(dict[str, Any]):
    """A constant's attributes, which all copies of the node have in common."""

    __slots__ = ("share",)
    share: ownership.Share | None


def constant(tensor: Tensor, **marks: object) -> Node:
    attrs = _Captured(data=tensor.data, **marks)
    attrs.share = ownership.share(tensor.data)
    return Node("constant", (), tensor.type.shape, tensor.type.dtype, attrs)


def node_of(operand: Operand, traced: bool = False) -> Node:
    if not isinstance(operand, Tensor):
        return weak_literal(operand)
    if operand.node is None:
        return constant(operand)
    if traced and operand.data is not None:
        # A function that captures a tracked tensor takes it as a hidden argument.
        node = operand.node
        return Node("watch", (node,), node.shape, node.dtype, {"captured": operand})
    return operand.node
