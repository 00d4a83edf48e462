"""Matrix products through cuBLASLt, on strided operands in place.

cuBLAS is column-major, so it is asked for the transpose: `y' = b' a'`.
"""

import ctypes
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from ctypes import addressof, c_int, c_int64, c_uint32, c_uint64
from typing import Any, NamedTuple

from cupy.cuda import nvrtc

from tenport.backends.cuda import libraries
from tenport.backends.cuda.actions import Launcher
from tenport.backends.cuda.driver import Handle, Owned
from tenport.backends.cuda.workbench import Workbench
from tenport.compiler.plan import LibraryStep, View
from tenport.dtypes import DType, bf16, f8_e4m3, f8_e5m2, f16, f32, f64
from tenport.graph import Node
from tenport.lru import Lru

# The values of cudaDataType and cublasComputeType_t.
_TYPES = {f32: 0, f64: 1, f16: 2, bf16: 14, f8_e4m3: 28, f8_e5m2: 29}
_COMPUTE_F32, _COMPUTE_F64, _COMPUTE_TF32 = 68, 70, 77
_CANDIDATES = 32
# A product with no more multiplications than this is faster fused than as a library call.
_TINY_PRODUCT = 1 << 17


class Matrix(NamedTuple):
    """An operand as cuBLAS sees it."""

    transposed: bool
    leading: int
    batch_stride: int
    alignment: int


class _Problem(NamedTuple):
    dtype: DType
    sizes: tuple[int, int, int, int]
    a: Matrix
    b: Matrix
    tf32: bool
    bias: bool
    residual: bool
    relu: bool
    # Those of a and b, if they are 8-bit floats. Their product is then scaled.
    formats: tuple[DType, ...]


def suits(node: Node) -> bool:
    inner = node.inputs[0].shape[-1]
    fits = max(inner, *node.shape[-2:], math.prod(node.shape[:-2])) < 1 << 31
    return node.dtype.is_float and node.size * inner > _TINY_PRODUCT and fits


def suits_scaled(node: Node, capability: int) -> bool:
    columns, inner = node.inputs[1].shape
    is_even = columns % 16 == 0 and inner % 16 == 0
    return capability >= 89 and is_even and f8_e4m3 in node.attrs["formats"] and suits(node)


def matrix_of(view: View) -> Matrix | None:
    """None if cuBLAS cannot read this layout."""
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    batch = [(n, stride) for n, stride in zip(view.shape[:-2], view.strides) if n > 1]
    if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(batch)):
        return None
    step, size = batch[-1][1] if batch else 0, view.base.dtype.size
    for transposed, (count, gap), (length, unit) in (
        (False, (rows, down), (columns, across)),
        (True, (columns, across), (rows, down)),
    ):
        leading = gap if count > 1 else length
        if (unit == 1 or length == 1) and length <= leading < 1 << 31:
            return Matrix(transposed, leading, step, math.gcd(view.offset * size, 256))
    return None


@functools.cache
def _lt() -> Any:
    """It is imported for the first product, so that opening the device does not wait for it."""
    libraries.preload(f"libcublasLt.so.{nvrtc.getVersion()[0]}")
    return importlib.import_module("nvmath.bindings.cublasLt")


def _set(setter: Callable[..., None], target: Owned, attribute: int, value: Any) -> None:
    setter(target.handle, attribute, addressof(value), ctypes.sizeof(value))


class Cublas:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._handles: dict[int, int] = {}
        self._algorithms: Lru[Any] = Lru(1024)
        self._products: Lru[_Product] = Lru(1024)

    def _handle(self, stream: Handle) -> int:
        return self._handles.get(int(stream)) or self._handles.setdefault(
            int(stream), _lt().create()
        )

    def build(self, step: LibraryStep, stream: Handle) -> "_Product":
        problem = _problem(step)

        def product() -> _Product:
            algorithm = self._algorithms.fetch(problem, lambda: self._tune(step, problem))
            return _Product(_Description(problem), algorithm, self._handle(stream), stream)

        return self._products.fetch((problem, int(stream)), product)

    def _tune(self, step: LibraryStep, problem: _Problem) -> Any:
        """The fastest of the library's best guesses, which are known by their order."""
        bench = self._bench
        bench.prepare()
        description, handle = _Description(problem), self._handle(bench.stream)
        candidates = description.candidates(handle, bench.workspace_bytes)
        rivals = {
            str(i): functools.partial(_Product, description, found, handle, bench.stream)
            for i, found in enumerate(candidates)
        }
        key = "cuBLASLt", _lt().get_version(), bench.workspace_bytes, problem
        best = bench.choose(key, step, rivals)
        bench.load(step, rivals[best]())
        return candidates[int(best)]


def _problem(step: LibraryStep) -> _Problem:
    """All that a product is built from, and so its key."""
    node, (a, b) = step.node, (matrix_of(view) for view in step.views[:2])
    assert a is not None and b is not None
    if formats := node.attrs.get("formats", ()):
        b = b._replace(transposed=True)
    sizes = math.prod(node.shape[:-2]), *node.shape[-2:], step.views[0].shape[-1]
    flags = (bool(node.attrs.get(name)) for name in ("tf32", "bias", "residual", "relu"))
    return _Problem(node.dtype, sizes, a, b, *flags, formats)  # type: ignore[arg-type, call-arg]


class _Description:
    """A problem in the library's terms."""

    def __init__(self, problem: _Problem) -> None:
        lt, dtype, (_, m, n, k) = _lt(), problem.dtype, problem.sizes
        compute = _COMPUTE_TF32 if problem.tf32 and dtype is f32 else _COMPUTE_F32
        compute, scale = (_COMPUTE_F64, f64) if dtype is f64 else (compute, f32)
        self.problem, self._third = problem, 0
        self.operation = Owned(
            lt.matmul_desc_create(compute, _TYPES[scale]), lt.matmul_desc_destroy
        )
        epilogue = lt.Epilogue.BIAS * problem.bias | lt.Epilogue.RELU * problem.relu
        for attribute, value in (
            (lt.MatmulDescAttribute.TRANSA, problem.b.transposed),
            (lt.MatmulDescAttribute.TRANSB, problem.a.transposed),
            (lt.MatmulDescAttribute.EPILOGUE, epilogue or lt.Epilogue.DEFAULT),
        ):
            _set(lt.matmul_desc_set_attribute, self.operation, attribute, c_int(value))
        result = Matrix(False, n, m * n, 256)
        of_a, of_b = problem.formats or (dtype, dtype)
        operands = (problem.b, of_b, n, k), (problem.a, of_a, k, m), (result, dtype, n, m)
        self._owned = [self._layout(*operand) for operand in operands]
        self.layouts = [layout.handle for layout in self._owned]

    def _layout(self, matrix: Matrix, dtype: DType, rows: int, columns: int) -> Owned:
        lt, sizes = _lt(), (columns, rows) if matrix.transposed else (rows, columns)
        created = lt.matrix_layout_create(_TYPES[dtype], *sizes, matrix.leading)
        layout, batch = Owned(created, lt.matrix_layout_destroy), self.problem.sizes[0]
        if batch > 1:
            setter, names = lt.matrix_layout_set_attribute, lt.MatrixLayoutAttribute
            _set(setter, layout, names.BATCH_COUNT, c_int(batch))
            _set(setter, layout, names.STRIDED_BATCH_OFFSET, c_int64(matrix.batch_stride))
        return layout

    def set_third(self, address: int) -> None:
        """That of the bias, or of the scale."""
        if address != self._third:
            lt, self._third = _lt(), address
            names = lt.MatmulDescAttribute
            attribute = names.A_SCALE_POINTER if self.problem.formats else names.BIAS_POINTER
            _set(lt.matmul_desc_set_attribute, self.operation, attribute, c_uint64(address))

    def candidates(self, handle: int, workspace_bytes: int) -> list[Any]:
        lt, problem = _lt(), self.problem
        preference = Owned(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        names = lt.MatmulPreferenceAttribute
        for attribute, value in (
            (names.MAX_WORKSPACE_BYTES, c_uint64(workspace_bytes)),
            # Partial sums of a split product are never kept in a half type.
            (names.REDUCTION_SCHEME_MASK, c_uint32(lt.ReductionScheme.COMPUTE_TYPE)),
            (names.MIN_ALIGNMENT_A_BYTES, c_uint32(problem.b.alignment)),
            (names.MIN_ALIGNMENT_B_BYTES, c_uint32(problem.a.alignment)),
        ):
            _set(lt.matmul_preference_set_attribute, preference, attribute, value)
        if problem.bias or problem.formats:
            # The library goes by the alignment of this address.
            self.set_third(256)
        (b, a, y), found, count = self.layouts, lt.MatmulHeuristicResult(_CANDIDATES), c_int()
        lt.matmul_algo_get_heuristic(
            *(handle, self.operation.handle, b, a, y, y, preference.handle),
            *(_CANDIDATES, found.ptr, addressof(count)),
        )
        if not count.value:
            raise RuntimeError(f"cuBLASLt has no algorithm for {problem}")
        return [found[i] for i in range(count.value)]


class _Product(Launcher):
    """Takes the addresses of a, b, any scale, bias or residual, and the result."""

    def __init__(
        self, description: _Description, candidate: Any, handle: int, stream: Handle
    ) -> None:
        problem, self._description, self._matmul = description.problem, description, _lt().matmul
        scalar = ctypes.c_double if problem.dtype is f64 else ctypes.c_float
        self._candidate, self._scales = candidate, (scalar(1), scalar(problem.residual))
        alpha, self._beta = map(addressof, self._scales)
        self._head = handle, description.operation.handle, alpha
        # A candidate begins with its algorithm.
        self._algorithm, self._stream = int(candidate.ptr), int(stream)
        self._has_third = problem.bias or bool(problem.formats)
        self._added = -2 if problem.residual else -1
        self.scratch_bytes = int(candidate.workspace_size)

    def __call__(self, addresses: Sequence[int], scratch: int) -> None:
        if self._has_third:
            self._description.set_third(addresses[2])
        b, a, y = self._description.layouts
        self._matmul(
            *self._head,
            *(addresses[1], b, addresses[0], a, self._beta, addresses[self._added], y),
            *(addresses[-1], y, self._algorithm, scratch, self.scratch_bytes, self._stream),
        )
