"""Eager ops, and the ends of handles' lives."""

from collections.abc import Sequence
from typing import Any

from tenport import background
from tenport.backends.base import Backend
from tenport.errors import invalid, show
from tenport.graph import Graph, Node, exact, number, placeholder
from tenport.handlers.registry import Items, Map, request
from tenport.handlers.session import Buffer, Session, Unchecked, one_device
from tenport.ops.table import lookup
from tenport.runtime import history
from tenport.runtime.function import Function
from tenport.runtime.values import Operand, Tensor, TensorType, filled

# An operand's part in a signature: a tensor's type, `int`, `float`, or None for one left out.
Kind = TensorType | type | None


def placeholder_of(kind: Kind) -> Node | None:
    if isinstance(kind, TensorType):
        return placeholder(kind.shape, kind.dtype)
    return None if kind is None else number(kind is float)


def kind_of(operand: Operand) -> Kind:
    if not isinstance(operand, Tensor):
        return type(operand)
    if operand.node is not None and operand.node.weak:
        return float if operand.type.dtype.is_float else int
    return operand.type


def scan(session: Session, operands: Items) -> tuple[list[Kind], list[Any], bool]:
    """The operands' kinds, their data, and whether all are plain. This is the hottest path."""
    handles, plain = session.handles, True
    kinds: list[Kind] = []
    arguments = []
    for item in operands:
        x = handles.get(item) if type(item) is int else None
        if type(x) is Tensor and x.node is None:
            kinds.append(x.type)
            arguments.append(x.data)
        elif item is None:
            kinds.append(None)
        elif type(x) is Unchecked:
            session.settle()
            return scan(session, operands)
        else:
            x = session.operand(item)
            plain = plain and type(x) is not Tensor
            kinds.append(kind_of(x))
            arguments.append(x)
    return kinds, arguments, plain


@request
def op(
    session: Session,
    first: int,
    count: int,
    name: str,
    params: Map,
    operands: Items,
    device: str | None,
    traced: bool,
) -> Any:
    kinds, arguments, plain = scan(session, operands)
    key = (name, device, count, exact(params) if params else (), *kinds)
    try:
        function = session.functions.recent.get(key) or session.functions.get(key)
    except TypeError:
        raise invalid(f"options hold numbers, strings and arrays, got {show(params)}") from None
    if function is None:
        function = _build(session, name, params, kinds, device, count)
        session.functions.put(key, function)

    if plain and not traced:
        if function.is_checked:
            return _checked_op(session, first, function, arguments)
        results = function.run(arguments)
    else:
        given = [session.operand(item) for item in operands if item is not None]
        results = function.apply(given, traced)
    session.put(first, results)
    return function.described, function.checked


def _checked_op(session: Session, first: int, function: Function, arguments: list[Any]) -> Any:
    """The results get their handles, and the reply leaves, once the checks have passed."""
    results, completion = function.start(arguments)

    def finish() -> Any:
        if completion:
            completion.verify()
        session.put(first, results)
        return function.described, function.checked

    return background.after(completion, finish)


def _build(
    session: Session, name: str, params: Map, kinds: Sequence[Kind], device: str | None, count: int
) -> Function:
    definition = lookup(name)
    if count != definition.results:
        raise invalid(f"gives {definition.results} results, but {count} handles were named")
    types = [kind for kind in kinds if isinstance(kind, TensorType)]
    backend = one_device(types)
    if backend is None:
        backend = session.devices.get(device or "cpu")
    elif device is not None and session.devices.get(device) is not backend:
        one_device([types[0], types[0]._replace(backend=session.devices.get(device))])
    inputs = [placeholder_of(kind) for kind in kinds]
    outputs = definition.build(inputs, params)
    return Function(Graph([x for x in inputs if x is not None], outputs), backend)


@request
def move(session: Session, first: int, handle: int, device: str) -> Any:
    source, target = session.get(handle, Tensor), session.devices.get(device)
    if target is source.type.backend:
        return session.give(first, [Tensor(source.type, source.data, source.node)])
    if source.data is None:
        raise invalid("a compiled function runs on one device; move the tensor before the call")
    background.wait_for(source.type.backend.pending(source.data))
    return session.give(first, [history.moved(source, _copied(source, target))])


def _copied(source: Tensor, target: Backend) -> Tensor:
    return filled(source.type.shape, source.type.dtype, target, source.read())


@request
def snapshot(session: Session, first: int, buffer: int) -> Any:
    source = session.get(buffer, Buffer)
    return session.give(first, [Tensor(source.type, source.data)])


@request
def describe(session: Session, handle: int) -> Any:
    value = session.get(handle, object)
    if not isinstance(value, Tensor | Buffer):
        raise invalid(f"handle {handle} is neither a tensor nor a buffer")
    return value.type.on_wire()


def _ids(handles: Items) -> Items:
    if not {*map(type, handles)} <= {int}:
        raise invalid(f"handles must be integers, got {show(handles)}")
    return handles


@request
def free(session: Session, handles: Items) -> None:
    found = list(map(session.handles.get, _ids(handles)))
    for value in found:
        if isinstance(value, Buffer):
            value.data = None
    session.drop(handles)
    if None in found:
        session.get(handles[found.index(None)], object)


@request
def release(session: Session, handles: Items) -> None:
    session.drop(_ids(handles))


@request
def release_range(session: Session, start: int, stop: int) -> None:
    ids = range(start, stop) if stop - start < len(session.handles) else list(session.handles)
    session.drop([handle for handle in ids if start <= handle < stop])
