"""The library steps that CuPy runs."""

import importlib
import logging
from collections.abc import Sequence
from typing import Any

import cupy
import cupyx
import numpy as np

from tenport.backends.cuda import driver
from tenport.backends.cuda.actions import Launcher
from tenport.backends.cuda.workbench import Workbench
from tenport.backends.execution import array_linalg
from tenport.compiler.plan import LibraryStep
from tenport.graph import Node, placeholder, signature
from tenport.lru import Lru

log = logging.getLogger(__name__)


class Cupy:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._loaded: Lru[bool] = Lru(256)

    def build(self, step: LibraryStep, _stream: driver.Handle) -> "ThroughCupy":
        node = step.node
        inputs = [placeholder(tuple(min(n, 2) for n in x.shape), x.dtype) for x in node.inputs]
        parts = tuple(((-1,), dtype) for _, dtype in node.parts)
        small = Node(node.op, inputs, (), node.dtype, node.attrs, parts)
        self._loaded.fetch(signature(small), lambda: self._load(small))
        return ThroughCupy(step)

    def _load(self, node: Node) -> bool:
        """Runs a small problem, for which CuPy loads its libraries and compiles its own kernels."""
        is_complex, arrays = node.attrs["complex"], []
        for x in node.inputs:
            shape, array = x.shape[: x.rank - is_complex], np.zeros(x.shape, x.dtype.numpy)
            real = array[..., 0] if is_complex else array
            real[...] = np.eye(shape[-2], shape[-1]) if len(shape) > 1 else 1
            arrays.append(array)
        stream, before = self._bench.cupy_stream, cupy.cuda.get_current_stream()
        # `with stream` would end on CuPy's default stream, which does not wait for ours.
        stream.use()
        try:
            with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
                _run(node, list(map(cupy.asarray, arrays)))
                stream.synchronize()
        except (MemoryError, RuntimeError) as error:
            log.info("%s will be loaded when it first runs: %s", node.attrs["name"], error)
        finally:
            before.use()
        return True


class ThroughCupy(Launcher):
    """It works on CuPy's current stream."""

    def __init__(self, step: LibraryStep) -> None:
        self._step = step

    def __call__(self, addresses: Sequence[int], _scratch: int) -> None:
        step, node = self._step, self._step.node
        arrays = list(map(array_at, addresses, (*node.inputs, *step.outputs)))
        count = len(node.inputs)
        found = cupy.argsort(arrays[0], -1) if node.op == "argsort" else _run(node, arrays[:count])
        step.deliver(found, arrays[count:])


def _run(node: Node, arrays: list[Any]) -> list[Any]:
    library = array_linalg.Library(cupy, importlib.import_module("cupyx.scipy.linalg"))
    may_fail = node.attrs["name"] in ("cholesky", "solve")
    with cupyx.errstate(linalg="raise" if may_fail else "ignore"):
        return array_linalg.run(library, node, arrays)


def array_at(address: int, node: Node, owner: object = None) -> Any:
    """The array keeps `owner` alive."""
    memory = cupy.cuda.UnownedMemory(address, node.nbytes, owner, cupy.cuda.Device().id)
    return cupy.ndarray(node.shape, node.dtype.numpy, cupy.cuda.MemoryPointer(memory, 0))
