"""The library routines, by their defining identities."""

import numpy as np
import pytest
from scipy import special

from helpers import assert_close, compute, noise, refused, typed


@pytest.fixture(params=[False, True], ids=["real", "complex"])
def is_complex(request):
    return request.param


@pytest.fixture
def matrices(is_complex):
    return lambda *shape: (
        noise(*shape) + 1j * noise(*shape, seed=1) if is_complex else noise(*shape)
    )


@pytest.fixture
def run(client, is_complex):
    def call(name, *arrays, plain=(), **params):
        arrays = [np.stack([x.real, x.imag], -1) if is_complex else x for x in arrays]
        found = compute(
            client, name, *(typed(x, "f32") for x in arrays), complex=is_complex, **params
        )
        results = [
            x[..., 0] + 1j * x[..., 1] if is_complex and i not in plain else x
            for i, x in enumerate(found if isinstance(found, list) else [found])
        ]
        return results if isinstance(found, list) else results[0]

    return call


def same(got, want):
    np.testing.assert_allclose(got, np.broadcast_to(want, got.shape), atol=2e-4)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 6)])
@pytest.mark.parametrize("complete", [False, True])
def test_qr_and_svd(run, matrices, shape, complete):
    x, k = matrices(*shape), min(shape[-2:])
    q, r = run("qr", x, complete=complete)
    same(q @ r, x)
    same(adjoint(q) @ q, np.eye(shape[-2] if complete else k))
    same(r, np.triu(r))
    same(r.diagonal(0, -2, -1), abs(r.diagonal(0, -2, -1)))
    u, values, vt = run("svd", x, plain=[1], complete=complete)
    same((u[..., :k] * values[..., None, :]) @ vt[..., :k, :], x)
    same(vt @ adjoint(vt), np.eye(shape[-1] if complete else k))
    assert (np.diff(values) <= 0).all()


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_square_matrices(run, matrices, batch):
    x, b = matrices(*batch, 4, 4), matrices(*batch, 4, 2)
    p, lower, upper = run("lu", x, plain=[0])
    same(p @ np.tril(lower) @ np.triu(upper), x)
    same(run("determinant", x), np.linalg.det(p) * upper.diagonal(0, -2, -1).prod(-1))

    values, vectors = run("eigh", x + adjoint(x), plain=[0], order="magnitude")
    same((vectors * values[..., None, :]) @ adjoint(vectors), x + adjoint(x))
    assert (np.diff(abs(values)) <= 0).all()

    a = x @ adjoint(x) + np.eye(4)
    factor = run("cholesky", a)
    same(np.tril(factor) @ adjoint(factor), a)
    same(a @ run("solve", a, b), b)
    same(np.tril(a) @ run("triangular_solve", a, b), b)
    same(np.triu(a) @ run("triangular_solve", a, b, lower=False), b)


def test_larger_and_harder_matrices(client):
    size = 23
    x, turn = noise(size, size), np.linalg.qr(noise(size, size, seed=1))[0]
    spectra = [np.geomspace(1, 1e-6, size), np.arange(size) // 8 - 1, np.zeros(size)]
    batch = typed([x + x.T, *(turn * values @ turn.T for values in spectra)], "f32")
    batch = np.concatenate([batch, batch[:1] * 1e25, batch[:1] * 1e-25])
    exact, eye = typed(batch, "f64"), np.broadcast_to(np.eye(size), batch.shape)

    def each_close(got, want):
        for mine, theirs in zip(got, want, strict=True):
            assert_close(typed(mine, "f32"), theirs, 5e-5)

    values, vectors = compute(client, "eigh", batch)
    each_close(np.sort(values), np.linalg.eigvalsh(exact))
    each_close(vectors * values[:, None] @ vectors.mT, exact)
    u, values, vt = compute(client, "svd", batch)
    each_close(values, np.linalg.svd(exact)[1])
    each_close(u * values[:, None] @ vt, exact)
    q, r = compute(client, "qr", batch)
    each_close(q @ r, exact)
    for basis in (vectors, u, vt, q):
        each_close(basis.mT @ basis, eye)
    p, lower, upper = compute(client, "lu", batch)
    each_close(p @ lower @ upper, exact)
    assert np.abs(lower).max() <= 1


def test_cholesky_of_singular_matrices(client, run, matrices):
    for rank in (1, 3, 6):
        x = matrices(3, 6, rank)
        x[1, 1], x[2, 0] = x[1, 0], 0
        factor = run("cholesky", x @ adjoint(x), semidefinite=True)
        same(np.tril(factor) @ adjoint(factor), x @ adjoint(x))
    for indefinite in ([[1, 2], [2, 1]], [[0, 1], [1, 0]], [[1, 0], [0, -1e-3]]):
        with refused("invalid_argument", "cholesky", "semidefinite"):
            compute(client, "cholesky", np.float32(indefinite), semidefinite=True)


@pytest.mark.parametrize(
    ("batch", "size", "sides", "dtype"),
    [
        (1, 1, 1, "f32"),
        (37, 3, 9, "f32"),
        (70, 8, 1, "f64"),
        (5, 32, 4, "f32"),
        (3, 40, 2, "f64"),
        (2, 256, 3, "f32"),
        (2, 300, 1, "f32"),
    ],
)
def test_systems_that_need_pivoting(client, batch, size, sides, dtype):
    if client.device == "webgpu" and (dtype == "f64" or size > 8):
        pytest.skip("WebGPU has no f64, and unrolls a large system slowly")
    a = typed(noise(batch, size, size) + 4 * size**0.5 * np.eye(size), dtype)
    b, shuffled = typed(noise(batch, size, sides), dtype), np.roll(a, 1, axis=1)
    assert_close(compute(client, "solve", shuffled, b), np.linalg.solve(typed(shuffled, "f64"), b))
    for lower, part in ((True, np.tril), (False, np.triu)):
        want = np.linalg.solve(typed(part(a), "f64"), b)
        assert_close(compute(client, "triangular_solve", a, b, lower=lower), want)
    a[-1, :, size // 2] = 0
    for operands in ((a, b), (a[-1], b[-1])):
        with refused("invalid_argument", "Singular"):
            compute(client, "solve", *operands)


def test_matrices_with_no_answer(client):
    singular, b = np.float32([[1, 0], [2, 0]]), noise(2, 1)
    for name, operands in (("solve", [b]), ("triangular_solve", [b]), ("cholesky", [])):
        with refused("invalid_argument", name, "[2, 2]"):
            compute(client, name, singular, *operands)
    with refused("shape_mismatch", "lu", "square", "[2, 1]"):
        compute(client, "lu", b)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "name", ["eigh", "svd", "qr", "lu", "cholesky", "determinant", "solve", "triangular_solve"]
)
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_batch(run, matrices, name, bad):
    x = matrices(4, 3, 3)
    good = x @ adjoint(x) + np.eye(3)
    spoilt = good.copy()
    spoilt[0, 0, 0] = spoilt[2, 2, 1] = bad
    sides = [matrices(4, 3, 2)] if "solve" in name else []
    plain = {"eigh": [0], "svd": [1], "lu": [0]}.get(name, [])

    def results(a, *rest):
        found = run(name, a, *rest, plain=plain)
        return found if isinstance(found, list) else [found]

    for got, want in zip(results(spoilt, *sides), results(good, *sides), strict=True):
        assert np.isnan(got[::2]).all()
        assert np.isfinite(want).all()
        same(got[1::2], want[1::2])
    assert all(np.isnan(got).all() for got in results(spoilt[0], *(b[0] for b in sides)))


def test_a_solve_is_spoilt_only_by_what_it_reads(client):
    a, b = np.float32([[2, np.nan], [1, 4]]), np.float32([[2, np.nan], [9, 1]])
    want = [[1, np.nan], [2, np.nan]]
    assert_close(compute(client, "triangular_solve", a, b), want)
    assert_close(compute(client, "solve", np.tril(a), b), want)
    assert np.isnan(compute(client, "triangular_solve", a, b, lower=False)).all()


@pytest.mark.parametrize("size", [1, 16, 21, 67, 360, 134])
def test_fft(client, size):
    x = noise(3, size, 2)
    turns = np.exp(-2j * np.pi * np.outer(range(size), range(size)) / size)
    want = (x[..., 0] + 1j * x[..., 1]) @ turns
    spectrum = compute(client, "fft", x)
    assert_close(spectrum, np.stack([want.real, want.imag], -1))
    assert_close(compute(client, "fft", spectrum, inverse=True), x)


@pytest.mark.parametrize("size", [4, 7, 67])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_fft_spreads_what_is_not_finite_along_its_line_only(client, size, bad):
    x = noise(2, size, 2)
    x[0, 1, 0] = bad
    is_finite = np.isfinite(compute(client, "fft", x)).all(-1)
    assert is_finite.tolist() == [[False] * size, [True] * size]


def test_erf_inv(client):
    x = typed([*np.linspace(-1, 1, 201), 0.9999999, 1e-20, 1.5], "f32")
    np.testing.assert_allclose(compute(client, "erf_inv", x), special.erfinv(typed(x, "f64")), 5e-7)
