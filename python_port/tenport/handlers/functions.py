"""Compiled functions: traced from ordinary ops on placeholders, and inspected."""

import statistics
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenport import background
from tenport.backends.base import Backend, Timed
from tenport.errors import TenportError, invalid, mismatch, show
from tenport.graph import Graph, Node, Renamed, number, placeholder_for, reachable, rewrite
from tenport.handlers.registry import Items, request
from tenport.handlers.session import Buffer, Session, one_device
from tenport.handlers.tensor import Kind, kind_of, placeholder_of, scan
from tenport.handlers.transfer import parse_type
from tenport.runtime import variants
from tenport.runtime.function import Function, data_of
from tenport.runtime.values import Operand, Tensor, TensorType, constant, node_of, tensor_type

# What a function passes to itself after the caller's operands.
Hidden = Operand | Buffer

# Several traces may share a function, and only the first to run reports its build.
_built: weakref.WeakSet[Function] = weakref.WeakSet()


class Compiled:
    is_built = False
    # Held so that later traces can find it.
    shared: variants.Shared | None = None

    def __init__(
        self, function: Function, kinds: list[Kind], captured: list[Hidden], name: str = "function"
    ) -> None:
        self.function, self.kinds, self.captured, self.name = function, kinds, captured, name
        self.is_plain = not any(isinstance(x, Tensor) and x.node is not None for x in captured)

    def build(self, session: Session) -> None:
        if self.function not in _built:
            steps, seconds = len(self.function.executable.steps()), self.function.build_seconds
            _built.add(self.function)
            session.notify("compiled", self.function.backend.name, steps, seconds)
        self.is_built = True

    def check(self, kinds: list[Kind]) -> None:
        if kinds == self.kinds:
            return
        if len(kinds) != len(self.kinds):
            raise invalid(f"the function takes {len(self.kinds)} operands, got {len(kinds)}")
        i = next(i for i, pair in enumerate(zip(kinds, self.kinds)) if pair[0] != pair[1])
        want, got = (k.__name__ if isinstance(k, type) else k for k in (self.kinds[i], kinds[i]))
        raise mismatch(f"operand {i} was traced as {want}, got {got}")

    def hidden(self) -> list[Operand]:
        return [_contents(x) if isinstance(x, Buffer) else x for x in self.captured]

    def operands(self, session: Session, items: Items) -> list[Operand]:
        return [*map(session.operand, items), *self.hidden()]

    def describe(self) -> Any:
        """The reply to `compile`. A hidden number never changes, so its bounds are left out."""
        bounds = [(i, span.ranges) for i, span in self.function.bounds if i < len(self.kinds)]
        return self.function.described, self.function.is_checked or bounds or False


def _contents(buffer: Buffer) -> Tensor:
    if buffer.data is None:
        raise TenportError("freed", f"a buffer that the function reads, {buffer.type}, was freed")
    return Tensor(buffer.type, buffer.data)


@request
def placeholders(session: Session, first: int, kinds: Items, device: str) -> Any:
    backend, tensors = session.devices.get(device), []
    for kind in kinds:
        if kind in ("int", "float"):
            node: Node | None = number(kind == "float")
        elif type(kind) is tuple and len(kind) == 2:
            node = placeholder_of(parse_type(session, kind[0], kind[1], device))
        else:
            raise invalid(f'a placeholder is "int", "float" or [shape, dtype], got {show(kind)}')
        assert node is not None
        tensors.append(Tensor(tensor_type(node.shape, node.dtype, backend), None, node))
    return session.give(first, tensors)


@request
def follow(session: Session, first: int, buffer: int) -> Any:
    """A traced tensor that stands for what the buffer holds when the function is called."""
    source = session.get(buffer, Buffer)
    node = constant(_contents(source), buffer=source)
    return session.give(first, [Tensor(source.type, None, node)])


@request
def is_traced(session: Session, handles: Items) -> Any:
    return any(session.get(handle, Tensor).data is None for handle in handles)


class _Trace(NamedTuple):
    graph: Graph
    backend: Backend
    donated: frozenset[int]
    kinds: list[Kind]
    captured: list[Hidden]


def _trace(
    session: Session, inputs: Items, outputs: Items, donated: Items, follows: bool = True
) -> _Trace:
    arguments = [session.get(handle, Tensor) for handle in inputs]
    results = [session.get(handle, Tensor) for handle in outputs]
    # A plain number is on no device.
    placed = [x for x in (*arguments, *results) if isinstance(kind_of(x), TensorType)]
    backend = one_device(x.type for x in placed or arguments) or session.devices.get("cpu")
    holders = [node_of(x) for x in arguments]
    if any(x.op not in ("input", "number") for x in holders) or len(set(holders)) != len(holders):
        raise invalid("the inputs must be distinct placeholders")
    if not all(type(i) is int and 0 <= i < len(holders) for i in donated):
        raise invalid(f"donated must number some of the {len(holders)} inputs, got {show(donated)}")

    hidden: dict[Hidden, Node] = {}

    def lift(node: Node, _: Renamed) -> Node | None:
        if (source := node.attrs.get("buffer")) is not None and not follows:
            return constant(Tensor(source.type, node.attrs["data"]))
        source = source or node.attrs.get("captured")
        return None if source is None else hidden.setdefault(source, placeholder_for(node))

    ends = [node_of(x, traced=True) for x in results]
    ends = rewrite(reachable(ends), ends, lift)
    graph = Graph([*holders, *hidden.values()], ends)
    if any(n.op in ("input", "number") for n in set(graph.nodes).difference(graph.inputs)):
        raise invalid("a result depends on a tensor from another function's trace")
    given = frozenset(i for i in donated if holders[i].op == "input")
    return _Trace(graph, backend, given, list(map(kind_of, arguments)), list(hidden))


@request
def compile_(
    session: Session, first: int, inputs: Items, outputs: Items, donated: Items, expendable: bool
) -> Any:
    """`expendable` has no effect, since no failed run overwrites its operands."""

    def make() -> Compiled:
        graph, backend, given, kinds, captured = _trace(session, inputs, outputs, donated)
        return Compiled(Function(graph, backend, given, reused=True), kinds, captured)

    compiled = background.result(make)
    session.put(first, [compiled])
    return compiled.describe()


@request
def compile_variant(
    session: Session,
    first: int,
    inputs: Items,
    outputs: Items,
    donated: Items,
    family: int,
    numbers: Items,
    follows: bool,
) -> Any:
    if not all(type(n) in (int, float) for n in numbers):
        raise invalid(f"numbers must be an array of numbers, got {show(numbers)}")
    compiled = background.result(
        lambda: _variant(_trace(session, inputs, outputs, donated, follows), family, numbers)
    )
    session.put(first, [compiled])
    return compiled.describe()


def _variant(trace: _Trace, family: int, numbers: Items) -> Compiled:
    graph, backend, given, kinds, captured = trace

    def make(generic: Graph) -> Function:
        return Function(generic, backend, given, reused=True)

    shared, values = variants.share(graph, backend, (family, given), numbers, make)
    captured += [
        value if node.weak else Tensor(tensor_type(node.shape, node.dtype, backend), value)
        for node, value in zip(shared.function.graph.inputs[len(graph.inputs) :], values)
    ]
    compiled = Compiled(shared.function, kinds, captured)
    compiled.shared = shared
    return compiled


@request
def precompile(session: Session, function: int) -> None:
    session.get(function, Compiled).build(session)


@request
def explain(session: Session, function: int) -> Any:
    target = session.get(function, Compiled).function
    inputs = [x for x in target.graph.inputs if x.op == "input"]
    return {
        "device": target.backend.name,
        "steps": [step._asdict() for step in target.executable.steps()],
        "input_bytes": sum(x.nbytes for x in inputs),
        "result_bytes": sum(type_.nbytes for type_ in target.types),
        "arena_bytes": target.executable.arena_bytes,
    }


@request
def profile(session: Session, function: int, operands: Items, runs: int) -> Any:
    compiled = session.get(function, Compiled)
    target = compiled.function
    compiled.check(scan(session, operands)[0])
    if not 1 <= runs <= 1000:
        raise invalid(f"runs must be from 1 to 1000, got {runs}")

    def timed() -> Sequence[Timed]:
        given = compiled.operands(session, operands)
        if any(isinstance(x, Tensor) and x.data is None for x in given):
            raise invalid("a tensor inside jit has no value to run on")
        executable, arguments = target.executable, data_of(given)
        if target.calls_plugin:
            background.wait_for_plugins()
        target.make_exclusive(arguments, keep=True)
        return executable.time_steps(arguments)

    # The first run tunes and loads, so it does not count.
    _, *rounds = (timed() for _ in range(runs + 1))
    return [
        same[0][0]._asdict() | {"seconds": statistics.median(seconds for _, seconds in same)}
        for same in zip(*rounds)
    ]
