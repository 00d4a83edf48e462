"""The public ops: each is a Python function from nodes to nodes.

Its signature is the op's signature on the wire and in Elixir. A parameter annotated as a `Node`
is an operand (a tensor or a run-time number). The others are fixed when the graph is built.
An op in the module "Nx" serves the Nx layer, and is not part of the documented API.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tenport import dtypes
from tenport.errors import TenportError, invalid, show
from tenport.graph import Node, check_shape

Ints = tuple[int, ...]
Rows = tuple[Ints, ...]
F = TypeVar("F", bound=Callable[..., Any])


def _is_ints(value: object) -> bool:
    return isinstance(value, tuple) and all(type(n) is int for n in value)


_CHECKS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "int": ("an integer", lambda v: type(v) is int),
    "float": ("a number", lambda v: type(v) in (int, float)),
    "bool": ("true or false", lambda v: type(v) is bool),
    "str": ("a name", lambda v: type(v) is str),
    "DType": ("a dtype", lambda v: type(v) is str),
    "Ints": ("a list of integers", _is_ints),
    "Rows": ("a list of tuples of integers", lambda v: type(v) is tuple and all(map(_is_ints, v))),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kinds: tuple[str, ...]
    keyword: bool
    required: bool
    default: Any

    @property
    def is_list(self) -> bool:
        return self.kinds == ("list[Node]",)

    @property
    def is_operand(self) -> bool:
        return self.is_list or self.kinds == ("Node",)

    def accept(self, value: object) -> Any:
        if not any(_CHECKS[kind][1](value) for kind in self.kinds):
            expected = " or ".join(_CHECKS[kind][0] for kind in self.kinds)
            raise invalid(f"{self.name} must be {expected}, got {show(value)}")
        return dtypes.named(value) if self.kinds == ("DType",) else value


@dataclass(frozen=True)
class Example:
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Op:
    name: str
    module: str
    family: str
    doc: str
    parameters: tuple[Parameter, ...]
    results: int
    example: Example
    function: Callable[..., Any]

    def build(self, operands: Sequence[Node | None], params: Mapping[str, Any]) -> list[Node]:
        """Checks the arguments of a request, and applies the op to them."""
        try:
            result = self.function(**self._bind(list(operands), params))
            outputs = list(result) if isinstance(result, tuple) else [result]
            for node in outputs:
                check_shape(node.shape)
        except TenportError as error:
            raise error.within(self.name) from None
        return outputs

    def _bind(self, operands: list[Node | None], params: Mapping[str, Any]) -> dict[str, Any]:
        slots = [p for p in self.parameters if p.is_operand]
        bound: dict[str, Any] = {}
        given = len(operands)
        for index, slot in enumerate(slots):
            if slot.is_list:
                count = max(0, len(operands) - (len(slots) - index - 1))
                bound[slot.name], operands = operands[:count], operands[count:]
                if None in bound[slot.name]:
                    raise invalid(f"{slot.name} must hold tensors or numbers, got nil")
            elif operands and (operand := operands.pop(0)) is not None:
                bound[slot.name] = operand
        if operands:
            raise invalid(f"takes at most {len(slots)} operands, got {given}")

        static = {p.name: p for p in self.parameters if not p.is_operand}
        for name, value in params.items():
            if name not in static:
                known = ", ".join(static) or "none"
                raise invalid(f"unknown option {show(name)}; the options are: {known}")
            if value is not None:
                bound[name] = static[name].accept(value)
        if missing := [p.name for p in self.parameters if p.required and p.name not in bound]:
            raise invalid(f"{' and '.join(missing)} must be given")
        return bound


OPS: dict[str, Op] = {}


def example(*arguments: Any, **options: Any) -> Example:
    """Arguments for the docs. A list stands for a tensor, and a tuple for a plain list."""
    return Example(arguments, options)


def op(sample: Example, module: str = "Tensor", name: str | None = None) -> Callable[[F], F]:
    """Registers the decorated function as a public op. Its docstring is the op's documentation."""

    def register(function: F) -> F:
        signature = inspect.signature(function)
        parameters = tuple(
            Parameter(
                p.name,
                tuple(kind for kind in p.annotation.split(" | ") if kind != "None"),
                p.kind is p.KEYWORD_ONLY,
                p.default is p.empty,
                None if p.default is p.empty else p.default,
            )
            for p in signature.parameters.values()
        )
        public = name or function.__name__.rstrip("_")
        OPS[public] = Op(
            public,
            module,
            function.__module__.rpartition(".")[2],
            inspect.cleandoc(function.__doc__ or ""),
            parameters,
            signature.return_annotation.count("Node"),
            sample,
            function,
        )
        return function

    return register


def lookup(name: object) -> Op:
    if isinstance(name, str) and name in OPS:
        return OPS[name]
    raise invalid(f"unknown op {show(name)}")


def choice(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise invalid(f"{name} must be one of {', '.join(allowed)}, got {show(value)}")
    return value
