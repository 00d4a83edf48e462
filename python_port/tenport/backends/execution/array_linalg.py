"""`routine` nodes, written once for NumPy with SciPy and for CuPy with its copy of SciPy."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tenport.errors import invalid
from tenport.graph import Node


class Library(NamedTuple):
    xp: Any
    scipy_linalg: Any


Options = Mapping[str, Any]


def run(library: Library, node: Node, arrays: list[Any]) -> list[Any]:
    xp, name = library.xp, node.attrs["name"]
    if node.attrs["complex"]:
        arrays = [xp.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0] for x in arrays]
    try:
        with warnings.catch_warnings(action="ignore"):
            found = _ROUTINES[name](library, node.attrs, *arrays)
    except np.linalg.LinAlgError as error:
        raise invalid(f"{name}: no result for shape {list(arrays[0].shape)}: {error}") from None
    results = [xp.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in found]
    return [x.astype(dtype.numpy).reshape(shape) for x, (shape, dtype) in zip(results, node.parts)]


def _each(xp: Any, function: Callable[..., tuple[Any, ...]], *batches: Any) -> list[Any]:
    """For the routines that take one matrix at a time."""
    rows = zip(*(x.reshape(-1, *x.shape[-2:]) for x in batches))
    return [xp.stack(results) for results in zip(*(function(*row) for row in rows))]


def _cholesky(library: Library, options: Options, x: Any) -> list[Any]:
    xp, least = library.xp, options["least_pivot"]
    try:
        return [xp.linalg.cholesky(x)]
    except np.linalg.LinAlgError:
        if least is None:
            raise
    sizes = xp.sqrt(abs(x.diagonal(0, -2, -1)))
    factor = xp.zeros(x.shape, np.result_type(x.dtype, np.float64))
    for k in range(x.shape[-1]):
        column = x[..., k:, k] - (factor[..., k:, :k] @ factor[..., k, :k, None].conj())[..., 0]
        pivot, scale = column[..., :1].real, sizes[..., k:] * sizes[..., k, None]
        kept = pivot > least * scale[..., :1]
        # In a semidefinite matrix, a pivot of zero has only zeros under it.
        if not (kept | (abs(column) <= 2 * least**0.5 * scale)).all():
            raise np.linalg.LinAlgError("Matrix is not positive semidefinite")
        factor[..., k:, k] = xp.where(kept, column / xp.sqrt(xp.where(kept, pivot, 1)), 0)
    return [factor]


def _triangular_solve(library: Library, options: Options, a: Any, b: Any) -> list[Any]:
    if not a.diagonal(0, -2, -1).all():
        raise np.linalg.LinAlgError("Singular matrix")

    def one(a: Any, b: Any) -> tuple[Any]:
        solver = library.scipy_linalg.solve_triangular
        return (solver(a, b, lower=options["lower"], check_finite=False),)

    return _each(library.xp, one, a, b)


def _solve(library: Library, _: Options, a: Any, b: Any) -> list[Any]:
    try:
        return [library.xp.linalg.solve(a, b)]
    except np.linalg.LinAlgError:
        # CuPy's own message is a list of cuSOLVER's codes.
        raise np.linalg.LinAlgError("Singular matrix") from None


def _lu(library: Library, _: Options, x: Any) -> list[Any]:
    p, lower, upper = _each(library.xp, lambda m: library.scipy_linalg.lu(m, check_finite=False), x)
    return [p.real, lower, upper]


def _phase(xp: Any, x: Any) -> Any:
    return xp.where(x == 0, 1, x / xp.where(x == 0, 1, abs(x)))


def _qr(library: Library, options: Options, x: Any) -> list[Any]:
    xp = library.xp
    q, r = xp.linalg.qr(x, "complete" if options["complete"] else "reduced")
    turns = xp.ones(r.shape[:-1], r.dtype)
    turns[..., : min(r.shape[-2:])] = _phase(xp, r.diagonal(0, -2, -1))
    return [q * turns[..., None, :], xp.triu(r * turns.conj()[..., None])]


def _eigh(library: Library, _: Options, x: Any) -> list[Any]:
    xp = library.xp
    values, vectors = xp.linalg.eigh(x)
    order = xp.argsort(-abs(values), -1)
    columns = xp.broadcast_to(order[..., None, :], vectors.shape)
    return [xp.take_along_axis(values, order, -1), xp.take_along_axis(vectors, columns, -1)]


_ROUTINES: dict[str, Callable[..., Any]] = {
    "fft": lambda lib, o, x: [(lib.xp.fft.ifft if o["inverse"] else lib.xp.fft.fft)(x)],
    "cholesky": _cholesky,
    "determinant": lambda lib, _, x: [lib.xp.asarray(lib.xp.linalg.det(x))],
    "solve": _solve,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "qr": _qr,
    "eigh": _eigh,
    "svd": lambda lib, o, x: lib.xp.linalg.svd(x, o["complete"]),
}
