"""Launches a user's kernel, once its parameters are known to suit what it will be given."""

import math
from collections.abc import Sequence

from cuda.bindings import driver as api

from tenport import dtypes
from tenport.backends.cuda import driver
from tenport.backends.cuda.actions import Launcher
from tenport.backends.cuda.context import Context
from tenport.backends.cuda.user_source import Parameter, compile_source
from tenport.compiler.plan import LibraryStep
from tenport.dtypes import Number
from tenport.errors import TenportError, invalid, too_large
from tenport.graph import Node, describe
from tenport.lru import Lru
from tenport.ops.custom import CudaKernel, Custom, with_empties

_MOST_DYNAMIC_SHARED = "MAX_DYNAMIC_SHARED_SIZE_BYTES"


def suits(node: Node) -> bool:
    return isinstance(node.attrs["custom"].body, CudaKernel)


class UserKernels:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._loaded: Lru[tuple[driver.Module, list[Parameter]]] = Lru(256)

    def build(self, step: LibraryStep, stream: driver.Handle) -> "UserKernel":
        custom: Custom = step.node.attrs["custom"]
        kernel, context = custom.body, self._context
        assert isinstance(kernel, CudaKernel)

        def load() -> tuple[driver.Module, list[Parameter]]:
            binary = compile_source(custom.name, kernel.source, kernel.entry, context.capability)
            return driver.Module(binary.cubin, context.stream, binary.symbol), binary.parameters

        try:
            module, parameters = self._loaded.fetch((kernel.source, kernel.entry), load)
            words = argument_words(custom, kernel, parameters)
            self._make_room(module, kernel)
        except TenportError as error:
            raise error.within(custom.name) from None
        return UserKernel(stream, step, module, words)

    def _make_room(self, module: driver.Module, kernel: CudaKernel) -> None:
        device, most = self._context.properties, module.attribute("MAX_THREADS_PER_BLOCK")
        shared = device["sharedMemPerBlockOptin"] - module.attribute("SHARED_SIZE_BYTES")
        for what, asked, limits in (
            ("blocks", kernel.blocks, device["maxGridSize"]),
            ("threads", kernel.threads, device["maxThreadsDim"]),
            ("threads in all", [math.prod(kernel.threads)], [most]),
            ("shared bytes", [kernel.shared_bytes], [shared]),
        ):
            for size, limit in zip(asked, limits):
                if size > limit:
                    raise too_large(f"{size} {what} are past this kernel's limit of {limit}")
        if kernel.shared_bytes > module.attribute(_MOST_DYNAMIC_SHARED):
            module.set_attribute(_MOST_DYNAMIC_SHARED, kernel.shared_bytes)


def argument_words(custom: Custom, kernel: CudaKernel, parameters: list[Parameter]) -> list[int]:
    """Checks each parameter against what it gets, and gives the bits of those passed by value."""
    tensors, operands = (*custom.operands, *custom.results), len(custom.operands)
    if len(parameters) != len(tensors) + len(kernel.arguments):
        raise invalid(
            f"{kernel.entry} has {len(parameters)} parameters, and is given {operands} operands,"
            f" {len(custom.results)} results and {len(kernel.arguments)} args"
        )
    for i, (parameter, (shape, dtype)) in enumerate(zip(parameters, tensors)):
        role = "an operand" if i < operands else "a result"
        lead = f"parameter {i + 1} of {kernel.entry} gets {role}, {describe(shape, dtype)}"
        if not parameter.is_pointer:
            raise invalid(f"{lead}, so it must be a pointer")
        if parameter.kind not in (dtype.name, "other", "u16" if dtype.is_half else None):
            raise invalid(f"{lead}, but points to {parameter.kind}")
        if i < operands and not parameter.is_constant:
            raise invalid(f"{lead}, so it must point to const: tensors never change")
    return [
        _word(f"parameter {i + 1} of {kernel.entry}", parameters[i], value)
        for i, value in enumerate(kernel.arguments, len(tensors))
    ]


def _word(name: str, parameter: Parameter, value: Number) -> int:
    if parameter.is_pointer or parameter.kind == "other":
        raise invalid(f"{name} gets {value} from args, so it must be an integer or a float")
    try:
        return int.from_bytes(dtypes.named(parameter.kind).scalar(value).tobytes(), "little")
    except TenportError as error:
        raise error.within(name) from None


class UserKernel(Launcher):
    def __init__(
        self, stream: driver.Handle, step: LibraryStep, module: driver.Module, words: list[int]
    ) -> None:
        custom: Custom = step.node.attrs["custom"]
        kernel = custom.body
        assert isinstance(kernel, CudaKernel)
        self._types, self._words = (*custom.operands, *custom.results), words
        self._cleared = [y.nbytes for y in step.outputs] if kernel.clear else []
        self._stream, self._is_idle = stream, 0 in kernel.blocks
        count, sizes = len(self._types) + len(words), (kernel.blocks, kernel.threads)
        self._launch = driver.Launch(
            module, *sizes, count, self._stream, False, kernel.shared_bytes
        )

    def __call__(self, addresses: Sequence[int], _scratch: int) -> None:
        for address, size in zip(reversed(addresses), reversed(self._cleared)):
            driver.call(api.cuMemsetD8Async, address, 0, size, self._stream)
        self._launch.values[:] = [*with_empties(self._types, addresses, lambda *_: 0), *self._words]
        if not self._is_idle:
            self._launch.start()
