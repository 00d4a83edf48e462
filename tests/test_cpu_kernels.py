"""The CPU's own kernels against NumPy in f64, at sizes on both sides of their tiles' edges."""

import itertools
import random
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special

import rewriting
from helpers import assert_close, compute, noise, refused, typed, upload
from tenport.backends.cpu.isa import Isa
from tenport.client import Client

VECTORS = str(Path(__file__).parent / "plugins" / "other_vectors.py")
# The bits of a vector, the registers, and whether bf16 is multiplied in pairs.
OTHERS = {"avx512": "512 32 1", "avx2": "256 16 0", "neon": "128 32 0"}
HOST = Isa.of(llvm.get_process_triple(), llvm.get_host_cpu_features().flatten())
OWN = f"{HOST.vector_bits} {HOST.registers} {HOST.multiplies_bf16:d}"
KINDS = {"native": None} | {name: kind for name, kind in OTHERS.items() if kind != OWN}


def start(folder, threads=3, kind="native"):
    env = {"TENPORT_CPU_JIT": "always", "TENPORT_CPU_THREADS": str(threads)}
    if not KINDS[kind]:
        return Client(env=env)
    env |= {"VECTORS": KINDS[kind], "TENPORT_CACHE_DIR": str(folder)}
    return Client(plugins=[VECTORS], env=env)


@pytest.fixture(scope="module", params=KINDS)
def cpu(request, tmp_path_factory):
    with start(tmp_path_factory.mktemp("cache"), kind=request.param) as client:
        yield client


@pytest.fixture(scope="module")
def native():
    with start(None) as client:
        yield client


def wide(*arrays):
    return [typed(x, "f64") for x in arrays]


def run(client, body, arguments, captured=()):
    """The results of `body(*arguments, *captured)` compiled, and the names of its steps."""
    given, fixed = upload(client, arguments), upload(client, captured)
    function = client.compile(lambda *xs: body(*xs, *fixed), *given)
    steps = [step["name"] for step in client.request("explain", function.id)["steps"]]
    return [client.read(y) for y in function(*given)], steps


# Rows, depth, columns.
SIZES = [(1, 5, 3), (1, 2100, 1030), (4, 301, 53), (7, 259, 97), (33, 514, 130), (391, 6, 65)]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16", "f64"])
def test_products_in_every_layout(cpu, dtype):
    for (rows, depth, columns), flipped in itertools.product(SIZES, (False, True)):
        a, b = noise(rows, depth, dtype=dtype), noise(depth, columns, seed=1, dtype=dtype)
        want, b = np.matmul(*wide(a, b)), b.T.copy() if flipped else b

        def body(a, b, flipped=flipped):
            return [cpu.op("matmul", a, cpu.op("transpose", b) if flipped else b)]

        for operands in (([a, b], []), ([a], [b])):
            assert_close(*run(cpu, body, *operands)[0], want)


def test_batches_of_products(cpu):
    for left, right in [
        ((2, 3, 9, 7), (2, 1, 7, 66)),
        ((5, 2, 40), (5, 40, 9)),
        ((2, 70, 9), (9, 2)),
    ]:
        a, b = noise(*left), noise(*right, seed=1)
        assert_close(compute(cpu, "matmul", a, b), np.matmul(*wide(a, b)))


def test_a_value_that_is_not_finite_stays_in_its_row_and_column(cpu):
    for rows in (3, 7, 40):
        a, b = noise(rows, 259), noise(53, 259, seed=1)
        a[-1, -1], b[-1, 0], b[2, -1] = np.inf, np.nan, -np.inf
        (got,), _ = run(cpu, lambda a, b: [cpu.op("matmul", a, cpu.op("transpose", b))], [a, b])
        with np.errstate(invalid="ignore"):
            assert_close(got, np.einsum("ik,jk->ij", *wide(a, b)))


@pytest.mark.parametrize("rows", [2, 9, 70])
def test_epilogues(native, rows):
    op = native.op
    x, w, bias, other = noise(rows, 260), noise(70, 260, seed=1), noise(70), noise(rows, 70)
    y = np.matmul(*wide(x, w.T))

    def check(then, want, fused):
        def body(x, w, bias, other):
            return then(op("matmul", x, op("transpose", w)), bias, other)

        found, steps = run(native, body, [x, w, bias, other])
        assert (len(steps) == 1) == fused, steps
        for got, expected in zip(found, want, strict=True):
            assert_close(got, expected)

    gelu = (y + bias) * special.ndtr(y + bias)
    check(lambda y, b, z: [op("add", op("gelu", op("add", y, b)), z)], [gelu + other], True)
    check(lambda y, _, z: [y, op("multiply", y, z)], [y, y * other], True)
    check(lambda y, _, z: [op("greater", y, z), op("relu", y)], [y > other, y.clip(0)], True)
    check(lambda y, *_: [op("add", y, op("reverse", y, axes=[0]))], [y + y[::-1]], False)


def convolved(x, kernel, strides=1, padding=0, dilation=1, groups=1):
    x, kernel = wide(x, kernel)
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * (x.ndim - 2))
    reach = [n - (k - 1) * dilation for n, k in zip(x.shape[2:], kernel.shape[2:])]
    total = 0
    for tap in np.ndindex(kernel.shape[2:]):
        seen = x[..., *(slice(t * dilation, t * dilation + n, strides) for t, n in zip(tap, reach))]
        seen = seen.reshape(len(x), groups, -1, *seen.shape[2:])
        weights = kernel[..., *tap].reshape(groups, -1, kernel.shape[1])
        total = total + np.einsum("ngc...,goc->ngo...", seen, weights)
    return total.reshape(len(x), len(kernel), *total.shape[3:])


CONVOLUTIONS = [
    ((2, 3, 17, 15), (66, 3, 5, 3), {"strides": 2, "padding": 2}),
    ((1, 34, 9, 8), (7, 34, 3, 3), {"padding": 1, "dilation": 2}),
    ((2, 9, 6, 5), (12, 3, 1, 1), {"groups": 3}),
    ((2, 70, 9, 7), (70, 1, 3, 3), {"groups": 70, "padding": 1, "strides": 2}),
    ((1, 4, 30), (8, 1, 4), {"groups": 4}),
    ((1, 8, 3, 4, 5), (2, 8, 3, 2, 2), {}),
]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_convolutions(cpu, dtype):
    for i, (image, taps, options) in enumerate(CONVOLUTIONS):
        x, kernel = noise(*image, dtype=dtype), noise(*taps, seed=1, dtype=dtype)
        operands = ([x, kernel], []) if (i + (dtype == "f32")) % 2 else ([x], [kernel])
        (got,), _ = run(cpu, lambda *xs, o=options: [cpu.op("conv", *xs, **o)], *operands)
        assert_close(got, convolved(x, kernel, **options))


def pooled(x):
    x = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))


def test_channels_stay_last_through_a_network(native):
    op = native.op
    x, first, second = noise(1, 3, 24, 24), noise(32, 3, 3, 3), noise(32, 32, 3, 3)

    def body(x, first, second):
        y = op("max_pool", op("relu", op("conv", x, first, padding=1)), size=3, stride=2, padding=1)
        return [op("mean", op("add", op("conv", y, second, padding=1), y), axes=[2, 3])]

    (got,), steps = run(native, body, [x], [first, second])
    y = pooled(convolved(x, first, padding=1).clip(0))
    assert_close(got, (convolved(y, second, padding=1) + y).mean((2, 3)))
    assert "transpose" not in steps


def random_network(client, seed, x):
    """Each layer is one that a transpose may move past, or that is unrolled."""
    op, rng = client.op, random.Random(seed)

    def convolve(x):
        groups, size = rng.choice([1, 1, x.shape[1]]), rng.choice([1, 2, 3])
        outputs = groups if groups > 1 else rng.choice([4, 9, 20])
        kernel = client.tensor(noise(outputs, x.shape[1] // groups, size, size) / size)
        options = {"groups": groups, "padding": "same", "strides": rng.choice([1, 1, 2])}
        return op("conv", x, kernel, client.tensor(noise(outputs)), **options)

    def pool(x):
        options = {"size": rng.choice([2, 3, 4]), "stride": rng.choice([1, 2, 3])}
        return op(rng.choice(["max_pool", "avg_pool"]), x, padding="same", **options)

    def cut(x):
        axis = rng.randrange(1, 4)
        return op(
            "slice_along_axis", x, x.shape[axis] // 3, length=-(-x.shape[axis] // 2), axis=axis
        )

    others = [
        lambda x: op("concatenate", x, op("sin", x), axis=rng.randrange(4)),
        lambda x: op("subtract", x, op("mean", x, axes=[rng.randrange(4)], keep_axes=True)),
        lambda x: op("transpose", x, axes=[0, 1, 3, 2]),
    ]
    for layer in (convolve, *rng.choices([convolve, pool, pool, cut, *others], k=3), convolve):
        x = layer(x)
    return x


def test_random_networks(native, reference, effort):
    for seed in range(6 * effort):

        def body(client, x, seed=seed):
            def loss(x):
                return client.op("sum", client.op("sin", random_network(client, seed, x)))

            return (
                [random_network(client, seed, x)]
                if seed % 3
                else client.value_and_grad(loss, x)[1:]
            )

        rewriting.check(native, reference, body, [noise(2, 3 + seed % 2 * 9, 24, 18)], slack=10)


def test_pooling_and_its_gradient(native):
    x, g = noise(2, 3, 20, 22), noise(2, 3, 10, 11)

    def loss(x, g):
        y = native.op("max_pool", x, size=3, stride=2, padding=1)
        return native.op("sum", native.op("multiply", y, g))

    want, best = np.zeros(x.shape), pooled(x)
    for at in np.ndindex(g.shape):
        want[at[:2]][x[at[:2]] == best[at]] += g[at]
    found, _ = run(native, lambda x, g: native.value_and_grad(lambda x: loss(x, g), x), [x, g])
    assert_close(found[0], (typed(best, "f64") * g).sum())
    assert_close(found[1], want)


def test_attention(cpu):
    for tokens, keys, causal, mask in [
        (70, 200, False, (2, 1, 1, 200)),
        (70, 101, True, None),
        (5, 97, True, (1, 4, 5, 97)),
    ]:
        q, k, v = (
            noise(2, tokens, 4 * 9) * 3,
            noise(2, keys, 18, seed=1),
            noise(2, keys, 18, seed=2),
        )
        bias = [np.where(noise(*mask) < 0.5, noise(*mask, seed=3), -np.inf)] if mask else []
        heads = [x.reshape(2, x.shape[1], -1, 9) for x in wide(q, k, v)]
        heads[1:] = [x.repeat(2, 2) for x in heads[1:]]
        scores = np.einsum("bqhd,bkhd->bhqk", *heads[:2]) / 3 + sum(bias)
        scores[..., ~np.tri(tokens, keys, keys - tokens, bool) & causal] = -np.inf
        want = np.einsum("bhqk,bkhd->bqhd", special.softmax(scores, -1), heads[2])
        got = compute(cpu, "attention", q, k, v, *bias, heads=4, kv_heads=2, causal=causal)
        assert_close(got, want.reshape(q.shape))


def test_decoding_reads_keys_in_a_half_type_as_they_are(native):
    q, k, v = (
        noise(1, *s, seed=i, dtype="bf16") for i, s in enumerate([(1, 96), *[(900, 32)] * 2])
    )
    given = upload(native, [q, k, v])
    function = native.compile(
        lambda *xs: [native.op("attention", *xs, heads=3, kv_heads=1)], *given
    )
    weights = special.softmax(np.matmul(*wide(q.reshape(3, 32), k[0].T)) / 32**0.5, -1)
    assert_close(native.read(*function(*given)), (weights @ typed(v[0], "f64")).reshape(q.shape))
    explained = native.request("explain", function.id)
    assert sum("matmul" in step["name"] for step in explained["steps"]) == 2
    assert explained["arena_bytes"] < k.nbytes


@pytest.mark.parametrize("dtype", ["u8", "bf16", "f32", "f64"])
def test_transposes(cpu, dtype):
    for shape, axes in [((259, 35), (1, 0)), ((3, 17, 9, 13), (0, 2, 3, 1))]:
        x = noise(*shape, dtype=dtype, low=0, high=250)
        np.testing.assert_array_equal(compute(cpu, "transpose", x, axes=axes), x.transpose(axes))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_products(cpu, bits):
    words = np.random.default_rng(bits).integers(1 << 32, size=(bits * 9, 75), dtype=np.uint32)
    scales, shifts = noise(3, 75), np.arange(0, 32, bits)[:, None]
    codes = (words[:, None] >> shifts & (1 << bits) - 1).reshape(288, 75) - (1 << bits - 1)
    weight, bias = codes * typed(scales, "f64").repeat(96, 0), noise(75)
    for rows, dtype in [(1, "bf16"), (3, "f32"), (29, "f32")]:
        x = noise(rows, 280, dtype=dtype)
        got = compute(cpu, "quantized_linear", x, words, scales, typed(bias, dtype), bits=bits)
        assert_close(got, typed(x, "f64") @ weight[:280] + bias)


def test_running_sums(cpu):
    x = noise(3, 100_003, low=0)
    x[1, 5], x[2, :11] = np.inf, -0.0
    got = compute(cpu, "cumulative_sum", x, axis=1)
    np.testing.assert_allclose(got, np.cumsum(x, 1, np.float64), 1e-7)
    assert np.signbit(got[2, :11]).all()
    for x in (noise(2, 37, dtype="f64"), noise(2, 37, dtype="s32", low=0, high=2**31)):
        np.testing.assert_array_equal(
            compute(cpu, "cumulative_sum", x, axis=1), x.cumsum(1, x.dtype)
        )


@pytest.mark.parametrize("width", [1, 70])
def test_a_scatter_adds_in_order(native, width):
    x, updates = noise(50, width), noise(3000, width, seed=1)
    at, want = noise(3000, 1, dtype="s32", low=0, high=50), x.copy()
    np.add.at(want, at[:, 0], updates)
    np.testing.assert_array_equal(compute(native, "indexed_add", x, at, updates), want)


def test_small_systems(cpu):
    for size, sides in [(1, 1), (3, 2), (8, 1), (16, 16)]:
        a, b = noise(40, size, size), noise(40, size, sides, seed=1)
        a[:, 0, 0] *= size == 1
        assert_close(compute(cpu, "solve", a, b), np.linalg.solve(*wide(a, b)))
    singular = a.copy()
    singular[17, 5] = singular[17, 11]
    with refused("invalid_argument", "solve", "Singular"):
        compute(cpu, "solve", singular, b)
    assert_close(compute(cpu, "solve", a, b), np.linalg.solve(*wide(a, b)))


def test_the_number_of_threads_changes_no_bit():
    def results(client):
        w, image = noise(300, 500), noise(1, 16, 20, 20)
        products = [compute(client, "matmul", noise(rows, 300), w) for rows in (1, 100)]
        convolution = compute(client, "conv", image, noise(8, 16, 3, 3))
        attended = compute(client, "attention", *[noise(1, 200, 64)] * 3, heads=2)
        return [y.tobytes() for y in (*products, convolution, attended)]

    with start(None, 1) as alone, start(None, 7) as crowd:
        want = results(alone)
        for _ in range(20):
            assert results(crowd) == want


def test_weights_are_packed_once_for_all_shapes_and_counted():
    with start(None) as client:

        def extra():
            return client.request("memory")["live_bytes"] - before

        def compiled(rows, weight):
            (x,) = upload(client, [noise(rows, 256)])
            function = client.compile(
                lambda x: [client.op("matmul", x, client.op("transpose", weight))], x
            )
            client.request("release", [x.id, *(y.id for y in function(x))])
            return function.id

        weight, half = upload(client, [noise(512, 256), noise(512, 256, dtype="f16")])
        before = client.request("memory")["live_bytes"]
        functions = [compiled(1, weight), compiled(100, half)]
        assert extra() == 0
        functions += [compiled(rows, weight) for rows in (40, 100)]
        assert extra() == pytest.approx(512 * 256 * 4, abs=64)
        client.request("release", functions)
        assert extra() == 0

        # A few rows read such weights where they lie, but not those that lie by rows.
        compiled(20, weight)
        assert extra() == 0
        (x,) = upload(client, [noise(20, 512)])
        y = client.compile(lambda x: [client.op("matmul", x, weight)], x)(x)
        client.request("release", [x.id, y[0].id])
        assert extra() == pytest.approx(512 * 256 * 4, abs=64)
