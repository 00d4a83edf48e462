"""A graph on a device. An eager op, a pipeline and a `jit` function are all one of these."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

from tenport import autodiff, background
from tenport.backends.base import Backend, Completion, Data, Executable
from tenport.background import Lane
from tenport.compiler.constants import fold_constants
from tenport.compiler.float8 import as_bytes
from tenport.compiler.rewrites import optimize
from tenport.compiler.simplify import simplify
from tenport.graph import Graph, Node, call
from tenport.ops.custom import PythonFunction
from tenport.ops.primitives import has_checks
from tenport.ops.starts import bounds_of, check_bounds
from tenport.regions import all_nodes, regions_of
from tenport.runtime.folded import Folded
from tenport.runtime.ownership import has_one_owner
from tenport.runtime.values import Operand, Tensor, node_of, tensor_type

# A graph of up to this many nodes does not queue behind larger ones to be compiled.
_SMALL_NODES = 200


class Function:
    # These are known once it is built.
    calls_plugin = has_open_loop = False
    build_seconds = 0.0

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        donated: frozenset[int] = frozenset(),
        reused: bool = False,
    ) -> None:
        """`reused` asks for the passes that pay off only over many calls."""
        self.graph, self.backend, self.donated = graph, backend, donated
        self._folded = Folded(backend, functools.partial(_evaluate, backend)) if reused else None
        self.types = [tensor_type(node.shape, node.dtype, backend) for node in graph.outputs]
        self.scalars = [i for i, type_ in enumerate(self.types) if not type_.shape]
        self.described = [type_.on_wire() for type_ in self.types]
        # Whether some values of the operands, such as an index out of range, make a call fail.
        self.is_checked = has_checks(graph)
        self.bounds = bounds_of(graph)
        # For the client: true, false, or the ranges of numbers for which a call cannot fail.
        self.checked = self.is_checked or [(i, span.ranges) for i, span in self.bounds] or False

    @functools.cached_property
    def executable(self) -> Executable:
        is_large = any(itertools.islice(_inlined(self.graph), _SMALL_NODES, None))
        return background.result(self._build, self, Lane.LARGE if is_large else Lane.SMALL)

    def _build(self) -> Executable:
        start = time.perf_counter()
        graph = simplify(self.graph)
        if (in_bytes := as_bytes(graph)) is not graph:
            graph = simplify(in_bytes)
        if self._folded:
            graph = self.backend.pack_weights(optimize(graph))
            graph = fold_constants(graph, self._folded.evaluate)
        nodes = list(all_nodes(graph))
        self.has_open_loop = any(not node.attrs.get("ends", True) for node in nodes)
        self.calls_plugin = any(
            node.op == "custom" and isinstance(node.attrs["custom"].body, PythonFunction)
            for node in nodes
        )
        executable = self.backend.compile(graph, self.donated)
        self.build_seconds = time.perf_counter() - start
        # It is kept even if the request that asked for it has been dropped.
        self.executable = executable
        return executable

    def apply(self, operands: Sequence[Operand], traced: bool = False) -> list[Tensor]:
        """Calls the function on tensors in any state."""
        if traced or any(x.data is None for x in operands if isinstance(x, Tensor)):
            check_bounds(self.bounds, operands)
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
        """Calls the function on data and numbers, with no history.

        If it raises anything but `Spoiled`, the donated arguments are as they were.
        """
        return [*map(Tensor, self.types, self._admit(arguments, keep).run(arguments))]

    def start(self, arguments: list[Any]) -> tuple[list[Tensor], Completion | None]:
        """As `run`, but the results count only once the completion, if any, has been verified."""
        found, completion = self._admit(arguments, False).start(arguments)
        return [*map(Tensor, self.types, found)], completion

    def _admit(self, arguments: list[Any], keep: bool) -> Executable:
        if self.bounds:
            check_bounds(self.bounds, arguments)
        executable = self.executable
        if self.calls_plugin:
            background.wait_for_plugins()
        if self.donated:
            self.make_exclusive(arguments, keep)
        self.backend.budget.admit(executable.result_bytes, executable.working_bytes)
        return executable

    def make_exclusive(self, found: list[Any], keep: bool) -> None:
        """Replaces each donated argument by a copy if `keep`, or if anything else may read it."""
        repeated: Container[int] = ()
        if len({*map(id, found)}) < len(found):
            repeated = {x for x, n in Counter(map(id, found)).items() if n > 1}
        for i in self.donated:
            if keep or id(found[i]) in repeated or not has_one_owner(found[i]):
                found[i] = self.backend.copy(found[i], self.graph.inputs[i].nbytes)


def _evaluate(backend: Backend, graph: Graph) -> list[Data]:
    function = Function(graph, backend)
    # Not through the property, which in Python 3.11 would hold a lock that all functions share.
    function._build()
    return background.on_request_thread(lambda: [x.data for x in function.run([])])


def _inlined(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in (node.attrs["graph"],) if node.op == "call" else regions_of(node):
            yield from _inlined(inner)


def data_of(operands: Sequence[Operand]) -> list[Any]:
    return [x.data if isinstance(x, Tensor) else x for x in operands]
