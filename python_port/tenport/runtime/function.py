"""A graph on a device. An eager op, a pipeline and a `jit` function are all one of these."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from tenport import autodiff
from tenport.backends.base import Backend, Executable
from tenport.compiler.constants import fold_constants
from tenport.compiler.patterns import overwrite_donated
from tenport.compiler.recognize import recognize
from tenport.compiler.simplify import simplify
from tenport.graph import Graph, call
from tenport.ops.primitives import can_fail
from tenport.runtime.values import Operand, Tensor, node_of, tensor_type


def _has_checks(graph: Graph) -> bool:
    if "checked" not in graph.memo:
        graph.memo["checked"] = any(
            can_fail(node) or (node.op == "call" and _has_checks(node.attrs["graph"]))
            for node in graph.nodes
        )
    return bool(graph.memo["checked"])


class Function:
    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        donated: frozenset[int] = frozenset(),
        reused: bool = False,
        expendable: bool = False,
    ) -> None:
        """`reused` asks for the passes that pay off only over many calls.

        `expendable` lets a call that fails its checks leave the donated inputs overwritten.
        """
        self.graph, self.backend, self.donated = graph, backend, donated
        self._reused, self._expendable = reused, expendable
        self.types = [tensor_type(node.shape, node.dtype, backend) for node in graph.outputs]
        self.described = [type_.on_wire() for type_ in self.types]
        # Whether some values of the operands, such as an index out of range, make a call fail.
        self.is_checked = _has_checks(graph)

    @functools.cached_property
    def executable(self) -> Executable:
        graph = simplify(self.graph)
        if self._reused:
            if (named := recognize(graph)) is not graph:
                graph = simplify(named)
            graph = fold_constants(graph, lambda g: self.backend.compile(g, frozenset()).run(()))
        if self.donated and (self._expendable or not self.is_checked):
            graph = overwrite_donated(graph, self.donated)
        return self.backend.compile(graph, self.donated)

    def apply(self, operands: Sequence[Operand], traced: bool = False) -> list[Tensor]:
        """Calls the function on tensors in any state."""
        if traced or any(x.data is None for x in operands if isinstance(x, Tensor)):
            nodes = call(self.graph, [node_of(x, traced=True) for x in operands])
            return [Tensor(type_, None, node) for type_, node in zip(self.types, nodes)]

        results = self.run(data_of(operands), keep=True)
        tracked = tuple(isinstance(x, Tensor) and x.node is not None for x in operands)
        if any(tracked) and any(flags := autodiff.influence(self.graph, tracked)):
            nodes = call(self.graph, [node_of(x) for x in operands])
            for result, node, is_tracked in zip(results, nodes, flags):
                result.node = node if is_tracked else None
        return results

    def run(self, arguments: list[Any], keep: bool = False) -> list[Tensor]:
        """Calls the function on data and numbers, with no history."""
        if self.backend.budget.limit is not None:
            reused = sum(self.graph.inputs[i].nbytes for i in self.donated)
            made = sum(type_.nbytes for type_ in self.types) - reused
            self.backend.budget.admit(made + self.executable.arena_bytes)
        if self.donated:
            self.make_exclusive(arguments, keep)
        return [*map(Tensor, self.types, self.executable.run(arguments))]

    def make_exclusive(self, found: list[Any], keep: bool) -> None:
        """Replaces each donated argument by a copy if `keep`, or if anything else can see it.

        Data is shared in many ways (views, buffers, history, plugins), and only its reference
        count knows of them all.
        """
        for i in self.donated:
            # One reference is the tensor's, one is this list's, and one is getrefcount's own.
            # A NumPy view has a `base`, whose memory it shares.
            if keep or sys.getrefcount(found[i]) > 3 or getattr(found[i], "base", None) is not None:
                found[i] = self.backend.copy(found[i], self.graph.inputs[i].nbytes)


def data_of(operands: Sequence[Operand]) -> list[Any]:
    return [x.data if isinstance(x, Tensor) else x for x in operands]
